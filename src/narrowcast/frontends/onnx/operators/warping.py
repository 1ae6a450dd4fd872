"""Operators that read an image at places that the program computes. Each rounds once."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice
from narrowcast.frontends.onnx.operators.convolutions import kernel_of, with_bias
from narrowcast.frontends.onnx.operators.interpolation import taps_around, total_of, weighted_pixels
from narrowcast.frontends.onnx.operators.sliding import slides_of
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, positions, reshaped, widen
from narrowcast.ops.elementwise.arithmetic import clip, minimum
from narrowcast.ops.moving.shapes import along, moveaxis, sizes_of, swapaxes
from narrowcast.ops.reducing.accumulation import mean_type
from narrowcast.ops.reducing.products import matmul
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Tracer, lift


@operator("GridSample", since=16)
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
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.ndim < 3 or (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
        raise ShapeError(f"expected a grid of places in images of {x.shape}; got {grid.shape}")
    values = x if mode == "nearest" else widen(convert(x, mean_type(x.dtype)))
    taps = []
    for axis, length in enumerate(x.shape[2:], start=1):
        shifted = widen(grid[..., -axis]) + 1
        places = shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2
        taps.append(
            [
                tap._replace(pixel=_brought_in(tap.pixel, length, padding_mode, align_corners))
                for tap in taps_around(places, mode)
            ]
        )
    images = along(positions(len(x)), 0, grid.ndim - 1)
    return swapaxes(convert(total_of(weighted_pixels(values, images, taps)), x.dtype), 0, 1)


def _brought_in(pixel: Tracer, length: int, padding_mode: str, align_corners: int) -> Tracer:
    """Mirrors stand on the outermost pixels with `align_corners`, and else just beyond them."""
    if padding_mode == "zeros":
        return pixel
    if padding_mode == "border" or length == 1:
        return clip(pixel, 0, length - 1)
    period = 2 * (length - 1) if align_corners else 2 * length
    pixel = pixel % period
    return minimum(pixel, period - (not align_corners) - pixel)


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
        taps.append(taps_around(moveaxis(offsets, 1 + rank, 0)[axis] + (start + within), "linear"))
    columns = total_of(weighted_pixels(images, along(positions(count), 0, 1 + 2 * rank), taps))
    if mask is not None:
        columns = columns * reshaped(widen(mask), columns.shape[1:])
    columns = reshaped(
        swapaxes(columns, 0, 1), (batch, group, channels // group * area, math.prod(places))
    )
    total = matmul(reshaped(widen(w), (group, len(w) // group, math.prod(w.shape[1:]))), columns)
    return with_bias(reshaped(total, (batch, len(w), *places)), bias, x.dtype)
