"""Reductions that skip NaN. A slice that is all NaN gives NumPy's result, without its warning."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.formats import Format, FormatLike
from narrowcast.ops.core import Axes, convert
from narrowcast.ops.elementwise import logic
from narrowcast.ops.elementwise.specials import isnan
from narrowcast.ops.reducing.accumulation import masked, total_type
from narrowcast.ops.reducing.cumulative import cumprod, cumsum
from narrowcast.ops.reducing.reductions import any_, max_, mean, min_, prod, sum_
from narrowcast.ops.reducing.statistics import degrees_lost, spread
from narrowcast.trace import Operation, Tracer, operation


def _numbers(a: Tracer, where: Tracer | None = None) -> Tracer:
    return masked(~isnan(a), where, False)


@operation(np.nansum)
def nansum(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    initial: Tracer | None = None,
    where: Tracer | None = None,
) -> Tracer:
    return sum_(a, axis, dtype, keepdims=keepdims, initial=initial, where=_numbers(a, where))


@operation(np.nanprod)
def nanprod(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    initial: Tracer | None = None,
    where: Tracer | None = None,
) -> Tracer:
    return prod(a, axis, dtype, keepdims=keepdims, initial=initial, where=_numbers(a, where))


@operation(np.nanmean)
def nanmean(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    where: Tracer | None = None,
) -> Tracer:
    return mean(a, axis, dtype, keepdims=keepdims, where=_numbers(a, where))


@operation(np.nanvar)
def nanvar(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Tracer:
    return _nan_spread(a, axis, dtype, degrees_lost(ddof, correction), keepdims, root=False)


@operation(np.nanstd)
def nanstd(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Tracer:
    return _nan_spread(a, axis, dtype, degrees_lost(ddof, correction), keepdims, root=True)


def _nan_spread(
    a: Tracer, axis: Axes, dtype: FormatLike | None, lost: float, keepdims: bool, root: bool
) -> Tracer:
    """With no degrees of freedom left, NumPy gives NaN here where `var` may give Inf."""
    result = spread(a, axis, dtype, lost, keepdims, _numbers(a), root)
    if not isinstance(a.dtype, Format):
        return result
    return logic.where(sum_(_numbers(a), axis, keepdims=keepdims) > lost, result, math.nan)


@operation(np.nancumsum)
def nancumsum(a: Tracer, axis: int | None = None, dtype: FormatLike | None = None) -> Tracer:
    return cumsum(masked(a, _numbers(a), 0), axis, total_type(a.dtype) if dtype is None else dtype)


@operation(np.nancumprod)
def nancumprod(a: Tracer, axis: int | None = None, dtype: FormatLike | None = None) -> Tracer:
    return cumprod(masked(a, _numbers(a), 1), axis, total_type(a.dtype) if dtype is None else dtype)


@operation(np.nanmax)
def nanmax(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return _extreme(max_, -math.inf, a, axis, keepdims)


@operation(np.nanmin)
def nanmin(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return _extreme(min_, math.inf, a, axis, keepdims)


def _extreme(
    extreme: Operation[Tracer], loser: float, a: Tracer, axis: Axes, keepdims: bool
) -> Tracer:
    if not isinstance(a.dtype, Format):
        return extreme(a, axis, keepdims=keepdims)
    best = extreme(masked(a, _numbers(a), loser), axis, keepdims=keepdims)
    return convert(logic.where(any_(_numbers(a), axis, keepdims=keepdims), best, math.nan), a.dtype)
