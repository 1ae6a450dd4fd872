"""Attention and rotary position embeddings, with ONNX's caches, windows and short masks."""

from __future__ import annotations

import math

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import FLOAT64, DType
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, positions, reshaped
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import along, concatenate
from narrowcast.ops.nn.attention import as_bias, attend, hiding, join_heads, rotated, split_heads
from narrowcast.trace import Indices, Tracer


def after_past(
    past_key: Tracer | None, past_value: Tracer | None, key: Tracer, value: Tracer
) -> tuple[Tracer, Tracer, int]:
    """All the keys and values, and how many of them are from the past."""
    if past_key is None and past_value is None:
        return key, value, 0
    if past_key is None or past_value is None:
        raise ArgumentError("expected past_key and past_value together; got one of them")
    return concatenate([past_key, key], 2), concatenate([past_value, value], 2), past_key.shape[2]


@operator("Attention", since=23, traits=Trait.EXPONENTIAL | Trait.ABSORBS_MASKS)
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
    bias = None if mask is None else _bias_for_all_keys(mask, keys.size, dtype)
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


def _bias_for_all_keys(mask: Tracer, keys: int, dtype: DType) -> Tracer:
    """A mask that is too short hides the remaining keys."""
    bias = as_bias(mask, dtype)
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
    turned = rotated(heads, cosines[:, None], sines[:, None], interleaved=bool(interleaved))
    return turned if x.ndim == 4 else join_heads(turned)
