"""The values next to a value, in its own format."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.formats import FLOAT64, Format, finfo
from narrowcast.ops.core import bitcast, common_float, convert, full, primitive, widen
from narrowcast.ops.elementwise.arithmetic import maximum
from narrowcast.ops.elementwise.exponents import scale, split
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite, isnan
from narrowcast.trace import Tracer, operation


@operation(np.nextafter, own_derivative=True)
def nextafter(x: Tracer, toward: Tracer) -> Tracer:
    """The value after `x` in the direction of `toward`, or `toward` if they are equal."""
    fmt = common_float(x, toward)
    x, toward = convert(x, fmt), _destination(toward, fmt)
    # The codes of magnitudes are in order. A format without subnormals skips theirs.
    code = bitcast(abs(x), fmt.storage)
    smallest = full((), 1 if fmt.subnormals else 1 << fmt.mantissa_bits, code.dtype)
    outward = (x == 0) | ((toward > x) == (x > 0))
    stepped = where(outward, maximum(code + 1, smallest), where(code > smallest, code - 1, 0))
    magnitude = bitcast(stepped, fmt)
    result = where(where(x == 0, toward, x) < 0, -magnitude, magnitude)
    return where(isnan(x), x, where(isnan(toward) | (x == toward), toward, result))


def _destination(toward: Tracer, fmt: Format) -> Tracer:
    """`toward` in `fmt`. A Python number outside the format, such as Inf, means its end."""
    if not toward.weak:
        return convert(toward, fmt)
    if not fmt.signed:
        toward = maximum(convert(toward, FLOAT64), finfo(fmt).min)
    return primitive("cast", toward, dtype=fmt, rounding="nearest_even", saturate=not fmt.has_inf)


@operation(np.spacing, own_derivative=True)
def spacing(x: Tracer) -> Tracer:
    """The step from `x` to the next value away from zero, and NaN for Inf and NaN.

    At the largest value it is Inf, or the step of that binade in a format that has no Inf.
    """
    fmt = common_float(x)
    value = widen(convert(x, fmt))
    _, exponent = split(maximum(abs(value), fmt.smallest_normal))
    step = scale(full((), 1, value.dtype), exponent - fmt.precision)
    step = where(value == 0, fmt.smallest_positive, step)
    if fmt.has_inf:
        step = where(abs(value) == fmt.max, math.inf, step)
    return convert(where(isfinite(value), where(value < 0, -step, step), math.nan), fmt)
