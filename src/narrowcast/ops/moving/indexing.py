"""Reading and replacing elements by their indices. None of these functions rounds.

An index out of range is an error, also one known only at run time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, IndexRangeError, ShapeError
from narrowcast.formats import INT64, UINT64
from narrowcast.ir import Shape
from narrowcast.ir.sizes import length_of, part_of, span
from narrowcast.ops.core import (
    broadcast,
    common_shape,
    common_type,
    convert,
    normalize_axis,
    positions,
    primitive,
    require_kind,
    reshaped,
    size_value,
    stretch,
)
from narrowcast.ops.elementwise.arithmetic import maximum, minimum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import flipped, moveaxis, ravel, sliced
from narrowcast.trace import Indices, Tracer, lift, operation


def checked(indices: Tracer, size: int, mode: str = "raise") -> Tracer:
    """`indices` as int64 in [0, size), by one of NumPy's modes."""
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentError(f"mode must be 'raise', 'wrap' or 'clip'; got {mode!r}")
    if indices.size:
        require_kind(indices.dtype, "iub")
    if indices.dtype == UINT64:
        indices = indices % size if mode == "wrap" and size else minimum(indices, 2**63 - 1)
    indices = convert(indices, INT64)
    if mode == "raise" or not size:
        return primitive("check_index", indices, size=size)
    limit = size_value(size)
    return indices % limit if mode == "wrap" else minimum(maximum(indices, 0), limit - 1)


def flat_index(indices: Sequence[Tracer], sizes: Shape) -> Tracer:
    """The row-major position that arrays of indices, one for each size, point to together."""
    index_shape(indices)  # They must broadcast.
    return row_major([checked(*pair) for pair in zip(indices, sizes, strict=True)], sizes)


def row_major(coordinates: Sequence[Tracer], sizes: Shape) -> Tracer:
    """`flat_index` for int64 coordinates that are known to be in range."""
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = flat * size_value(size) + coordinate
    return flat


def gather(x: Tracer, indices: Sequence[Tracer], axis: int = 0) -> Tracer:
    """`x[i, j, ...]` for arrays of indices that broadcast, on the axes from `axis` on."""
    end = axis + len(indices)
    merged = reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:end]), *x.shape[end:]))
    return primitive("take", merged, flat_index(indices, x.shape[axis:end]), axis=axis)


def scatter(x: Tracer, indices: Sequence[Tracer], updates: Tracer, combine: str = "set") -> Tracer:
    """`x` with `x[i, j, ...]` replaced by `updates`, or combined with them, in row-major order.

    `combine` is `"set"`, `"add"`, `"multiply"`, `"minimum"` or `"maximum"`. Every step rounds to
    the type of `x` and `updates`, so widen them first to round once.
    """
    sizes, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    flat = flat_index(indices, sizes)
    rows = reshaped(stretch(updates, (*flat.shape, *rest)), (flat.size, *rest))
    merged = reshaped(x, (math.prod(sizes), *rest))
    return reshaped(primitive("scatter", merged, ravel(flat), rows, combine=combine), x.shape)


def along_axis(indices: Tracer, axis: int, shape: Shape) -> list[Tracer]:
    """An index array for each axis of `shape`: `indices` for `axis`, and counting for the rest."""
    if indices.ndim != len(shape):
        raise ShapeError(f"expected indices of rank {len(shape)}; got shape {indices.shape}")
    require_kind(indices.dtype, "iu")
    return [indices if other == axis else counting(shape, other) for other in range(len(shape))]


def counting(shape: Shape, axis: int) -> Tracer:
    """The indices along one axis, shaped to broadcast against `shape`."""
    return reshaped(positions(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


def with_slice(x: Tracer, ranges: Sequence[range], values: Tracer) -> Tracer:
    """`x` with the slice at `ranges` replaced by `values`."""
    axis = next((at for at, size in enumerate(x.shape) if ranges[at] != span(size)), None)
    if axis is None or not values.size:
        return values if axis is None else x
    picked = ranges[axis]
    others = [*ranges[:axis], span(length_of(picked)), *ranges[axis + 1 :]]
    slab = with_slice(sliced(x, axis, picked), others, values)
    if picked.step < 0:
        picked, slab = picked[::-1], flipped(slab, axis)
    if picked.step == 1 or length_of(picked) == 1:
        before, after = span(picked[0]), part_of(x.shape[axis], slice(picked[-1] + 1, None))
        parts = (sliced(x, axis, before), slab, sliced(x, axis, after))
        return primitive("concat", *(part for part in parts if part.size), axis=axis)
    rows = positions(length_of(picked)) * picked.step + picked.start
    return moveaxis(scatter(moveaxis(x, axis, 0), [rows], moveaxis(slab, axis, 0)), 0, axis)


def fitted(values: Tracer, shape: Shape) -> Tracer:
    """`values` stretched to `shape`. As in NumPy's assignment, it may lose leading axes of 1."""
    return stretch(reshaped(values, fitting_shape(values.shape, shape)), shape)


def fitting_shape(given: Shape, shape: Shape) -> Shape:
    """`given` without the leading axes of 1 that `shape` lacks. It must stretch to `shape`."""
    extra = max(len(given) - len(shape), 0)
    pairs = zip(reversed(given), reversed((1,) * extra + shape), strict=False)
    if any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(f"expected values that broadcast to {shape}; got shape {given}")
    return given[extra:]


@operation(np.take, role="move")
def take(a: Tracer, indices: Indices, axis: int | None = None, *, mode: str = "raise") -> Tracer:
    if axis is None or not a.ndim:
        a, axis = ravel(a), axis or 0
    axis = normalize_axis(axis, a.ndim)
    return primitive("take", a, checked(indices, a.shape[axis], mode), axis=axis)


@operation(np.take_along_axis, role="move")
def take_along_axis(arr: Tracer, indices: Indices, axis: int | None = -1) -> Tracer:
    if axis is None:
        arr, axis = ravel(arr), 0
    return gather(arr, along_axis(indices, normalize_axis(axis, arr.ndim), arr.shape))


@operation(np.choose, role="move")
def choose(a: Indices, choices: Sequence[Tracer], *, mode: str = "raise") -> Tracer:
    if not choices:
        raise ShapeError("expected at least one choice; got none")
    if mode == "raise":  # Unlike an index, a choice does not count from the end.
        require_kind(a.dtype, "iub")
        a = where(a < 0, convert(a, INT64) - len(choices), a) if a.dtype != UINT64 else a
    picks = checked(a, len(choices), mode)
    return select([picks == index for index in range(len(choices))], choices, choices[-1])


@operation(np.select, role="move")
def select(
    condlist: Sequence[Indices], choicelist: Sequence[Tracer], default: Tracer | None = None
) -> Tracer:
    if not condlist or len(condlist) != len(choicelist):
        counts = f"{len(condlist)} and {len(choicelist)}"
        raise ShapeError(f"expected a choice for each of one or more conditions; got {counts}")
    default = lift(0) if default is None else default
    dtype = common_type(default, *choicelist)
    result = convert(default, dtype)
    for condition, choice in zip(reversed(condlist), reversed(choicelist), strict=True):
        require_kind(condition.dtype, "b")
        result = primitive("select", *broadcast(condition, convert(choice, dtype), result))
    return result


def index_shape(arrays: Sequence[Any]) -> Shape:
    try:
        return common_shape(*(array.shape for array in arrays))
    except ShapeError:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise IndexRangeError(f"expected indices that broadcast; got shapes {shapes}") from None
