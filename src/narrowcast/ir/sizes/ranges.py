"""Ranges whose start or length may be a `Size`, which Python's own `range` would fix."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, cast

from narrowcast.ir.sizes.size import Size


class SizedRange:
    """It stands in for a `range`. Only `len`, iterating and slicing fix its sizes."""

    __slots__ = ("length", "start", "step", "stop")

    def __init__(self, start: int, length: int, step: int) -> None:
        self.start, self.length, self.step, self.stop = start, length, step, start + length * step

    def __bool__(self) -> bool:
        return self.length > 0

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or not -self.length <= key < self.length:
            return range(self.start, self.stop, self.step)[key]
        return (self.stop if key < 0 else self.start) + key * self.step

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, range | SizedRange) or self.length != length_of(other):
            return False
        same_step = self.step == other.step or self.length == 1
        return not self or (self.start == other.start and same_step)

    def __hash__(self) -> int:
        return hash((self.start, self.length, self.step))

    def __repr__(self) -> str:
        return f"range({self.start}, {self.stop}{f', {self.step}' * (self.step != 1)})"


def span(length: int, start: int = 0, step: int = 1) -> range:
    """`length` positions, which is not negative. It is a plain `range` unless a size varies."""
    if type(length) is Size or type(start) is Size:  # type: ignore[comparison-overlap]
        return cast("range", SizedRange(start, length, operator.index(step)))
    return range(start, start + length * step, step)


def length_of(picked: range | SizedRange) -> int:
    return picked.length if isinstance(picked, SizedRange) else len(picked)


def part_of(size: int, key: slice) -> range:
    """`range(size)[key]`."""
    if Size not in map(type, (size, key.start, key.stop)):
        return range(size)[key]
    step = 1 if key.step is None else operator.index(key.step)
    first, last = (0, size) if step > 0 else (size - 1, -1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if bound < 0:
            return max(bound + size, min(first, last))
        return min(bound, max(first, last))

    start, stop = clamped(key.start, first), clamped(key.stop, last)
    return span(max(-((start - stop) // step), 0), start, step)
