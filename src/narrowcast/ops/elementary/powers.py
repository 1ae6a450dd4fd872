"""Powers: repeated multiplication for a small whole exponent, and otherwise exp(y log(x)).

A whole exponent keeps its exact value, whatever the base's format. A static exponent gives the same
bits as a traced one, which computes both ways and chooses.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import BFLOAT16, BOOL, FLOAT32, FLOAT64, DType, Format, kind
from narrowcast.formats.dtypes import integer_limits
from narrowcast.ir import Trait
from narrowcast.ops.core import (
    bits_of,
    broadcast,
    common_type,
    convert,
    format_of,
    full,
    primitive,
    required,
    unify,
)
from narrowcast.ops.elementary.floats import (
    FloatPair,
    above,
    below,
    choose,
    equals,
    integer_as_pair,
    like,
    rounder,
    sqrt,
    times_sign,
)
from narrowcast.ops.elementary.pairs import exp_of_pair, log_as_pair, multiply_pairs
from narrowcast.ops.elementwise.arithmetic import at_least_int8
from narrowcast.ops.elementwise.logic import where
from narrowcast.support.float_mode import in_default_mode, is_default_mode
from narrowcast.trace import Operand, Operation, Tracer, implements, lift, operation

_SMALL_EXPONENT = 64
_NEGATIVE_EXPONENT = (
    "expected an exponent of 0 or more for an integer base; got {}. "
    "Make the base a float, as in 10.0 ** n"
)


@implements(np.power)
def power(x: Any, y: Any, **options: Any) -> Tracer:
    """`x ** y`. As the exponent, a small whole number or 0.5 is static, and takes a shortcut."""
    if isinstance(x, Operand) and kind(x.dtype) != "f" and not isinstance(y, Operand):
        _refuse_negative_integers(np.asarray(y))
    is_small = isinstance(y, int | float) and not isinstance(y, bool) and abs(y) <= _SMALL_EXPONENT
    if is_small and y == 0 and not is_default_mode():  # It may be a subnormal.
        return in_default_mode(power)(x, y, **options)
    if is_small and (y == int(y) or y == 0.5):
        return static_power(x, y, isinstance(y, float), **options)
    return traced_power(x, y, **options)


@operation(np.float_power)
def float_power(x: Tracer, y: Tracer) -> Tracer:
    """`x ** y` in float64, whatever the operands' types."""
    return traced_power(convert(x, FLOAT64), y if kind(y.dtype) in "iu" else convert(y, FLOAT64))


@partial(Operation, name="power", own_derivative=True, traits=Trait.POWER | Trait.CONTINUOUS)
def static_power(x: Tracer, exponent: float, is_float: bool) -> Tracer:
    """`is_float` tells 2.0 from 2, which are one key to the cache of traced operations."""
    number = lift(float(exponent) if is_float else exponent)
    x = convert(x, common_type(x, number))
    fmt, count = x.dtype, int(exponent)
    if not isinstance(fmt, Format) or exponent in (0, 1, 2):
        return _repeated_product(x, count)
    if exponent == 0.5:
        # Above float32's precision, a traced 0.5 could give other bits than sqrt does.
        as_root = fmt.precision <= FLOAT32.precision and fmt.smallest_positive <= 0.5 <= fmt.max
        return _half_power(x) if as_root else traced_power(x, number)
    if count not in _multiplied_exponents(fmt):
        return traced_power(x, number)
    # Among float32's subnormals the product is inexact, but too fine to sway bf16's rounding.
    fits_float32 = BFLOAT16.holds(fmt) and 0 < count * fmt.precision <= FLOAT32.precision
    base = convert(x, FLOAT32 if fits_float32 else FLOAT64)
    return _rounded(_repeated_product(base if count > 0 else 1 / base, abs(count)), fmt)


