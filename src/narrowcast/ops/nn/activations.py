"""GELU, in both its forms. It works in float32, or float64 if it must, and rounds once."""

from __future__ import annotations

import math

from narrowcast.errors import ArgumentError
from narrowcast.ops.core import common_float, convert, format_of
from narrowcast.ops.elementary import exp, sigmoid
from narrowcast.ops.elementary.floats import (
    above,
    at_least,
    at_most,
    choose,
    exact_product,
    fma,
    polynomial,
)
from narrowcast.ops.nn.normal_tail import LIMITS, PIVOT, TAIL
from narrowcast.trace import Tracer, operation

_SATURATED = 30.0
"""Beyond this, the gate of the approximate form is 0 or 1 even in float64."""


@operation()
def gelu(x: Tracer, *, approximate: bool = False) -> Tracer:
    """`x` times the normal distribution at `x`, or with `approximate` its usual tanh form.

    Negative `x` keep their relative accuracy until the result underflows. -Inf gives -0.
    """
    if approximate not in (True, False):
        raise ArgumentError(f"approximate must be True or False; got {approximate!r}")
    fmt = common_float(x)
    return convert((_approximate if approximate else _exact)(convert(x, fmt.wide)), fmt)


def _exact(x: Tracer) -> Tracer:
    """`1 + erf` would cancel for negative `x`, so this starts from the tail's own probability."""
    positive = above(x, 0)
    size = at_most(choose(positive, x, -x), LIMITS[format_of(x).precision])
    reciprocal = 1 / (size + PIVOT)
    factor = size * reciprocal * polynomial(fma(reciprocal, -2 * PIVOT, 1), TAIL)
    # The exponential would magnify the rounding error of the square by up to half the square.
    square, error = exact_product(size, size)
    shortfall = factor * fma(error, -0.5, 1) * exp(square * -0.5)
    return choose(positive, x - shortfall, -shortfall)


def _approximate(x: Tracer) -> Tracer:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which does not cancel."""
    held = at_most(at_least(x, -_SATURATED), _SATURATED)
    slope = math.sqrt(8 / math.pi)
    gate = sigmoid(held * fma(held * held, 0.044715 * slope, slope))
    return choose(above(x, _SATURATED), x, held * gate)
