"""Convolutions, and the attributes by which they and the pools say where a kernel stands.

Each convolution adds its bias to the wide sum, and rounds once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import DType, wide
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, reshaped, widen
from narrowcast.ops.nn import convolution
from narrowcast.ops.nn.layers import with_bias
from narrowcast.ops.nn.sliding import Slide, overlap_add, transposed_convolution
from narrowcast.trace import Tracer


def slides_of(
    space: Sequence[int],
    kernel: Sequence[int],
    strides: Integers = (),
    dilations: Integers = (),
    pads: Integers = (),
    auto_pad: str = "NOTSET",
) -> list[Slide]:
    """What a node's attributes say about each axis of `space`."""
    rank = len(space)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads or (0,) * 2 * rank
    if not rank or {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(
            f"expected a kernel size, a stride, a dilation and two pads for each axis of {space}; "
            f"got {kernel}, {strides}, {dilations} and {pads}"
        )
    if min(*kernel, *strides, *dilations) < 1:
        raise ArgumentError(
            f"expected a kernel, strides and dilations above 0; "
            f"got {kernel}, {strides} and {dilations}"
        )
    columns = zip(space, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [_padded_automatically(Slide(*column), auto_pad) for column in columns]


def _padded_automatically(slide: Slide, auto_pad: str) -> Slide:
    match auto_pad:
        case "NOTSET" | "":
            return slide
        case "VALID":
            return _sharing(slide, 0, auto_pad)
        case "SAME_UPPER" | "SAME_LOWER":
            places = -(-slide.length // slide.stride)
            return _sharing(slide, max(slide.reach(places) - slide.length, 0), auto_pad)
    raise ArgumentError(
        f"auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER; got {auto_pad!r}"
    )


def _sharing(slide: Slide, padding: int, auto_pad: str) -> Slide:
    """With `padding` split between the ends. Only SAME_UPPER puts an odd element after."""
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return slide._replace(before=before, after=padding - before)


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


@operator("Conv", traits=Trait.CONTINUOUS)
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
    slides = slides_of(x.shape[2:], kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    slides = _transposed(slides, output_padding, output_shape, auto_pad)
    total = transposed_convolution(x, w, slides, groups=group)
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
        spare = output_padding[axis] if output_padding else 0
        whole = slide.reach(slide.length) + spare
        if output_shape:  # As in onnxruntime, room to spare goes at the end.
            length = output_shape[axis]
            slide = _sharing(slide, max(whole - length, 0), auto_pad)
        elif auto_pad.startswith("SAME"):
            length = slide.length * slide.stride
            slide = _sharing(slide, whole - length, auto_pad)
        else:
            length = slide.transposed(spare).length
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
