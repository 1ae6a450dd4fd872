"""Operators that pick as many elements as the data decides.

Each has a function that counts, and then does its work for that count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, INT64
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.control import loop
from narrowcast.ops.core import convert, full, normalize_axis, positions, primitive, reshaped
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import cut, moveaxis, ravel, stack
from narrowcast.ops.reducing.cumulative import cumsum, diff
from narrowcast.ops.reducing.reductions import any_, count_nonzero
from narrowcast.ops.reducing.sorting import argsort, sort_keys
from narrowcast.trace import Indices, Tracer


def count_true(x: Tracer) -> Tracer:
    return reshaped(count_nonzero(x), (1,))


def true_positions(x: Tracer, count: int) -> Tracer:
    """The row-major positions of the `count` nonzero elements. The others land in a spare place."""
    mask = convert(ravel(x), BOOL)
    places = where(mask, cumsum(mask) - 1, count)
    room = full((count + 1,), 0, INT64)
    return cut(primitive("scatter", room, places, positions(x.size), combine="set"), 0, 0, count)


def coordinates_of(flat: Tracer, shape: Integers) -> list[Tracer]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


@operator("NonZero", role="move", sizes=count_true, traits=Trait.COUNT)
def nonzero(x: Indices, *, sizes: Integers) -> Tracer:
    if not x.ndim:
        return full((0, *sizes), 0, INT64)
    return stack(coordinates_of(true_positions(x, *sizes), x.shape))


def _count_kept(x: Tracer, condition: Tracer, *, axis: int | None = None) -> Tracer:
    return count_true(condition)


@operator("Compress", role="move", sizes=_count_kept)
def compress(x: Tracer, condition: Indices, *, axis: int | None = None, sizes: Integers) -> Tracer:
    if condition.ndim != 1:
        raise ShapeError(f"expected a vector as the condition; got shape {condition.shape}")
    return take(x, true_positions(condition, *sizes), axis)


def _count_distinct(x: Tracer, *, axis: int | None = None, sorted: int = 1) -> Tracer:
    _, starts_run = _runs(x, axis)
    return count_true(starts_run)


@operator("Unique", role="move", sizes=_count_distinct)
def unique(
    x: Tracer, *, axis: int | None = None, sorted: int = 1, sizes: Integers
) -> tuple[Tracer, Tracer, Tracer, Tracer]:
    """All NaNs are one value, and so are both zeros."""
    order, starts_run = _runs(x, axis)
    starts = true_positions(starts_run, *sizes)
    firsts, counts = order[starts], diff(padded(starts, [(0, 1)], value=order.size))
    inverse = _unpermuted(cumsum(starts_run) - 1, order)
    if not sorted:
        by_appearance = argsort(firsts)
        firsts, counts = firsts[by_appearance], counts[by_appearance]
        inverse = _unpermuted(positions(*sizes), by_appearance)[inverse]
    return take(x, firsts, axis), firsts, inverse, counts


def _unpermuted(values: Tracer, order: Tracer) -> Tracer:
    return primitive("scatter", values, order, values, combine="set")


def _runs(x: Tracer, axis: int | None) -> tuple[Tracer, Tracer]:
    """The order that sorts the slices along `axis`, and which in it differ from the one before."""
    slices = ravel(x) if axis is None else moveaxis(x, normalize_axis(axis, x.ndim), 0)
    count, width = len(slices), math.prod(slices.shape[1:])
    keys, go = sort_keys(reshaped(slices, (count, width))), full((), True, BOOL)

    def refine(_: Tracer, carried: Sequence[Tracer], column: Sequence[Tracer]) -> list[Tracer]:
        (order,) = carried
        return [go, order[primitive("sort", column[0][order])]]

    # Stable sorts from the last column to the first give the lexicographic order.
    (order,) = loop(go, refine, [positions(count)], [keys.T[::-1]], width)
    ordered = keys[order]
    differs = any_(ordered[1:] != ordered[:-1], 1)
    return order, padded(differs, [(min(count, 1), 0)], value=True)
