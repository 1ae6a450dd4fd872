"""Linear quantization: a value is `(code - zero_point) * scale`.

A scale or zero point is one number, a vector along one axis, or one number for each block of
neighbours along that axis.
"""

from __future__ import annotations

from onnx import TensorProto

from narrowcast.errors import OperandTypeError, ShapeError
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, DType, Format, promote
from narrowcast.formats.dtypes import UINT8
from narrowcast.frontends.onnx.operators.casts import InputTypes, converted
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ops.blocks import from_blocks, in_blocks
from narrowcast.ops.core import convert, normalize_axis, reshaped, stretch, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import rint
from narrowcast.ops.gradients import straight_through
from narrowcast.ops.moving.shapes import along, expand_dims
from narrowcast.ops.reducing.reductions import max_, min_
from narrowcast.trace import Tracer

_HALF_PRECISIONS: dict[DType, int] = {FLOAT16: TensorProto.FLOAT16, BFLOAT16: TensorProto.BFLOAT16}


def lined_up(parameter: Tracer, x: Tracer, axis: int, block_size: int = 0) -> Tracer:
    """A scale or zero point, shaped to broadcast against `x`."""
    parameter = _by_block(parameter, x, axis, block_size)
    if block_size <= 0 or not parameter.ndim:
        return parameter
    axis = normalize_axis(axis, x.ndim)
    blocks = in_blocks(x, _within(x, axis, block_size), axis)
    return from_blocks(stretch(parameter, blocks.shape), x.shape[axis], axis)


def _within(x: Tracer, axis: int, block_size: int) -> int:
    """A block that is longer than the axis is not padded to its length."""
    return max(1, min(block_size, x.shape[axis]))


def _by_block(parameter: Tracer, x: Tracer, axis: int, block_size: int) -> Tracer:
    """A scale or zero point, shaped to broadcast against `x`, or its blocks if it has any."""
    if parameter.size == 1 and (parameter.ndim <= 1 or not block_size):
        return reshaped(parameter, ())
    axis = normalize_axis(axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    expected = (*before, -(-length // block_size), *after) if block_size > 0 else (length,)
    if parameter.shape != expected:
        raise ShapeError(
            f"expected one scale and zero point, or shape {expected}, for axis {axis} of "
            f"{x.shape}; got shape {parameter.shape}"
        )
    return expand_dims(parameter, axis + 1) if block_size > 0 else along(parameter, axis, x.ndim)


def codes_of(steps: Tracer, zero_point: Tracer | None, dtype: DType, saturate: int = 1) -> Tracer:
    """The codes for a float number of steps from the zero point. In an integer type, NaN is 0."""
    rounded = widen(steps) if isinstance(dtype, Format) else rint(widen(steps))
    if zero_point is not None:
        rounded = rounded + convert(zero_point, rounded.dtype)
    codes = converted(rounded, dtype, saturate)
    # Integers cannot carry a derivative. This makes asking for one an error, not a silent zero.
    return codes if isinstance(dtype, Format) else straight_through(codes, steps)


def centred(codes: Tracer, zero_point: Tracer | None, dtype: DType) -> Tracer:
    """The steps from the zero point to each code, in `dtype`."""
    steps = convert(codes, dtype)
    return steps if zero_point is None else steps - convert(zero_point, dtype)


@operator("QuantizeLinear", since=10)
def quantize(
    x: Tracer,
    scale: Tracer,
    zero_point: Tracer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    input_types: InputTypes,
) -> Tracer:
    """Without a `precision` the division is wide, so that the only narrow rounding is the last."""
    dtype = element_type(output_dtype) if output_dtype else UINT8
    if zero_point is not None:
        declared = input_types[2]
        if output_dtype and declared != dtype:
            raise OperandTypeError(f"expected a zero point of type {dtype}; got {declared}")
        dtype, zero_point = declared, lined_up(zero_point, x, axis, block_size)
    work = element_type(precision) if precision else promote(FLOAT32, x.dtype, scale.dtype)
    steps = convert(x, work) / lined_up(convert(scale, work), x, axis, block_size)
    return codes_of(steps, zero_point, dtype, saturate)


@operator("QuantizeLinear", since=23)
def quantize_in_precision_of_scale(
    x: Tracer,
    scale: Tracer,
    zero_point: Tracer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    input_types: InputTypes,
) -> Tracer:
    """From opset 23, a 16-bit scale asks for a 16-bit division."""
    scale_type = input_types[1]
    return quantize(
        x,
        scale,
        zero_point,
        axis=axis,
        block_size=block_size,
        output_dtype=output_dtype,
        precision=precision or _HALF_PRECISIONS.get(scale_type, 0),
        saturate=saturate,
        input_types=input_types,
    )


@operator("DequantizeLinear", since=10)
def dequantize(
    x: Tracer,
    scale: Tracer,
    zero_point: Tracer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tracer:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    work = promote(FLOAT32, x.dtype, dtype)
    offset = None if zero_point is None else _by_block(zero_point, x, axis, block_size)
    factor = convert(_by_block(scale, x, axis, block_size), work)
    if block_size <= 0 or not (factor.ndim or (offset is not None and offset.ndim)):
        return convert(centred(x, offset, work) * factor, dtype)
    axis = normalize_axis(axis, x.ndim)
    blocks = centred(in_blocks(x, _within(x, axis, block_size), axis), offset, work)
    return convert(from_blocks(blocks * factor, x.shape[axis], axis), dtype)


@operator("DynamicQuantizeLinear", since=11)
def quantize_dynamically(x: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    """The 256 codes span the values and zero."""
    values = widen(x)
    lowest = min_(values, initial=0)
    span = max_(values, initial=0) - lowest
    scale = where(span == 0, 1, span / 255)
    zero_point = codes_of(-lowest / scale, None, UINT8)
    return codes_of(values / scale, zero_point, UINT8), convert(scale, x.dtype), zero_point


def quantized_and_back(x: Tracer) -> Tracer:
    """What `DynamicQuantizeLinear` leaves of `x`, wide."""
    return dequantize(*quantize_dynamically(widen(x)))
