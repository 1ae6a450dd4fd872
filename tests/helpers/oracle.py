"""The rules of rounding, in exact fractions. Slow, plain, and sharing no code with narrowcast.

A format is anything with the seven public fields of `Format`. Results are Python floats, which
hold every value of every format.
"""

import math
import operator
from fractions import Fraction
from functools import cache

import numpy as np

MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd")


# The value of every code.


def code_count(fmt):
    return 2 ** (fmt.signed + fmt.exponent_bits + fmt.mantissa_bits)


def has_negative_zero(fmt):
    return fmt.signed and fmt.specials in ("ieee", "fn", "finite")


def value_of(code, fmt):
    """The value that a code stands for."""
    magnitudes = 2 ** (fmt.exponent_bits + fmt.mantissa_bits)
    negative, magnitude = divmod(int(code), magnitudes)
    if negative and magnitude == 0 and not has_negative_zero(fmt):
        return math.nan
    field, fraction = divmod(magnitude, 2**fmt.mantissa_bits)
    top = magnitudes - 1
    if fmt.specials == "ieee" and field == 2**fmt.exponent_bits - 1:
        value = math.nan if fraction else math.inf
    elif magnitude == top and fmt.specials != "finite" and (fmt.specials == "fn" or not fmt.signed):
        value = math.nan
    elif fmt.specials == "p3109_extended" and magnitude == (top if fmt.signed else top - 1):
        value = math.inf
    elif field or not fmt.zero:
        value = math.ldexp(2**fmt.mantissa_bits + fraction, field - fmt.bias - fmt.mantissa_bits)
    else:
        value = math.ldexp(fraction * fmt.subnormals, 1 - fmt.bias - fmt.mantissa_bits)
    return _with_sign(value, negative, fmt)


def values(fmt):
    """The values of all codes, in the order of the codes."""
    return np.array([value_of(code, fmt) for code in range(code_count(fmt))])


@cache
def largest_code(fmt):
    """The code of the largest finite value."""
    top = 2 ** (fmt.exponent_bits + fmt.mantissa_bits) - 1
    if fmt.specials == "ieee":
        return top - 2**fmt.mantissa_bits
    return next(code for code in range(top, -1, -1) if math.isfinite(value_of(code, fmt)))


@cache
def largest(fmt):
    return value_of(largest_code(fmt), fmt)


# Rounding.


def round_exact(number, fmt, rounding="nearest_even", saturate=False):
    """A Python int, float or `Fraction`, rounded once to `fmt`."""
    nan = largest(fmt) if fmt.specials == "finite" else math.nan
    if number != number or (number < 0 and not fmt.signed):
        return nan
    negative = number < 0 or (number == 0 and math.copysign(1, number) < 0)
    lowest = 1 - fmt.bias if fmt.zero else -fmt.bias
    if number == 0 and not fmt.zero:
        return math.ldexp(1, lowest) if saturate or fmt.specials == "finite" else nan

    inward = rounding == "toward_zero" or rounding == ("up" if negative else "down")
    if isinstance(number, float) and math.isinf(number):
        magnitude, clamps = math.inf, saturate
    else:
        magnitude = _on_grid(*abs(number).as_integer_ratio(), lowest, fmt, rounding, inward)
        clamps = saturate or inward or rounding == "odd"

    if magnitude > largest(fmt):
        if clamps or fmt.specials in ("finite", "p3109_finite"):
            magnitude = largest(fmt)
        else:
            magnitude = math.nan if fmt.specials in ("fn", "fnuz") else math.inf
    elif magnitude < math.ldexp(1, lowest) and not (fmt.subnormals and fmt.zero):
        magnitude = 0.0 if fmt.zero else math.ldexp(1, lowest)
    return _with_sign(magnitude, negative, fmt)


def _on_grid(numerator, denominator, lowest, fmt, rounding, inward):
    """A non-negative fraction, rounded as if the format had subnormals and no largest value."""
    binade = numerator.bit_length() - denominator.bit_length()
    binade -= numerator << max(-binade, 0) < denominator << max(binade, 0)
    binade = max(binade, lowest) if numerator else lowest
    exponent = binade - fmt.mantissa_bits
    step = denominator << max(exponent, 0)
    steps, rest = divmod(numerator << max(-exponent, 0), step)
    code_below = (binade - lowest - (not fmt.zero)) * 2**fmt.mantissa_bits + steps

    if rest == 0 or inward:
        away = False
    elif rounding == "nearest_even":
        away = 2 * rest > step or (2 * rest == step and (code_below % 2 == 1 or not fmt.zero))
    elif rounding == "nearest_away":
        away = 2 * rest >= step
    elif rounding == "odd":
        away = code_below % 2 == 0
    else:
        assert rounding in ("up", "down"), rounding
        away = True
    try:
        return math.ldexp(steps + away, exponent)
    except OverflowError:
        return math.inf


def _with_sign(magnitude, negative, fmt):
    return -magnitude if negative and (magnitude != 0 or has_negative_zero(fmt)) else magnitude


def round_array(numbers, fmt, rounding="nearest_even", saturate=False):
    """`round_exact` of each element of an array of floats, integers, bools or `Fraction`s."""
    numbers = np.asarray(numbers)
    if numbers.dtype.kind not in "iubO":
        with np.errstate(invalid="ignore"):
            numbers = numbers.astype(np.float64)
    rounded = [round_exact(number, fmt, rounding, saturate) for number in numbers.ravel().tolist()]
    return np.array(rounded, np.float64).reshape(numbers.shape)


# Arithmetic.

_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
}


def exact(op, *operands):
    """The unrounded `add`, `subtract`, `multiply`, `divide`, `sqrt` or `fma` of Python floats.

    Zeros, Inf and NaN come back as floats, with IEEE 754's signs, and the rest as `Fraction`s.
    """
    if op == "sqrt":
        return _square_root(*operands)
    if all(map(math.isfinite, operands)) and not (op == "divide" and operands[1] == 0):
        if result := _OPERATORS[op](*map(Fraction, operands)):
            return result
    elif op == "fma" and all(map(math.isfinite, operands[:2])):
        return operands[2]
    with np.errstate(all="ignore"):  # Nothing is left to round.
        return float(_OPERATORS[op](*map(np.float64, operands)))


def _square_root(x):
    """The root, or a fraction that lies between the same multiples of 2**-1100 as it does."""
    if not 0 < x < math.inf:
        return math.nan if x < 0 else x
    scaled = int(Fraction(x) * 4**1100)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**1101)


def operate(op, fmt, *operands, saturate=False):
    """`exact` of each element of float64 arrays, rounded once to `fmt`."""
    operands = np.broadcast_arrays(*operands)
    rows = zip(*(operand.ravel().tolist() for operand in operands), strict=True)
    rounded = [round_exact(exact(op, *row), fmt, saturate=saturate) for row in rows]
    return np.array(rounded, np.float64).reshape(operands[0].shape)
