"""Normalizations. Each works in float32 or wider, whatever its `stash_type`, and rounds once."""

from __future__ import annotations

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import FLOAT64
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, normalize_axis, reshaped, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.padding import padded, windows
from narrowcast.ops.moving.rearranging import repeat
from narrowcast.ops.moving.shapes import require_rank
from narrowcast.ops.nn import channel_norms
from narrowcast.ops.nn.layers import inverse_rms, layer_norm, rms_norm
from narrowcast.ops.reducing.norms import vector_norm
from narrowcast.ops.reducing.reductions import mean, sum_
from narrowcast.trace import Tracer

EPSILON = 9.999999747378752e-06
"""ONNX's default: 1e-5 in float32."""


@operator("LayerNormalization", traits=Trait.CONTINUOUS)
def layer_normalization(
    x: Tracer,
    scale: Tracer,
    bias: Tracer | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    axes, values = axes_from(axis, x), _stashed(x, stash_type)
    result = convert(layer_norm(values, scale, bias, axis=axes, eps=epsilon), x.dtype)
    if output_count == 1:
        return (result,)
    centre = mean(values, axes, keepdims=True)
    statistics = centre, inverse_rms(values - centre, axes, epsilon)
    return result, *(convert(each, element_type(stash_type)) for each in statistics)


@operator("RMSNormalization", since=23, traits=Trait.CONTINUOUS)
def rms_normalization(
    x: Tracer, scale: Tracer, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Tracer:
    result = rms_norm(_stashed(x, stash_type), scale, axis=axes_from(axis, x), eps=epsilon)
    return convert(result, scale.dtype)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Tracer,
    scale: Tracer,
    bias: Tracer,
    *,
    epsilon: float = EPSILON,
    num_groups: int,
    stash_type: int = 1,
) -> Tracer:
    values = convert(x, FLOAT64) if element_type(stash_type) == FLOAT64 else x
    return convert(channel_norms.group_norm(values, num_groups, scale, bias, eps=epsilon), x.dtype)


@operator("GroupNormalization", since=18)
def group_normalization_with_shared_scales(
    x: Tracer, scale: Tracer, bias: Tracer, *, epsilon: float = EPSILON, num_groups: int
) -> Tracer:
    """Before opset 21, a whole group has one scale and one bias."""
    scale, bias = (repeat(each, channel_norms.group_size(x, num_groups)) for each in (scale, bias))
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=num_groups)


@operator("InstanceNormalization")
def instance_normalization(
    x: Tracer, scale: Tracer, bias: Tracer, *, epsilon: float = EPSILON
) -> Tracer:
    require_rank(x, 2)
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=x.shape[1])


@operator("BatchNormalization", since=14, traits=Trait.CONTINUOUS)
def batch_normalization(
    x: Tracer,
    scale: Tracer,
    bias: Tracer,
    centre: Tracer,
    variance: Tracer,
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.8999999761581421,
    training_mode: int = 0,
) -> tuple[Tracer, ...]:
    values = x if x.ndim > 1 else reshaped(x, (x.size, 1))
    running = []
    if training_mode:
        seen = channel_norms.batch_statistics(values)
        for old, new in zip((centre, variance), seen, strict=True):
            running.append(convert(widen(old) * momentum + new * (1 - momentum), old.dtype))
        centre, variance = seen
    result = channel_norms.batch_norm(values, centre, variance, scale, bias, eps=epsilon)
    return reshaped(result, x.shape), *running


@operator("BatchNormalization", traits=Trait.CONTINUOUS)
def batch_normalization_for_inference(
    x: Tracer,
    scale: Tracer,
    bias: Tracer,
    centre: Tracer,
    variance: Tracer,
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.9,
    spatial: int = 1,
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    """Without `spatial`, the parameters have further axes, which is all that it changes."""
    if output_count > 1:
        raise UnsupportedError("expected opset 14 or later for the outputs of training")
    return batch_normalization(x, scale, bias, centre, variance, epsilon=epsilon)


@operator("LpNormalization")
def lp_normalization(x: Tracer, *, axis: int = -1, p: int = 2) -> Tracer:
    """A row of zeros stays zeros."""
    if p not in (1, 2):
        raise ArgumentError(f"p must be 1 or 2; got {p}")
    length = vector_norm(widen(x), axis=axis, keepdims=True, ord=p)
    return convert(widen(x) / where(length == 0, 1, length), x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tracer,
    *,
    alpha: float = 9.999999747378752e-05,
    beta: float = 0.75,
    bias: float = 1.0,
    size: int,
) -> Tracer:
    require_rank(x, 2)
    if size < 1:
        raise ArgumentError(f"expected a size above 0; got {size}")
    values = widen(x)
    squares = padded(values * values, [((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2))
    energy = sum_(windows(squares, [size], axes=[1]), -1)
    return convert(values / (energy * (alpha / size) + bias) ** beta, x.dtype)


def axes_from(axis: int, x: Tracer) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


def _stashed(x: Tracer, stash_type: int) -> Tracer:
    return convert(x, FLOAT64) if element_type(stash_type) == FLOAT64 else widen(x)
