"""logaddexp and logaddexp2: the logarithm of a sum of two exponentials.

The result is `offset + log1p(expm1(larger - offset) + exp(smaller - offset))`, usually with the
larger operand as the offset. Just below zero, where two probabilities may add up to almost 1, the
offset is 0 instead, so that what cancels is two exponentials, each held in a pair of float64s.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from narrowcast.formats import FLOAT64
from narrowcast.ops.core import common_float, convert, primitive, unify
from narrowcast.ops.elementary.coefficients import LN_2, LOG2_E
from narrowcast.ops.elementary.exponentials import clamp_exponent
from narrowcast.ops.elementary.floats import (
    FloatPair,
    above,
    below,
    choose,
    exact_product,
    exact_sum,
    fma,
    like,
    nearest_integer,
    ordered_sum,
    power_of_two,
    scale,
)
from narrowcast.ops.elementary.logarithms import log_of_one_plus
from narrowcast.ops.elementary.pairs import expm1_as_pair, multiply_pairs
from narrowcast.trace import Tracer, operation

RangeReduction = Callable[[Tracer, Tracer], tuple[Tracer, FloatPair]]
"""From an exponent in two parts to `k` and `r`, where the power is 2**k exp(r)."""


@operation(np.logaddexp, own_derivative=True)
def logaddexp(x: Tracer, y: Tracer) -> Tracer:
    return _log_of_sum(x, y, _reduce_natural, 1)


@operation(np.logaddexp2, own_derivative=True)
def logaddexp2(x: Tracer, y: Tracer) -> Tracer:
    return _log_of_sum(x, y, _reduce_binary, LOG2_E[53][0])


def _log_of_sum(x: Tracer, y: Tracer, reduce: RangeReduction, to_base: float) -> Tracer:
    fmt = common_float(x, y)
    x, y = (convert(side, FLOAT64) for side in unify(x, y, dtype=fmt))
    larger, smaller = primitive("maximum", x, y), primitive("minimum", x, y)
    offset = choose(below(larger, 0) & above(larger, -1.5 * to_base), 0, larger)
    # Among all pairs of operands, about twice the format's precision can cancel.
    bits = min(max(3 * fmt.precision + 4, 55), 102)

    k, r = reduce(larger - offset, like(x, 0))
    factor, (high, low) = power_of_two(k), expm1_as_pair(r, bits)
    first, error = ordered_sum(factor - 1, factor * high)
    first_low = fma(factor, low, error)

    k, r = reduce(*exact_sum(smaller, -offset))
    high, low = expm1_as_pair(r, bits)
    second, error = ordered_sum(like(x, 1), high)
    excess = (first + scale(second, k)) + (first_low + scale(low + error, k))

    result = fma(log_of_one_plus(excess), to_base, offset)
    return convert(choose(below(abs(larger), math.inf), result, larger), fmt)


def _reduce_natural(x: Tracer, x_low: Tracer) -> tuple[Tracer, FloatPair]:
    clamped = clamp_exponent(x)
    k = nearest_integer(clamped, LOG2_E[53][0])
    step, step_low = exact_product(k, -LN_2[53][1])
    r, r_low = exact_sum(fma(k, -LN_2[53][0], clamped), step + choose(clamped > x, 0, x_low))
    return k, (r, r_low + step_low)


def _reduce_binary(x: Tracer, x_low: Tracer) -> tuple[Tracer, FloatPair]:
    clamped = clamp_exponent(x, unit=1)
    k = nearest_integer(clamped)
    return k, multiply_pairs((clamped - k, choose(clamped > x, 0, x_low)), LN_2[53])
