"""Attention and rotary position embeddings. Each works wide throughout.

Queries, keys and values have the shape (batch, heads, sequence, size).
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, DType, wide
from narrowcast.ops.core import common_shape, convert, full, reshaped, stretch, widen
from narrowcast.ops.elementary import tanh
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import along, concatenate, cut, stack, swapaxes
from narrowcast.ops.nn.layers import softmax
from narrowcast.ops.reducing.products import matmul
from narrowcast.ops.reducing.reductions import max_
from narrowcast.trace import Tracer

_LONG_PROMPT, _CAUSAL_PARTS = 256, 4
"""Four parts skip three eighths of the work. More would mostly lengthen the compilation."""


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
    sinks: Tracer | None = None,
    filled: Tracer | None = None,
) -> Attended:
    """`softmax(query @ key.mT * scale + bias) @ value`. Neighbouring heads may share their keys.

    `scale` is by default `size ** -0.5`. A query whose whole bias is -Inf gives zeros. `sinks` has
    one more score for each head, which takes its share of the weights and has no value. `filled`
    has shape (batch, 1, 1, keys). Keys and values where it is false count as zeros, even if NaN.
    """
    if {query.ndim, key.ndim, value.ndim} != {4} or key.shape[:3] != value.shape[:3]:
        raise ShapeError(
            "expected shapes (batch, heads, sequence, size), with a value for each key; "
            f"got {query.shape}, {key.shape} and {value.shape}"
        )
    scale = 1 / math.sqrt(max(query.shape[3], 1)) if scale is None else scale
    scores = _product_by_heads(query, swapaxes(key, 2, 3)) * scale
    if filled is not None:
        scores, value = where(filled, scores, 0), where(swapaxes(filled, 2, 3), value, 0)
    biased = capped = tanh(scores / softcap) * softcap if softcap > 0 else scores
    if bias is None:
        weights = _weights(capped, sinks)
    elif common_shape(bias.shape, scores.shape) == scores.shape:
        bias = convert(bias, scores.dtype)
        biased = capped + bias
        blind = max_(bias, -1, keepdims=True, initial=-math.inf) == -math.inf
        # The inner choice keeps NaN out of the gradient.
        weights = where(blind, 0, _weights(capped + where(blind, 0, bias), sinks))
    else:
        raise ShapeError(f"expected a mask that stretches to {scores.shape}; got {bias.shape}")
    return Attended(scores, capped, biased, weights, _product_by_heads(weights, value))


def attend_causally(
    query: Tracer, key: Tracer, value: Tracer, bias: Tracer, **options: Any
) -> Tracer:
    """`attend`'s output with its heads joined, for a bias that hides the keys after each query.

    The last query is at the last key, or before it. A long prompt goes in parts, each of which
    leaves out the keys that none of its queries sees. Those would only have added zeros.
    """
    length, outputs = query.shape[2], []
    parts = _CAUSAL_PARTS if length >= _LONG_PROMPT else 1
    bias, filled = (
        stretch(bias, (*bias.shape[:2], length, key.shape[2])),
        options.pop("filled", None),
    )
    # The last part is the longest at every length, so that all of them share a program.
    starts = [part * (length // parts - 1) for part in range(parts)]
    for start, end in itertools.pairwise([*starts, length]):
        seen = key.shape[2] - length + end
        stages = attend(
            cut(query, 2, start, end),
            cut(key, 2, 0, seen),
            cut(value, 2, 0, seen),
            cut(cut(bias, 2, start, end), 3, 0, seen),
            filled=None if filled is None else cut(filled, 3, 0, seen),
            **options,
        )
        outputs.append(join_heads(stages.output))
    return concatenate(outputs, 1)


def _weights(scores: Tracer, sinks: Tracer | None) -> Tracer:
    if sinks is None:
        return softmax(scores)
    if sinks.shape != scores.shape[1:2]:
        raise ShapeError(f"expected a sink for each of {scores.shape[1]} heads; got {sinks.shape}")
    column = stretch(along(convert(sinks, scores.dtype), 1, 4), (*scores.shape[:3], 1))
    return cut(softmax(concatenate([column, scores], 3)), 3, 1, None)


def _product_by_heads(a: Tracer, b: Tracer) -> Tracer:
    """The heads of `a` that share one of `b` become more rows, so `b` is never repeated."""
    (batch, heads, rows, depth), groups = a.shape, b.shape[1]
    if not groups or heads % groups or b.shape[0] != batch:
        raise ShapeError(
            f"expected a batch of {batch}, with heads that divide {heads}; got {b.shape[:2]}"
        )
    product = matmul(widen(reshaped(a, (batch, groups, heads // groups * rows, depth))), widen(b))
    return reshaped(product, (batch, heads, rows, b.shape[3]))


def hiding(bias: Tracer | None, visible: Tracer, dtype: DType) -> Tracer:
    """`bias`, or else zeros, in the wide form of `dtype` and with -Inf where not `visible`."""
    return where(visible, full((), 0, wide(dtype)) if bias is None else widen(bias), -math.inf)


def as_bias(mask: Tracer, dtype: DType) -> Tracer:
    """What a mask adds to the scores. Bools say which keys are visible."""
    return hiding(None, mask, dtype) if mask.dtype == BOOL else convert(mask, wide(dtype))


def rotated(x: Tracer, cosines: Tracer, sines: Tracer, *, interleaved: bool) -> Tracer:
    """`x` with one pair of its leading features turned by each angle, rounded once.

    A pair is two neighbours if `interleaved`, and otherwise one from each half of those features.
    """
    size = 2 * cosines.shape[-1]
    cosines, sines = widen(cosines), widen(sines)
    turning, rest = widen(x[..., :size]), x[..., size:]
    if interleaved:
        first, second = turning[..., ::2], turning[..., 1::2]
    else:
        first, second = turning[..., : size // 2], turning[..., size // 2 :]
    parts = [first * cosines - second * sines, first * sines + second * cosines]
    pairs = stack([convert(part, x.dtype) for part in parts], -1 if interleaved else -2)
    turned = reshaped(pairs, turning.shape)
    return concatenate([turned, rest], -1) if rest.size else turned
