"""Reading and writing elements by their indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from narrowcast.errors import IndexRangeError, UnsupportedError
from narrowcast.formats import BOOL, INT64, kind
from narrowcast.frontends.torch.operators.registry import Number, Sizes, aten
from narrowcast.ops.core import (
    common_shape,
    convert,
    full,
    normalize_axis,
    positions,
    required,
    reshaped,
    stretch,
)
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.gradients import stop_gradient
from narrowcast.ops.moving import indexing, subscripts
from narrowcast.ops.moving.keys import read_key
from narrowcast.ops.moving.shapes import moveaxis, ravel, with_rank
from narrowcast.ops.reducing import sorting
from narrowcast.ops.reducing.cumulative import cumsum
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.trace import Indices, Tracer, lift

_COMBINATIONS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def unwrapped(indices: Tracer) -> Tracer:
    """Only in a subscript does a negative index count from the end."""
    indices = convert(indices, INT64)
    return required(indices, indices >= 0, IndexRangeError, "expected no negative index")


def _key(indices: Sequence[Tracer | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x for x in indices)


def _front(x: Tracer, shape: Sizes) -> Tracer:
    return x[tuple(map(slice, shape))] if x.shape != shape else x


@aten("embedding", role="move")
def embedding(weight: Tracer, indices: Indices, padding_idx: int = -1) -> Tracer:
    rows = indexing.take(weight, unwrapped(indices), 0)
    if padding_idx < 0:
        return rows
    return where(indices[..., None] == padding_idx, stop_gradient(rows), rows)


@aten("embedding_bag")
def embedding_bag(
    weight: Tracer,
    indices: Indices,
    offsets: Indices,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    per_sample_weights: Tracer | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tracer, ...]:
    """All results but the first are only for PyTorch's own way back."""
    if scale_grad_by_freq:
        raise UnsupportedError("expected no scale_grad_by_freq; got True")
    rows, count = embedding(weight, indices), offsets.shape[0] - include_last_offset
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    bags = sorting.searchsorted(offsets, positions(indices.shape[0]), "right") - 1
    if padding_idx is not None:  # Those go to a bag that is dropped.
        bags = where(indices == padding_idx % weight.shape[0], count, bags)
    empty, places = full((count + 1, weight.shape[1]), 0, rows.dtype), bags[:, None]
    how = ("sum", "mean", "amax")[mode]
    totals = scatter_reduce(empty, 0, stretch(places, rows.shape), rows, how, include_self=False)
    return totals[:count], bags, offsets, offsets


@aten("index _unsafe_index", role="move")
def index(x: Tracer, indices: Sequence[Indices | None]) -> Tracer:
    picked: Tracer = subscripts.subscript(x, _key(indices))
    return picked


@aten("index_select", role="move")
def index_select(x: Tracer, dim: int, index: Indices) -> Tracer:
    picked = indexing.take(x, with_rank(unwrapped(index), 1), dim)
    return picked if x.ndim else picked[0]


@aten("gather", role="move")
def gather(x: Tracer, dim: int, index: Indices) -> Tracer:
    if not index.size:  # It may then have any rank.
        return full(index.shape, 0, x.dtype)
    places = with_rank(unwrapped(index), 1)
    axis = normalize_axis(dim, places.ndim)
    picked = indexing.gather(with_rank(x, 1), indexing.along_axis(places, axis, places.shape))
    return picked if index.ndim else picked[0]


@aten("index_put _unsafe_index_put")
def index_put(
    x: Tracer, indices: Sequence[Indices | None], values: Tracer, accumulate: bool = False
) -> Tracer:
    key = read_key(_key(indices), x.shape)
    if not key.has_traced_mask:
        return subscripts.setitem(
            x, key.arrays, values, key.selection, "add" if accumulate else "set"
        )
    if len(key.arrays) > 1:
        raise UnsupportedError("expected one mask as the index. Write it with torch.where")
    start = full(x.shape, 0, x.dtype) if accumulate else x
    written = subscripts.set_where(start, *key.arrays, values, key.selection)
    return x + written if accumulate else written


