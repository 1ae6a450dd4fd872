"""Reshaping, transposing, slicing and concatenating. None of these functions rounds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError, UnsupportedError
from narrowcast.formats import kind, promote
from narrowcast.ir import Shape
from narrowcast.ir.sizes import part_of, span
from narrowcast.ops.core import (
    Axes,
    common_shape,
    common_type,
    convert,
    integers,
    normalize_axes,
    normalize_axis,
    primitive,
    reshaped,
    stretch,
)
from narrowcast.trace import Tracer, operation


def sliced(a: Tracer, axis: int, picked: range) -> Tracer:
    """The elements of `a` at the positions `picked` along one axis."""
    ranges = list(map(span, a.shape))
    ranges[axis] = picked
    return primitive("slice", a, ranges=tuple(ranges))


def cut(a: Tracer, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tracer:
    """`a[start:stop:step]` along one axis, by Python's rules."""
    return sliced(a, axis, part_of(a.shape[axis], slice(start, stop, step)))


def cut_into(a: Tracer, axis: int, lengths: Sequence[int]) -> tuple[Tracer, ...]:
    """Consecutive pieces of `a` along one axis."""
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(cut(a, axis, start, stop) for start, stop in bounds)


def flipped(a: Tracer, axis: int = 0) -> Tracer:
    return cut(a, axis, None, None, -1)


def along(vector: Tracer, axis: int, rank: int) -> Tracer:
    """`vector`, shaped to broadcast along one axis of an array of this rank."""
    return reshaped(vector, tuple(vector.size if index == axis else 1 for index in range(rank)))


def with_rank(a: Tracer, rank: int) -> Tracer:
    """`a`, with leading axes added until it has this rank."""
    return reshaped(a, (1,) * (rank - a.ndim) + a.shape)


def as_arrays(*operands: Tracer) -> list[Tracer]:
    """The operands in one type, for functions that make arrays of their Python numbers first.

    There, a Python integer counts as int64. A number that meets a float still takes its format.
    """
    has_floats = any(kind(x.dtype) == "f" for x in operands)
    dtype = common_type(*operands) if has_floats else promote(*(x.dtype for x in operands))
    return [convert(x, dtype) for x in operands]


def sizes_of(shape: Any) -> Shape:
    sizes = integers(shape, "a size")
    if any(size < 0 for size in sizes):
        raise ShapeError(f"expected sizes that are not negative; got {sizes}")
    return sizes


def require_rank(a: Tracer, lowest: int) -> None:
    if a.ndim < lowest:
        raise ShapeError(f"expected an array of rank {lowest} or more; got shape {a.shape}")


@operation(np.copy, role="move", reorders=True)
def copy(a: Tracer, order: str = "K") -> Tracer:
    if order not in ("C", "F", "A", "K"):
        raise ArgumentError(f"order must be 'C', 'F', 'A' or 'K'; got {order!r}")
    return a


@operation(np.reshape, role="move")
def reshape(a: Tracer, shape: Any, order: str = "C") -> Tracer:
    if order != "C":
        raise UnsupportedError(f"expected order='C'; got {order!r}")
    asked = integers(shape, "a size")
    known = math.prod(size for size in asked if size != -1)
    sizes = tuple(a.size // known if size == -1 and known else size for size in asked)
    if asked.count(-1) > 1 or any(x < 0 for x in sizes) or math.prod(sizes) != a.size:
        raise ShapeError(f"expected a shape with the {a.size} elements of {a.shape}; got {asked}")
    return reshaped(a, sizes)


@operation(np.ravel, role="move")
def ravel(a: Tracer) -> Tracer:
    return reshaped(a, (a.size,))


@operation(np.transpose, role="move")
def transpose(a: Tracer, axes: Axes = None) -> Tracer:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ShapeError(f"expected an order of all {a.ndim} axes; got {axes}")
    return a if order == tuple(range(a.ndim)) else primitive("transpose", a, axes=order)


@operation(np.swapaxes, role="move")
def swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    first, second = normalize_axis(axis1, a.ndim), normalize_axis(axis2, a.ndim)
    return transpose(a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@operation(np.matrix_transpose, np.linalg.matrix_transpose, role="move")
def matrix_transpose(x: Tracer) -> Tracer:
    require_rank(x, 2)
    return swapaxes(x, -1, -2)


@operation(np.moveaxis, role="move")
def moveaxis(a: Tracer, source: Axes, destination: Axes) -> Tracer:
    sources, destinations = normalize_axes(source, a.ndim), normalize_axes(destination, a.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"expected a destination for each of {source}; got {destination}")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@operation(np.expand_dims, role="move")
def expand_dims(a: Tracer, axis: Axes) -> Tracer:
    rank = a.ndim + len(integers(axis, "an axis"))
    new, sizes = normalize_axes(axis, rank), iter(a.shape)
    return reshaped(a, tuple(1 if index in new else next(sizes) for index in range(rank)))


@operation(np.squeeze, role="move")
def squeeze(a: Tracer, axis: Axes = None) -> Tracer:
    chosen = normalize_axes(axis, a.ndim)
    if axis is not None and any(a.shape[index] != 1 for index in chosen):
        raise ShapeError(f"expected axes of size 1; got axis {axis} of shape {a.shape}")
    kept = [size for index, size in enumerate(a.shape) if size != 1 or index not in chosen]
    return reshaped(a, tuple(kept))


@operation(np.broadcast_to, role="move")
def broadcast_to(array: Tracer, shape: Any) -> Tracer:
    sizes = sizes_of(shape)
    if common_shape(array.shape, sizes) != sizes:
        raise ShapeError(f"expected a shape that {array.shape} stretches to; got {sizes}")
    return stretch(array, sizes)


@operation(np.concatenate, role="move")
def concatenate(arrays: Sequence[Tracer], axis: int | None = 0) -> Tracer:
    if not arrays:
        raise ShapeError("expected at least one array; got none")
    if axis is None:
        arrays, axis = [ravel(array) for array in arrays], 0
    axis = normalize_axis(axis, arrays[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) != 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ShapeError(f"expected shapes that differ only along axis {axis}; got {shapes}")
    dtype = common_type(*arrays)
    return primitive("concat", *(convert(array, dtype) for array in arrays), axis=axis)


@operation(np.stack, role="move")
def stack(arrays: Sequence[Tracer], axis: int = 0) -> Tracer:
    return concatenate([expand_dims(array, axis) for array in as_arrays(*arrays)], axis)
