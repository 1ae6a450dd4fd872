"""Arithmetic, comparisons and activations. Where a derivative has a kink, it is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import BOOL, DType, kind
from narrowcast.frontends.torch.operators.registry import Number, aten
from narrowcast.ir import Trait
from narrowcast.ops import elementary
from narrowcast.ops.core import convert, format_of, full
from narrowcast.ops.elementwise import arithmetic, division, specials, whole_numbers
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.gradients import stop_gradient
from narrowcast.ops.moving.shapes import along
from narrowcast.ops.nn import activations
from narrowcast.trace import Indices, Tracer, lift
from narrowcast.trace.operand import implementation
from narrowcast.trace.operation import traits_of

_SAME_NAME = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh reciprocal"
_SAME_NAME += " floor ceil trunc sign square isnan isinf isfinite signbit logical_not bitwise_not"
_UNARY: dict[str, Any] = {
    **{name: implementation(getattr(np, name)) for name in _SAME_NAME.split()},
    **{
        f"a{name} arc{name}": getattr(elementary, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    "neg negative": arithmetic.negative,
    "rsqrt": elementary.rsqrt,
    "sigmoid special_expit": elementary.sigmoid,
    "erf special_erf": elementary.erf,
}
_BINARY = {
    "mul multiply": np.multiply,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "fmod": np.fmod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "fmin": np.fmin,
    "fmax": np.fmax,
    "atan2 arctan2": np.arctan2,
    "hypot": np.hypot,
    "copysign": np.copysign,
    "logaddexp": np.logaddexp,
    "eq": np.equal,
    "ne not_equal": np.not_equal,
    "lt less": np.less,
    "le less_equal": np.less_equal,
    "gt greater": np.greater,
    "ge greater_equal": np.greater_equal,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "bitwise_and __and__": np.bitwise_and,
    "bitwise_or __or__": np.bitwise_or,
    "bitwise_xor __xor__": np.bitwise_xor,
    "bitwise_left_shift __lshift__": np.left_shift,
    "bitwise_right_shift __rshift__": np.right_shift,
}


def _unary(names: str, function: Callable[[Tracer], Tracer]) -> None:
    @aten(names, traits=traits_of(function))
    def unary(x: Tracer) -> Tracer:
        return function(x)


def _binary(names: str, function: Callable[[Tracer, Tracer], Tracer]) -> None:
    @aten(names, traits=traits_of(function))
    def binary(x: Number, other: Number) -> Tracer:
        return function(lift(x), lift(other))


for _names, _function in _UNARY.items():
    _unary(_names, _function)
for _names, _function in _BINARY.items():
    _binary(_names, implementation(_function))


@aten("to _to_copy type_as convert_element_type", role="cast")
def to(x: Tracer) -> Tracer:
    return x


@aten("detach", role="move")
def detach(x: Tracer) -> Tracer:
    return stop_gradient(x)


def _scaled(x: Number, factor: float) -> Any:
    return x if factor == 1 else x * factor


@aten("add", traits=Trait.SUM)
def add(x: Tracer, other: Number, alpha: float = 1) -> Tracer:
    return arithmetic.add(x, _scaled(other, alpha))


@aten("sub subtract", traits=Trait.DIFFERENCE)
def subtract(x: Number, other: Number, alpha: float = 1) -> Tracer:
    return arithmetic.subtract(x, _scaled(other, alpha))


@aten("rsub", traits=Trait.DIFFERENCE)
def subtract_from(x: Tracer, other: Number, alpha: float = 1) -> Tracer:
    return subtract(other, x, alpha)


@aten("div divide true_divide", traits=Trait.QUOTIENT)
def divide(x: Number, other: Number, rounding_mode: str | None = None, *, dtype: DType) -> Tracer:
    if rounding_mode == "floor":
        return division.floor_divide(x, other)
    if rounding_mode == "trunc" and kind(dtype) != "f":
        return division.floor_divide(x - division.fmod(x, other), other)
    quotient = arithmetic.divide(x, other)
    return whole_numbers.trunc(quotient) if rounding_mode else quotient


@aten("pow", traits=Trait.POWER)
def power(x: Number, exponent: Number, *, dtype: DType) -> Tracer:
    return elementary.power(convert(lift(x), dtype), exponent)


@aten("abs absolute", traits=Trait.SCALING)
def absolute(x: Tracer) -> Tracer:
    return where(x == 0, full((), 0, x.dtype), arithmetic.absolute(x))


@aten("round", traits=Trait.WHOLE)
def round_(x: Tracer, decimals: int = 0) -> Tracer:
    return whole_numbers.round_(x, decimals)


@aten("clamp clip clamp_min clamp_max", traits=Trait.CHOICE, fills=("min", "max"))
def clamp(x: Tracer, min: Number | None = None, max: Number | None = None) -> Tracer:
    """At a bound, `x` has all of the derivative."""
    x = x if min is None else where((x < min) | specials.isnan(min), min, x)
    return x if max is None else where((x > max) | specials.isnan(max), max, x)


@aten("where", traits=Trait.CHOICE, fills=("x", "other"))
def choose(condition: Indices, x: Number, other: Number, *, dtype: DType) -> Tracer:
    return where(convert(condition, BOOL), convert(lift(x), dtype), convert(lift(other), dtype))


@aten("masked_fill", traits=Trait.CHOICE, fills=("value",))
def masked_fill(x: Tracer, mask: Indices, value: Number) -> Tracer:
    return choose(mask, value, x, dtype=x.dtype)


@aten("nan_to_num", traits=Trait.CHOICE, widens=False)
def nan_to_num(
    x: Tracer, nan: Number | None = None, posinf: Number | None = None, neginf: Number | None = None
) -> Tracer:
    """It arrives narrow, since an Inf becomes the largest value of its own format."""
    if kind(x.dtype) != "f":
        return x
    largest = format_of(x).max
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    x = where(x == -math.inf, -largest if neginf is None else neginf, x)
    return where(specials.isnan(x), 0 if nan is None else nan, x)


@aten("relu", traits=Trait.CHOICE | Trait.ABSORBS_MASKS)
def relu(x: Tracer) -> Tracer:
    return where(x <= 0, 0, x)


@aten("hardtanh", traits=Trait.CHOICE)
def hardtanh(x: Tracer, min_val: Number = -1, max_val: Number = 1) -> Tracer:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@aten("leaky_relu")
def leaky_relu(x: Tracer, negative_slope: float = 0.01) -> Tracer:
    return where(x > 0, x, x * negative_slope)


@aten("prelu")
def prelu(x: Tracer, weight: Tracer) -> Tracer:
    slopes = along(weight, 1, x.ndim) if weight.size > 1 else weight.reshape(())
    return where(x > 0, x, x * slopes)


@aten("gelu")
def gelu(x: Tracer, approximate: str = "none") -> Tracer:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"expected approximate='none' or 'tanh'; got {approximate!r}")
    return activations.gelu(x, approximate=approximate == "tanh")


@aten("silu")
def silu(x: Tracer) -> Tracer:
    return arithmetic.multiply(x, elementary.sigmoid(x))


@aten("elu")
def elu(x: Tracer, alpha: float = 1, scale: float = 1) -> Tracer:
    return activations.scaled_elu(x, alpha, scale)


@aten("softplus")
def softplus(x: Tracer, beta: float = 1, threshold: float = 20) -> Tracer:
    return where(x * beta > threshold, x, activations.softplus(x * beta) / beta)


@aten("log_sigmoid")
def log_sigmoid(x: Tracer) -> Tracer:
    return arithmetic.negative(activations.softplus(-x))


@aten("erfc special_erfc")
def erfc(x: Tracer) -> Tracer:
    """`gelu(-t)` is `-t * erfc(t / sqrt(2)) / 2`, and keeps its accuracy in the tail."""
    is_far = (x > 0.5) & specials.isfinite(x)
    scaled = where(is_far, x, 1) * math.sqrt(2)
    return where(is_far, -2 * activations.gelu(-scaled) / scaled, 1 - elementary.erf(x))
