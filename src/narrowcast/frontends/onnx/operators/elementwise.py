"""Elementwise arithmetic, comparisons, logic and elementary functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.formats import FLOAT64, INT64, kind
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops import elementary
from narrowcast.ops.core import common_type, convert, primitive, unify, widen
from narrowcast.ops.elementwise import arithmetic, division, logic, signs, specials, whole_numbers
from narrowcast.ops.moving.shapes import reshape
from narrowcast.trace import Tracer, lift
from narrowcast.trace.operation import traits_of

_UNARY: dict[str, Callable[[Tracer], Tracer]] = {
    "Abs": arithmetic.absolute,
    "Acos": elementary.arccos,
    "Acosh": elementary.arccosh,
    "Asin": elementary.arcsin,
    "Asinh": elementary.arcsinh,
    "Atan": elementary.arctan,
    "Atanh": elementary.arctanh,
    "BitwiseNot": logic.invert,
    "Ceil": whole_numbers.ceil,
    "Cos": elementary.cos,
    "Cosh": elementary.cosh,
    "Exp": elementary.exp,
    "Expm1": elementary.expm1,
    "Floor": whole_numbers.floor,
    "IsNaN": specials.isnan,
    "Log": elementary.log,
    "Log1p": elementary.log1p,
    "Neg": arithmetic.negative,
    "Not": logic.logical_not,
    "Reciprocal": arithmetic.reciprocal,
    "Round": whole_numbers.rint,
    "Sigmoid": elementary.sigmoid,
    "Sign": signs.sign,
    "Sin": elementary.sin,
    "Sinh": elementary.sinh,
    "Sqrt": arithmetic.sqrt,
    "Tan": elementary.tan,
    "Tanh": elementary.tanh,
}
_BINARY: dict[str, Callable[[Tracer, Tracer], Tracer]] = {
    "Add": arithmetic.add,
    "And": logic.logical_and,
    "BitwiseAnd": logic.bitwise_and,
    "BitwiseOr": logic.bitwise_or,
    "BitwiseXor": logic.bitwise_xor,
    "Equal": logic.equal,
    "Greater": logic.greater,
    "GreaterOrEqual": logic.greater_equal,
    "Less": logic.less,
    "LessOrEqual": logic.less_equal,
    "Mul": arithmetic.multiply,
    "Or": logic.logical_or,
    "Sub": arithmetic.subtract,
    "Xor": logic.logical_xor,
}


def _unary(function: Callable[[Tracer], Tracer]) -> Callable[..., Tracer]:
    def apply(x: Tracer) -> Tracer:
        return function(x)

    return apply


def _binary(function: Callable[[Tracer, Tracer], Tracer]) -> Callable[..., Tracer]:
    def apply(a: Tracer, b: Tracer) -> Tracer:
        return function(a, b)

    return apply


for _name, _of_one in _UNARY.items():
    operator(_name, traits=traits_of(_of_one))(_unary(_of_one))
for _name, _of_two in _BINARY.items():
    operator(_name, traits=traits_of(_of_two))(_binary(_of_two))


@operator("Erf", traits=Trait.CONTINUOUS)
def error_function(x: Tracer) -> Tracer:
    return convert(elementary.erf(x), x.dtype)  # Opset 9 allows integers.


@operator("Div", traits=Trait.QUOTIENT | Trait.CONTINUOUS)
def divide(a: Tracer, b: Tracer) -> Tracer:
    """Unlike NumPy's, it keeps integers, and rounds them toward zero."""
    return primitive("divide", *unify(a, b))


@operator("Mod", traits=Trait.PERIODIC)
def modulo(a: Tracer, b: Tracer, *, fmod: int = 0) -> Tracer:
    return division.fmod(a, b) if fmod else division.remainder(a, b)


@operator("Pow", traits=Trait.POWER | Trait.CONTINUOUS)
def power(x: Tracer, y: Tracer | float) -> Tracer:
    """The result has the type of the base."""
    if kind(x.dtype) == "f":
        return convert(x**y, x.dtype)
    exponent = lift(y)
    if kind(exponent.dtype) != "f":
        is_count = isinstance(y, int) and y >= 0
        return convert(x ** (y if is_count else convert(exponent, INT64)), x.dtype)
    # A float power that is an ulp short of an integer would be truncated to the one below.
    small = convert(exponent, np.dtype(np.int8))
    estimate = convert(x, FLOAT64) ** convert(exponent, FLOAT64)
    return logic.where(small == exponent, x**small, convert(estimate, x.dtype))


@operator("BitShift")
def bit_shift(x: Tracer, y: Tracer, *, direction: str) -> Tracer:
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << y if direction == "LEFT" else x >> y


@operator("IsInf", traits=Trait.COMPARISON)
def is_infinite(x: Tracer, *, detect_negative: int = 1, detect_positive: int = 1) -> Tracer:
    return specials.isinf(x) & logic.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Where", traits=Trait.CHOICE)
def select(condition: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return logic.where(condition, x, y)


@operator("Clip", since=11, traits=Trait.CHOICE | Trait.ABSORBS_MASKS)
def clip(x: Tracer, min: Tracer | None = None, max: Tracer | None = None) -> Tracer:
    return arithmetic.clip(x, *(None if at is None else reshape(at, ()) for at in (min, max)))


@operator("Clip", traits=Trait.CHOICE | Trait.ABSORBS_MASKS)
def clip_to_attributes(x: Tracer, *, min: float | None = None, max: float | None = None) -> Tracer:
    """The limits stay wide, since a format without Inf would turn a distant one into NaN."""
    return convert(arithmetic.clip(widen(x), min, max), x.dtype)


@operator("Max", traits=Trait.CHOICE | Trait.ABSORBS_MASKS | Trait.CONTINUOUS)
def largest(operands: Sequence[Tracer]) -> Tracer:
    return functools.reduce(arithmetic.maximum, operands)


@operator("Min", traits=Trait.CHOICE | Trait.CONTINUOUS)
def smallest(operands: Sequence[Tracer]) -> Tracer:
    return functools.reduce(arithmetic.minimum, operands)


@operator("Sum", traits=Trait.SUM | Trait.CONTINUOUS)
def total(operands: Sequence[Tracer]) -> Tracer:
    return convert(_wide_total(operands), common_type(*operands))


@operator("Mean", traits=Trait.CONTINUOUS)
def mean(operands: Sequence[Tracer]) -> Tracer:
    return convert(_wide_total(operands) / len(operands), common_type(*operands))


def _wide_total(operands: Sequence[Tracer]) -> Tracer:
    return functools.reduce(arithmetic.add, map(widen, operands))
