"""The hyperbolic functions and their inverses, from exp and log1p. Odd ones work on |x|."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.ir import Trait
from narrowcast.ops.elementary.coefficients import SINH, TANH
from narrowcast.ops.elementary.evaluation import SINGLE, evaluate
from narrowcast.ops.elementary.exponentials import exp_near_zero, reduce_by_ln_2
from narrowcast.ops.elementary.floats import (
    above,
    at_most,
    below,
    choose,
    fma,
    odd_polynomial,
    power_of_two,
    scale,
    sqrt,
    times_sign,
)
from narrowcast.ops.elementary.logarithms import log_of_one_plus
from narrowcast.trace import Tracer, operation

_HUGE = 2.0**60
"""Past this, arcsinh and arccosh are log(x) + log(2), and 1 + x is x."""


@operation(np.sinh, own_derivative=True)
def sinh(x: Tracer) -> Tracer:
    return evaluate(_sinh, x)


@operation(np.cosh, own_derivative=True)
def cosh(x: Tracer) -> Tracer:
    return evaluate(_cosh, x)


@operation(np.tanh, own_derivative=True, traits=Trait.CONTINUOUS)
def tanh(x: Tracer) -> Tracer:
    return evaluate(_tanh, x, SINGLE)


@operation(np.arcsinh, own_derivative=True)
def arcsinh(x: Tracer) -> Tracer:
    return evaluate(_arcsinh, x)


@operation(np.arccosh, own_derivative=True)
def arccosh(x: Tracer) -> Tracer:
    return evaluate(_arccosh, x)


@operation(np.arctanh, own_derivative=True)
def arctanh(x: Tracer) -> Tracer:
    return evaluate(_arctanh, x)


def _half_exp(size: Tracer) -> Tracer:
    """`exp(size) / 2`, which is finite a little further than exp is."""
    k, r = reduce_by_ln_2(at_most(size, 711))
    return scale(exp_near_zero(r), k - 1)


def _sinh(x: Tracer) -> Tracer:
    size = abs(x)
    half = _half_exp(size)
    return times_sign(choose(below(size, 1), odd_polynomial(size, SINH), half - 0.25 / half), x)


def _cosh(x: Tracer) -> Tracer:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _tanh(x: Tracer) -> Tracer:
    size = at_most(abs(x), 20)  # From here, tanh rounds to 1 even in float64.
    k, r = reduce_by_ln_2(size + size)
    large = 1 - 2 / fma(exp_near_zero(r), power_of_two(k), 1)
    return times_sign(choose(below(size, 0.625), odd_polynomial(size, TANH), large), x)


def _arcsinh(x: Tracer) -> Tracer:
    size = abs(x)
    excess = fma(size, size / (1 + sqrt(fma(size, size, 1))), size)
    return times_sign(_log_of_doubled(size, excess), x)


def _arccosh(x: Tracer) -> Tracer:
    step = x - 1
    excess = step + sqrt(fma(step, step, step + step))
    return choose(below(x, 1), math.nan, _log_of_doubled(x, excess))


def _log_of_doubled(x: Tracer, excess: Tracer) -> Tracer:
    """`log(1 + excess)`, where that sum tends to `2 * x` but overflows if `x` is huge."""
    huge = above(x, _HUGE)
    logarithm = log_of_one_plus(choose(huge, x, excess))
    return choose(huge, logarithm + math.log(2), logarithm)


def _arctanh(x: Tracer) -> Tracer:
    size = abs(x)
    return times_sign(0.5 * log_of_one_plus((size + size) / (1 - size)), x)
