"""exp and log on pairs of float64s, for functions that would magnify one float64's rounding."""

from __future__ import annotations

from narrowcast.ops.elementary.coefficients import (
    ARCTANH,
    EXP,
    INVERSE_FACTORIALS,
    LN_2,
    LOG2_E,
    THIRD,
)
from narrowcast.ops.elementary.exponentials import clamp_exponent
from narrowcast.ops.elementary.floats import (
    FloatPair,
    Real,
    choose,
    exact_product,
    fma,
    like,
    nearest_integer,
    ordered_sum,
    polynomial,
    scale,
    split_exponent,
)
from narrowcast.trace import Tracer


def multiply_pairs(a: FloatPair, b: tuple[Real, Real]) -> FloatPair:
    high, error = exact_product(a[0], b[0])
    return high, fma(a[0], b[1], fma(a[1], b[0], error))


def log_as_pair(x: Tracer) -> FloatPair:
    """The logarithm of a positive finite `x`, with a relative error below 2**-63.

    For a significand m, log(m) = 2 arctanh(s) with s = (m - 1) / (m + 1). The terms after s**3 / 3
    are below 2**-12 of the sum, so one float64 holds them.
    """
    significand, k = split_exponent(x)
    f = significand - 1
    divisor, divisor_low = ordered_sum(like(x, 2), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) * reciprocal

    square, square_low = exact_product(s, s)
    cube = multiply_pairs((square, square_low), (s, 0))
    third, third_low = multiply_pairs(cube, THIRD[53])
    rest = fma(cube[0] * square, polynomial(square, ARCTANH), third_low)
    half, half_low = ordered_sum(s, third)
    half_low += fma(s_low, fma(square, square, square), s_low + rest)  # arctanh' is 1 / (1 - s**2).

    steps, steps_low = exact_product(k, LN_2[53][0])
    high, low = ordered_sum(steps, half + half)
    return ordered_sum(high, fma(half_low, 2, fma(k, LN_2[53][1], steps_low) + low))


def exp_of_pair(high: Tracer, low: Tracer) -> Tracer:
    """Within 0.7 ulp, so a result that float64 holds comes out exactly."""
    clamped = clamp_exponent(high)
    k = nearest_integer(clamped, LOG2_E[53][0])
    r = fma(k, -LN_2[53][0], clamped)
    r_low = fma(k, -LN_2[53][1], choose(clamped == high, low, like(low, 0)))
    curve = r * r * polynomial(r, EXP)
    line, line_low = ordered_sum(like(r, 1), r)
    return scale(line + (curve + fma(r_low, line + curve, line_low)), k)


def expm1_as_pair(r: FloatPair, bits: int) -> FloatPair:
    """Taylor's series for |r| <= 0.35, with a relative error of about 2**-bits.

    Only the leading terms need a pair: the others are too small for their rounding to matter.
    """
    x, x_low = r
    # No term's share of the sum is larger than its size.
    sizes = {n: 0.35 ** (n - 1) * INVERSE_FACTORIALS[n][0] for n in range(1, 24)}
    *degrees, last = (n for n, size in sizes.items() if size > 2.0**-bits)
    high, low = like(x, INVERSE_FACTORIALS[last][0]), like(x, 0)
    for degree in reversed(degrees):
        coefficient, coefficient_low = INVERSE_FACTORIALS[degree]
        if sizes[degree] < 2.0 ** (53 - bits):
            high = fma(high, x, coefficient)
        else:
            total = fma(high, x, coefficient)
            low = fma(low, x, fma(high, x, coefficient - total) + coefficient_low)
            high = total
    high, low = multiply_pairs((high, low), (x, 0))
    return high, low + fma(x_low, high, x_low)
