"""Whole quotients and remainders.

A float result is exact and then rounded once. An integer divided by zero gives 0.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from narrowcast.formats import FLOAT32, FLOAT64, Format
from narrowcast.ir import Trait
from narrowcast.ops.core import common_type, convert, primitive, unify
from narrowcast.ops.elementwise.arithmetic import at_least_int8, fma
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.signs import copysign, signbit
from narrowcast.ops.elementwise.specials import isfinite, isinf
from narrowcast.ops.elementwise.whole_numbers import floor
from narrowcast.trace import Tracer, operation


@operation(np.fmod, traits=Trait.PERIODIC)
def fmod(x: Tracer, y: Tracer) -> Tracer:
    """The remainder with the sign of `x`, as in C."""
    return primitive("remainder", *_operands(x, y))


@operation(np.remainder, own_derivative=True, traits=Trait.PERIODIC)
def remainder(x: Tracer, y: Tracer) -> Tracer:
    """The remainder with the sign of `y`, as in Python."""
    x, y = _operands(x, y)
    dtype = x.dtype
    if isinstance(dtype, Format) and not dtype.signed:
        return fmod(x, y)
    if isinstance(dtype, Format):  # A subnormal on the way to a normal result must not be flushed.
        x, y = unify(x, y, dtype=replace(dtype, subnormals=True))
    rest = fmod(x, y)
    result = where(_opposed(rest, y), rest + y, rest)
    if isinstance(dtype, Format):
        result = where(rest == 0, copysign(rest, y), result)
    return convert(result, dtype)


@operation(np.floor_divide, own_derivative=True, traits=Trait.WHOLE)
def floor_divide(x: Tracer, y: Tracer) -> Tracer:
    """The floor of the exact quotient. As in NumPy, Inf gives NaN unless the divisor is zero."""
    x, y = _operands(x, y)
    fmt = x.dtype
    if not isinstance(fmt, Format):
        return primitive("divide", x, y) - _opposed(fmod(x, y), y)

    # With p bits of precision, flooring changes how a quotient rounds only below 2**(2 * p), and
    # there a quotient is an integer or 2**-p away from one. So 3 * p bits see the right floor.
    needed = 3 * fmt.precision
    work = FLOAT32 if FLOAT32.holds(fmt) and needed <= FLOAT32.precision else FLOAT64
    a, b = unify(x, y, dtype=work)
    quotient = a / b
    vanished_from_below = (quotient == 0) & (a != 0) & signbit(quotient)
    estimate = where(vanished_from_below, -1, floor(quotient))
    result = convert(where(isinf(a) & (b != 0), math.nan, estimate), fmt)
    if needed <= work.precision:
        return result
    return where(isfinite(quotient) & (quotient != 0), _corrected(estimate, x, y, fmt), result)


@operation(np.divmod, own_derivative=True, traits=Trait.PERIODIC)
def divmod_(x: Tracer, y: Tracer) -> tuple[Tracer, Tracer]:
    return floor_divide(x, y), remainder(x, y)


def _operands(x: Tracer, y: Tracer) -> list[Tracer]:
    return unify(x, y, dtype=at_least_int8(common_type(x, y)))


def _opposed(rest: Tracer, divisor: Tracer) -> Tracer:
    """Whether the quotient that left `rest` is above the floor."""
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def _corrected(head: Tracer, x: Tracer, y: Tracer, fmt: Format) -> Tracer:
    """The floor of `x / y` in `fmt`, from `head`, the floor of the float64 quotient."""
    a, b = unify(x, y, dtype=FLOAT64)
    # Below 2**53, `head` is at most 1 too high. Above, `rest` is exact and is divided again.
    rest = fma(-head, b, a)
    tail = where(abs(head) < 2.0**53, 0, floor(rest / b))
    tail = tail - _opposed(fma(-tail, b, rest), b)
    total = head + tail
    # A floor that float64 cannot hold is no tie of a coarser format, so it rounds as `x / y` does.
    settled = total - head == tail
    if fmt.precision == FLOAT64.precision:
        settled = settled | (abs(total) >= fmt.smallest_normal)
    return where(settled, convert(total, fmt), x / y)
