"""Norms of (batch, channels, *space) with a weight and a bias for each channel.

Each works wide, and rounds once to the type of `x`. An instance norm has a group for each channel.
"""

from __future__ import annotations

import math

from narrowcast.errors import ShapeError
from narrowcast.ops.core import convert, reshaped, widen
from narrowcast.ops.elementary import rsqrt
from narrowcast.ops.nn.layers import layer_norm
from narrowcast.ops.reducing.reductions import mean
from narrowcast.ops.reducing.statistics import var
from narrowcast.trace import Tracer


def group_norm(x: Tracer, groups: int, weight: Tracer, bias: Tracer, *, eps: float) -> Tracer:
    shape = (x.shape[0], groups, group_size(x, groups) * math.prod(x.shape[2:]))
    standard = reshaped(layer_norm(reshaped(widen(x), shape), eps=eps), x.shape)
    return convert(standard * _by_channel(weight, x) + _by_channel(bias, x), x.dtype)


def batch_norm(
    x: Tracer, centre: Tracer, variance: Tracer, weight: Tracer, bias: Tracer, *, eps: float
) -> Tracer:
    """In training, `centre` and `variance` are the `batch_statistics`."""
    factor = _by_channel(weight, x) * rsqrt(_by_channel(variance, x) + eps)
    return convert((widen(x) - _by_channel(centre, x)) * factor + _by_channel(bias, x), x.dtype)


def batch_statistics(x: Tracer) -> tuple[Tracer, Tracer]:
    """Each channel's mean, and its mean squared deviation. They are wide."""
    values, axes = widen(x), (0, *range(2, x.ndim))
    return mean(values, axes), var(values, axes)


def group_size(x: Tracer, groups: int) -> int:
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"expected channels that make {groups} equal groups; got shape {x.shape}")
    return x.shape[1] // groups


def _by_channel(parameter: Tracer, x: Tracer) -> Tracer:
    """`parameter`, wide and lined up with the axes of `x` from the channels on."""
    if not parameter.ndim or parameter.shape != x.shape[1 : 1 + parameter.ndim]:
        raise ShapeError(f"expected a number for each channel of {x.shape}; got {parameter.shape}")
    return reshaped(widen(parameter), parameter.shape + (1,) * (x.ndim - 1 - parameter.ndim))
