"""Powers: repeated multiplication for a small whole exponent, and otherwise exp(y log(x)).

A whole exponent keeps its exact value, whatever the base's format.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32, FLOAT64, DType, Format, kind
from narrowcast.library.arithmetic import at_least_int8
from narrowcast.library.core import broadcast, common_type, convert, full, primitive, unify
from narrowcast.library.elementary.floats import (
    Pair,
    above,
    below,
    choose,
    equals,
    exact_sum,
    like,
    times_sign,
)
from narrowcast.library.elementary.pairs import exp_of_pair, log_as_pair, multiply_pairs
from narrowcast.library.logic import where
from narrowcast.trace import Operand, Tracer, implements, lift, operation

_SMALL_EXPONENT = 64


@implements(np.power)
def power(x: Any, y: Any, **options: Any) -> Tracer:
    """`x ** y`. A small whole number as the exponent is static, and becomes multiplications."""
    if isinstance(y, int | float) and abs(y) <= _SMALL_EXPONENT and y == int(y):
        return power_(x, int(y), isinstance(y, float), **options)
    if isinstance(x, Operand) and kind(x.dtype) != "f" and not isinstance(y, Operand):
        _refuse_negative_integers(np.asarray(y))
    return _power(x, y, **options)


@operation(np.float_power)
def float_power(x: Tracer, y: Tracer) -> Tracer:
    """`x ** y` in float64, whatever the operands' types."""
    return _power(convert(x, FLOAT64), y if kind(y.dtype) in "iu" else convert(y, FLOAT64))


@operation()
def power_(x: Tracer, exponent: int, is_float: bool) -> Tracer:
    number = lift(float(exponent) if is_float else exponent)
    dtype = at_least_int8(x.dtype) if exponent == 2 and not is_float else x.dtype  # As np.square.
    x = convert(x, common_type(convert(x, dtype), number))
    if not isinstance(x.dtype, Format):
        _refuse_negative_integers(np.asarray(exponent))
        return _repeated_product(x, exponent)
    fmt = x.dtype
    if exponent in (0, 1, 2):
        return _repeated_product(x, exponent)
    # Each rounding costs at most one ulp of float64, and that of 1 / x counts for each factor.
    roundings = exponent - 1 if exponent > 0 else -2 * exponent - 1
    if roundings > 3 << (FLOAT64.precision - fmt.precision):
        return _power(x, number)
    exact_in_float32 = 0 < exponent * fmt.precision <= FLOAT32.precision
    base = convert(x, fmt.wide if exact_in_float32 else FLOAT64)
    return _rounded(_repeated_product(base if exponent > 0 else 1 / base, abs(exponent)), fmt)


@operation()
def _power(x: Tracer, y: Tracer) -> Tracer:
    dtype = at_least_int8(common_type(x, y))
    if not isinstance(dtype, Format):
        return _integer_power(*unify(x, y, dtype=dtype))
    x, y = convert(convert(x, dtype), FLOAT64), _exponent(y, dtype)
    x, y = broadcast(x, y)
    if kind(y.dtype) == "f":
        exponent, whole = (y, like(y, 0)), _is_whole(y)
        odd = whole & ~_is_whole(y * 0.5)
    else:
        exponent, whole, odd = _integer_as_pair(y), y == y, (y & 1) == 1
    return _rounded(_float_power(x, exponent, whole, odd), dtype)


def _refuse_negative_integers(exponents: np.ndarray[Any, Any]) -> None:
    if exponents.dtype.kind == "i" and (exponents < 0).any():
        raise ArgumentError(
            f"expected an exponent of 0 or more for an integer base; got {exponents.min()}. "
            "Make the base or the exponent a float"
        )


def _repeated_product(x: Tracer, count: int) -> Tracer:
    if count == 0:
        return full(x.shape, 1, x.dtype)
    product = x
    for bit in f"{count:b}"[1:]:
        product = product * product * x if bit == "1" else product * product
    return product


def _integer_power(x: Tracer, y: Tracer) -> Tracer:
    """Wraps on overflow. A negative exponent, known only at run time, truncates toward zero."""
    assert not isinstance(y.dtype, Format)
    product, square = full(x.shape, 1, x.dtype), x
    for bit in range(np.iinfo(y.dtype).max.bit_length()):
        product = where((y & 1 << bit) == 0, product, product * square)
        square = square * square
    return where((y < 0) & (abs(x) != 1), 0, product)


def _exponent(y: Tracer, fmt: DType) -> Tracer:
    """The exponent as integers or as float64. Only a Python number with a fraction is rounded."""
    if kind(y.dtype) in "iu":
        return Tracer(y.node)
    exact = convert(y, FLOAT64)
    if not y.weak:
        return exact
    whole = _is_whole(exact)
    return choose(whole, exact, convert(convert(choose(whole, 1, exact), fmt), FLOAT64))


def _is_whole(y: Tracer) -> Tracer:
    """True for Inf too, which C counts as even."""
    size = abs(y)
    return above(size, 2.0**52) | primitive("equal", (size + 2.0**52) - 2.0**52, size)


def _integer_as_pair(y: Tracer) -> Pair:
    if np.dtype(y.dtype).itemsize < 8:
        return convert(y, FLOAT64), full(y.shape, 0, FLOAT64)
    low = y & 0xFFFF
    return exact_sum(convert(y - low, FLOAT64), convert(low, FLOAT64))


def _float_power(x: Tracer, exponent: Pair, whole: Tracer, odd: Tracer) -> Tracer:
    """C's `pow` in float64, within 1 ulp."""
    size, y = abs(x), exponent[0]
    high, low = log_as_pair(size)
    high = choose(below(size, math.inf), choose(equals(size, 0), -math.inf, high), size)
    result = exp_of_pair(*multiply_pairs((high, low), exponent))
    result = choose(equals(size, 1) & whole, 1, result)
    result = choose(odd, times_sign(result, x), result)
    result = choose(below(x, 0) & above(x, -math.inf) & ~whole, math.nan, result)
    result = choose(equals(y, 2), x * x, result)  # The same bits as when the 2 is static.
    return choose(equals(x, 1) | equals(y, 0), 1, result)


def _rounded(result: Tracer, fmt: Format) -> Tracer:
    if not fmt.zero:  # No power is zero here, but the wide one may have underflowed.
        result = choose(equals(result, 0), fmt.smallest_positive, result)
    return convert(result, fmt)
