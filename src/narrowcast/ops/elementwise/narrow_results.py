"""Arithmetic whose result is stored in a format that does not hold its operands.

In `x += y` with `y` wider than `x`, rounding to the format of `y` first can make a tie of a value
that is none. So the sign of that rounding's error is kept, and breaks the tie.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from narrowcast.formats import FLOAT32, FLOAT64, Format
from narrowcast.ops.core import (
    bits_of,
    broadcast,
    convert,
    exact_format,
    exactly,
    is_integer_array,
    unify,
)
from narrowcast.ops.elementary.floats import FloatPair, exact_product, exact_sum, integer_as_pair
from narrowcast.ops.elementwise.arithmetic import fma, sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.trace import Operation, Tracer, lift
from narrowcast.trace.operand import implementation
from narrowcast.trace.operation import traits_of

_SPARE_BITS = 2
"""A tie ends in this many zero bits of the working format, so it can move without passing one."""


def rounded_once(
    operands: Sequence[Tracer], ufunc: np.ufunc, common: Format, fmt: Format
) -> Tracer:
    """`ufunc` of integer arrays and values of `common`, exact and then rounded to `fmt`."""
    # The error of a sum never underflows. That of a product needs the range of float64.
    is_sum, held = ufunc in (np.add, np.subtract), exact_format(common, *operands)
    is_short = FLOAT32.holds(held) and FLOAT32.holds(fmt) and _has_room(FLOAT32, fmt)
    work = FLOAT32 if is_short and is_sum else FLOAT64
    values = broadcast(*(x if is_integer_array(x) else convert(x, common) for x in operands))
    if is_sum and any(is_integer_array(x) and x.itemsize == 8 for x in values):
        result, error = _sum_with_long_integer(ufunc, *values)
    else:
        result, error = _with_error(ufunc, *(exactly(x, work) for x in values))
    if not _has_room(work, fmt):
        return convert(result, fmt)
    may_be_tie = bits_of(result) & (2**_SPARE_BITS - 1) == 0
    step, outward = 2.0**-work.mantissa_bits, where(result < 0, -error, error)
    nudged = where(
        outward > 0, result * (1 + step), where(outward < 0, result * (1 - step), result)
    )
    return convert(where(may_be_tie, nudged, result), fmt)


ROUNDED_ONCE = {
    ufunc: Operation(rounded_once, name=ufunc.__name__, traits=traits_of(implementation(ufunc)))
    for ufunc in (np.add, np.subtract, np.multiply, np.square, np.divide, np.reciprocal, np.sqrt)
}


def _has_room(work: Format, fmt: Format) -> bool:
    return fmt.precision + 1 + _SPARE_BITS <= work.precision


def _with_error(ufunc: np.ufunc, x: Tracer, y: Tracer | None = None) -> FloatPair:
    """The rounded result, and a value with the sign of what it lacks."""
    if ufunc is np.sqrt:
        root = sqrt(x)
        return root, fma(-root, root, x)
    if y is None:
        x, y = (x, x) if ufunc is np.square else unify(lift(1), x)
    if ufunc in (np.multiply, np.square):
        return exact_product(x, y)
    if ufunc in (np.divide, np.reciprocal):
        quotient = x / y
        rest = fma(-quotient, y, x)
        return quotient, where(y < 0, -rest, rest)
    return exact_sum(x, y if ufunc is np.add else -y)


def _sum_with_long_integer(ufunc: np.ufunc, x: Tracer, y: Tracer) -> FloatPair:
    """The float may cancel all of the integer that float64 holds, so the rest has to count too."""
    if is_integer_array(x):
        (x, low), y = integer_as_pair(x), convert(y, FLOAT64)
    else:
        x, (y, low) = convert(x, FLOAT64), integer_as_pair(y)
        low = low if ufunc is np.add else -low
    rough, error = _with_error(ufunc, x, y)
    rest, last = exact_sum(error, low)
    result, lacking = exact_sum(rough, rest)
    is_long = (low != 0) & isfinite(rough)
    return where(is_long, result, rough), where(is_long, lacking + last, error)
