"""Reductions, running totals, and finding the largest or smallest elements.

Sums and products work wide, round once, and keep their operand's type. Among equal elements, the
lower index wins by default.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from narrowcast.formats import BOOL, DType, Format, wide
from narrowcast.frontends.onnx.operators.arguments import Integers, single
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.core import Axes, convert, normalize_axis, size_value, widen
from narrowcast.ops.elementary import log
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.rearranging import flip
from narrowcast.ops.moving.shapes import cut, moveaxis
from narrowcast.ops.nn.layers import logsumexp
from narrowcast.ops.reducing import reductions
from narrowcast.ops.reducing.cumulative import running
from narrowcast.ops.reducing.norms import vector_norm
from narrowcast.ops.reducing.sorting import argmax, argmin, first_in_order
from narrowcast.trace import Tracer


def _reduction(
    name: str, traits: Trait = Trait.NONE
) -> Callable[[Callable[..., Tracer]], Callable[..., Tracer]]:
    """Make an operator of a function `(x, axes, *, keepdims)`."""

    def register(function: Callable[..., Tracer]) -> Callable[..., Tracer]:
        def apply(
            x: Tracer, axes: Integers = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Tracer:
            chosen = None if axes == () and not noop_with_empty_axes else axes
            return convert(function(x, chosen, keepdims=bool(keepdims)), x.dtype)

        return operator(name, traits=traits)(apply)

    return register


_reduction("ReduceLogSumExp", Trait.ABSORBS_MASKS)(logsumexp)
_reduction("ReduceMean", Trait.CONTINUOUS)(reductions.mean)
_reduction("ReduceProd")(reductions.prod)
_reduction("ReduceSum", Trait.TOTAL | Trait.CONTINUOUS)(reductions.sum_)


@_reduction("ReduceL1")
def sum_of_magnitudes(x: Tracer, axes: Axes, *, keepdims: bool) -> Tracer:
    return reductions.sum_(abs(x), axes, keepdims=keepdims)


@_reduction("ReduceL2")
def euclidean_norm(x: Tracer, axes: Axes, *, keepdims: bool) -> Tracer:
    return vector_norm(x, axis=axes, keepdims=keepdims)


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Tracer, axes: Axes, *, keepdims: bool) -> Tracer:
    return reductions.sum_(widen(x) ** 2, axes, keepdims=keepdims)


@_reduction("ReduceLogSum")
def log_of_sum(x: Tracer, axes: Axes, *, keepdims: bool) -> Tracer:
    return log(reductions.sum_(widen(x), axes, keepdims=keepdims))


@_reduction("ReduceMax", Trait.CHOICE | Trait.ABSORBS_MASKS)
def largest(x: Tracer, axes: Axes, *, keepdims: bool) -> Tracer:
    lowest, _ = _limits(x.dtype)
    return reductions.max_(x, axes, keepdims=keepdims, initial=None if x.size else lowest)


@_reduction("ReduceMin", Trait.CHOICE)
def smallest(x: Tracer, axes: Axes, *, keepdims: bool) -> Tracer:
    _, highest = _limits(x.dtype)
    return reductions.min_(x, axes, keepdims=keepdims, initial=None if x.size else highest)


def _limits(dtype: DType) -> tuple[float, float]:
    """The maximum and the minimum of no elements."""
    if isinstance(dtype, Format):
        highest = math.inf if dtype.has_inf else dtype.max
        return -highest if dtype.signed else 0, highest
    return (False, True) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@operator("CumSum", traits=Trait.RUNNING_TOTAL)
def running_sum(x: Tracer, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tracer:
    return _running(x, "add", 0, axis, exclusive, reverse)


@operator("CumProd")
def running_product(x: Tracer, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tracer:
    return _running(x, "multiply", 1, axis, exclusive, reverse)


def _running(
    x: Tracer, combine: str, identity: int, axis: int, exclusive: int, reverse: int
) -> Tracer:
    axis = normalize_axis(single(axis, "the axis"), x.ndim)
    rows = moveaxis(flip(x, axis) if reverse else x, axis, -1)
    if exclusive:
        rows = cut(padded(rows, [(1, 0)], value=identity), -1, 0, -1)
    totals = moveaxis(running(rows, combine, wide(x.dtype), -1), -1, axis)
    return convert(flip(totals, axis) if reverse else totals, x.dtype)


def _position_of(find: Callable[..., Tracer]) -> Callable[..., Tracer]:
    def apply(x: Tracer, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tracer:
        if not select_last_index:
            return find(x, axis, keepdims=bool(keepdims))
        from_end = find(flip(x, axis), axis, keepdims=bool(keepdims))
        return size_value(x.shape[axis] - 1) - from_end

    return apply


operator("ArgMax", traits=argmax.traits)(_position_of(argmax))
operator("ArgMin", traits=argmin.traits)(_position_of(argmin))


@operator("TopK", role="move", traits=Trait.ABSORBS_MASKS)
def top_k(
    x: Tracer, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tracer, Tracer]:
    """The result is always sorted, and NaN counts as the largest value."""
    return first_in_order(x, single(k, "k"), axis, descending=bool(largest))
