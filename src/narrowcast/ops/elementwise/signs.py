"""Reading and setting signs. NaN reads as positive, whatever its bits."""

from __future__ import annotations

import numpy as np

from narrowcast.formats import kind
from narrowcast.ir import Trait
from narrowcast.ops.core import bits_of, common_float, convert, full, require_kind, unify, widen
from narrowcast.ops.elementwise.logic import equal, where
from narrowcast.trace import Tracer, operation


@operation(np.signbit)
def signbit(x: Tracer) -> Tracer:
    if kind(x.dtype) != "f":
        return x < 0
    x = widen(x)
    bits = bits_of(x)
    return (bits < full((), 0, bits.dtype)) & equal(x, x)


@operation(np.copysign, own_derivative=True)
def copysign(x: Tracer, y: Tracer) -> Tracer:
    """`y` is not rounded first: that could lose its sign in a format without -0 or Inf."""
    magnitude = abs(convert(x, common_float(x, y)))
    return where(signbit(y), -magnitude, magnitude)


@operation(np.fabs, traits=Trait.SCALING | Trait.CONTINUOUS)
def fabs(x: Tracer) -> Tracer:
    return abs(convert(x, common_float(x)))


@operation(np.sign, own_derivative=True, traits=Trait.COMPARISON)
def sign(x: Tracer) -> Tracer:
    """-1, +0 or 1, and NaN for NaN."""
    require_kind(x.dtype, "fiu")
    value = widen(x)
    unit = convert(x > 0, value.dtype) - convert(x < 0, value.dtype)
    return convert(where(x == x, unit, value), x.dtype)


@operation(np.heaviside, own_derivative=True)
def heaviside(x: Tracer, at_zero: Tracer) -> Tracer:
    x, at_zero = unify(x, at_zero, dtype=common_float(x, at_zero))
    return where(x == 0, at_zero, where(x == x, convert(x > 0, x.dtype), x))
