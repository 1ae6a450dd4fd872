"""Attention and rotary position embeddings. Each works wide throughout, and rounds once.

Inside, queries, keys and values have the shape (batch, heads, sequence, size).
"""

from __future__ import annotations

import math
from typing import NamedTuple

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import BOOL, FLOAT64, DType, wide
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ops.core import common_shape, convert, full, positions, reshaped, widen
from narrowcast.ops.elementary import tanh
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import along, concatenate, stack, swapaxes
from narrowcast.ops.nn.layers import softmax
from narrowcast.ops.reducing.products import matmul
from narrowcast.ops.reducing.reductions import max_
from narrowcast.trace import Indices, Tracer


class Attended(NamedTuple):
    """The stages of attention, none of them rounded."""

    scores: Tracer
    capped: Tracer
    biased: Tracer
    weights: Tracer
    output: Tracer


def split_heads(x: Tracer, heads: int) -> Tracer:
    """From (batch, sequence, heads * size) to (batch, heads, sequence, size)."""
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"expected shape (batch, sequence, {heads} heads * size); got {x.shape}")
    return swapaxes(reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def join_heads(x: Tracer) -> Tracer:
    batch, heads, length, size = x.shape
    return reshaped(swapaxes(x, 1, 2), (batch, length, heads * size))


def attend(
    query: Tracer,
    key: Tracer,
    value: Tracer,
    bias: Tracer | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
) -> Attended:
    """`softmax(query @ key.mT * scale + bias) @ value`. Neighbouring heads may share their keys.

    `scale` is by default `size ** -0.5`. A query whose whole bias is -Inf gives zeros.
    """
    if {query.ndim, key.ndim, value.ndim} != {4} or key.shape[:3] != value.shape[:3]:
        raise ShapeError(
            "expected shapes (batch, heads, sequence, size), with a value for each key; "
            f"got {query.shape}, {key.shape} and {value.shape}"
        )
    scale = 1 / math.sqrt(max(query.shape[3], 1)) if scale is None else scale
    scores = _product_by_heads(query, swapaxes(key, 2, 3)) * scale
    biased = capped = tanh(scores / softcap) * softcap if softcap > 0 else scores
    if bias is None:
        weights = softmax(capped)
    elif common_shape(bias.shape, scores.shape) == scores.shape:
        bias = convert(bias, scores.dtype)
        biased = capped + bias
        blind = max_(bias, -1, keepdims=True, initial=-math.inf) == -math.inf
        # The inner choice keeps NaN out of the gradient.
        weights = where(blind, 0, softmax(capped + where(blind, 0, bias)))
    else:
        raise ShapeError(f"expected a mask that stretches to {scores.shape}; got {bias.shape}")
    return Attended(scores, capped, biased, weights, _product_by_heads(weights, value))


def _product_by_heads(a: Tracer, b: Tracer) -> Tracer:
    """The heads of `a` that share one of `b` become more rows, so `b` is never repeated."""
    (batch, heads, rows, depth), groups = a.shape, b.shape[1]
    if not groups or heads % groups or b.shape[0] != batch:
        raise ShapeError(
            f"expected a batch of {batch}, with heads that divide {heads}; got {b.shape[:2]}"
        )
    product = matmul(widen(reshaped(a, (batch, groups, heads // groups * rows, depth))), widen(b))
    return reshaped(product, (batch, heads, rows, b.shape[3]))


def after_past(
    past_key: Tracer | None, past_value: Tracer | None, key: Tracer, value: Tracer
) -> tuple[Tracer, Tracer, int]:
    """All the keys and values, and how many of them are from the past."""
    if past_key is None and past_value is None:
        return key, value, 0
    if past_key is None or past_value is None:
        raise ArgumentError("expected past_key and past_value together; got one of them")
    return concatenate([past_key, key], 2), concatenate([past_value, value], 2), past_key.shape[2]


def hiding(bias: Tracer | None, visible: Tracer, dtype: DType) -> Tracer:
    """`bias`, or else zeros, in the wide form of `dtype` and with -Inf where not `visible`."""
    return where(visible, full((), 0, wide(dtype)) if bias is None else widen(bias), -math.inf)


@operator("Attention", since=23)
def attention(
    query: Tracer,
    key: Tracer,
    value: Tracer,
    mask: Tracer | None = None,
    past_key: Tracer | None = None,
    past_value: Tracer | None = None,
    key_counts: Indices | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """A `softmax_precision` below float32 is met by float32."""
    if qk_matmul_output_mode not in range(4):
        raise ArgumentError(f"qk_matmul_output_mode must be 0 to 3; got {qk_matmul_output_mode}")
    is_packed, dtype = query.ndim != 4, query.dtype
    if is_packed:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if softmax_precision and element_type(softmax_precision) == FLOAT64:
        query = convert(query, FLOAT64)

    key, value, earlier = after_past(past_key, past_value, key, value)
    places = along(positions(query.shape[2], earlier), 2, 4)  # Of the queries, among the keys.
    if past_key is None and key_counts is not None:
        places = places + along(key_counts, 0, 4) - query.shape[2]
    keys = positions(key.shape[2])
    bias = None if mask is None else _mask_as_bias(mask, keys.size, dtype)
    if key_counts is not None:
        bias = hiding(bias, keys < along(key_counts, 0, 4), dtype)
    if is_causal or right_window_size >= 0:
        bias = hiding(bias, keys <= places + (0 if is_causal else right_window_size), dtype)
    if left_window_size >= 0:
        bias = hiding(bias, keys >= places - left_window_size, dtype)

    stages = attend(query, key, value, bias, scale=scale, softcap=softcap)
    output = convert(stages.output, dtype)
    shown = convert(stages[qk_matmul_output_mode], dtype)
    return (join_heads(output) if is_packed else output, key, value, shown)[:output_count]


def _mask_as_bias(mask: Tracer, keys: int, dtype: DType) -> Tracer:
    """A mask that is too short hides the remaining keys."""
    bias = hiding(None, mask, dtype) if mask.dtype == BOOL else convert(mask, wide(dtype))
    if not bias.ndim:
        return reshaped(bias, (1,))
    return padded(bias, [(0, max(keys - bias.shape[-1], 0))], value=-math.inf)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tracer,
    cosines: Tracer,
    sines: Tracer,
    position_ids: Indices | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tracer:
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    size = rotary_embedding_dim or heads.shape[3]
    if position_ids is not None:
        cosines, sines = take(cosines, position_ids, 0), take(sines, position_ids, 0)
    if any(table.ndim != 3 or 2 * table.shape[2] != size for table in (cosines, sines)):
        raise ShapeError(
            f"expected {size / 2:g} angles for each position; got {cosines.shape} and {sines.shape}"
        )
    cosines, sines = widen(cosines[:, None]), widen(sines[:, None])
    turning, rest = widen(heads[..., :size]), heads[..., size:]
    if interleaved:
        first, second = turning[..., ::2], turning[..., 1::2]
    else:
        first, second = turning[..., : size // 2], turning[..., size // 2 :]
    parts = [first * cosines - second * sines, first * sines + second * cosines]
    pairs = stack([convert(part, x.dtype) for part in parts], -1 if interleaved else -2)
    turned = reshaped(pairs, turning.shape)
    turned = concatenate([turned, rest], 3) if rest.size else turned
    return turned if x.ndim == 4 else join_heads(turned)
