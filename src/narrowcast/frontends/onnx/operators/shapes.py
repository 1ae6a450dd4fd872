"""Operators that reshape, cut, join and pad. None of them rounds."""

from __future__ import annotations

import math
from collections.abc import Sequence

from narrowcast.errors import ShapeError
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice, single
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.core import (
    common_shape,
    common_type,
    convert,
    integers,
    normalize_axes,
    normalize_axis,
    reshaped,
    stretch,
)
from narrowcast.ops.moving import diagonals, rearranging, shapes
from narrowcast.ops.moving.padding import padded
from narrowcast.trace import Indices, Tracer
from narrowcast.transforms.size_values import as_objects, size_tensor


@operator("Identity", role="move")
def identity(x: Tracer) -> Tracer:
    return x


@operator("Shape", role="move", traits=Trait.COUNT)
def shape(x: Indices, *, start: int = 0, end: int | None = None) -> Tracer:
    return Tracer(size_tensor(as_objects(x.shape[start:end])))


@operator("Size", role="move", traits=Trait.COUNT)
def size(x: Indices) -> Tracer:
    return Tracer(size_tensor(as_objects([x.size], ())))


@operator("Flatten", role="move")
def flatten(x: Tracer, *, axis: int = 1) -> Tracer:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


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
        x = shapes.cut(x, axis, max(start, -x.shape[axis]), end, step)
    return x


@operator("Split", role="move")
def split_(
    x: Tracer,
    split: Integers = (),
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Tracer, ...]:
    """Without `split` the parts are equal, except that `num_outputs` allows a shorter end."""
    axis = normalize_axis(axis, x.ndim)
    length, lengths = x.shape[axis], shapes.sizes_of(split)
    if num_outputs and num_outputs != output_count:
        raise ShapeError(f"expected num_outputs to be {output_count}; got {num_outputs}")
    if not lengths:
        part = -(-length // output_count)
        lengths = (part,) * output_count
        if num_outputs:
            lengths = tuple(min(part, max(length - at * part, 0)) for at in range(output_count))
    if sum(lengths) != length or len(lengths) != output_count:
        raise ShapeError(f"expected {output_count} parts that add up to {length}; got {lengths}")
    return shapes.cut_into(x, axis, lengths)


@operator("Expand", role="move")
def expand(x: Tracer, shape: Integers) -> Tracer:
    return stretch(x, common_shape(x.shape, shapes.sizes_of(shape)))


@operator("Tile", role="move")
def tile(x: Tracer, repeats: Integers) -> Tracer:
    if len(shapes.sizes_of(repeats)) != x.ndim:
        raise ShapeError(f"expected a count for each axis of {x.shape}; got {repeats}")
    return rearranging.tile(x, repeats)


@operator("Pad", since=11, role="move")
def pad(
    x: Tracer,
    pads: Integers,
    constant_value: Tracer | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Tracer:
    if constant_value is None or mode != "constant":
        return _padded(x, pads, axes, mode, 0)
    # Under `narrow`, the filler may be wider than the data.
    x = convert(x, common_type(x, constant_value))
    return _padded(x, pads, axes, mode, shapes.reshape(constant_value, ()))


@operator("Pad", role="move")
def pad_by_attributes(
    x: Tracer, *, pads: Integers, value: float = 0.0, mode: str = "constant"
) -> Tracer:
    return _padded(x, pads, None, mode, value)


def _padded(
    x: Tracer, pads: Integers, axes: Integers | None, mode: str, filler: Tracer | float
) -> Tracer:
    """`pads` has the widths before each of `axes`, and then those after. A negative one crops."""
    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    axes, pads = normalize_axes(axes, x.ndim), integers(pads, "a width")
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"expected two widths for each of {len(axes)} axes; got {pads}")
    given = {axis: (pads[at], pads[len(axes) + at]) for at, axis in enumerate(axes)}
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    shape = shapes.sizes_of([old + sum(pair) for old, pair in zip(x.shape, widths, strict=True)])
    result = padded(x, widths, mode, filler)
    # Cropping more than there is on one side eats into the margin on the other.
    return result if result.shape == shape else result[tuple(map(slice, shape))]


@operator("Trilu", role="move")
def triangle(x: Tracer, k: int = 0, *, upper: int = 1) -> Tracer:
    shapes.require_rank(x, 2)
    return (diagonals.triu if upper else diagonals.tril)(x, single(k, "the diagonal"))


@operator("DepthToSpace", role="move")
def depth_to_space(x: Tracer, *, blocksize: int, mode: str = "DCR") -> Tracer:
    require_choice("mode", mode, ("DCR", "CRD"))
    if x.ndim != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise ShapeError(f"expected images with channels for blocks of {blocksize}; got {x.shape}")
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        blocks = shapes.moveaxis(reshaped(x, (batch, *block, channels, height, width)), 3, 1)
    else:
        blocks = reshaped(x, (batch, channels, *block, height, width))
    spread = shapes.transpose(blocks, (0, 1, 4, 2, 5, 3))
    return reshaped(spread, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth", role="move")
def space_to_depth(x: Tracer, *, blocksize: int, mode: str = "DCR") -> Tracer:
    require_choice("mode", mode, ("DCR", "CRD"))
    if x.ndim != 4 or blocksize < 1 or x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise ShapeError(f"expected images made of whole blocks of {blocksize}; got {x.shape}")
    batch, channels = x.shape[:2]
    height, width = x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = reshaped(x, (batch, channels, height, blocksize, width, blocksize))
    stacked = shapes.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshaped(stacked, (batch, channels * blocksize**2, height, width))


@operator("CenterCropPad", role="move")
def crop_or_pad(x: Tracer, shape: Integers, *, axes: Integers | None = None) -> Tracer:
    """An odd element is added to the end, or taken from it."""
    axes, shape = normalize_axes(axes, x.ndim), shapes.sizes_of(shape)
    if len(shape) != len(axes):
        raise ShapeError(f"expected a size for each of {len(axes)} axes; got {shape}")
    changes = [new - x.shape[axis] for axis, new in zip(axes, shape, strict=True)]
    before = [math.trunc(change / 2) for change in changes]
    after = [change - first for change, first in zip(changes, before, strict=True)]
    return _padded(x, (*before, *after), axes, "constant", 0)
