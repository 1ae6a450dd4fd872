"""Rounding to integers and to decimal places.

The integer is found exactly, in float32 or float64, and keeps the sign of the operand. It is then
rounded to the operand's format, which changes it only if the format does not reach it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from narrowcast.formats import BOOL, FLOAT32, FLOAT64, INT64, UINT64, kind
from narrowcast.ir import Trait
from narrowcast.ops.core import (
    common_float,
    convert,
    format_of,
    full,
    integer,
    primitive,
    unify,
    widen,
)
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.signs import copysign
from narrowcast.ops.elementwise.specials import isfinite, isinf
from narrowcast.trace import Tracer, lift, operation


@operation(np.rint, own_derivative=True, traits=Trait.WHOLE)
def rint(x: Tracer) -> Tracer:
    """The nearest integer, with ties to even."""
    return _whole(convert(x, common_float(x)), _nearest)


@operation(np.floor, own_derivative=True, traits=Trait.WHOLE)
def floor(x: Tracer) -> Tracer:
    return _whole(x, _below)


@operation(np.ceil, own_derivative=True, traits=Trait.WHOLE)
def ceil(x: Tracer) -> Tracer:
    return _whole(x, lambda value: _below(-value))


@operation(np.trunc, np.fix, own_derivative=True, traits=Trait.WHOLE)
def trunc(x: Tracer) -> Tracer:
    return _whole(x, lambda value: _below(abs(value)))


@operation(np.modf, own_derivative=True)
def modf(x: Tracer) -> tuple[Tracer, Tracer]:
    """The fractional and the integral part, both with the sign of `x`."""
    fmt = common_float(x)
    value = widen(convert(x, fmt))
    whole = trunc(value)
    fraction = copysign(where(isinf(value), 0, value - whole), value)
    return convert(fraction, fmt), convert(whole, fmt)


@operation(np.round, np.around, own_derivative=True, traits=Trait.WHOLE)
def round_(a: Tracer, decimals: int = 0) -> Tracer:
    """NumPy's formula, `rint(a * 10**decimals) / 10**decimals`, but with no overflow on the way.

    Float32 and float64 evaluate it themselves, as in NumPy. Other formats use float64.
    """
    decimals = integer(decimals, "decimals")
    if kind(a.dtype) in "iu":
        return a if decimals >= 0 else _round_integers(a, -decimals)
    if decimals == 0:
        return rint(a)
    fmt = common_float(a)
    value = convert(a, FLOAT32 if fmt == FLOAT32 else FLOAT64)
    power = float(10 ** abs(decimals)) if abs(decimals) <= 308 else math.inf
    count = rint(value * power if decimals > 0 else value / power)
    rounded = where(count == 0, count, count / power if decimals > 0 else count * power)
    return convert(where(isfinite(count), rounded, value), fmt)


def _whole(x: Tracer, magnitude_of: Callable[[Tracer], Tracer]) -> Tracer:
    if kind(x.dtype) != "f":
        return x
    value = widen(x)
    return convert(copysign(magnitude_of(value), value), x.dtype)


def _nearest(x: Tracer) -> Tracer:
    """From 2**mantissa_bits up the step is at least 1, so adding that drops the fraction."""
    threshold = 2.0 ** format_of(x).mantissa_bits
    shift = where(x < 0, full((), -threshold, x.dtype), threshold)
    return where(abs(x) < threshold, (x + shift) - shift, x)


def _below(x: Tracer) -> Tracer:
    nearest = _nearest(x)
    return where(nearest > x, nearest - 1, nearest)


def _round_integers(x: Tracer, places: int) -> Tracer:
    """The nearest multiple of 10**places, exactly, with ties to even. Overflow wraps."""
    if places >= 20:  # Half of 10**20 is beyond every integer type.
        return full(x.shape, 0, x.dtype)
    magnitude = x if kind(x.dtype) == "u" else abs(convert(x, INT64))
    magnitude, unit = unify(magnitude, lift(10**places), dtype=UINT64)
    count = primitive("divide", magnitude, unit)
    rest, half = magnitude - count * unit, unit >> 1
    goes_up = (rest > half) | ((rest == half) & convert(count & 1, BOOL))
    rounded = (count + goes_up) * unit
    return convert(where(x < 0, -rounded, rounded), x.dtype)