def _scattered(x: Tracer, dim: int, index: Tracer, src: Number, combine: str) -> Tracer:
    places, values = with_rank(unwrapped(index), 1), convert(lift(src), x.dtype)
    values = _front(values, places.shape) if values.ndim else stretch(values, places.shape)
    coordinates = indexing.along_axis(places, normalize_axis(dim, places.ndim), places.shape)
    return reshaped(indexing.scatter(with_rank(x, 1), coordinates, values, combine), x.shape)


@aten("scatter", fills=("value",))
def scatter(
    x: Tracer,
    dim: int,
    index: Indices,
    src: Tracer | None = None,
    value: Number = 0,
    reduce: str = "set",
) -> Tracer:
    return _scattered(x, dim, index, value if src is None else src, reduce)


@aten("scatter_add")
def scatter_add(x: Tracer, dim: int, index: Indices, src: Tracer) -> Tracer:
    return _scattered(x, dim, index, src, "add")


@aten("scatter_reduce")
def scatter_reduce(
    x: Tracer, dim: int, index: Indices, src: Tracer, reduce: str, include_self: bool = True
) -> Tracer:
    if not include_self:  # One of its own floats would tie, and take a share of the derivative.
        extreme = (-math.inf if reduce == "amax" else math.inf) if kind(x.dtype) == "f" else src
        start = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, extreme)
        x = _scattered(x, dim, index, start, "set")
    if reduce != "mean":
        return _scattered(x, dim, index, src, _COMBINATIONS[reduce])
    counts = _scattered(full(x.shape, include_self, x.dtype), dim, index, 1, "add")
    total, counts = _scattered(x, dim, index, src, "add"), where(counts == 0, 1, counts)
    mean: Tracer = total // counts if x.dtype == INT64 else total / counts
    return mean


@aten("masked_scatter", role="move")
def masked_scatter(x: Tracer, mask: Indices, source: Tracer) -> Tracer:
    shape = common_shape(x.shape, mask.shape)
    if not source.size:
        return stretch(x, shape)
    chosen = ravel(stretch(mask, shape))
    values = indexing.take(ravel(source), where(chosen, cumsum(chosen) - 1, 0))
    return where(mask, reshaped(values, shape), x)


def _rows_combined(x: Tracer, dim: int, index: Tracer, source: Tracer, combine: str) -> Tracer:
    rows, places = moveaxis(x, dim, 0), with_rank(unwrapped(index), 1)
    return moveaxis(indexing.scatter(rows, [places], moveaxis(source, dim, 0), combine), 0, dim)


@aten("index_copy", role="move")
def index_copy(x: Tracer, dim: int, index: Indices, source: Tracer) -> Tracer:
    return _rows_combined(x, dim, index, source, "set")


@aten("index_add")
def index_add(x: Tracer, dim: int, index: Indices, source: Tracer, alpha: float = 1) -> Tracer:
    return _rows_combined(x, dim, index, source * alpha, "add")


@aten("slice_scatter", role="move")
def slice_scatter(
    x: Tracer,
    src: Tracer,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tracer:
    key = read_key((*[slice(None)] * normalize_axis(dim, x.ndim), slice(start, end, step)), x.shape)
    return subscripts.setitem(x, [], src, key.selection)


@aten("one_hot")
def one_hot(x: Indices, num_classes: int) -> Tracer:
    classes = indexing.checked(unwrapped(x), num_classes)
    hot: Tracer = classes[..., None] == positions(num_classes)
    return hot


@aten("searchsorted", traits=sorting.searchsorted.traits)
def searchsorted(
    sorted_sequence: Tracer,
    x: Number,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tracer:
    is_right = right or side == "right"
    if sorted_sequence.ndim == 1:
        return sorting.searchsorted(sorted_sequence, x, "right" if is_right else "left")
    bounds, values = sorted_sequence[..., None, :], lift(x)[..., None]
    return sum_(convert(~(bounds > values if is_right else bounds >= values), BOOL), -1)


@aten("bucketize", traits=sorting.searchsorted.traits)
def bucketize(
    x: Number, boundaries: Tracer, out_int32: bool = False, right: bool = False
) -> Tracer:
    return searchsorted(boundaries, x, out_int32, right)
