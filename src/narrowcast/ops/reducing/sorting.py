"""Sorting and searching. The order is stable, -0 equals +0, and NaN comes last."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError, UnsupportedError
from narrowcast.formats import FLOAT64, INT32, INT64, UINT32, UINT64, Format
from narrowcast.ir import Trait
from narrowcast.ops.core import (
    bitcast,
    bits_of,
    convert,
    full,
    integer,
    positions,
    primitive,
    require_kind,
    reshaped,
    size_value,
    widen,
)
from narrowcast.ops.elementwise.arithmetic import clip
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isnan
from narrowcast.ops.moving.shapes import cut, moveaxis, ravel, with_rank
from narrowcast.ops.reducing.accumulation import as_rows, with_axes
from narrowcast.ops.reducing.reductions import max_, min_
from narrowcast.trace import Indices, Operation, Tracer, operation

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


def sort_keys(x: Tracer, *, descending: bool = False) -> Tracer:
    """An int64 for each element, in the same order or the opposite one.

    It is widened last, so that a kernel can tell which keys are short.
    """
    if x.dtype == UINT64:
        keys = bitcast(x ^ 2**63, INT64)
    elif isinstance(x.dtype, Format):  # The bits of a float's magnitude grow with it.
        x = widen(x)
        magnitude = bits_of(abs(x))
        keys = where(isnan(x), 2 ** (8 * x.itemsize - 1) - 1, where(x < 0, -magnitude, magnitude))
    else:
        keys = convert(x, INT64 if x.itemsize == 8 or x.dtype == UINT32 else INT32)
    return convert(~keys if descending else keys, INT64)


def first_in_order(x: Tracer, count: int, axis: int, *, descending: bool) -> tuple[Tracer, Tracer]:
    """The `count` smallest or largest elements along `axis`, in order, and their positions."""
    rows = moveaxis(x, axis, -1)
    if not 0 <= count <= rows.shape[-1]:
        raise ShapeError(f"expected k from 0 to the {rows.shape[-1]} of axis {axis}; got {count}")
    indices = cut(primitive("sort", sort_keys(rows, descending=descending)), -1, 0, count)
    return moveaxis(picked(rows, indices), -1, axis), moveaxis(indices, -1, axis)


def picked(rows: Tracer, indices: Tracer) -> Tracer:
    """From each row, the elements at that row's `indices`, which must be in range."""
    *batch, length = rows.shape
    starts = reshaped(positions(math.prod(batch)), (*batch, 1)) * size_value(length)
    return primitive("take", ravel(rows), starts + indices, axis=0)


@operation(np.argsort)
def argsort(
    a: Tracer,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
) -> Tracer:
    if kind not in _KINDS:
        raise ArgumentError(f"kind must be one of {', '.join(map(str, _KINDS))}; got {kind!r}")
    if order is not None:
        raise UnsupportedError(f"expected no order, since arrays have no fields; got {order!r}")
    a, axis = (ravel(a), 0) if axis is None else (with_rank(a, 1), axis)
    return moveaxis(primitive("sort", sort_keys(moveaxis(a, axis, -1))), -1, axis)


@operation(np.sort, role="move")
def sort(
    a: Tracer,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
) -> Tracer:
    a, axis = (ravel(a), 0) if axis is None else (a, axis)
    rows = moveaxis(a, axis, -1)
    return moveaxis(picked(rows, argsort(rows, -1, kind, order)), -1, axis)


@operation(np.argmax, traits=Trait.COUNT | Trait.ABSORBS_MASKS)
def argmax(a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    """The position of the first NaN, or else of the first of the largest elements."""
    return _first_extreme(max_, a, axis, keepdims)


@operation(np.argmin, traits=Trait.COUNT)
def argmin(a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
    """The position of the first NaN, or else of the first of the smallest elements."""
    return _first_extreme(min_, a, axis, keepdims)


def _first_extreme(
    extreme: Operation[Tracer], a: Tracer, axis: int | None, keepdims: bool
) -> Tracer:
    rows = widen(as_rows(a, None if axis is None else integer(axis, "an axis")))
    # The extreme of a row with a NaN is NaN, which equals nothing.
    found = (rows == extreme(rows, -1, keepdims=True)) | isnan(rows)
    first = min_(where(found, positions(rows.shape[-1]), 2**63 - 1), -1)
    return with_axes(first, a, axis, keepdims)


@operation(np.searchsorted)
def searchsorted(a: Tracer, v: Tracer, side: str = "left", sorter: Indices | None = None) -> Tracer:
    """A binary search for every value at once, which finds one bit of each position a step."""
    if side not in ("left", "right"):
        raise ArgumentError(f"side must be 'left' or 'right'; got {side!r}")
    if a.ndim != 1 or (sorter is not None and sorter.shape != a.shape):
        raise ShapeError(f"expected a vector to search, and a sorter of its size; got {a.shape}")
    if sorter is not None:
        require_kind(sorter.dtype, "iu")
        a = a[sorter]
    passed = full(v.shape, 0, INT64)
    for bit in reversed(range(a.size.bit_length())):
        further = passed + 2**bit
        last = _at(a, further - 1)
        before = (
            (last < v) | (isnan(v) & ~isnan(last)) if side == "left" else (last <= v) | isnan(v)
        )
        passed = where(before & (further <= size_value(a.size)), further, passed)
    return passed


@operation(np.interp)
def interp(
    x: Tracer, xp: Tracer, fp: Tracer, left: Tracer | None = None, right: Tracer | None = None
) -> Tracer:
    """Linear interpolation. As in NumPy, the result is float64 whatever the operands are."""
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(f"expected two vectors of one size above 0; got {xp.shape}, {fp.shape}")
    x, xp, fp = (convert(operand, FLOAT64) for operand in (x, xp, fp))
    start = clip(searchsorted(xp, x, "right") - 1, 0, max(xp.size - 2, 0))
    x0, x1, y0, y1 = (_at(points, at) for points in (xp, fp) for at in (start, start + 1))
    slope = (y1 - y0) / where(x1 == x0, 1, x1 - x0)
    y = slope * (x - x0) + y0
    # An infinite end spoils the line that starts from it. These are NumPy's remedies, in order.
    y = where(~isnan(y), y, where(x == x0, y0, slope * (x - x1) + y1))
    y = where(isnan(y) & (y0 == y1) & ~isnan(x), y0, y)
    y = where(x == xp[-1], fp[-1], y)
    y = where(x < xp[0], fp[0] if left is None else left, y)
    return where(x > xp[-1], fp[-1] if right is None else right, y)


def _at(vector: Tracer, indices: Tracer) -> Tracer:
    return primitive("take", vector, indices, axis=0)
