"""Casts: to another type with one rounding, or of the same bits to another type."""

from __future__ import annotations

from narrowcast.errors import OperandTypeError
from narrowcast.formats import BOOL, DType, Format, kind
from narrowcast.formats.dtypes import UINT8, bit_width
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ir import Trait
from narrowcast.ops.casts import cast, to_bits
from narrowcast.ops.core import bitcast, convert, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isinf
from narrowcast.trace import Tracer

InputTypes = tuple[DType, ...]
"""The types of a node's inputs in the model. Under `narrow`, its operands have others."""

_ROUNDINGS = {"up": "up", "down": "toward_zero", "nearest": "nearest_away"}


def converted(x: Tracer, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Tracer:
    """ONNX's conversion. `saturate` speaks only of the 8-bit floats, and `round_mode` of e8m0."""
    require_choice("round_mode", round_mode, _ROUNDINGS)
    if not isinstance(dtype, Format):
        return convert(x, dtype)
    if dtype.zero:
        return cast(x, dtype, saturate=bool(saturate) and dtype.bits == 8)
    if not saturate:  # ONNX judges the range of e8m0 before rounding, and at both ends.
        inside = (x >= dtype.smallest_normal) & (x <= dtype.max)
        return where(inside, converted(x, dtype, round_mode=round_mode), float("nan"))
    return cast(x, dtype, rounding=_ROUNDINGS[round_mode], saturate=True)


def _converted_before_24(x: Tracer, dtype: DType, saturate: int) -> Tracer:
    """Until opset 24, saturation left Inf to become NaN in the fnuz formats."""
    if isinstance(dtype, Format) and dtype.specials == "fnuz" and kind(x.dtype) == "f":
        x = where(isinf(x), float("nan"), widen(x))
    return converted(x, dtype, saturate)


@operator("Cast", since=24, role="cast")
def cast_to(x: Tracer, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tracer:
    return converted(x, element_type(to), saturate, round_mode)


@operator("Cast", role="cast")
def cast_to_before_24(x: Tracer, *, to: int, saturate: int = 1) -> Tracer:
    return _converted_before_24(x, element_type(to), saturate)


@operator("CastLike", since=24, role="cast")
def cast_like(
    x: Tracer,
    like: Tracer,
    *,
    saturate: int = 1,
    round_mode: str = "up",
    input_types: InputTypes,
) -> Tracer:
    return converted(x, input_types[1], saturate, round_mode)


@operator("CastLike", since=15, role="cast")
def cast_like_before_24(
    x: Tracer, like: Tracer, *, saturate: int = 1, input_types: InputTypes
) -> Tracer:
    return _converted_before_24(x, input_types[1], saturate)


@operator("BitCast", since=26, role="move", traits=Trait.READS_FORMAT)
def bit_cast(x: Tracer, *, to: int, input_types: InputTypes) -> Tracer:
    """Every NaN gives the same code, and every byte but 0 gives True."""
    source, dtype = input_types[0], element_type(to)
    if bit_width(source) != bit_width(dtype):
        raise OperandTypeError(f"expected a type as wide as {source}; got {dtype}")
    x = convert(x, UINT8 if source == BOOL else source)
    codes = to_bits(x) if isinstance(source, Format) else x
    return convert(codes, BOOL) if dtype == BOOL else bitcast(codes, dtype)
