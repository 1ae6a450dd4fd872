"""The derivatives of elementwise operations, as one table.

Each operand has a function `(g, *operands)` that multiplies `g` by the partial derivative, or None
if that is zero everywhere. An elementwise Jacobian is diagonal, so the same function serves forward
and reverse mode. It gets the operation's rounded operands in a wide format, and never its rounded
result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from narrowcast.ops import elementary as f
from narrowcast.ops import gradients
from narrowcast.ops.elementary import powers
from narrowcast.ops.elementwise import division, exponents, neighbours, signs, whole_numbers
from narrowcast.ops.elementwise.arithmetic import sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.numpy import python_numbers
from narrowcast.trace import Operation, Tracer

Partial = Callable[..., Tracer] | None
Partials = Sequence[Sequence[Partial]]
"""For each result, a partial for each operand."""


def _same(g: Tracer, *_: Tracer) -> Tracer:
    return g


def _negated(g: Tracer, *_: Tracer) -> Tracer:
    return -g


def _share(g: Tracer, loses: Tracer, ties: Tracer) -> Tracer:
    """The derivative of a minimum or a maximum. A tie splits it evenly."""
    return where(loses, 0, where(ties, g * 0.5, g))


def _quotient_of(remainder: Callable[[Tracer, Tracer], Tracer]) -> Partial:
    return lambda g, x, y: -g * whole_numbers.rint((x - remainder(x, y)) / y)


PRIMITIVES: dict[str, Sequence[Partial]] = {
    "add": (_same, _same),
    "subtract": (_same, _negated),
    "multiply": (lambda g, x, y: g * y, lambda g, x, y: g * x),
    "divide": (lambda g, x, y: g / y, lambda g, x, y: -(g / y) * (x / y)),
    "remainder": (_same, _quotient_of(division.fmod)),
    "fma": (lambda g, x, y, z: g * y, lambda g, x, y, z: g * x, _same),
    "sqrt": (lambda g, x: g / (2 * sqrt(x)),),
    "negate": (_negated,),
    "absolute": (lambda g, x: where(x < 0, -g, g),),
    "minimum": (lambda g, x, y: _share(g, x > y, x == y), lambda g, x, y: _share(g, y > x, x == y)),
    "maximum": (lambda g, x, y: _share(g, x < y, x == y), lambda g, x, y: _share(g, y < x, x == y)),
    "select": (None, lambda g, c, x, y: where(c, g, 0), lambda g, c, x, y: where(c, 0, g)),
    "cast": (_same, None),  # Rounding has derivative 1.
}


def _sigmoid_slope(x: Tracer) -> Tracer:
    """s (1 - s), in a form that keeps its precision in the tails."""
    small = f.exp(-abs(x))
    return small / ((1 + small) * (1 + small))


def _static_power(g: Tracer, x: Tracer, exponent: float, is_float: bool) -> Tracer:
    return g * exponent * x ** (exponent - 1) if exponent else g * 0


def _power_by_base(g: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return g * y * x ** where(y == 0, 0, y - 1)


def _power_by_exponent(g: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return g * x**y * f.log(where(x == 0, 1, x))


def _over_hypot(x: Tracer, y: Tracer) -> Tracer:
    length = f.hypot(x, y)
    return x / where(length == 0, 1, length)


def _log_sum(scale: float) -> Sequence[Partial]:
    def weight(x: Tracer, y: Tracer) -> Tracer:
        both_infinite = (x == y) & (abs(x) == math.inf)
        return f.sigmoid(where(both_infinite, 0, x - y) * scale)

    return lambda g, x, y: g * weight(x, y), lambda g, x, y: g * weight(y, x)


_LOG_2, _LOG_10 = math.log(2), math.log(10)
_FLOOR_REMAINDER = (_same, _quotient_of(division.remainder))

# The bodies of these operations work on bits or by rounding, which says nothing of their slope.
_ONE_RESULT: dict[Operation[Any], Sequence[Partial]] = {
    f.exp: (lambda g, x: g * f.exp(x),),
    f.exp2: (lambda g, x: g * f.exp2(x) * _LOG_2,),
    f.expm1: (lambda g, x: g * f.exp(x),),
    f.log: (lambda g, x: g / x,),
    f.log2: (lambda g, x: g / (x * _LOG_2),),
    f.log10: (lambda g, x: g / (x * _LOG_10),),
    f.log1p: (lambda g, x: g / (1 + x),),
    f.sin: (lambda g, x: g * f.cos(x),),
    f.cos: (lambda g, x: -g * f.sin(x),),
    f.tan: (lambda g, x: g * (1 + f.tan(x) ** 2),),
    f.arcsin: (lambda g, x: g / sqrt((1 - x) * (1 + x)),),
    f.arccos: (lambda g, x: -g / sqrt((1 - x) * (1 + x)),),
    f.arctan: (lambda g, x: g / (1 + x * x),),
    f.sinh: (lambda g, x: g * f.cosh(x),),
    f.cosh: (lambda g, x: g * f.sinh(x),),
    f.tanh: (lambda g, x: g * (4 * _sigmoid_slope(2 * x)),),
    f.arcsinh: (lambda g, x: g / f.hypot(x, 1),),
    f.arccosh: (lambda g, x: g / (sqrt(x - 1) * sqrt(x + 1)),),
    f.arctanh: (lambda g, x: g / ((1 - x) * (1 + x)),),
    f.cbrt: (lambda g, x: g / (3 * f.cbrt(x) ** 2),),
    f.erf: (lambda g, x: g * f.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    f.rsqrt: (lambda g, x: g * -0.5 * f.rsqrt(x) / x,),
    f.sigmoid: (lambda g, x: g * _sigmoid_slope(x),),
    f.hypot: (lambda g, x, y: g * _over_hypot(x, y), lambda g, x, y: g * _over_hypot(y, x)),
    f.arctan2: (
        lambda g, y, x: g * _over_hypot(x, y) / f.hypot(x, y),
        lambda g, y, x: -g * _over_hypot(y, x) / f.hypot(x, y),
    ),
    f.logaddexp: _log_sum(1),
    f.logaddexp2: _log_sum(_LOG_2),
    powers.static_power: (_static_power,),
    powers.traced_power: (_power_by_base, _power_by_exponent),
    division.remainder: _FLOOR_REMAINDER,
    division.floor_divide: (None, None),
    exponents.ldexp: (lambda g, x, n: exponents.ldexp(g, n), None),
    neighbours.nextafter: (_same, None),
    neighbours.spacing: (None,),
    signs.copysign: (lambda g, x, y: where(signs.signbit(x) ^ signs.signbit(y), -g, g), None),
    signs.sign: (None,),
    signs.heaviside: (None, lambda g, x, at_zero: where(x == 0, g, 0)),
    whole_numbers.rint: (None,),
    whole_numbers.floor: (None,),
    whole_numbers.ceil: (None,),
    whole_numbers.trunc: (None,),
    whole_numbers.round_: (None,),
    python_numbers.round_float: (None,),
    gradients.stop_gradient: (None,),
    gradients.straight_through: (None, _same),
}
OPERATIONS: dict[Operation[Any], Partials] = {
    **{operation: [partials] for operation, partials in _ONE_RESULT.items()},
    division.divmod_: [(None, None), _FLOOR_REMAINDER],
    exponents.frexp: [(lambda g, x: exponents.ldexp(g, -exponents.frexp(x)[1]),), (None,)],
    whole_numbers.modf: [(_same,), (None,)],
}
"""The rule of each operation that declares `own_derivative`, and of no other."""
