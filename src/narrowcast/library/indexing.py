"""Indexing and `take`. An index out of range is an error, also one known only at run time."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, IndexRangeError, UnsupportedError
from narrowcast.formats import INT64, UINT64
from narrowcast.library.arithmetic import minimum
from narrowcast.library.core import convert, normalize_axis, primitive, require_kind, reshaped
from narrowcast.library.shapes import moveaxis, ravel
from narrowcast.trace import Indices, Operand, Tracer, implements, operation


@operation(np.take, role="move")
def take(a: Tracer, indices: Indices, axis: int | None = None, *, mode: str = "raise") -> Tracer:
    if mode not in ("raise", "clip"):
        raise ArgumentError(f"mode must be 'raise' or 'clip'; got {mode!r}")
    if axis is None:
        a, axis = ravel(a), 0
    axis = normalize_axis(axis, a.ndim)
    if indices.size:
        require_kind(indices.dtype, "iu")
    if indices.dtype == UINT64:
        indices = minimum(indices, 2**63 - 1)
    indices = convert(indices, INT64)
    if mode == "raise" or a.shape[axis] == 0:
        indices = primitive("check_index", indices, size=a.shape[axis])
    return primitive("take", a, indices, axis=axis)


def sliced(a: Tracer, axis: int, picked: slice) -> Tracer:
    """`a` cut along one axis."""
    ranges = [range(size) for size in a.shape]
    ranges[axis] = ranges[axis][picked]
    return primitive("slice", a, ranges=tuple(ranges))


@implements(operator.getitem)
def subscript(a: Operand, key: Any) -> Tracer:
    """Separates the arrays in a key from the rest of it, which is static."""
    pattern: list[Any] = []
    arrays: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is Ellipsis:
            pattern.append(item)
        elif isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            pattern.append(tuple(None if at is None else operator.index(at) for at in bounds))
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            pattern.append(int(item))
        else:
            pattern.append("array")
            arrays.append(item)
    return getitem(a, arrays, pattern)


@operation(role="move")
def getitem(a: Tracer, arrays: Sequence[Indices], pattern: tuple[Any, ...]) -> Tracer:
    """`pattern` has a tuple for each slice, and `"array"` for each of `arrays`."""
    used = sum(item is not None and item is not Ellipsis for item in pattern)
    if used > a.ndim or pattern.count(Ellipsis) > 1:
        raise IndexRangeError(f"expected at most {a.ndim} indices and one ellipsis; got {used}")
    if sum(array.ndim > 0 for array in arrays) > 1:
        raise UnsupportedError("expected at most one array in an index; use np.take for each axis")
    # NumPy puts the indexed axes first if anything stands between an array and an integer.
    advanced = [at for at, item in enumerate(pattern) if isinstance(item, int | str)]
    separated = bool(advanced) and advanced[-1] - advanced[0] >= len(advanced)

    axis, remaining, indexed_axes = 0, iter(arrays), range(0)
    skipped = a.ndim - used
    for item in pattern:
        if item is Ellipsis:
            axis += skipped
        elif item is None:
            a, axis = reshaped(a, (*a.shape[:axis], 1, *a.shape[axis:])), axis + 1
        elif isinstance(item, tuple):
            if item[2] == 0:
                raise ArgumentError("expected a slice with a nonzero step; got 0")
            a, axis = sliced(a, axis, slice(*item)), axis + 1
        elif isinstance(item, int):
            a = _pick(a, axis, item)
        else:
            indices = next(remaining)
            a = take(a, indices, axis)
            indexed_axes = range(axis, axis + indices.ndim) or indexed_axes
            axis += indices.ndim
    return moveaxis(a, indexed_axes, range(len(indexed_axes))) if separated else a


def _pick(a: Tracer, axis: int, index: int) -> Tracer:
    size = a.shape[axis]
    if not -size <= index < size:
        raise IndexRangeError(f"index {index} is out of range for an axis of size {size}")
    one = sliced(a, axis, slice(index, index + 1 or None))
    return reshaped(one, (*a.shape[:axis], *a.shape[axis + 1 :]))
