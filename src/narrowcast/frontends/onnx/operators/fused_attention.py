"""onnxruntime's attention operators. Each works wide throughout, and rounds once.

Their masks do not hide a key outright: they add `mask_filter_value` to its score.
"""

from __future__ import annotations

from typing import Any

from narrowcast.errors import IndexRangeError, ShapeError, UnsupportedError
from narrowcast.formats import INT64, wide
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice
from narrowcast.frontends.onnx.operators.attention import after_past
from narrowcast.frontends.onnx.operators.fused_layers import MICROSOFT, biased
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, full, positions, required, reshaped, size_value, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import checked
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import along, cut_into, stack
from narrowcast.ops.nn.attention import attend, hiding, join_heads, split_heads
from narrowcast.ops.nn.caches import rows_of, written_at
from narrowcast.ops.reducing.products import matmul
from narrowcast.trace import Indices, Tracer


@operator("Attention", domain=MICROSOFT, since=1, traits=Trait.EXPONENTIAL | Trait.ABSORBS_MASKS)
def projecting_attention(
    x: Tracer,
    weights: Tracer,
    bias: Tracer | None = None,
    mask: Indices | None = None,
    past: Tracer | None = None,
    attention_bias: Tracer | None = None,
    past_sequence_length: Indices | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Integers = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """Queries, keys and values lie side by side in `x @ weights + bias`."""
    require_choice("do_rotary", do_rotary, (0,))
    require_choice("past_present_share_buffer", past_present_share_buffer, (0,))
    results = attend_projected(
        biased(matmul(x, weights, dtype=wide(x.dtype)), bias),
        qkv_hidden_sizes,
        past,
        mask=mask,
        attention_bias=attention_bias,
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return tuple(convert(result, x.dtype) for result in results[:output_count])


def attend_projected(
    projected: Tracer, sizes: Integers, past: Tracer | None, **options: Any
) -> tuple[Tracer, ...]:
    """The output, and the keys stacked on the values if there is one shape for both."""
    query, key, value = _thirds(projected, sizes or (projected.shape[-1] // 3,) * 3)
    if past is not None and past.shape[:1] != (2,):
        raise ShapeError(f"expected a past of keys stacked on values; got shape {past.shape}")
    past_key, past_value = (None, None) if past is None else past
    output, key, value = multi_head_attention(
        query, key, value, past_key=past_key, past_value=past_value, output_count=3, **options
    )
    return (output, stack([key, value])) if key.shape == value.shape else (output,)


@operator("MultiHeadAttention", domain=MICROSOFT, since=1, traits=Trait.ABSORBS_MASKS)
def multi_head_attention(
    query: Tracer,
    key: Tracer | None = None,
    value: Tracer | None = None,
    bias: Tracer | None = None,
    mask: Indices | None = None,
    attention_bias: Tracer | None = None,
    past_key: Tracer | None = None,
    past_value: Tracer | None = None,
    past_sequence_length: Indices | None = None,
    cache_indirection: Indices | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """Keys and values that are already split into heads come from a cache, bias included.

    With `past_sequence_length`, the past is a buffer that the present shares, and keeps its size.
    """
    if key is None or value is None:
        raise UnsupportedError("packed QKV and packed KV are not supported")
    dtype = query.dtype
    sizes = [x.shape[-1] * (num_heads if x.ndim == 4 else 1) for x in (query, key, value)]
    biases = (None, None, None) if bias is None else _thirds(bias, tuple(sizes))
    query, key, value = (
        widen(x) if x.ndim == 4 else split_heads(biased(x, own), num_heads)
        for x, own in zip((query, key, value), biases, strict=True)
    )
    (batch, _, queries, _), added = query.shape, key.shape[2]
    is_shared = past_sequence_length is not None and past_key is not None
    if past_sequence_length is not None and past_key is not None and past_value is not None:
        earlier = _tokens_in(past_key, past_sequence_length, added)
        key, value = (
            written_at(past, convert(new, past.dtype), earlier)
            for past, new in ((past_key, key), (past_value, value))
        )
    else:
        key, value, count = after_past(past_key, past_value, key, value)
        earlier = size_value(count)
    present, keys = (key, value), positions(key.shape[2])
    if is_shared and cache_indirection is not None:
        sequences = _beams(cache_indirection, batch, keys, earlier)
        key, value = (rows_of(cache, sequences, keys) for cache in present)

    offsets = None if attention_bias is None else widen(attention_bias)
    filled = reshaped(keys < earlier + size_value(added), (1, 1, 1, keys.size))
    if is_shared:  # A mask or a bias need only cover the tokens.
        offsets = None if offsets is None else _covering(offsets, keys)
        mask = _covering(mask, keys) if mask is not None and mask.ndim > 1 else mask
        offsets = hiding(offsets, filled, query.dtype)
    if mask is not None:
        penalty = where(_kept(mask, batch, keys), 0, full((), mask_filter_value, query.dtype))
        offsets = penalty if offsets is None else offsets + penalty
    if unidirectional and queries > 1:
        offsets = hiding(offsets, keys <= along(positions(queries), 2, 4) + earlier, query.dtype)
    stages = attend(
        query, key, value, offsets, scale=scale or None, filled=filled if is_shared else None
    )
    output = join_heads(stages.output)
    return tuple(convert(result, dtype) for result in (output, *present)[:output_count])


def _tokens_in(buffer: Tracer, given: Tracer, added: int) -> Tracer:
    if given.size != 1 or buffer.ndim != 4:
        raise ShapeError(
            f"expected one past_sequence_length, and a past of rank 4; got shapes {given.shape} "
            f"and {buffer.shape}"
        )
    count = reshaped(convert(given, INT64), ())
    fits = (count >= 0) & (count <= size_value(buffer.shape[2] - added))
    message = "expected a past_sequence_length that leaves room for the new tokens; got another"
    return required(count, fits, IndexRangeError, message)


def _beams(indirection: Tracer, batch: int, keys: Tracer, earlier: Tracer) -> Tracer:
    """For each sequence and position, the sequence of its beam search whose row it reads."""
    if indirection.ndim != 3 or indirection.shape[0] * indirection.shape[1] != batch:
        raise ShapeError(f"expected the beams of {batch} sequences; got shape {indirection.shape}")
    searches, width, _ = indirection.shape
    own = along(positions(width), 1, 3)
    beams = checked(where(keys < earlier, _covering(indirection, keys), own), width)
    return reshaped(beams + along(positions(searches), 0, 3) * width, (batch, 1, keys.size))


def _covering(x: Tracer, keys: Tracer) -> Tracer:
    return padded(x, [(0, max(keys.size - x.shape[-1], 0))])


def _thirds(x: Tracer, sizes: Integers) -> tuple[Tracer, ...]:
    """The parts of the last axis that belong to queries, keys and values."""
    if len(sizes) != 3 or x.shape[-1:] != (sum(sizes),):
        raise ShapeError(f"expected queries, keys and values of sizes {sizes}; got shape {x.shape}")
    return cut_into(x, -1, sizes)


def _kept(mask: Tracer, batch: int, keys: Tracer) -> Tracer:
    """Which keys count, from lengths, from ends and then starts, or from a flag for each."""
    if mask.shape == (batch,):
        return keys < along(mask, 0, 4)
    if mask.shape == (2 * batch,):
        return (keys < along(mask[:batch], 0, 4)) & (keys >= along(mask[batch:], 0, 4))
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    raise UnsupportedError(
        f"expected a mask of {batch} lengths, of {2 * batch} ends and starts, or of rank 2 or 3; "
        f"got shape {mask.shape}"
    )
