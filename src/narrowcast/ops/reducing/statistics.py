"""Averages and measures of spread. They work wide, and round once at the end."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import Format, FormatLike, as_dtype, promote
from narrowcast.ops.core import (
    Axes,
    common_type,
    convert,
    full,
    normalize_axes,
    require_kind,
    stretch,
    widen,
)
from narrowcast.ops.elementwise import logic
from narrowcast.ops.elementwise.arithmetic import maximum, sqrt
from narrowcast.ops.elementwise.specials import isnan
from narrowcast.ops.moving.shapes import moveaxis, squeeze, with_rank
from narrowcast.ops.reducing.accumulation import as_rows, count, masked, mean_type, with_axes
from narrowcast.ops.reducing.norms import scale_for_squares
from narrowcast.ops.reducing.reductions import max_, mean, min_, sum_
from narrowcast.ops.reducing.sorting import sort
from narrowcast.trace import Tracer, operation


@operation(np.var)
def var(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Tracer | None = None,
    correction: float | None = None,
) -> Tracer:
    return spread(a, axis, dtype, degrees_lost(ddof, correction), keepdims, where, root=False)


@operation(np.std)
def std(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Tracer | None = None,
    correction: float | None = None,
) -> Tracer:
    return spread(a, axis, dtype, degrees_lost(ddof, correction), keepdims, where, root=True)


def degrees_lost(ddof: float, correction: float | None) -> float:
    if correction is not None and ddof != 0:
        raise ArgumentError("expected ddof or correction, which mean the same; got both")
    return float(ddof if correction is None else correction)


def spread(
    a: Tracer,
    axis: Axes,
    dtype: FormatLike | None,
    lost: float,
    keepdims: bool,
    where: Tracer | None,
    root: bool,
) -> Tracer:
    """The variance, or its root. Centring first avoids the cancellation of `E[x²] - E[x]²`."""
    fmt = mean_type(a.dtype) if dtype is None else as_dtype(dtype)
    require_kind(fmt, "f")
    own = mean_type(promote(a.dtype, fmt))
    x = masked(convert(a, own.wide), where, 0)
    scale = scale_for_squares(x, axis, own)
    x = x if scale is None else x * scale
    deviations = masked(x - mean(x, axis, keepdims=True, where=where), where, 0)
    freedom = maximum(convert(count(x, axis, True, where), x.dtype) - lost, 0)
    result = sum_(deviations * deviations, axis, keepdims=True) / freedom
    result = sqrt(result) if root else result
    if scale is not None:
        result = result / scale if root else result / scale / scale
    return convert(result if keepdims else squeeze(result, normalize_axes(axis, a.ndim)), fmt)


@operation(np.ptp)
def ptp(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@operation(np.average)
def average(
    a: Tracer,
    axis: Axes = None,
    weights: Tracer | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tracer | tuple[Tracer, Tracer]:
    """Weights that add up to zero give Inf or NaN, where NumPy raises an exception."""
    if weights is None:
        result, total = mean(a, axis, keepdims=keepdims), count(a, axis, keepdims)
    else:
        fmt = mean_type(common_type(a, weights))
        weights = _in_shape_of(a, widen(convert(weights, fmt)), axis)
        total = sum_(weights, axis, keepdims=keepdims)
        weighted = sum_(widen(convert(a, fmt)) * weights, axis, keepdims=keepdims)
        result = convert(weighted / total, fmt)
    return (result, stretch(convert(total, result.dtype), result.shape)) if returned else result


def _in_shape_of(a: Tracer, weights: Tracer, axis: Axes) -> Tracer:
    if weights.shape == a.shape:
        return weights
    axes = normalize_axes(axis, a.ndim)
    if weights.shape != tuple(a.shape[index] for index in axes):
        raise ShapeError(
            f"expected weights in the shape {a.shape}, or in that of axis {axis}; "
            f"got {weights.shape}"
        )
    return moveaxis(with_rank(weights, a.ndim), range(-len(axes), 0), axes)


@operation(np.median)
def median(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    fmt = mean_type(a.dtype)
    rows = sort(as_rows(a, axis))
    length = rows.shape[-1]
    if length == 0:
        return with_axes(full(rows.shape[:-1], math.nan, fmt), a, axis, keepdims)
    low, high, last = (
        convert(rows[..., at], fmt.wide) for at in ((length - 1) // 2, length // 2, -1)
    )
    middle = low if length % 2 else _halfway(low, high, fmt)
    return with_axes(convert(logic.where(isnan(last), last, middle), fmt), a, axis, keepdims)


def _halfway(low: Tracer, high: Tracer, fmt: Format) -> Tracer:
    """A narrow format has bits to spare for halving first, which cannot overflow."""
    return (low + high) / 2 if fmt == fmt.wide else low / 2 + high / 2
