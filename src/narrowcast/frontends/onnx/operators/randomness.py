"""Random operators. A draw depends only on a key and on the element's position.

So it is the same on every device and in every format. `read/streams.py` says what is in a key.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import BOOL, FLOAT64, INT32, UINT64, DType, wide
from narrowcast.frontends.onnx.operators.arguments import Integers, single
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ops.casts import cast, noise, noise_at
from narrowcast.ops.core import convert, full, positions, require_kind, reshaped, widen
from narrowcast.ops.elementary import cos, log
from narrowcast.ops.elementwise.arithmetic import sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import sizes_of
from narrowcast.ops.nn.layers import softmax
from narrowcast.ops.reducing.cumulative import cumsum
from narrowcast.ops.reducing.reductions import count_nonzero
from narrowcast.trace import Indices, Tracer, lift


@operator("RandomUniform")
def uniform(
    *,
    shape: Integers,
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    node_name: str,
    counters: Sequence[Indices] = (),
) -> Tracer:
    return _between(
        _draws(sizes_of(shape), _key(seed, node_name, counters)), low, high, element_type(dtype)
    )


@operator("RandomUniformLike")
def uniform_like(
    x: Indices,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    node_name: str,
    counters: Sequence[Indices] = (),
) -> Tracer:
    return _between(
        _draws(x.shape, _key(seed, node_name, counters)), low, high, _type_like(x, dtype)
    )


@operator("RandomNormal")
def normal(
    *,
    shape: Integers,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    node_name: str,
    counters: Sequence[Indices] = (),
) -> Tracer:
    return _bell(
        _draws((2, *sizes_of(shape)), _key(seed, node_name, counters)),
        mean,
        scale,
        element_type(dtype),
    )


@operator("RandomNormalLike")
def normal_like(
    x: Indices,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    node_name: str,
    counters: Sequence[Indices] = (),
) -> Tracer:
    return _bell(
        _draws((2, *x.shape), _key(seed, node_name, counters)), mean, scale, _type_like(x, dtype)
    )


@operator("Bernoulli")
def bernoulli(
    x: Tracer,
    *,
    dtype: int | None = None,
    seed: float | None = None,
    node_name: str,
    counters: Sequence[Indices] = (),
) -> Tracer:
    return convert(_draws(x.shape, _key(seed, node_name, counters)) < x, _type_like(x, dtype))


@operator("Multinomial")
def multinomial(
    logits: Tracer,
    *,
    dtype: int | None = None,
    sample_size: int = 1,
    seed: float | None = None,
    node_name: str,
    counters: Sequence[Indices] = (),
) -> Tracer:
    if logits.ndim != 2 or not logits.shape[1]:
        raise ShapeError(f"expected logits (batch, classes); got shape {logits.shape}")
    bounds = cumsum(softmax(convert(logits, FLOAT64)), 1)[:, None]
    draws = _draws(sizes_of((len(logits), sample_size, 1)), _key(seed, node_name, counters))
    classes = count_nonzero(bounds <= draws * bounds[..., -1:], -1)
    return convert(classes, element_type(dtype) if dtype else INT32)


@operator("Dropout", since=10, role="move")
def dropout(
    x: Tracer,
    ratio: float = 0.5,
    training_mode: bool = False,
    *,
    seed: int | None = None,
    node_name: str,
    counters: Sequence[Indices] = (),
) -> tuple[Tracer, Tracer]:
    if not single(training_mode, "the training mode"):
        return x, full(x.shape, True, BOOL)
    ratio = single(ratio, "the ratio")
    if not 0 <= ratio < 1:
        raise ArgumentError(f"expected a ratio from 0 to below 1; got {ratio}")
    kept = _draws(x.shape, _key(seed, node_name, counters)) > ratio
    return convert(where(kept, widen(x) / (1 - ratio), 0), x.dtype), kept


@operator("Dropout", role="move")
def dropout_with_float_mask(x: Tracer, *, ratio: float = 0.5) -> tuple[Tracer, Tracer]:
    return x, full(x.shape, 1, x.dtype)


def _key(seed: float | None, node_name: str, counters: Sequence[Tracer]) -> Tracer:
    """Nodes with the same seed share their draws. One without has those of its name."""
    if seed is None:
        key = lift(np.frombuffer(hashlib.sha256(node_name.encode()).digest(), "<u8")[0])
    else:
        key = lift(np.float64(seed).view(np.uint64))
    for counter in counters:  # Mixing in between keeps trips (1, 0) apart from (0, 1).
        high, low = convert(noise(key, (2,)), UINT64)
        key = (high << 32 | low) + convert(counter, UINT64)
    return key


def _draws(shape: Integers, key: Tracer) -> Tracer:
    """Uniform float64 values strictly between 0 and 1.

    Each row has a stretch of the stream to itself, so that a longer row begins with the same draws.
    A voice that rounding has made one frame longer then still says the same.
    """
    *outer, length = shape or (1,)
    starts = reshaped(positions(math.prod(outer)), (*outer, 1)) * 2**32
    places = reshaped(starts + positions(length, start=1), tuple(shape))
    return (convert(noise_at(key, places), FLOAT64) + 0.5) * 2.0**-32


def _type_like(x: Tracer, code: int | None) -> DType:
    return element_type(code) if code else x.dtype


def _between(draws: Tracer, low: float, high: float, dtype: DType) -> Tracer:
    """Rounding down keeps `high` itself out."""
    require_kind(dtype, "f")
    return cast(low + (high - low) * draws, dtype, rounding="down")


def _bell(draws: Tracer, mean: float, scale: float, dtype: DType) -> Tracer:
    """The Box-Muller transform of two stacked draws."""
    require_kind(dtype, "f")
    radius, angle = convert(draws, wide(dtype))
    return convert(mean + scale * sqrt(-2 * log(radius)) * cos(2 * math.pi * angle), dtype)
