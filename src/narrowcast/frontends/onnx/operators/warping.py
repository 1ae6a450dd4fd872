"""Operators that read an image at places that the program computes. Each rounds once."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice
from narrowcast.frontends.onnx.operators.convolutions import kernel_of, slides_of
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, positions, reshaped, widen
from narrowcast.ops.moving.shapes import along, moveaxis, sizes_of, swapaxes
from narrowcast.ops.nn.interpolation import (
    EdgeRule,
    clamped,
    cubic_taps,
    linear_taps,
    mirrored,
    nearest_tap,
    sample_grid,
    total_of,
    weighted_pixels,
)
from narrowcast.ops.nn.layers import with_bias
from narrowcast.ops.reducing.products import matmul
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Tracer, lift


@operator("GridSample", since=16, traits=Trait.SAMPLING)
def grid_sample(
    x: Tracer,
    grid: Tracer,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tracer:
    """Opset 16 says bilinear and bicubic for linear and cubic."""
    mode = mode.removeprefix("bi")
    aligns_corners = bool(align_corners)
    taps = {"nearest": nearest_tap, "linear": linear_taps, "cubic": cubic_taps}
    edges: dict[str, EdgeRule | None] = {
        "zeros": None,
        "border": clamped,
        "reflection": partial(mirrored, aligns_corners=aligns_corners),
    }
    require_choice("mode", mode, taps)
    require_choice("padding_mode", padding_mode, edges)
    return sample_grid(x, grid, taps[mode], edges[padding_mode], aligns_corners=aligns_corners)


@operator("AffineGrid", since=20)
def affine_grid(theta: Tracer, size: Integers, *, align_corners: int = 0) -> Tracer:
    space = sizes_of(size)[2:]
    if theta.shape[1:] != (len(space), len(space) + 1):
        raise ShapeError(f"expected an affine map for each image of {size}; got {theta.shape}")
    maps = reshaped(widen(theta), (len(theta), *[1] * len(space), *theta.shape[1:]))
    grid = maps[..., -1]
    for axis, length in enumerate(space, start=1):
        require_numbers(length, "the grid")
        pixels = np.arange(length)
        line = np.linspace(-1, 1, length) if align_corners else (2 * pixels + 1) / length - 1
        places = along(convert(lift(line), maps.dtype), axis, grid.ndim)
        grid = grid + maps[..., len(space) - axis] * places
    return convert(grid, theta.dtype)


@operator("DeformConv", since=19)
def deformable_conv(
    x: Tracer,
    w: Tracer,
    offset: Tracer,
    bias: Tracer | None = None,
    mask: Tracer | None = None,
    *,
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    offset_group: int = 1,
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    kernel = kernel_of(w, kernel_shape)
    slides = slides_of(x.shape[2:], kernel, strides, dilations, pads)
    (batch, channels, *space), rank = x.shape, len(kernel)
    places, area = tuple(slide.places for slide in slides), math.prod(kernel)
    if min(group, offset_group) < 1 or channels % offset_group or len(w) % group:
        raise ShapeError(
            f"expected groups that divide {x.shape} and {w.shape}; got {group} and {offset_group}"
        )
    for operand, count in [(offset, offset_group * area * rank), (mask, offset_group * area)]:
        if operand is not None and operand.shape != (batch, count, *places):
            raise ShapeError(f"expected shape {(batch, count, *places)}; got {operand.shape}")

    # The channels that share their offsets count as an image of their own.
    count = batch * offset_group
    images = reshaped(widen(x), (count, channels // offset_group, *space))
    offsets = reshaped(widen(offset), (count, *kernel, rank, *places))
    taps = []
    for axis, slide in enumerate(slides):
        within = along(positions(slide.kernel) * slide.dilation, axis, 2 * rank)
        start = along(positions(slide.places) * slide.stride - slide.before, rank + axis, 2 * rank)
        taps.append(linear_taps(moveaxis(offsets, 1 + rank, 0)[axis] + (start + within)))
    columns = total_of(weighted_pixels(images, along(positions(count), 0, 1 + 2 * rank), taps))
    if mask is not None:
        columns = columns * reshaped(widen(mask), columns.shape[1:])
    columns = reshaped(
        swapaxes(columns, 0, 1), (batch, group, channels // group * area, math.prod(places))
    )
    total = matmul(reshaped(widen(w), (group, len(w) // group, math.prod(w.shape[1:]))), columns)
    return with_bias(reshaped(total, (batch, len(w), *places)), bias, x.dtype)
