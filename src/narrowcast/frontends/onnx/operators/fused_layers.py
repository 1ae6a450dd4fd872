"""The layers that onnxruntime's optimisers fuse. Each works wide throughout, and rounds once."""

from __future__ import annotations

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import INT32, wide
from narrowcast.frontends.onnx.operators.normalizations import EPSILON, axes_from, rms_normalization
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, full, positions, widen
from narrowcast.ops.elementary import sigmoid
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.shapes import moveaxis, swapaxes
from narrowcast.ops.nn.activations import gelu
from narrowcast.ops.nn.layers import inverse_rms, layer_norm, rms_norm
from narrowcast.ops.reducing.products import matmul
from narrowcast.ops.reducing.reductions import mean, sum_
from narrowcast.trace import Indices, Tracer

MICROSOFT = "com.microsoft"

FUSED_EPSILON = 9.999999960041972e-13
"""onnxruntime's default: 1e-12 in float32."""


def biased(x: Tracer, bias: Tracer | None) -> Tracer:
    """`x` plus a vector along its last axis, wide."""
    if bias is None:
        return widen(x)
    if bias.shape != x.shape[-1:]:
        raise ShapeError(f"expected a bias for the last axis of {x.shape}; got shape {bias.shape}")
    return widen(x) + widen(bias)


@operator("FusedMatMul", domain=MICROSOFT, since=1)
def fused_matmul(
    a: Tracer,
    b: Tracer,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tracer:
    left, right = _turned(a, transBatchA, transA), _turned(b, transBatchB, transB)
    return convert(matmul(left, right, dtype=wide(a.dtype)) * alpha, a.dtype)


def _turned(x: Tracer, rows_come_first: int, is_transposed: int) -> Tracer:
    x = moveaxis(x, 0, -2) if rows_come_first else x
    return swapaxes(x, -1, -2) if is_transposed and x.ndim > 1 else x


@operator("Gelu", domain=MICROSOFT, since=1, traits=Trait.CONTINUOUS)
@operator("BiasGelu", domain=MICROSOFT, since=1, traits=Trait.CONTINUOUS)
def exact_gelu(x: Tracer, bias: Tracer | None = None) -> Tracer:
    return convert(gelu(biased(x, bias)), x.dtype)


@operator("FastGelu", domain=MICROSOFT, since=1, traits=Trait.CONTINUOUS)
def fast_gelu(x: Tracer, bias: Tracer | None = None) -> Tracer:
    return convert(gelu(biased(x, bias), approximate=True), x.dtype)


@operator("QuickGelu", domain=MICROSOFT, since=1)
def quick_gelu(x: Tracer, *, alpha: float = 1.7020000219345093) -> Tracer:
    return convert(widen(x) * sigmoid(widen(x) * alpha), x.dtype)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tracer,
    scale: Tracer,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """onnxruntime's name for RMSNormalization, which it puts in the default domain."""
    result = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    factor = inverse_rms(widen(x), axes_from(axis, x), epsilon)
    return (result, convert(factor, element_type(stash_type)))[:output_count]


@operator("SkipLayerNormalization", domain=MICROSOFT, since=1)
def skip_layer_normalization(
    x: Tracer,
    skip: Tracer,
    gamma: Tracer,
    beta: Tracer | None = None,
    bias: Tracer | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    total = biased(widen(x) + widen(skip), bias)
    result = convert(layer_norm(total, gamma, beta, eps=epsilon), x.dtype)
    centre = mean(total, -1, keepdims=True)
    factor = inverse_rms(total - centre, -1, epsilon)
    return (result, centre, factor, convert(total, x.dtype))[:output_count]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT, since=1)
def skip_simplified_layer_normalization(
    x: Tracer,
    skip: Tracer,
    gamma: Tracer,
    bias: Tracer | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """Its second output is the mean that it subtracts, which is 0."""
    total = biased(widen(x) + widen(skip), bias)
    result = convert(rms_norm(total, gamma, eps=epsilon), x.dtype)
    factor = inverse_rms(total, -1, epsilon)
    centre = full(factor.shape, 0, factor.dtype)
    return (result, centre, factor, convert(total, x.dtype))[:output_count]


@operator("EmbedLayerNormalization", domain=MICROSOFT, since=1)
def embed_layer_normalization(
    word_ids: Indices,
    segment_ids: Indices | None = None,
    words: Tracer | None = None,
    places: Tracer | None = None,
    segments: Tracer | None = None,
    gamma: Tracer | None = None,
    beta: Tracer | None = None,
    mask: Indices | None = None,
    place_ids: Indices | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
    mask_index_type: int = 1,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """Its second output is the length of each sentence, for Attention's mask."""
    if words is None or places is None or (segment_ids is None) != (segments is None):
        raise ArgumentError("expected embeddings of words, of positions, and of any segment ids")
    if word_ids.ndim != 2:
        raise ShapeError(f"expected ids of shape (batch, sequence); got {word_ids.shape}")
    batch, length = word_ids.shape
    place_ids = positions(length) if place_ids is None else place_ids
    total = widen(take(words, word_ids, 0)) + widen(take(places, place_ids, 0))
    if segments is not None and segment_ids is not None:
        total = total + widen(take(segments, segment_ids, 0))
    result = convert(layer_norm(total, gamma, beta, eps=epsilon), words.dtype)
    lengths = full((batch,), 0, INT32) if mask is None else sum_(mask == 1, -1, INT32)
    return (result, lengths, convert(total, words.dtype))[:output_count]
