"""Activation functions. Each works in float32, or float64 if it must, and rounds once."""

from __future__ import annotations

import math

from narrowcast.errors import ArgumentError
from narrowcast.ir import Trait
from narrowcast.ops.core import common_float, convert, format_of, widen
from narrowcast.ops.elementary import exp, expm1, log1p, sigmoid
from narrowcast.ops.elementary.floats import (
    above,
    at_least,
    at_most,
    choose,
    exact_product,
    fma,
    polynomial,
)
from narrowcast.ops.elementwise.arithmetic import clip
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isinf
from narrowcast.ops.nn.normal_tail import LIMITS, PIVOT, TAIL
from narrowcast.trace import Tracer, operation

_SATURATED = 30.0
"""Beyond this, the gate of GELU's approximate form is 0 or 1 even in float64."""


@operation(traits=Trait.CONTINUOUS)
def gelu(x: Tracer, *, approximate: bool = False) -> Tracer:
    """`x` times the normal distribution at `x`, or with `approximate` its usual tanh form.

    Negative `x` keep their relative accuracy until the result underflows. -Inf gives -0.
    """
    if approximate not in (True, False):
        raise ArgumentError(f"approximate must be True or False; got {approximate!r}")
    fmt = common_float(x)
    return convert((_approximate_gelu if approximate else _exact_gelu)(convert(x, fmt.wide)), fmt)


def _exact_gelu(x: Tracer) -> Tracer:
    """`1 + erf` would cancel for negative `x`, so this starts from the tail's own probability."""
    positive = above(x, 0)
    size = at_most(choose(positive, x, -x), LIMITS[format_of(x).precision])
    reciprocal = 1 / (size + PIVOT)
    factor = size * reciprocal * polynomial(fma(reciprocal, -2 * PIVOT, 1), TAIL)
    # The exponential would magnify the rounding error of the square by up to half the square.
    square, error = exact_product(size, size)
    shortfall = factor * fma(error, -0.5, 1) * exp(square * -0.5)
    return choose(positive, x - shortfall, -shortfall)


def _approximate_gelu(x: Tracer) -> Tracer:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which does not cancel."""
    held = at_most(at_least(x, -_SATURATED), _SATURATED)
    slope = math.sqrt(8 / math.pi)
    gate = sigmoid(held * fma(held * held, 0.044715 * slope, slope))
    return choose(above(x, _SATURATED), x, held * gate)


def leaky_relu(x: Tracer, slope: float) -> Tracer:
    return where(x < 0, convert(widen(x) * slope, x.dtype), x)


def elu(x: Tracer, depth: float) -> Tracer:
    """`x`, or below zero a curve that falls towards `-depth`."""
    return convert(_exponential_linear(widen(x), depth), x.dtype)


def scaled_elu(x: Tracer, depth: float, scale: float) -> Tracer:
    return convert(scale * _exponential_linear(widen(x), depth), x.dtype)


def _exponential_linear(x: Tracer, depth: float) -> Tracer:
    # An overflow in the branch that is not taken would still put NaN in the gradient.
    return where(x < 0, depth * expm1(where(x < 0, x, 0)), x)


def hard_sigmoid(x: Tracer, slope: float, offset: float) -> Tracer:
    return convert(clip(widen(x) * slope + offset, 0, 1), x.dtype)


def softplus(x: Tracer) -> Tracer:
    """Written with `where`, since the slopes of `maximum` and `abs` at 0 do not add up to 1/2."""
    wide = widen(x)
    rectified, distance = where(wide > 0, wide, 0), where(wide > 0, wide, -wide)
    return convert(rectified + log1p(exp(-distance)), x.dtype)


def softsign(x: Tracer) -> Tracer:
    wide = widen(x)
    return convert(where(isinf(wide), clip(wide, -1, 1), wide / (1 + abs(wide))), x.dtype)


def shrink(x: Tracer, threshold: float, amount: float) -> Tracer:
    """Zero within `threshold` of zero, and elsewhere `x` moved towards zero by `amount`."""
    wide = widen(x)
    shrunk = where(x < -threshold, wide + amount, where(x > threshold, wide - amount, 0))
    return convert(shrunk, x.dtype)
