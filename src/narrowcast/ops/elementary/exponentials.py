"""Exponentials and the sigmoid. Each writes its argument as k log(2) + r, with r near zero."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from narrowcast.formats import FLOAT32, Format
from narrowcast.ir import Trait
from narrowcast.ops.core import common_float, format_of
from narrowcast.ops.elementary.coefficients import EXP, LN_2, LOG2_E
from narrowcast.ops.elementary.evaluation import SINGLE, evaluate
from narrowcast.ops.elementary.floats import (
    at_least,
    at_most,
    below,
    choose,
    fma,
    like,
    nearest_integer,
    polynomial,
    power_of_two,
    scale_for,
)
from narrowcast.trace import Tracer, operation


@operation(
    np.exp, own_derivative=True, traits=Trait.EXPONENTIAL | Trait.ABSORBS_MASKS | Trait.CONTINUOUS
)
def exp(x: Tracer) -> Tracer:
    return evaluate(partial(_exp, result=common_float(x)), x, SINGLE)


@operation(np.exp2, own_derivative=True, traits=Trait.EXPONENTIAL | Trait.CONTINUOUS)
def exp2(x: Tracer) -> Tracer:
    return evaluate(partial(_exp2, result=common_float(x)), x, SINGLE)


@operation(np.expm1, own_derivative=True, traits=Trait.CONTINUOUS)
def expm1(x: Tracer) -> Tracer:
    return evaluate(_expm1, x)


@operation(own_derivative=True, traits=Trait.ABSORBS_MASKS | Trait.CONTINUOUS)
def sigmoid(x: Tracer) -> Tracer:
    """`1 / (1 + exp(-x))`, with no overflow on the way."""
    return evaluate(partial(_sigmoid, result=common_float(x)), x, [FLOAT32])


def clamp_exponent(x: Tracer, unit: float = math.log(2)) -> Tracer:
    """`x`, held where `2**(x / unit)` has safely overflowed or underflowed."""
    fmt = format_of(x)
    return at_most(at_least(x, (fmt.quantum_exponent - 2) * unit), (fmt.max_exponent + 3) * unit)


def reduce_by_ln_2(x: Tracer) -> tuple[Tracer, Tracer]:
    """`k` and `r`. The first step is exact, so `r` is rounded once."""
    precision = format_of(x).precision
    high, low = LN_2[precision]
    k = nearest_integer(x, LOG2_E[precision][0])
    return k, fma(k, -low, fma(k, -high, x))


def exp_near_zero(r: Tracer) -> Tracer:
    """Within 1 ulp, and exactly 1 at 0."""
    return fma(fma(polynomial(r, EXP), r, 1), r, 1)


def _exp(x: Tracer, result: Format) -> Tracer:
    k, r = reduce_by_ln_2(clamp_exponent(x))
    return scale_for(result, exp_near_zero(r), k)


def _exp2(x: Tracer, result: Format) -> Tracer:
    x = clamp_exponent(x, unit=1)
    k = nearest_integer(x)
    return scale_for(result, exp_near_zero((x - k) * LN_2[format_of(x).precision][0]), k)


def _expm1(x: Tracer) -> Tracer:
    k, r = reduce_by_ln_2(at_most(at_least(x, -40), 710))
    half = power_of_two(k - 1)  # 2**k itself can overflow before the result does.
    halved = fma(half, fma(r * r, polynomial(r, EXP), r), half - 0.5)
    return choose(below(abs(x), 2.0**-54), x, halved + halved)


def _sigmoid(x: Tracer, result: Format) -> Tracer:
    """`e / (1 + e)` or `1 / (1 + e)`, where e = exp(-|x|).

    Rounding `1 + e` would cost up to 1 ulp, so the quotient is corrected by its residual.
    """
    k, r = reduce_by_ln_2(clamp_exponent(-abs(x)))
    significand = exp_near_zero(r)
    e = significand * power_of_two(at_least(k, -60))  # Anything smaller vanishes beside 1.
    negative = below(x, 0)
    numerator = choose(negative, significand, like(x, 1))
    reciprocal = 1 / (1 + e)
    quotient = numerator * reciprocal
    quotient = fma(fma(-quotient, e, numerator - quotient), reciprocal, quotient)
    return scale_for(result, quotient, choose(negative, k, like(x, 0)))
