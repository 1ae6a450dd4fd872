"""Gathers and scatters. An index out of range is an error, and a negative one counts from the end.

Each operator finds a coordinate for each leading axis of its data, and then reads or writes rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, FLOAT64, INT64, Format, wide
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import (
    common_type,
    convert,
    full,
    normalize_axis,
    positions,
    primitive,
    require_kind,
    reshaped,
    stretch,
)
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import checked, row_major, take
from narrowcast.ops.moving.shapes import along, ravel, require_rank
from narrowcast.trace import Indices, Tracer
from narrowcast.trace.operation import Role

_COMBINES = {"none": "set", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@operator("Gather", role="move")
def gather(x: Tracer, indices: Indices, *, axis: int = 0) -> Tracer:
    return take(x, indices, axis)


@operator("GatherElements", role="move")
def gather_elements(x: Tracer, indices: Indices, *, axis: int = 0) -> Tracer:
    return _read(x, _element_coordinates(x, indices, axis))


@operator("GatherND", role="move")
def gather_slices(x: Tracer, indices: Indices, *, batch_dims: int = 0) -> Tracer:
    return _read(x, _slice_coordinates(x, indices, batch_dims))


@operator("Scatter", role="move")
def scatter(x: Tracer, indices: Indices, updates: Tracer, *, axis: int = 0) -> Tracer:
    return scatter_elements(x, indices, updates, axis=axis)


def _scatter_role(attributes: Mapping[str, Any]) -> Role:
    return "move" if attributes.get("reduction", "none") == "none" else "compute"


@operator("ScatterElements", role=_scatter_role)
def scatter_elements(
    x: Tracer, indices: Indices, updates: Tracer, *, axis: int = 0, reduction: str = "none"
) -> Tracer:
    return _write(x, _element_coordinates(x, indices, axis), updates, reduction)


@operator("ScatterND", role=_scatter_role)
def scatter_slices(
    x: Tracer, indices: Indices, updates: Tracer, *, reduction: str = "none"
) -> Tracer:
    if indices.shape[-1:] == (0,):  # Each empty tuple stands for all of `x`.
        return _write(x[None], [full(indices.shape[:-1], 0, INT64)], updates, reduction)[0]
    return _write(x, _slice_coordinates(x, indices, 0), updates, reduction)


@operator("TensorScatter", role="move")
def update_cache(
    cache: Tracer,
    update: Tracer,
    write_indices: Indices | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tracer:
    require_choice("mode", mode, ("linear", "circular"))
    axis = normalize_axis(axis, cache.ndim)
    starts = full(cache.shape[:1], 0, INT64) if write_indices is None else write_indices
    if axis == 0 or update.ndim != cache.ndim or starts.shape != cache.shape[:1]:
        raise ShapeError(
            f"expected an update like {cache.shape}, a start for each batch and an axis after 0; "
            f"got {update.shape}, {starts.shape} and {axis}"
        )
    *leading, steps = _grid((*cache.shape[:axis], update.shape[axis]))
    places, length = along(starts, 0, axis + 1) + steps, cache.shape[axis]
    places = places % length if mode == "circular" else places
    return _write(cache, [*leading, _checked(places, length)], update, "none")


@operator("ReverseSequence", role="move")
def reverse_sequences(
    x: Tracer, sequence_lens: Indices, *, batch_axis: int = 1, time_axis: int = 0
) -> Tracer:
    require_choice("(batch_axis, time_axis)", (batch_axis, time_axis), [(1, 0), (0, 1)])
    require_rank(x, 2)
    if sequence_lens.shape != (x.shape[batch_axis],):
        raise ShapeError(f"expected {x.shape[batch_axis]} lengths; got shape {sequence_lens.shape}")
    coordinates, lengths = _grid(x.shape[:2]), along(sequence_lens, batch_axis, 2)
    times = coordinates[time_axis]
    mirrored = where(times < lengths, lengths - 1 - times, times)
    coordinates[time_axis] = _checked(mirrored, x.shape[time_axis])
    return _read(x, coordinates)


def _grid(shape: Sequence[int]) -> list[Tracer]:
    """The positions along each axis, shaped to broadcast against one another."""
    return [along(positions(size), axis, len(shape)) for axis, size in enumerate(shape)]


def _checked(indices: Tracer, size: int) -> Tracer:
    require_kind(indices.dtype, "i")
    return checked(indices, size)


def _element_coordinates(x: Tracer, indices: Tracer, axis: int) -> list[Tracer]:
    """Each index replaces its own position along `axis`."""
    axis = normalize_axis(axis, x.ndim)
    others = (other for other in range(x.ndim) if other != axis)
    if indices.ndim != x.ndim or any(indices.shape[at] > x.shape[at] for at in others):
        raise ShapeError(
            f"expected indices that fit in {x.shape} except along axis {axis}; got {indices.shape}"
        )
    coordinates = _grid(indices.shape)
    coordinates[axis] = _checked(indices, x.shape[axis])
    return coordinates


def _slice_coordinates(x: Tracer, indices: Tracer, batch_rank: int) -> list[Tracer]:
    """The last axis of `indices` holds the coordinates that follow those of the batch."""
    fits = 0 <= batch_rank < indices.ndim and 0 < indices.shape[-1] <= x.ndim - batch_rank
    if not fits or indices.shape[:batch_rank] != x.shape[:batch_rank]:
        raise ShapeError(
            f"expected tuples of indices into {x.shape}, sharing its first {batch_rank} axes; "
            f"got shape {indices.shape}"
        )
    sizes = x.shape[batch_rank : batch_rank + indices.shape[-1]]
    given = [_checked(indices[..., at], size) for at, size in enumerate(sizes)]
    return _grid(indices.shape[:-1])[:batch_rank] + given


def _as_rows(x: Tracer, coordinates: Sequence[Tracer]) -> tuple[Tracer, Tracer]:
    """`x` with the axes of the coordinates merged into one, and the row that each tuple names."""
    sizes, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    return reshaped(x, (math.prod(sizes), *rest)), row_major(coordinates, sizes)


def _read(x: Tracer, coordinates: Sequence[Tracer]) -> Tracer:
    return primitive("take", *_as_rows(x, coordinates), axis=0)


def _write(x: Tracer, coordinates: Sequence[Tracer], updates: Tracer, reduction: str) -> Tracer:
    require_choice("reduction", reduction, [*_COMBINES, "mean"])
    rows, numbers = _as_rows(x, coordinates)
    if updates.shape != (expected := (*numbers.shape, *rows.shape[1:])):
        raise ShapeError(f"expected updates of shape {expected}; got {updates.shape}")
    dtype = common_type(x, updates)
    numbers, updates = ravel(numbers), reshaped(updates, (numbers.size, *rows.shape[1:]))
    if reduction == "mean":
        result = _averaged(rows, numbers, updates)
    else:
        if dtype == BOOL:
            reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
        work = wide(dtype) if reduction in ("add", "mul") else dtype
        operands = convert(rows, work), numbers, convert(updates, work)
        result = primitive("scatter", *operands, combine=_COMBINES[reduction])
    return reshaped(convert(result, dtype), x.shape)


def _averaged(rows: Tracer, numbers: Tracer, updates: Tracer) -> Tracer:
    """The mean of each row and its updates, even where their sum is beyond the type's range."""
    require_kind(rows.dtype, "fiu")

    def total(first: Tracer, others: Tracer) -> Tracer:
        return primitive("scatter", first, numbers, others, combine="add")

    ones = full((), 1, INT64)
    counts = total(stretch(ones, rows.shape[:1]), stretch(ones, numbers.shape))
    counts = along(counts, 0, rows.ndim)
    if isinstance(rows.dtype, Format):
        return total(convert(rows, FLOAT64), convert(updates, FLOAT64)) / counts
    work = rows.dtype if rows.dtype.itemsize == 8 else INT64
    counts = convert(counts, work)
    quotients, remainders = zip(
        divmod(rows, counts), divmod(updates, take(counts, numbers, 0, mode="clip")), strict=True
    )
    return total(*quotients) + total(*remainders) // counts
