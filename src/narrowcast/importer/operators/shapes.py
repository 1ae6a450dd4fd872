"""Operators that rearrange or pick elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.importer.registry import operator
from narrowcast.library import shapes
from narrowcast.library.core import integers, normalize_axes
from narrowcast.library.indexing import sliced, take
from narrowcast.trace import Indices, Tracer, lift

Integers = tuple[int, ...]


@operator("Identity", role="move")
def identity(x: Tracer) -> Tracer:
    return x


@operator("Shape", role="move")
def shape(x: Indices, *, start: int = 0, end: int | None = None) -> Tracer:
    return lift(np.array(x.shape[start:end], np.int64))


@operator("Reshape", role="move")
def reshape(x: Tracer, shape: Integers, *, allowzero: int = 0) -> Tracer:
    copied = dict(enumerate(() if allowzero else x.shape))
    sizes = [size or copied.get(axis, 0) for axis, size in enumerate(integers(shape, "a size"))]
    return shapes.reshape(x, sizes)


@operator("Transpose", role="move")
def transpose(x: Tracer, *, perm: Integers | None = None) -> Tracer:
    return shapes.transpose(x, perm)


@operator("Unsqueeze", role="move")
def unsqueeze(x: Tracer, axes: Integers) -> Tracer:
    return shapes.expand_dims(x, axes)


@operator("Squeeze", role="move")
def squeeze(x: Tracer, axes: Integers | None = None) -> Tracer:
    return shapes.squeeze(x, axes)


@operator("Concat", role="move")
def concat(parts: Sequence[Tracer], *, axis: int) -> Tracer:
    return shapes.concatenate(parts, axis)


@operator("Gather", role="move")
def gather(x: Tracer, indices: Indices, *, axis: int = 0) -> Tracer:
    return take(x, indices, axis)


@operator("Slice", role="move")
def slice_(
    x: Tracer,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tracer:
    starts, ends = integers(starts, "a start"), integers(ends, "an end")
    axes = normalize_axes(tuple(range(len(starts))) if axes is None else axes, x.ndim)
    steps = (1,) * len(starts) if steps is None else integers(steps, "a step")
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ShapeError(
            f"expected a start, an end and a nonzero step for each axis; "
            f"got {starts}, {ends} and {steps} for {axes}"
        )
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backward from before the first element, ONNX starts at it and Python takes nothing.
        x = sliced(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x
