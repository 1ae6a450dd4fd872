"""Taking a float apart into a fraction and a power of two, and putting it back together."""

from __future__ import annotations

import numpy as np

from narrowcast.formats import FLOAT32, FLOAT64, INT32, INT64, UINT64
from narrowcast.ops.core import (
    bitcast,
    bits_of,
    common_float,
    convert,
    format_of,
    require_kind,
    widen,
)
from narrowcast.ops.elementwise.arithmetic import clip, minimum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.ops.elementwise.whole_numbers import rint
from narrowcast.trace import Indices, Tracer, operation

_FARTHEST = 4096
"""Scaling by this many binades takes every value out of every format's range."""


@operation(np.frexp, own_derivative=True)
def frexp(x: Tracer) -> tuple[Tracer, Tracer]:
    """A fraction in [0.5, 1) and an int32 exponent. Zeros, Inf and NaN have the exponent 0.

    The fraction is rounded in a format that lacks it, as e2m1fn lacks 0.75.
    """
    fmt = common_float(x)
    fraction, exponent = split(widen(convert(x, fmt)))
    return convert(fraction, fmt), convert(exponent, INT32)


@operation(np.ldexp, own_derivative=True)
def ldexp(x: Tracer, exponent: Indices) -> Tracer:
    """`x * 2**exponent`, exact and then rounded once."""
    require_kind(exponent.dtype, "iub")
    fmt = common_float(x)
    # Everything below a quarter of the smallest step rounds alike, and so does every overflow.
    lowest, highest = fmt.quantum_exponent - 2, fmt.max_exponent + 2
    finest = lowest - fmt.precision
    fits_float32 = fmt == FLOAT32 or (FLOAT32.holds(fmt) and finest >= FLOAT32.quantum_exponent)
    work = FLOAT32 if fits_float32 else FLOAT64
    fraction, own = split(convert(convert(x, fmt), work))
    total = clip(own + convert(_bounded(exponent), own.dtype), lowest, highest)
    result = scale(fraction, total)
    if fmt != work and finest < work.quantum_exponent:
        # Float64's own subnormals would be a first rounding, so count the format's steps instead.
        steps = rint(scale(fraction, minimum(total - fmt.quantum_exponent, fmt.precision)))
        result = where(total <= fmt.min_exponent, steps * 2.0**fmt.quantum_exponent, result)
        if not fmt.signed:  # A negative value is NaN, even one that would round to zero.
            result = where(fraction < 0, fraction, result)
    return convert(result, fmt)


def split(x: Tracer) -> tuple[Tracer, Tracer]:
    """`frexp` of float32 or float64. The exponent is an integer of the same width."""
    fmt = format_of(x)
    subnormal = abs(x) < fmt.smallest_normal
    bits = bits_of(where(subnormal, x * 2.0**fmt.precision, x))
    field = (bits >> fmt.mantissa_bits) & (2**fmt.exponent_bits - 1)
    binades = field - (fmt.bias - 1)
    fraction = bitcast(bits - (binades << fmt.mantissa_bits), fmt)
    exponent = where(subnormal, binades - fmt.precision, binades)
    ordinary = isfinite(x) & (x != 0)
    return where(ordinary, fraction, x), where(ordinary, exponent, 0)


def scale(fraction: Tracer, exponent: Tracer) -> Tracer:
    """The inverse of `split`. Of its two products by normal powers of two, only the last rounds."""
    fmt = format_of(fraction)
    half = exponent >> 1
    for part in (half, exponent - half):
        fraction = fraction * bitcast((part + fmt.bias) << fmt.mantissa_bits, fmt)
    return fraction


def _bounded(exponent: Tracer) -> Tracer:
    if exponent.dtype == UINT64:
        return minimum(exponent, _FARTHEST)
    signed = exponent if exponent.dtype == INT32 else convert(exponent, INT64)
    return clip(signed, -_FARTHEST, _FARTHEST)
