"""The norms of vectors and matrices. They work wide, and round once at the end."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError, UnsupportedError
from narrowcast.formats import Format
from narrowcast.ops.core import Axes, convert, full, normalize_axes
from narrowcast.ops.elementary import power
from narrowcast.ops.elementwise.arithmetic import sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.ops.moving.shapes import squeeze
from narrowcast.ops.reducing.accumulation import mean_type
from narrowcast.ops.reducing.reductions import count_nonzero, max_, min_, sum_
from narrowcast.trace import Tracer, operation


def scale_for_squares(x: Tracer, axis: Axes, fmt: Format) -> Tracer | None:
    """Powers of two that keep the squares of `x`, which was widened from `fmt`, in range.

    None if `fmt` has squares that all fit, or is itself the wide format and so overflows as it does
    in NumPy. The scale is 1 for ordinary values and a step function, so it adds no derivative.
    """
    work = fmt.wide
    binades = work.max_exponent + 1
    # Squares from 2**(-5/8 binades) to 2**(3/4 binades) leave room for long sums and small terms.
    small, large = 2.0 ** (-5 * binades // 16), 2.0 ** (3 * binades // 8)
    if fmt == work or (small <= fmt.smallest_positive and fmt.max <= large):
        return None
    peak = max_(abs(x), axis, keepdims=True, initial=0)
    raising = where(peak < small, large / small, full((), 1, work))
    return where(peak > large, small * small, raising)


@operation(np.linalg.norm)
def norm(
    x: Tracer, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tracer:
    axes = normalize_axes(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(f"expected one or two axes for a norm; got {len(axes)}")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        raise UnsupportedError(f"the matrix norm of order {ord!r} needs singular values")
    if isinstance(ord, str) or ord not in (1, -1, math.inf, -math.inf):
        raise ArgumentError(f"expected 'fro', 1, -1, inf or -inf as a matrix norm; got {ord!r}")
    fmt = mean_type(x.dtype)
    summed, compared = axes if abs(ord) == 1 else reversed(axes)
    totals = sum_(abs(convert(x, fmt.wide)), summed, keepdims=True)
    result = convert(_extreme(totals, compared, largest=ord > 0), fmt)
    return result if keepdims else squeeze(result, axes)


@operation(np.linalg.matrix_norm)
def matrix_norm(x: Tracer, *, keepdims: bool = False, ord: float | str = "fro") -> Tracer:
    return norm(x, ord, (-2, -1), keepdims)


@operation(np.linalg.vector_norm)
def vector_norm(x: Tracer, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tracer:
    """In a narrow format, the result overflows or underflows only if the norm itself does."""
    if not isinstance(ord, int | float | np.integer | np.floating):
        raise ArgumentError(f"expected a number as the order of a vector norm; got {ord!r}")
    fmt, axes = mean_type(x.dtype), normalize_axes(axis, x.ndim)
    result = convert(_wide_norm(convert(x, fmt.wide), axes, float(ord), fmt), fmt)
    return result if keepdims else squeeze(result, axes)


def _wide_norm(x: Tracer, axes: Axes, order: float, fmt: Format) -> Tracer:
    if order == 0:
        return count_nonzero(x, axes, keepdims=True)
    if order == 1:
        return sum_(abs(x), axes, keepdims=True)
    if order == 2:
        scale = scale_for_squares(x, axes, fmt)
        scaled = x if scale is None else x * scale
        length = sqrt(sum_(scaled * scaled, axes, keepdims=True))
        return length if scale is None else length / scale
    dominant = _extreme(abs(x), axes, largest=order > 0)
    if math.isinf(order):
        return dominant
    # In units of the element that dominates, no power is above 1.
    unit = where(isfinite(dominant) & (dominant > 0), dominant, 1)
    return unit * power(sum_(power(abs(x) / unit, order), axes, keepdims=True), 1 / order)


def _extreme(sizes: Tracer, axes: Axes, largest: bool) -> Tracer:
    if largest:
        return max_(sizes, axes, keepdims=True, initial=None if sizes.size else 0)
    return min_(sizes, axes, keepdims=True)
