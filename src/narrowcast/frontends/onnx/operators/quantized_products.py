"""Products and convolutions of quantized codes. Integers are added up exactly, in int32."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.formats import FLOAT32, INT32, DType, kind
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.frontends.onnx.operators.casts import InputTypes
from narrowcast.frontends.onnx.operators.convolutions import convolve
from narrowcast.frontends.onnx.operators.quantization import centred, codes_of, lined_up
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import common_shape, convert, primitive, reshaped, widen
from narrowcast.ops.nn.layers import with_bias
from narrowcast.ops.reducing.products import matmul
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.trace import Tracer

_STEPS = np.dtype(np.int16)
"""Holds the difference of two 8-bit codes."""


@operator("MatMulInteger", since=10)
def matmul_integer(
    a: Tracer, b: Tracer, a_zero_point: Tracer | None = None, b_zero_point: Tracer | None = None
) -> Tracer:
    """A matrix on the right stays 8-bit: its zero point is taken from the sums instead."""
    rows = centred(a, None if a_zero_point is None else _by_row(a_zero_point, a), _STEPS)
    offset = None if b_zero_point is None else _by_column(b_zero_point, b)
    if b.ndim != 2 or a.shape[-1:] != b.shape[:1]:
        return matmul(rows, centred(b, offset, _STEPS), dtype=INT32)
    rows = reshaped(rows, (math.prod(a.shape[:-1]), b.shape[0]))
    total = primitive("dot", rows, b, accumulator=INT32)
    if offset is not None:
        total = total - sum_(rows, -1, INT32, keepdims=True) * convert(offset, INT32)
    return reshaped(total, (*a.shape[:-1], b.shape[1]))


@operator("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tracer,
    a_scale: Tracer,
    a_zero_point: Tracer,
    b: Tracer,
    b_scale: Tracer,
    b_zero_point: Tracer,
    scale: Tracer,
    zero_point: Tracer,
    *,
    input_types: InputTypes,
) -> Tracer:
    if "f" in (kind(a.dtype), kind(b.dtype)):
        rows = centred(a, _by_row(a_zero_point, a), FLOAT32)
        total = matmul(rows, centred(b, _by_column(b_zero_point, b), FLOAT32))
    else:
        total = matmul_integer(a, b, a_zero_point, b_zero_point)
    # A vector's missing axis comes back, so that scales by row and by column line up.
    shape = total.shape
    total = total[..., None] if b.ndim == 1 else total
    total = total[..., None, :] if a.ndim == 1 else total
    unit = widen(_by_row(a_scale, a)) * widen(_by_column(b_scale, b))
    dtype = input_types[7]
    return reshaped(_requantized(total, unit, scale, zero_point, dtype), shape)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Tracer,
    w: Tracer,
    x_zero_point: Tracer | None = None,
    w_zero_point: Tracer | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    return convolve(
        centred(x, None if x_zero_point is None else scalar_parameter(x_zero_point), _STEPS),
        centred(w, None if w_zero_point is None else lined_up(w_zero_point, w, 0), _STEPS),
        INT32,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )


@operator("QLinearConv", since=10)
def quantized_conv(
    x: Tracer,
    x_scale: Tracer,
    x_zero_point: Tracer,
    w: Tracer,
    w_scale: Tracer,
    w_zero_point: Tracer,
    scale: Tracer,
    zero_point: Tracer,
    bias: Tracer | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    total = conv_integer(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    unit = widen(scalar_parameter(x_scale)) * widen(lined_up(w_scale, total, 1))
    return _requantized(with_bias(total, bias, INT32), unit, scale, zero_point, zero_point.dtype)


def _requantized(
    total: Tracer, unit: Tracer, scale: Tracer, zero_point: Tracer, dtype: DType
) -> Tracer:
    """The codes for `total * unit`."""
    steps = convert(total, unit.dtype) * (unit / widen(scalar_parameter(scale)))
    return codes_of(steps, scalar_parameter(zero_point), dtype)


def scalar_parameter(parameter: Tracer) -> Tracer:
    if parameter.size != 1:
        raise ShapeError(f"expected one scale and zero point; got shape {parameter.shape}")
    return reshaped(parameter, ())


def _by_row(parameter: Tracer, matrix: Tracer) -> Tracer:
    rows = parameter[:, None] if parameter.ndim == 1 else parameter
    return _fitted(rows, matrix, (*matrix.shape[:-1], 1), "row")


def _by_column(parameter: Tracer, matrix: Tracer) -> Tracer:
    columns = (*matrix.shape[:-2], 1, matrix.shape[-1]) if matrix.ndim > 1 else ()
    return _fitted(parameter, matrix, columns, "column")


def _fitted(parameter: Tracer, matrix: Tracer, shape: Integers, line: str) -> Tracer:
    if parameter.size == 1:
        return reshaped(parameter, ())
    if common_shape(parameter.shape, shape) != shape:
        raise ShapeError(
            f"expected one scale and zero point, or one for each {line} of {matrix.shape}; "
            f"got shape {parameter.shape}"
        )
    return parameter
