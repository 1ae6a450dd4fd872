"""Reading and writing the region of an array that a view stands for, as pure operations.

A region that is a slice stays one. Any other is reached through the positions of its elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from narrowcast.ir import Shape
from narrowcast.ops.core import common_type, convert, primitive, reshaped, size_value, stretch
from narrowcast.ops.moving.indexing import checked, counting, scatter, with_slice
from narrowcast.ops.moving.shapes import ravel, transpose
from narrowcast.trace import Indices, Tracer, operation
from narrowcast.trace.regions import Region
from narrowcast.trace.tracer import tracer_hooks


@operation(role="move")
def read_view(owner: Tracer, indices: Sequence[Indices], region: Region) -> Tracer:
    if found := _as_slice(region, owner.shape):
        shape, ranges, order = found
        part = primitive("slice", reshaped(owner, shape), ranges=ranges)
        return reshaped(transpose(part, order), region.shape)
    return primitive("take", ravel(owner), _positions(region, indices), axis=0)


@operation(role="move")
def write_view(owner: Tracer, indices: Sequence[Indices], values: Tracer, region: Region) -> Tracer:
    dtype = common_type(owner, values)  # They differ only under `narrow`.
    owner, values = convert(owner, dtype), convert(values, dtype)
    if found := _as_slice(region, owner.shape):
        shape, ranges, order = found
        part = reshaped(values, tuple(len(ranges[axis]) for axis in order))
        part = transpose(part, [order.index(axis) for axis in range(len(order))])
        return reshaped(with_slice(reshaped(owner, shape), ranges, part), owner.shape)
    return reshaped(scatter(ravel(owner), [_positions(region, indices)], values), owner.shape)


tracer_hooks.read_view, tracer_hooks.write_view = read_view, write_view


def _as_slice(region: Region, owner: Shape) -> tuple[Shape, tuple[range, ...], list[int]] | None:
    """A shape for the owner, and the slice and order of axes that then give the region."""
    if region.traced_axes:
        return None
    if region.contiguous:
        size = math.prod(region.shape)
        start = region.offset if size else 0
        return (math.prod(owner),), (range(start, start + size),), [0]
    if found := region.as_slice(owner):
        ranges, axes = found
        return owner, ranges, [*axes, *(axis for axis in range(len(owner)) if axis not in axes)]
    return None


def _positions(region: Region, indices: Sequence[Tracer]) -> Tracer:
    flat = size_value(region.offset)
    for index, (size, stride) in zip(indices, region.traced_axes, strict=True):
        flat = flat + checked(index, size) * size_value(stride)
    for axis, stride in enumerate(region.strides):
        flat = flat + counting(region.shape, axis) * size_value(stride)
    return stretch(flat, region.shape)
