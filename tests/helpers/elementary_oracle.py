"""The elementary functions by MPFR, and the distance of a result from them."""

import math
from functools import cache, partial

import gmpy2
import numpy as np
import oracle
from gmpy2 import mpq

from narrowcast.ops import elementary

# Past these exponents, a result is held at the largest value or becomes zero, and is inexact.
MPFR = gmpy2.context(precision=128, round=gmpy2.RoundToZero, emin=-1200, emax=1100)
ROOMY = gmpy2.context(precision=400)
_TINY, _OUTWARD = mpq(1, 2**1200), 1 + mpq(1, 2**140)

UNARY = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf", "rsqrt", "sigmoid"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
]
BINARY = ["power", "arctan2", "hypot", "logaddexp", "logaddexp2"]


def subject(name):
    """The function under test, by NumPy's dispatch if NumPy has it."""
    return getattr(np, name, None) or getattr(elementary, name)


@cache
def by_mpfr(name, context=MPFR):
    """The function, rounded as `context` says."""

    def log_of_sum(power, logarithm_of_base, x, y):
        if x != x or y != y:
            return gmpy2.nan()
        larger, smaller = max(x, y), min(x, y)
        if gmpy2.is_infinite(larger):
            return larger
        excess = ROOMY.log1p(power(ROOMY.sub(smaller, larger)))
        return context.add(larger, ROOMY.div(excess, logarithm_of_base))

    composed = {
        "rsqrt": lambda x: context.rec_sqrt(x) if x else context.div(1, x),  # For the sign of 0.
        "sigmoid": lambda x: context.div(1, ROOMY.add(1, ROOMY.exp(ROOMY.minus(x)))),
        "power": context.pow,
        "logaddexp": partial(log_of_sum, ROOMY.exp, 1),
        "logaddexp2": partial(log_of_sum, ROOMY.exp2, ROOMY.const_log2()),
    }
    return composed.get(name) or getattr(context, name.replace("arc", "a"))


def exact(name, *operands):
    """A number on the same side as the true result of every float and midpoint of any format."""
    result = by_mpfr(name)(*map(_operand, operands))
    if not gmpy2.is_finite(result) or (result == 0 and not result.rc):
        return float(result)
    if result == 0:
        return -_TINY if gmpy2.is_signed(result) else _TINY
    return mpq(result) * _OUTWARD if result.rc else mpq(result)


def _operand(number):
    """Exactly, whether it is a float or a 64-bit integer."""
    return gmpy2.mpfr(number, 64)


def correctly_rounded(name, fmt, *operands):
    rows = zip(*(operand.tolist() for operand in operands), strict=True)
    if fmt.dtype is not None and fmt.specials == "ieee":  # MPFR can round to these, and faster.
        lowest, highest = 2 - fmt.bias - fmt.mantissa_bits, 2**fmt.exponent_bits - 1 - fmt.bias
        context = gmpy2.context(
            precision=fmt.mantissa_bits + 1, emin=lowest, emax=highest, subnormalize=True
        )
        function = by_mpfr(name, context)
        return np.array([float(function(*map(_operand, row))) for row in rows])
    return np.array([oracle.round_exact(exact(name, *row), fmt) for row in rows])


def ulp_errors(name, fmt, results, *operands):
    """How far each result is from the truth. A wrong special value or sign of zero is Inf away."""
    rows = zip(*(array.tolist() for array in (results, *operands)), strict=True)
    return np.array([_ulp_error(result, exact(name, *row), fmt) for result, *row in rows])


def _ulp_error(result, truth, fmt):
    rounded = oracle.round_exact(truth, fmt)
    special = isinstance(truth, float) or not (math.isfinite(result) and math.isfinite(rounded))
    if special or result == rounded == 0:
        return 0.0 if repr(result) == repr(rounded) else math.inf
    if abs(truth) > oracle.largest(fmt) or (truth < 0 and not fmt.signed):
        truth = mpq(rounded)
    binade = max(math.frexp(float(truth))[1] - 1 if float(truth) else -1074, fmt.zero - fmt.bias)
    error = abs(mpq(result) - truth) / mpq(2) ** (binade - fmt.mantissa_bits)
    return float(min(error, 2**100))
