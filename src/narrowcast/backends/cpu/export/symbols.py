"""Addresses that only a linker will know, and constant tables that hold them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Symbol:
    """The address `offset` bytes after a function or a constant of the module."""

    name: str
    offset: int = 0

    def __add__(self, offset: int) -> Symbol:
        return Symbol(self.name, self.offset + offset)

    def __str__(self) -> str:
        """An LLVM constant of type `i64`."""
        start = f"ptrtoint (ptr @{self.name} to i64)"
        return f"add (i64 {start}, i64 {self.offset})" if self.offset else start


class Tables:
    """Arrays of 64-bit words, which only their module sees."""

    def __init__(self) -> None:
        self.definitions: list[str] = []

    def place(self, words: Sequence[Symbol | int]) -> Symbol:
        name = f"table.{len(self.definitions)}"
        contents = ", ".join(f"i64 {word}" for word in words)
        self.definitions.append(f"@{name} = private constant [{len(words)} x i64] [{contents}]")
        return Symbol(name)
