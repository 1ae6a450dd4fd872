"""Logarithms. Each writes its argument as 2**k (1 + f), with 1 + f from sqrt(1/2) to sqrt(2)."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from narrowcast.ir import Trait
from narrowcast.ops.core import format_of
from narrowcast.ops.elementary.coefficients import LN_2, LOG, LOG2_E, LOG10_2, LOG10_E
from narrowcast.ops.elementary.evaluation import SINGLE, evaluate
from narrowcast.ops.elementary.floats import (
    FloatPair,
    above,
    below,
    choose,
    equals,
    exact_product,
    fma,
    like,
    polynomial,
    split_exponent,
)
from narrowcast.trace import Tracer, operation


@operation(np.log, own_derivative=True, traits=Trait.CONTINUOUS)
def log(x: Tracer) -> Tracer:
    return evaluate(_log, x, SINGLE)


@operation(np.log2, own_derivative=True, traits=Trait.CONTINUOUS)
def log2(x: Tracer) -> Tracer:
    return evaluate(_log2, x, SINGLE)


@operation(np.log10, own_derivative=True, traits=Trait.CONTINUOUS)
def log10(x: Tracer) -> Tracer:
    return evaluate(_log10, x, SINGLE)


@operation(np.log1p, own_derivative=True, traits=Trait.CONTINUOUS)
def log1p(x: Tracer) -> Tracer:
    return evaluate(log_of_one_plus, x, SINGLE)


def log_of_one_plus(x: Tracer) -> Tracer:
    total = 1 + x
    significand, k = split_exponent(total)
    f = significand - 1
    lost = (x - (total - 1)) / total
    logarithm = _plus_ln_2(k, f + fma(f * f, polynomial(f, LOG), lost))
    return choose(equals(x, 0), x, _with_special_values(total, logarithm))


def _log(x: Tracer) -> Tracer:
    significand, k = split_exponent(x)
    f = significand - 1
    return _with_special_values(x, _plus_ln_2(k, fma(f * f, polynomial(f, LOG), f)))


def _log2(x: Tracer) -> Tracer:
    significand, k = split_exponent(x)
    high, low = _log_near_one(significand, LOG2_E)
    return _with_special_values(x, k + (high + low))


def _log10(x: Tracer) -> Tracer:
    """The small terms are added first, which makes the result exact at the powers of ten."""
    significand, k = split_exponent(x)
    high, low = _log_near_one(significand, LOG10_E)
    step_high, step_low = LOG10_2[format_of(x).precision]
    return _with_special_values(x, fma(k, step_high, high + fma(k, step_low, low)))


def _log_near_one(significand: Tracer, factor: Mapping[int, tuple[float, float]]) -> FloatPair:
    """`factor * log(significand)`, in two parts."""
    factor_high, factor_low = factor[format_of(significand).precision]
    f = significand - 1
    high, error = exact_product(f, factor_high)
    return high, fma(f * f * polynomial(f, LOG), factor_high, fma(f, factor_low, error))


def _plus_ln_2(k: Tracer, value: Tracer) -> Tracer:
    high, low = LN_2[format_of(k).precision]
    return fma(k, high, fma(k, low, value))


def _with_special_values(x: Tracer, logarithm: Tracer) -> Tracer:
    not_positive = choose(equals(x, 0), -math.inf, like(x, math.nan))
    return choose(above(x, 0), choose(below(x, math.inf), logarithm, x), not_positive)
