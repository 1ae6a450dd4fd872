"""Nested tuples, lists and dicts of arrays, taken apart and put back together."""

from collections.abc import Iterable, Iterator
from typing import Any

Structure = tuple[Any, ...] | None
"""A hashable description of the nesting: (type, keys, children), or None for a leaf."""


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []

    def walk(value: Any) -> Structure:
        if isinstance(value, tuple | list):
            return type(value), None, tuple(map(walk, value))
        if isinstance(value, dict):
            return dict, tuple(value), tuple(map(walk, value.values()))
        if value is None:
            return ()
        leaves.append(value)
        return None

    return leaves, walk(tree)


def unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Any], structure: Structure) -> Any:
    if structure is None:
        return next(leaves)
    if not structure:
        return None
    container, keys, children = structure
    values = [_build(leaves, child) for child in children]
    if keys is not None:
        return dict(zip(keys, values, strict=True))
    return container(*values) if hasattr(container, "_fields") else container(values)
