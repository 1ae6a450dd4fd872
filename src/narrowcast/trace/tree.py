"""Nested tuples, lists, dicts and records of arrays, taken apart and put back together."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

Structure = tuple[Any, ...] | None
"""A hashable description of the nesting: (type, keys, children), or None for a leaf."""


class Record:
    """The base of a dataclass whose fields hold arrays, so that it can pass through `jit`."""

    static_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that hold hashable settings instead, which become part of the structure."""


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _walk(tree, leaves)


def _walk(value: Any, leaves: list[Any]) -> Structure:
    """Not a closure: one that calls itself is a cycle, which would keep the arrays alive."""
    if isinstance(value, tuple | list):
        return type(value), None, tuple(_walk(child, leaves) for child in value)
    if isinstance(value, dict):
        return dict, tuple(value), tuple(_walk(child, leaves) for child in value.values())
    if value is None:
        return ()
    if isinstance(value, Record):
        arrays = dict(vars(value))
        statics = tuple((name, arrays.pop(name)) for name in value.static_fields)
        return type(value), statics, (_walk(arrays, leaves),)
    leaves.append(value)
    return None


def unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Any], structure: Structure) -> Any:
    if structure is None:
        return next(leaves)
    if not structure:
        return None
    container, keys, children = structure
    values = [_build(leaves, child) for child in children]
    if container is dict:
        return dict(zip(keys, values, strict=True))
    if keys is not None:
        return container(**values[0], **dict(keys))
    return container(*values) if hasattr(container, "_fields") else container(values)
