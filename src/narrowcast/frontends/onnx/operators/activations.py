"""Activation functions. A default is the float32 nearest to it, like every float attribute.

ONNX defines most of them as functions, but only from opset 16 or 18 on, and with bodies that
overflow (`log(1 + exp(x))`) or cancel (`exp(x) - 1`).
"""

from __future__ import annotations

from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.elementwise.arithmetic import maximum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import broadcast_to
from narrowcast.ops.nn import activations
from narrowcast.trace import Tracer


@operator("Relu")
def relu(x: Tracer) -> Tracer:
    return maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Tracer, *, alpha: float = 0.009999999776482582) -> Tracer:
    return activations.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tracer, slope: Tracer) -> Tracer:
    return where(x < 0, x * broadcast_to(slope, x.shape), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tracer, *, alpha: float = 1.0) -> Tracer:
    return where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tracer, *, alpha: float = 1.0) -> Tracer:
    return activations.elu(x, alpha)


@operator("Selu")
def selu(
    x: Tracer, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tracer:
    return activations.scaled_elu(x, alpha, gamma)


@operator("HardSigmoid")
def hard_sigmoid(x: Tracer, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> Tracer:
    return activations.hard_sigmoid(x, alpha, beta)


@operator("Shrink")
def shrink(x: Tracer, *, bias: float = 0.0, lambd: float = 0.5) -> Tracer:
    return activations.shrink(x, lambd, bias)


@operator("Gelu", since=20)
def gelu(x: Tracer, *, approximate: str = "none") -> Tracer:
    require_choice("approximate", approximate, ("none", "tanh"))
    return activations.gelu(x, approximate=approximate == "tanh")


operator("Softplus")(activations.softplus)
operator("Softsign")(activations.softsign)
