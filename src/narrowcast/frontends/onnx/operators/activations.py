"""Activations, and the softmaxes. A default is a float32, like every float attribute.

ONNX defines most of them as functions, but only from opset 16 or 18 on, and with bodies that
overflow (`log(1 + exp(x))`) or cancel (`exp(x) - 1`).
"""

from __future__ import annotations

import math
from collections.abc import Callable

from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, normalize_axis, positions, reshaped
from narrowcast.ops.elementwise.arithmetic import maximum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import along, broadcast_to
from narrowcast.ops.nn import activations, layers
from narrowcast.ops.reducing.sorting import argmax
from narrowcast.trace import Tracer


@operator("Relu", traits=Trait.CONTINUOUS)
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


@operator("Gelu", since=20, traits=Trait.CONTINUOUS)
def gelu(x: Tracer, *, approximate: str = "none") -> Tracer:
    require_choice("approximate", approximate, ("none", "tanh"))
    return activations.gelu(x, approximate=approximate == "tanh")


operator("Softplus", traits=Trait.CONTINUOUS)(activations.softplus)
operator("Softsign")(activations.softsign)


def _along_rows(name: str, function: Callable[[Tracer, int], Tracer], traits: Trait) -> None:
    """From opset 13 a row is one axis. Before, it is all the axes from that one on."""

    @operator(name, since=13, traits=traits)
    def along_one_axis(x: Tracer, *, axis: int = -1) -> Tracer:
        return function(x, normalize_axis(axis, x.ndim))

    @operator(name, traits=traits)
    def along_all_from_axis(x: Tracer, *, axis: int = 1) -> Tracer:
        return on_rows(function, x, normalize_axis(axis, x.ndim))


def on_rows(function: Callable[[Tracer, int], Tracer], x: Tracer, axis: int) -> Tracer:
    rows = reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return reshaped(function(rows, axis), x.shape)


def _hardmax(x: Tracer, axis: int) -> Tracer:
    if not x.size:
        return x
    places = along(positions(x.shape[axis]), axis, x.ndim)
    return convert(places == argmax(x, axis, keepdims=True), x.dtype)


_along_rows("Softmax", layers.softmax, layers.softmax.traits)
_along_rows("LogSoftmax", layers.log_softmax, layers.log_softmax.traits)
_along_rows("Hardmax", _hardmax, Trait.ABSORBS_MASKS)
