"""Convolutions. Each adds its bias to the wide sum, and rounds once."""

from __future__ import annotations

import math

from narrowcast.errors import ShapeError
from narrowcast.formats import DType, wide
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.frontends.onnx.operators.sliding import Slide, overlap_add, slides_of
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, reshaped, widen
from narrowcast.ops.moving.shapes import along, swapaxes
from narrowcast.ops.nn import convolution
from narrowcast.ops.reducing.products import matmul
from narrowcast.trace import Tracer


def convolve(
    x: Tracer,
    w: Tracer,
    dtype: DType,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    """The convolution that ONNX's attributes describe, added up in `dtype` and left there."""
    slides = slides_of(x.shape[2:], kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    return convolution.conv(
        x,
        w,
        stride=[slide.stride for slide in slides],
        padding=[(slide.before, slide.after) for slide in slides],
        dilation=[slide.dilation for slide in slides],
        groups=group,
        dtype=dtype,
    )


def kernel_of(w: Tracer, kernel_shape: Integers) -> Integers:
    if kernel_shape not in ((), w.shape[2:]):
        raise ShapeError(f"expected filters with kernel_shape {kernel_shape}; got shape {w.shape}")
    return w.shape[2:]


def with_bias(total: Tracer, bias: Tracer | None, dtype: DType) -> Tracer:
    """A wide result plus a number for each channel, rounded to `dtype`."""
    if bias is None:
        return convert(total, dtype)
    if bias.shape != total.shape[1:2]:
        raise ShapeError(f"expected a bias for {total.shape[1]} channels; got shape {bias.shape}")
    return convert(total + along(widen(bias), 1, total.ndim), dtype)


@operator("Conv")
def conv(
    x: Tracer,
    w: Tracer,
    bias: Tracer | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    total = convolve(
        x,
        w,
        wide(x.dtype),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return with_bias(total, bias, x.dtype)


@operator("ConvTranspose")
def conv_transpose(
    x: Tracer,
    w: Tracer,
    bias: Tracer | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    output_padding: Integers = (),
    output_shape: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    """One product gives each input place its patch of the output, so no zero is multiplied."""
    kernel = kernel_of(w, kernel_shape)
    slides = slides_of(x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    batch, channels, *places = x.shape
    if group < 1 or channels != w.shape[0] or channels % group:
        raise ShapeError(
            f"expected filters for {channels} channels in {group} groups; got shape {w.shape}"
        )
    filters = reshaped(w, (group, channels // group, math.prod(w.shape[1:])))
    columns = reshaped(x, (batch, group, channels // group, math.prod(places)))
    patches = matmul(swapaxes(filters, 1, 2), columns, dtype=wide(x.dtype))
    patches = reshaped(patches, (batch, group * w.shape[1], *kernel, *places))
    total = overlap_add(patches, _transposed(slides, output_padding, output_shape, auto_pad))
    return with_bias(total, bias, x.dtype)


def _transposed(
    slides: list[Slide], output_padding: Integers, output_shape: Integers, auto_pad: str
) -> list[Slide]:
    """The slides over the output, whose places are the elements of the input."""
    rank = len(slides)
    if len(output_padding) not in (0, rank) or len(output_shape) not in (0, rank, rank + 2):
        raise ShapeError(
            f"expected output_padding and output_shape for {rank} axes; "
            f"got {output_padding} and {output_shape}"
        )
    transposed = []
    for axis, slide in enumerate(slides, start=-rank):
        whole = slide.reach(slide.length) + (output_padding[axis] if output_padding else 0)
        if output_shape:  # As in onnxruntime, room to spare goes at the end.
            length = output_shape[axis]
            slide = slide.sharing(max(whole - length, 0), auto_pad)
        elif auto_pad.startswith("SAME"):
            length = slide.length * slide.stride
            slide = slide.sharing(whole - length, auto_pad)
        else:
            length = whole - slide.before - slide.after
        if length < 0:
            raise ShapeError(f"expected an output size that is not negative; got {length}")
        transposed.append(slide._replace(length=length))
    return transposed


@operator("Col2Im", since=18)
def columns_to_image(
    x: Tracer,
    image_shape: Integers,
    block_shape: Integers,
    *,
    dilations: Integers = (),
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    slides = slides_of(image_shape, block_shape, strides, dilations, pads)
    places, block = [max(slide.places, 0) for slide in slides], math.prod(block_shape)
    if x.ndim != 3 or x.shape[1] % block or x.shape[2] != math.prod(places):
        raise ShapeError(
            f"expected shape (batch, channels * {block}, {math.prod(places)}); got {x.shape}"
        )
    patches = reshaped(widen(x), (x.shape[0], x.shape[1] // block, *block_shape, *places))
    return convert(overlap_add(patches, slides), x.dtype)
