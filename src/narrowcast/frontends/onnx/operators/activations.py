"""Activation functions. Those of several steps work wide, and round once.

ONNX defines most of them as functions, but only from opset 16 or 18 on, and with bodies that
overflow (`log(1 + exp(x))`) or cancel (`exp(x) - 1`).
"""

from __future__ import annotations

from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, widen
from narrowcast.ops.elementary import exp, expm1, log1p
from narrowcast.ops.elementwise.arithmetic import clip, maximum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isinf
from narrowcast.ops.moving.shapes import broadcast_to
from narrowcast.ops.nn import activations
from narrowcast.trace import Tracer


@operator("Relu")
def relu(x: Tracer) -> Tracer:
    return maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Tracer, *, alpha: float = 0.009999999776482582) -> Tracer:
    """The default is 0.01 as a float32, like every float attribute."""
    return where(x < 0, convert(widen(x) * alpha, x.dtype), x)


@operator("PRelu")
def parametric_relu(x: Tracer, slope: Tracer) -> Tracer:
    return where(x < 0, x * broadcast_to(slope, x.shape), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tracer, *, alpha: float = 1.0) -> Tracer:
    return where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tracer, *, alpha: float = 1.0) -> Tracer:
    return convert(_exponential_linear(widen(x), alpha), x.dtype)


@operator("Selu")
def selu(
    x: Tracer, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tracer:
    return convert(gamma * _exponential_linear(widen(x), alpha), x.dtype)


def _exponential_linear(x: Tracer, alpha: float) -> Tracer:
    # An overflow in the branch that is not taken would still put NaN in the gradient.
    return where(x < 0, alpha * expm1(where(x < 0, x, 0)), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tracer, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tracer:
    return convert(clip(widen(x) * alpha + beta, 0, 1), x.dtype)


@operator("Softplus")
def softplus(x: Tracer) -> Tracer:
    """Written with `where`, since the slopes of `maximum` and `abs` at 0 do not add up to 1/2."""
    wide = widen(x)
    rectified, distance = where(wide > 0, wide, 0), where(wide > 0, wide, -wide)
    return convert(rectified + log1p(exp(-distance)), x.dtype)


@operator("Softsign")
def softsign(x: Tracer) -> Tracer:
    wide = widen(x)
    return convert(where(isinf(wide), clip(wide, -1, 1), wide / (1 + abs(wide))), x.dtype)


@operator("Shrink")
def shrink(x: Tracer, *, bias: float = 0.0, lambd: float = 0.5) -> Tracer:
    wide = widen(x)
    return convert(where(x < -lambd, wide + bias, where(x > lambd, wide - bias, 0)), x.dtype)


@operator("Gelu", since=20)
def gelu(x: Tracer, *, approximate: str = "none") -> Tracer:
    require_choice("approximate", approximate, ("none", "tanh"))
    return activations.gelu(x, approximate=approximate == "tanh")
