"""Operators that make a tensor from a shape or a few numbers."""

from __future__ import annotations

from narrowcast.errors import ShapeError
from narrowcast.formats import FLOAT32, FLOAT64, INT64, Format
from narrowcast.frontends.onnx.operators.arguments import Integers, single
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ir import Trait
from narrowcast.ops.core import (
    common_type,
    convert,
    full,
    normalize_axis,
    positions,
    reshaped,
    stretch,
)
from narrowcast.ops.elementwise.arithmetic import maximum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import ceil
from narrowcast.ops.moving.diagonals import diagonal_numbers
from narrowcast.ops.moving.shapes import along, expand_dims, reshape, sizes_of
from narrowcast.trace import Indices, Tracer


@operator("ConstantOfShape", role="move")
def constant_of_shape(shape: Integers, *, value: Tracer | None = None) -> Tracer:
    return stretch(full((), 0, FLOAT32) if value is None else reshape(value, ()), sizes_of(shape))


@operator("EyeLike", role="move")
def eye_like(x: Indices, *, dtype: int | None = None, k: int = 0) -> Tracer:
    if x.ndim != 2:
        raise ShapeError(f"expected a matrix; got shape {x.shape}")
    return convert(diagonal_numbers(*x.shape) == k, element_type(dtype) if dtype else x.dtype)


def _range_length(start: Tracer, limit: Tracer, delta: Tracer, *, stash_type: int = 1) -> Tracer:
    start, limit, delta = _exact_scalars(start, limit, delta)
    if isinstance(start.dtype, Format):
        length = convert(where(delta == 0, 0, ceil((limit - start) / delta)), INT64)
    else:
        length = -((start - limit) // delta)
    return reshaped(maximum(length, 0), (1,))


@operator("Range", role="move", sizes=_range_length, traits=Trait.COUNT | Trait.RAMP)
def range_(
    start: Indices, limit: Indices, delta: Indices, *, stash_type: int = 1, sizes: Integers
) -> Tracer:
    """Floats are found in float64, which is at least as precise as any `stash_type`."""
    first, step = _exact_scalars(start, delta)
    return convert(first + positions(sizes[0]) * step, common_type(start, limit, delta))


def _exact_scalars(*numbers: Tracer) -> list[Tracer]:
    dtype = FLOAT64 if isinstance(common_type(*numbers), Format) else INT64
    return [convert(reshape(number, ()), dtype) for number in numbers]


@operator("OneHot", since=11, role="move")
def one_hot(indices: Indices, depth: int, values: Tracer, *, axis: int = -1) -> Tracer:
    indices, depth = convert(indices, INT64), int(single(depth, "the depth"))
    from_start = where(indices < 0, indices + depth, indices)
    return one_hot_from_start(from_start, depth, values, axis=axis)


@operator("OneHot", role="move")
def one_hot_from_start(indices: Indices, depth: int, values: Tracer, *, axis: int = -1) -> Tracer:
    """Before opset 11, a negative index matches no class."""
    (depth,) = sizes_of(int(single(depth, "the depth")))
    off, on = reshape(values, (2,))
    axis = normalize_axis(axis, indices.ndim + 1)
    classes = along(positions(depth), axis, indices.ndim + 1)
    return where(expand_dims(convert(indices, INT64), axis) == classes, on, off)
