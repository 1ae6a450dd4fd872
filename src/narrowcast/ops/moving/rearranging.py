"""Reversing, rotating and repeating elements. Nothing here rounds."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.ir import Shape
from narrowcast.ops.core import (
    Axes,
    broadcast,
    integer,
    integers,
    normalize_axes,
    normalize_axis,
    primitive,
    reshaped,
    stretch,
)
from narrowcast.ops.moving.shapes import (
    along,
    concatenate,
    cut,
    flipped,
    ravel,
    sizes_of,
    swapaxes,
    with_rank,
)
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Operation, Tracer, implements, lift, operation


@operation(np.flip, role="move")
def flip(m: Tracer, axis: Axes = None) -> Tracer:
    for each in normalize_axes(axis, m.ndim):
        m = flipped(m, each)
    return m


@operation(np.fliplr, role="move")
def fliplr(m: Tracer) -> Tracer:
    return flip(m, 1)


@operation(np.flipud, role="move")
def flipud(m: Tracer) -> Tracer:
    return flip(m, 0)


@operation(np.rot90, role="move")
def rot90(m: Tracer, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tracer:
    plane = normalize_axes(axes, m.ndim)
    if len(plane) != 2:
        raise ShapeError(f"expected two axes; got {axes}")
    for _ in range(integer(k, "the number of turns") % 4):
        m = swapaxes(flip(m, plane[1]), *plane)
    return m


@operation(np.roll, role="move")
def roll(a: Tracer, shift: Any, axis: Axes = None) -> Tracer:
    if axis is None:
        return reshaped(roll(ravel(a), shift, 0), a.shape)
    shifts, axes = integers(shift, "a shift"), integers(axis, "an axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"expected one shift, or one for each of the axes {axes}; got {shifts}")
    for distance, given in np.broadcast(shifts, axes):
        along_axis = normalize_axis(given, a.ndim)
        if seam := -int(distance) % max(a.shape[along_axis], 1):
            halves = [cut(a, along_axis, seam, None), cut(a, along_axis, 0, seam)]
            a = concatenate(halves, along_axis)
    return a


@operation(np.tile, role="move")
def tile(A: Tracer, reps: Any) -> Tracer:
    counts = sizes_of(reps)
    tiled = with_rank(A, len(counts))
    for axis, copies in enumerate(counts, start=tiled.ndim - len(counts)):
        tiled = _copies(tiled, axis, copies, new_axis=axis)
    return tiled


@operation(np.repeat, role="move")
def repeat(a: Tracer, repeats: Any, axis: int | None = None) -> Tracer:
    """`repeats` sets the shape of the result, so it cannot be traced."""
    a, axis = (ravel(a), 0) if axis is None else (with_rank(a, 1), axis)
    axis, counts = normalize_axis(axis, a.ndim), sizes_of(repeats)
    if len(counts) == 1:
        return _copies(a, axis, counts[0], new_axis=axis + 1)
    if len(counts) != a.shape[axis]:
        raise ShapeError(f"expected one count, or {a.shape[axis]}; got {len(counts)}")
    require_numbers(sum(counts), "the places to repeat")
    sources = np.arange(len(counts), dtype=np.int64).repeat(np.array(counts, np.int64))
    return primitive("take", a, lift(sources), axis=axis)


def _copies(a: Tracer, axis: int, copies: int, new_axis: int) -> Tracer:
    """Copies along a new axis, which then merges into its neighbour `axis`."""

    def with_new_axis(size: int) -> Shape:
        return (*a.shape[:new_axis], size, *a.shape[new_axis:])

    copied = stretch(reshaped(a, with_new_axis(1)), with_new_axis(copies))
    return reshaped(copied, (*a.shape[:axis], copies * a.shape[axis], *a.shape[axis + 1 :]))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tracer, ...]:
    return _broadcast_arrays(args)


@operation(role="move")
def _broadcast_arrays(arrays: Sequence[Tracer]) -> tuple[Tracer, ...]:
    return tuple(broadcast(*arrays))


@implements(np.meshgrid)
def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Tracer, ...]:
    return _grid(xi, sparse, indexing)


@partial(Operation, role="move", name="meshgrid")
def _grid(vectors: Sequence[Tracer], sparse: bool, indexing: str) -> tuple[Tracer, ...]:
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"indexing must be 'xy' or 'ij'; got {indexing!r}")
    rank = len(vectors)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else list(range(rank))
    lines = [along(vector, axis, rank) for vector, axis in zip(vectors, axes, strict=True)]
    return tuple(lines if sparse else broadcast(*lines))
