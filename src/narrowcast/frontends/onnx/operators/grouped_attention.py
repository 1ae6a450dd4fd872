"""onnxruntime's attention and rotary embedding for decoders, whose sequences are padded at the end.

Each works wide throughout. Only the keys are rounded on the way, as they enter the cache.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from narrowcast.errors import ArgumentError, IndexRangeError, ShapeError, UnsupportedError
from narrowcast.formats import INT64
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice, single
from narrowcast.frontends.onnx.operators.fused_layers import MICROSOFT
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ir.sizes import largest, smallest
from narrowcast.ops.core import (
    convert,
    full,
    positions,
    required,
    reshaped,
    size_value,
    stretch,
    widen,
)
from narrowcast.ops.elementwise.arithmetic import clip
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import along, concatenate, cut, cut_into
from narrowcast.ops.nn.attention import (
    attend,
    attend_causally,
    hiding,
    join_heads,
    rotated,
    split_heads,
)
from narrowcast.ops.nn.caches import written_at
from narrowcast.ops.nn.layers import rms_norm
from narrowcast.trace import Indices, Tracer

_NORM_EPSILON = 9.999999974752427e-07
"""onnxruntime's default: 1e-6 in float32."""


@operator("RotaryEmbedding", domain=MICROSOFT, since=1)
def rotary_embedding(
    x: Tracer,
    position_ids: Indices,
    cosines: Tracer,
    sines: Tracer,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tracer:
    """A single position id is that of each sequence's first token. No provider reads `scale`."""
    _require_tables(cosines, sines)
    if x.ndim == 3 and rotary_embedding_dim and not num_heads:
        raise ArgumentError("expected num_heads with rotary_embedding_dim; got none")
    size = rotary_embedding_dim or 2 * cosines.shape[1]
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[-1] // max(size, 1))
    if size % 2 or size > 2 * cosines.shape[1]:
        raise ShapeError(f"expected {size / 2:g} angles for each position; got {cosines.shape}")
    batch, _, length, _ = heads.shape
    if position_ids.ndim <= 1 and position_ids.size == 1:
        position_ids = reshaped(position_ids, (1, 1)) + positions(length)
    elif position_ids.shape != (batch, length):
        raise ShapeError(f"expected one position, or {(batch, length)}; got {position_ids.shape}")
    tables = (cut(table, 1, 0, size // 2) for table in (cosines, sines))
    turned = _turned(heads, position_ids, *tables, interleaved=interleaved)
    return turned if x.ndim == 4 else join_heads(turned)


def _require_tables(cosines: Tracer, sines: Tracer) -> None:
    if cosines.ndim != 2 or cosines.shape != sines.shape:
        raise ShapeError(
            f"expected cosines and sines of one shape, (positions, angles); got {cosines.shape} "
            f"and {sines.shape}"
        )


def _turned(x: Tracer, ids: Tracer, cosines: Tracer, sines: Tracer, *, interleaved: int) -> Tracer:
    if 2 * cosines.shape[1] > x.shape[3]:
        raise ShapeError(f"expected at most {x.shape[3] // 2} angles; got shape {cosines.shape}")
    ids = required(ids, ids >= 0, IndexRangeError, "expected positions from 0 up; got one below")
    cosines, sines = (take(table, ids, 0)[:, None] for table in (cosines, sines))
    return rotated(x, cosines, sines, interleaved=bool(interleaved))


class _Step(NamedTuple):
    """Where the new tokens go. Each tracer has the shape (batch, 1, 1, 1)."""

    starts: Tracer
    """The tokens that each sequence has in the cache already."""
    ends: Tracer
    """Those that it has afterward, without padding."""
    total: int
    """A bound on `ends`."""
    appends: bool
    """Whether the new tokens go right after all of the past."""


@operator(
    "GroupQueryAttention", domain=MICROSOFT, since=1, traits=Trait.EXPONENTIAL | Trait.ABSORBS_MASKS
)
def group_query_attention(
    query: Tracer,
    key: Tracer | None = None,
    value: Tracer | None = None,
    past_key: Tracer | None = None,
    past_value: Tracer | None = None,
    seqlens_k: Indices | None = None,
    total_sequence_length: Integers | int | None = None,
    cosines: Tracer | None = None,
    sines: Tracer | None = None,
    position_ids: Indices | None = None,
    attention_bias: Tracer | None = None,
    head_sink: Tracer | None = None,
    k_scale: Tracer | None = None,
    v_scale: Tracer | None = None,
    q_norm_weight: Tracer | None = None,
    k_norm_weight: Tracer | None = None,
    query_seqlens: Indices | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = _NORM_EPSILON,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """The cache grows to `total_sequence_length`. A longer past keeps its size."""
    require_choice("k_quant_type", k_quant_type, ("NONE",))
    require_choice("v_quant_type", v_quant_type, ("NONE",))
    require_choice("sliding_window_cache", sliding_window_cache, (0,))
    require_choice("qk_output", qk_output, (0, 1, 2))
    if k_scale is not None or v_scale is not None:
        raise UnsupportedError("k_scale and v_scale, of a quantized cache, are not supported")
    if seqlens_k is None or total_sequence_length is None:
        raise ArgumentError("expected seqlens_k and total_sequence_length; got none")
    dtype = query.dtype
    query, key, value = _heads(query, key, value, num_heads, kv_num_heads)
    past_key, past_value = _pasts(past_key, past_value, key, value)
    total = single(total_sequence_length, "total_sequence_length")
    step = _step(seqlens_k, query_seqlens, total, past_key, key)
    places = step.starts + along(positions(query.shape[2]), 2, 4)  # Of the queries, among the keys.

    query, key = widen(query), widen(key)
    if q_norm_weight is not None:
        query = rms_norm(query, q_norm_weight, eps=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        key = rms_norm(key, k_norm_weight, eps=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cosines is None or sines is None:
            raise ArgumentError("expected cos_cache and sin_cache with do_rotary; got none")
        _require_tables(cosines, sines)
        ids = _position_ids(position_ids, places, step)
        query, key = (
            _turned(x, ids, cosines, sines, interleaved=rotary_interleaved) for x in (query, key)
        )
    present = _present(past_key, convert(key, dtype), step), _present(past_value, value, step)

    keys = positions(total)
    visible = filled = keys < step.ends
    if causal:
        visible = visible & (keys <= places)
    if local_window_size >= 0:
        visible = visible & (keys > places - local_window_size)
    if attention_bias is not None:
        attention_bias = cut(cut(attention_bias, 2, 0, query.shape[2]), 3, 0, total)
    if head_sink is None and smooth_softmax:
        head_sink = full((num_heads,), 0, dtype)
    key, value = (cut(cache, 2, 0, total) for cache in present)
    operands = query, key, value, hiding(attention_bias, visible, dtype)
    options: dict[str, Any] = {"scale": scale or None, "softcap": softcap, "sinks": head_sink}
    options["filled"] = None if step.appends else filled
    if causal and query_seqlens is None and not qk_output:
        return (convert(attend_causally(*operands, **options), dtype), *present)[:output_count]
    stages = attend(*operands, **options)
    shown = stages.weights if qk_output == 2 else where(visible, stages.biased, 0)
    results = convert(join_heads(stages.output), dtype), *present, convert(shown, dtype)
    return results[:output_count]


def _heads(
    query: Tracer, key: Tracer | None, value: Tracer | None, heads: int, groups: int
) -> tuple[Tracer, ...]:
    """Without keys and values, they are packed after the queries."""
    if groups < 1 or heads < 1 or heads % groups:
        raise ArgumentError(f"expected kv_num_heads to divide {heads} heads; got {groups}")
    if key is None and value is None:
        return cut_into(split_heads(query, heads + 2 * groups), 1, (heads, groups, groups))
    if key is None or value is None:
        raise ArgumentError("expected key and value together; got one of them")
    if not query.shape[:2] == key.shape[:2] == value.shape[:2]:
        raise ShapeError(
            f"expected a key and a value for each query of {query.shape}; got {key.shape} and "
            f"{value.shape}"
        )
    return split_heads(query, heads), split_heads(key, groups), split_heads(value, groups)


def _pasts(
    past_key: Tracer | None, past_value: Tracer | None, key: Tracer, value: Tracer
) -> tuple[Tracer, Tracer]:
    if past_key is None and past_value is None:
        return cut(key, 2, 0, 0), cut(value, 2, 0, 0)
    if past_key is None or past_value is None:
        raise ArgumentError("expected past_key and past_value together; got one of them")
    for past, new in ((past_key, key), (past_value, value)):
        expected = (*new.shape[:2], *past_key.shape[2:3], new.shape[3])
        if past.shape != expected or past.dtype != new.dtype:
            raise ShapeError(
                f"expected a past of {new.dtype}{list(expected)}; got {past.node.type}"
            )
    return past_key, past_value


def _step(last: Tracer, counts: Tracer | None, total: int, past: Tracer, new: Tracer) -> _Step:
    """`last` is each sequence's last position, and `counts` how many new tokens are no padding."""
    (batch, _, length, _), earlier = new.shape, past.shape[2]
    for name, lengths in (("seqlens_k", last), ("query_seqlens", counts)):
        if lengths is not None and lengths.size != batch:
            raise ShapeError(f"expected {name} for {batch} sequences; got shape {lengths.shape}")
    if not length <= total <= earlier + length:
        raise ShapeError(
            f"expected a total_sequence_length from {length} to {earlier + length}; got {total}"
        )
    ends = along(convert(last, INT64), 0, 4) + 1
    fits = (ends >= 1) & (ends <= size_value(total))
    expectation = "seqlens_k + 1 to count the past and the new tokens, within total_sequence_length"
    if counts is not None:
        counts = along(convert(counts, INT64), 0, 4)
        starts, appends = ends - counts, False
        room = smallest(earlier, largest(earlier, total) - length)
        fits &= (counts >= 0) & (counts <= size_value(length)) & (starts <= size_value(room))
    elif length == total:  # A first prompt, whose padding goes into the cache too.
        starts, appends = full(ends.shape, 0, INT64), earlier == 0
    else:
        starts, appends = ends - size_value(length), batch == 1 and total == earlier + length
        if appends:
            fits = ends == size_value(total)
            expectation = "seqlens_k + 1 of a single growing sequence to be total_sequence_length"
    message = f"expected {expectation}; got a length that does not"
    fits &= starts >= 0
    starts, ends = (required(x, fits, IndexRangeError, message) for x in (starts, ends))
    return _Step(starts, ends, total, appends)


def _position_ids(given: Tracer | None, places: Tracer, step: _Step) -> Tracer:
    """Padding may lie past the end of the tables, so it takes its sequence's last position."""
    batch, _, length, _ = places.shape
    if given is None:
        return reshaped(clip(places, 0, step.ends - 1), (batch, length))
    if given.ndim != 2 or given.shape[0] != batch or given.shape[1] < length:
        raise ShapeError(f"expected position_ids of shape {(batch, length)}; got {given.shape}")
    if length == step.total:  # Of a first prompt, onnxruntime reads only the very first.
        return stretch(given[:1, :1] + positions(length), (batch, length))
    return cut(given, 1, 0, length)


def _present(past: Tracer, new: Tracer, step: _Step) -> Tracer:
    if step.appends:
        return concatenate([past, new], 2)
    if step.total > past.shape[2]:
        past = padded(past, [(0, step.total - past.shape[2]), (0, 0)])
    return written_at(past, new, step.starts)
