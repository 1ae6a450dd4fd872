"""The operations that depend on the format, on Python floats, before their one rounding."""

import math
from fractions import Fraction

import numpy as np
import oracle


def rounded(function, fmt, *operands):
    rows = zip(*(np.asarray(operand).tolist() for operand in operands), strict=True)
    return np.array([oracle.round_exact(function(*row), fmt) for row in rows])


def _by_numpy(function, *operands):
    """For zeros, Inf and NaN, where nothing is left to round."""
    with np.errstate(all="ignore"):
        return float(function(*map(np.float64, operands)))


def _ordinary(*numbers):
    return all(math.isfinite(number) and number != 0 for number in numbers)


def floor_divide(x, y):
    return Fraction(x) // Fraction(y) if _ordinary(x, y) else _by_numpy(np.floor_divide, x, y)


def remainder(x, y):
    return (_ordinary(x, y) and Fraction(x) % Fraction(y)) or _by_numpy(np.remainder, x, y)


def fmod(x, y):
    return _by_numpy(np.fmod, x, y)


def ldexp(x, exponent):
    return Fraction(x) * Fraction(2) ** max(-5000, min(exponent, 5000)) if _ordinary(x) else x


def nextafter(x, toward, fmt):
    """A search among the codes, whose values are in order."""
    if math.isnan(x) or math.isnan(toward):
        return math.nan
    if x == toward:
        return toward
    outward = x == 0 or (toward > x) == (x > 0)
    magnitude = _above(abs(x), fmt) if outward else _below(abs(x), fmt)
    return math.copysign(magnitude, x or toward)


def spacing(x, fmt):
    if not math.isfinite(x):
        return math.nan
    above = _above(abs(x), fmt)
    if above == math.inf and not fmt.has_inf:
        step = math.ldexp(0.5, math.frexp(x)[1] - fmt.mantissa_bits)
    else:
        step = above - abs(x)
    return -step if x < 0 else step


def _first_code(fmt, condition):
    low, high = 0, oracle.largest_code(fmt) + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if condition(oracle.value_of(middle, fmt)) else (middle + 1, high)
    return low


def _above(magnitude, fmt):
    code = _first_code(fmt, lambda value: value > magnitude)
    return math.inf if code > oracle.largest_code(fmt) else oracle.value_of(code, fmt)


def _below(magnitude, fmt):
    return oracle.value_of(_first_code(fmt, lambda value: value >= magnitude) - 1, fmt)
