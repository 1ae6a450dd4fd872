"""The operators that onnxruntime's quantisers write beside ONNX's own.

Each is its float operator between a dequantization and a quantization. A product adds up its
integers exactly, and an activation that onnxruntime quantizes on the way is quantized here too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from narrowcast.errors import ArgumentError
from narrowcast.formats import DType
from narrowcast.frontends.onnx.operators import pools
from narrowcast.frontends.onnx.operators.activations import on_rows
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice
from narrowcast.frontends.onnx.operators.fused_attention import attend_projected
from narrowcast.frontends.onnx.operators.fused_layers import (
    FUSED_EPSILON,
    MICROSOFT,
    biased,
    embed_layer_normalization,
)
from narrowcast.frontends.onnx.operators.quantization import (
    centred,
    codes_of,
    dequantize,
    quantize,
    quantize_dynamically,
    quantized_and_back,
)
from narrowcast.frontends.onnx.operators.quantized_products import matmul_integer, scalar_parameter
from narrowcast.frontends.onnx.operators.recurrent import Reals, lstm
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, normalize_axis, widen
from narrowcast.ops.elementary import sigmoid
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import concatenate, moveaxis, swapaxes
from narrowcast.ops.nn.layers import softmax
from narrowcast.trace import Indices, Tracer

# These have the 4- and 16-bit types in models whose opset is too old for them.
operator("QuantizeLinear", domain=MICROSOFT, since=1)(quantize)
operator("DequantizeLinear", domain=MICROSOFT, since=1)(dequantize)


def _scale(scale: Tracer | None) -> Tracer:
    if scale is None:  # What follows an optional input has a default too.
        raise ArgumentError("expected a scale for each operand and for the result; got none")
    return widen(scalar_parameter(scale))


def _values(codes: Tracer | None, scale: Tracer | None, zero_point: Tracer | None) -> Tracer:
    if codes is None:
        raise ArgumentError("expected codes for each operand; got none")
    return dequantize(codes, _scale(scale), zero_point)


def _codes(values: Tracer, scale: Tracer | None, zero_point: Tracer | None, dtype: DType) -> Tracer:
    offset = None if zero_point is None else scalar_parameter(zero_point)
    return codes_of(values / _scale(scale), offset, dtype)


@operator("QLinearAdd", domain=MICROSOFT, since=1)
def quantized_add(
    a: Tracer,
    a_scale: Tracer,
    a_zero_point: Tracer | None = None,
    b: Tracer | None = None,
    b_scale: Tracer | None = None,
    b_zero_point: Tracer | None = None,
    scale: Tracer | None = None,
    zero_point: Tracer | None = None,
) -> Tracer:
    """As onnxruntime does, it adds in the result's steps, and rounds after the zero point.

    Where one scale is twice another, as in a GELU, every sum is a tie, and this keeps it exact.
    """
    steps = _values(a, _scale(a_scale) / _scale(scale), a_zero_point)
    steps = steps + _values(b, _scale(b_scale) / _scale(scale), b_zero_point)
    if zero_point is not None:
        steps = steps + convert(scalar_parameter(zero_point), steps.dtype)
    return codes_of(steps, None, a.dtype)


@operator("QLinearMul", domain=MICROSOFT, since=1)
def quantized_multiply(
    a: Tracer,
    a_scale: Tracer,
    a_zero_point: Tracer | None = None,
    b: Tracer | None = None,
    b_scale: Tracer | None = None,
    b_zero_point: Tracer | None = None,
    scale: Tracer | None = None,
    zero_point: Tracer | None = None,
) -> Tracer:
    product = _values(a, a_scale, a_zero_point) * _values(b, b_scale, b_zero_point)
    return _codes(product, scale, zero_point, a.dtype)


@operator("QLinearSigmoid", domain=MICROSOFT, since=1)
def quantized_sigmoid(
    x: Tracer,
    x_scale: Tracer,
    x_zero_point: Tracer | None = None,
    scale: Tracer | None = None,
    zero_point: Tracer | None = None,
) -> Tracer:
    return _codes(sigmoid(_values(x, x_scale, x_zero_point)), scale, zero_point, x.dtype)


@operator("QLinearLeakyRelu", domain=MICROSOFT, since=1)
def quantized_leaky_relu(
    x: Tracer,
    x_scale: Tracer,
    x_zero_point: Tracer | None = None,
    scale: Tracer | None = None,
    zero_point: Tracer | None = None,
    *,
    alpha: float = 0.009999999776482582,
) -> Tracer:
    values = _values(x, x_scale, x_zero_point)
    return _codes(where(values < 0, values * alpha, values), scale, zero_point, x.dtype)


@operator("QLinearSoftmax", domain=MICROSOFT, since=1)
def quantized_softmax(
    x: Tracer,
    x_scale: Tracer,
    x_zero_point: Tracer | None = None,
    scale: Tracer | None = None,
    zero_point: Tracer | None = None,
    *,
    axis: int = -1,
    opset: int,
) -> Tracer:
    """`opset` is that of the Softmax that it replaces."""
    values, axis = _values(x, x_scale, x_zero_point), normalize_axis(axis, x.ndim)
    result = softmax(values, axis) if opset >= 13 else on_rows(softmax, values, axis)
    return _codes(result, scale, zero_point, x.dtype)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT, since=1)
@operator("QLinearAveragePool", domain=MICROSOFT, since=1)
def quantized_average_pool(
    x: Tracer,
    x_scale: Tracer,
    x_zero_point: Tracer | None = None,
    scale: Tracer | None = None,
    zero_point: Tracer | None = None,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    """The global one has no kernel."""
    channels = -1 if channels_last else 1
    values = moveaxis(_values(x, x_scale, x_zero_point), channels, 1)
    means = pools.average_pool(
        values,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        kernel_shape=kernel_shape or values.shape[2:],
        pads=pads,
        strides=strides,
    )
    return _codes(moveaxis(means, 1, channels), scale, zero_point, x.dtype)


@operator("QLinearConcat", domain=MICROSOFT, since=1)
def quantized_concat(
    scale: Tracer, zero_point: Tracer, parts: Sequence[Tracer], *, axis: int
) -> Tracer:
    """Each part is three inputs: its codes, its scale and its zero point."""
    values = [_values(*part) for part in zip(parts[::3], parts[1::3], parts[2::3], strict=True)]
    return _codes(concatenate(values, axis), scale, zero_point, zero_point.dtype)


@operator("QLinearWhere", domain=MICROSOFT, since=1)
def quantized_where(
    condition: Tracer,
    a: Tracer,
    a_scale: Tracer,
    a_zero_point: Tracer,
    b: Tracer,
    b_scale: Tracer,
    b_zero_point: Tracer,
    scale: Tracer,
    zero_point: Tracer,
) -> Tracer:
    chosen = where(condition, _values(a, a_scale, a_zero_point), _values(b, b_scale, b_zero_point))
    return _codes(chosen, scale, zero_point, a.dtype)


@operator("QGemm", domain=MICROSOFT, since=1)
def quantized_gemm(
    a: Tracer,
    a_scale: Tracer,
    a_zero_point: Tracer,
    b: Tracer,
    b_scale: Tracer,
    b_zero_point: Tracer,
    c: Tracer | None = None,
    scale: Tracer | None = None,
    zero_point: Tracer | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tracer:
    """`c` is in the units of the integer product. Without a zero point the result is a float."""
    total = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero_point, b_zero_point)
    unit = _scale(a_scale) * widen(b_scale) * alpha
    values = convert(total if c is None else total + c, unit.dtype) * unit
    if zero_point is None:
        return convert(values, a_scale.dtype)
    return _codes(values, scale, zero_point, zero_point.dtype)


@operator("MatMulIntegerToFloat", domain=MICROSOFT, since=1)
def matmul_to_float(
    a: Tracer,
    b: Tracer,
    a_scale: Tracer,
    b_scale: Tracer,
    a_zero_point: Tracer | None = None,
    b_zero_point: Tracer | None = None,
    bias: Tracer | None = None,
) -> Tracer:
    unit = widen(a_scale) * widen(b_scale)
    total = convert(matmul_integer(a, b, a_zero_point, b_zero_point), unit.dtype)
    return convert(biased(total * unit, bias), a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT, since=1)
def quantizing_matmul(
    a: Tracer,
    b: Tracer,
    b_scale: Tracer,
    b_zero_point: Tracer | None = None,
    bias: Tracer | None = None,
) -> Tracer:
    codes, scale, zero_point = quantize_dynamically(widen(a))
    return convert(
        matmul_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias), a.dtype
    )


@operator("QAttention", domain=MICROSOFT, since=1)
def quantized_attention(
    x: Tracer,
    weights: Tracer,
    bias: Tracer,
    x_scale: Tracer,
    weight_scale: Tracer,
    mask: Indices | None = None,
    x_zero_point: Tracer | None = None,
    weight_zero_point: Tracer | None = None,
    past: Tracer | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """Only the projection is quantized."""
    require_choice("do_rotary", do_rotary, (0,))
    require_choice("past_present_share_buffer", past_present_share_buffer, (0,))
    results = attend_projected(
        matmul_to_float(
            x, weights, widen(x_scale), weight_scale, x_zero_point, weight_zero_point, bias
        ),
        (),
        past,
        mask=mask,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return tuple(convert(result, bias.dtype) for result in results[:output_count])


@operator("QEmbedLayerNormalization", domain=MICROSOFT, since=1)
def quantized_embedding(
    word_ids: Indices,
    segment_ids: Indices | None = None,
    words: Tracer | None = None,
    places: Tracer | None = None,
    segments: Tracer | None = None,
    gamma: Tracer | None = None,
    beta: Tracer | None = None,
    mask: Indices | None = None,
    parameters: Sequence[Tracer] = (),
    *,
    epsilon: float = FUSED_EPSILON,
    mask_index_type: int = 1,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """`parameters` has a scale for each table that is there, and then a zero point for each."""
    tables = {"words": words, "places": places, "segments": segments, "gamma": gamma, "beta": beta}
    given = {name: table for name, table in tables.items() if table is not None}
    scales, zero_points = parameters[: len(given)], parameters[len(given) :]
    values: dict[str, Any] = {
        name: _values(table, *own)
        for (name, table), *own in zip(given.items(), scales, zero_points, strict=True)
    }
    result, *lengths = embed_layer_normalization(
        word_ids, segment_ids, mask=mask, epsilon=epsilon, output_count=output_count, **values
    )
    return convert(result, scales[0].dtype), *lengths


@operator("DynamicQuantizeLSTM", domain=MICROSOFT, since=1)
def quantizing_lstm(
    x: Tracer,
    w: Tracer,
    r: Tracer,
    bias: Tracer | None = None,
    lengths: Indices | None = None,
    hidden: Tracer | None = None,
    memory: Tracer | None = None,
    peepholes: Tracer | None = None,
    parameters: Sequence[Tracer] = (),
    *,
    activation_alpha: Reals = (),
    activation_beta: Reals = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Tracer, ...]:
    """Its weights are transposed, with a scale for each direction or for each of their columns."""

    def weights(codes: Tracer, scale: Tracer, zero_point: Tracer) -> Tracer:
        scale, zero_point = (each.reshape(len(codes), 1, -1) for each in (widen(scale), zero_point))
        return swapaxes(centred(codes, zero_point, scale.dtype) * scale, 1, 2)

    w_scale, w_zero_point, r_scale, r_zero_point = parameters
    results = lstm(
        quantized_and_back(x),
        weights(w, w_scale, w_zero_point),
        weights(r, r_scale, r_zero_point),
        *(bias, lengths, hidden, memory, peepholes),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
        quantizes_state=True,
    )
    return tuple(convert(result, x.dtype) for result in results)
