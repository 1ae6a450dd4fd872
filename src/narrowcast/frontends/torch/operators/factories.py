"""Tensors made from nothing, and random ones. A draw depends on its seed and its place alone."""

from __future__ import annotations

import math

from narrowcast.formats import FLOAT32, FLOAT64, INT64, DType
from narrowcast.frontends.torch.operators.registry import Number, Sizes, aten
from narrowcast.ir import Trait
from narrowcast.ops.casts import noise
from narrowcast.ops.core import convert, full, positions, stretch
from narrowcast.ops.elementary import cos, log
from narrowcast.ops.elementwise.arithmetic import add, sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving import constructors, ranges
from narrowcast.trace import Indices, Tracer, lift


def _shape(size: Sizes | None, like: Sizes) -> Sizes:
    return like if size is None else size


@aten("full full_like new_full fill scalar_tensor", role="move", fills=("fill_value", "value", "s"))
def filled(
    like: Sizes = (),
    size: Sizes | None = None,
    fill_value: Number | None = None,
    value: Number | None = None,
    s: Number | None = None,
    *,
    dtype: DType,
) -> Tracer:
    number = next(x for x in (fill_value, value, s) if x is not None)
    return stretch(convert(lift(number), dtype), _shape(size, like))


@aten("zeros zeros_like new_zeros zero empty empty_like new_empty", role="move")
def zeros(like: Sizes = (), size: Sizes | None = None, *, dtype: DType) -> Tracer:
    return full(_shape(size, like), 0, dtype)


@aten("empty_strided new_empty_strided empty_permuted", role="move")
def laid_out(
    size: Sizes, like: Sizes = (), stride: Sizes = (), physical_layout: Sizes = (), *, dtype: DType
) -> Tracer:
    return full(size, 0, dtype)


@aten("ones ones_like new_ones", role="move")
def ones(like: Sizes = (), size: Sizes | None = None, *, dtype: DType) -> Tracer:
    return full(_shape(size, like), 1, dtype)


@aten("eye", role="move")
def eye(n: int, m: int | None = None, *, dtype: DType) -> Tracer:
    return constructors.eye(n, m, dtype=dtype)


@aten("arange", traits=Trait.COUNT)
def arange(end: float, start: float = 0, step: float = 1) -> Tracer:
    if any(isinstance(x, float) for x in (start, end, step)):
        return add(convert(positions(math.ceil((end - start) / step)), FLOAT64) * step, start)
    first: int = start  # type: ignore[assignment]
    length: int = max(-((start - end) // step), 0)  # type: ignore[assignment]
    return positions(length, first) if step == 1 else add(positions(length) * step, start)


@aten("iota", traits=Trait.COUNT)
def iota(length: int, start: int, step: int, requires_grad: bool) -> Tracer:
    return add(convert(positions(length), INT64) * step, start)


@aten("linspace", traits=Trait.RAMP)
def linspace(start: Number, end: Number, steps: int) -> Tracer:
    values = ranges.linspace(start, end, steps, dtype=FLOAT64)
    assert isinstance(values, Tracer)
    return values


def uniform_draws(seed: Tracer, shape: Sizes) -> Tracer:
    """In float32, from 0 to below 1."""
    draws: Tracer = convert(noise(seed, shape) >> 8, FLOAT32) * 2.0**-24
    return draws


def dropped(x: Tracer, share: float, seed: Tracer | None, shape: Sizes | None = None) -> Tracer:
    if seed is None:
        return x
    is_kept = uniform_draws(seed, _shape(shape, x.shape)) >= share
    kept: Tracer = x * where(is_kept, full((), 1 / (1 - share) if share < 1 else 0, x.dtype), 0)
    return kept


@aten("dropout", traits=Trait.SCALING)
def dropout(x: Tracer, p: float, train: bool, seed: Indices | None = None) -> Tracer:
    return dropped(x, p, seed)


@aten("feature_dropout", traits=Trait.SCALING)
def feature_dropout(x: Tracer, p: float, train: bool, seed: Indices | None = None) -> Tracer:
    return dropped(x, p, seed, (*x.shape[:2], *[1] * (x.ndim - 2)))


@aten("rand rand_like uniform")
def uniform(
    seed: Indices, like: Sizes = (), size: Sizes | None = None, from_: float = 0, to: float = 1
) -> Tracer:
    return add(uniform_draws(seed, _shape(size, like)) * (to - from_), from_)


@aten("randn randn_like normal")
def normal(
    seed: Indices, like: Sizes = (), size: Sizes | None = None, mean: Number = 0, std: Number = 1
) -> Tracer:
    """By the Box-Muller transform."""
    shape = _shape(size, like) or (lift(mean) + lift(std)).shape
    radius, angle = uniform_draws(seed, (2, *shape))
    return add(sqrt(-2 * log(1 - radius)) * cos(2 * math.pi * angle) * std, mean)


@aten("bernoulli")
def bernoulli(x: Tracer, seed: Indices, p: Number | None = None) -> Tracer:
    drawn: Tracer = uniform_draws(seed, x.shape) < (x if p is None else p)
    return drawn