@partial(Operation, name="power", own_derivative=True, traits=Trait.POWER | Trait.CONTINUOUS)
def traced_power(x: Tracer, y: Tracer) -> Tracer:
    dtype = at_least_int8(common_type(x, y))
    if not isinstance(dtype, Format):
        return _integer_power(*unify(x, y, dtype=dtype))
    x, y = broadcast(convert(x, dtype), exponent_value(y, dtype))
    if kind(y.dtype) == "f":
        exponent, whole = (y, like(y, 0)), _is_whole(y)
        odd = whole & ~_is_whole(y * 0.5)
    else:
        exponent, whole, odd = integer_as_pair(y), full(y.shape, True, BOOL), (y & 1) == 1
    base, count, counts = convert(x, FLOAT64), exponent[0], _multiplied_exponents(dtype)
    result = choose(
        whole & above(count, counts.start - 1) & below(count, counts.stop),
        _traced_repeated_product(base, count, max(counts)),
        _float_power(base, exponent, whole, odd),
    )
    return choose(equals(count, 2), x * x, _rounded(result, dtype))


def _multiplied_exponents(fmt: Format) -> range:
    """The whole exponents for which multiplying in float64 loses at most 3 ulp of `fmt`.

    Each rounding costs at most one ulp of float64, and that of 1 / x counts for each factor.
    """
    roundings = 3 << (FLOAT64.precision - fmt.precision)
    lowest, highest = -((roundings + 1) // 2), roundings + 1
    return range(max(lowest, -_SMALL_EXPONENT), min(highest, _SMALL_EXPONENT) + 1)


def _refuse_negative_integers(exponents: np.ndarray[Any, Any]) -> None:
    if exponents.dtype.kind == "i" and (exponents < 0).any():
        raise ArgumentError(_NEGATIVE_EXPONENT.format(exponents.min()))


def not_negative(exponent: Tracer) -> Tracer:
    """The exponent of an integer, checked when the program runs."""
    if kind(exponent.dtype) != "i":
        return exponent
    message = _NEGATIVE_EXPONENT.format("a negative one")
    return required(exponent, exponent >= 0, ArgumentError, message)


def _repeated_product(x: Tracer, count: int) -> Tracer:
    if count == 0:
        return full(x.shape, 1, x.dtype)
    product = x
    for bit in f"{count:b}"[1:]:
        product = product * product * x if bit == "1" else product * product
    return product


def _traced_repeated_product(x: Tracer, count: Tracer, most: int) -> Tracer:
    """The roundings of a static exponent, for a whole float64 `count` of at most `most` in size."""
    base, bits = choose(below(count, 0), 1 / x, x), bits_of(abs(count) + rounder(FLOAT64))
    product = like(x, 1)
    for bit in reversed(range(most.bit_length())):
        square = product * product
        product = choose((bits & 1 << bit) == 0, square, square * base)
    return product


def _half_power(x: Tracer) -> Tracer:
    """The square root, but for -0 and -Inf, which `pow` takes to +0 and +Inf."""
    root = abs(sqrt(x))
    return where(x == -math.inf, abs(x), root) if format_of(x).has_inf else root


def _integer_power(x: Tracer, y: Tracer) -> Tracer:
    """Wraps on overflow. A negative exponent truncates toward zero, as ONNX needs."""
    assert not isinstance(y.dtype, Format)
    product, square = full(x.shape, 1, x.dtype), x
    for bit in range(integer_limits(y.dtype)[1].bit_length()):
        product = where((y & 1 << bit) == 0, product, product * square)
        square = square * square
    return where((y < 0) & (abs(x) != 1), 0, product)


def exponent_value(y: Tracer, fmt: DType) -> Tracer:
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


def _float_power(x: Tracer, exponent: FloatPair, whole: Tracer, odd: Tracer) -> Tracer:
    """C's `pow` in float64, within 1 ulp."""
    size, y = abs(x), exponent[0]
    high, low = log_as_pair(size)
    high = choose(below(size, math.inf), choose(equals(size, 0), -math.inf, high), size)
    result = exp_of_pair(*multiply_pairs((high, low), exponent))
    result = choose(equals(size, 1) & whole, 1, result)
    result = choose(odd, times_sign(result, x), result)
    result = choose(below(x, 0) & above(x, -math.inf) & ~whole, math.nan, result)
    return choose(equals(x, 1) | equals(y, 0), 1, result)


def _rounded(result: Tracer, fmt: Format) -> Tracer:
    if not fmt.zero:  # No power is zero here, but the wide one may have underflowed.
        result = choose(equals(result, 0), fmt.smallest_positive, result)
    return convert(result, fmt)
