"""Pools. A window is a box, so it is combined one axis at a time. Sums round once, at the end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import Format
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.frontends.onnx.operators.sliding import Slide, slides_of
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, full, positions, reshaped, widen
from narrowcast.ops.elementwise.arithmetic import maximum, sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isnan
from narrowcast.ops.moving.indexing import scatter, take
from narrowcast.ops.moving.joining import unstack
from narrowcast.ops.moving.padding import padded, windows
from narrowcast.ops.moving.shapes import along, sizes_of, transpose
from narrowcast.ops.reducing.norms import vector_norm
from narrowcast.ops.reducing.reductions import max_, mean, min_, sum_
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Indices, Tracer, lift

_NOWHERE = 2**63 - 1
"""The position of padding, which loses to every real one."""
_SHORT_WINDOW = 8


@operator("MaxPool")
def max_pool(
    x: Tracer,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    pads: Integers = (),
    storage_order: int = 0,
    strides: Integers = (),
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    slides = _overhanging(slides, ceil_mode)
    if isinstance(x.dtype, Format):
        values, lowest = x if x.dtype.has_inf and x.dtype.signed else widen(x), -math.inf
    else:
        values, lowest = x, np.iinfo(x.dtype).min
    peaks = _pooled(values, slides, _peak, lowest)
    if output_count == 1:
        return (convert(peaks, x.dtype),)

    patches = _patches(values, slides, lowest)
    found = (patches == reshaped(peaks, peaks.shape + (1,) * len(slides))) | isnan(patches)
    places = _patches(reshaped(positions(x.size), x.shape), slides, _NOWHERE)
    first = min_(where(found, places, _NOWHERE), tuple(range(x.ndim, patches.ndim)))
    if storage_order:
        by_columns = reshaped(positions(x.size), x.shape[:2] + x.shape[:1:-1])
        order = (0, 1, *range(x.ndim - 1, 1, -1))
        first = take(transpose(by_columns, order), first, mode="clip")
    return convert(peaks, x.dtype), first


@operator("AveragePool")
def average_pool(
    x: Tracer,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    """What `ceil_mode` adds beyond the pads is never counted."""
    declared = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    slides = _overhanging(declared, ceil_mode)
    total = _pooled(widen(x), slides, sum_, 0)
    count = full((), 1, total.dtype)
    for axis, (slide, own) in enumerate(zip(slides, declared, strict=True), start=2):
        require_numbers(slide.places * slide.kernel, "the sizes of the windows")
        starts = np.arange(slide.places) * slide.stride - slide.before
        read = starts[:, None] + np.arange(slide.kernel) * slide.dilation
        if count_include_pad:
            counted = read < own.length + own.after
        else:
            counted = (read >= 0) & (read < own.length)
        count = count * along(lift(counted.sum(1)), axis, x.ndim)
    return convert(total / count, x.dtype)


@operator("LpPool")
def lp_pool(
    x: Tracer,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    p: int = 2,
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    if p < 1:
        raise ArgumentError(f"expected p above 0; got {p}")
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    total = _pooled(abs(widen(x)) ** p, _overhanging(slides, ceil_mode), sum_, 0)
    return convert(sqrt(total) if p == 2 else total ** (1 / p), x.dtype)


def _overhanging(slides: list[Slide], ceil_mode: int) -> list[Slide]:
    """With `ceil_mode`, a last window may hang over the end, if it starts before the padding."""

    def extended(slide: Slide) -> Slide:
        end = slide.before + slide.length
        places = slide._replace(after=slide.after + slide.stride - 1).places
        if (places - 1) * slide.stride >= end:
            places -= 1
        return slide._replace(after=slide.reach(places) - end)

    return list(map(extended, slides)) if ceil_mode else slides


def _pooled(
    x: Tracer, slides: list[Slide], combine: Callable[[Tracer, int], Tracer], filler: float
) -> Tracer:
    x = padded(x, [(slide.before, slide.after) for slide in slides], value=filler)
    for axis, slide in enumerate(slides, start=2):
        x = combine(windows(x, [slide.kernel], [slide.stride], [slide.dilation], [axis]), -1)
    return x


def _peak(rows: Tracer, axis: int) -> Tracer:
    """A short window is written out, so that vectors run across the windows."""
    if rows.shape[axis] > _SHORT_WINDOW:
        return max_(rows, axis)
    return functools.reduce(maximum, unstack(rows, axis=axis))


def _patches(x: Tracer, slides: list[Slide], filler: float) -> Tracer:
    """(batch, channels, *places, *kernel)."""
    _, kernel, strides, dilations, before, after = zip(*slides, strict=True)
    widths = list(zip(before, after, strict=True))
    return windows(padded(x, widths, value=filler), kernel, strides, dilations)


@operator("GlobalAveragePool")
def global_average_pool(x: Tracer) -> Tracer:
    return mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tracer) -> Tracer:
    return max_(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tracer, *, p: int = 2) -> Tracer:
    return vector_norm(x, axis=tuple(range(2, x.ndim)), keepdims=True, ord=p)


@operator("MaxUnpool", since=9, role="move")
def max_unpool(
    x: Tracer,
    indices: Indices,
    output_shape: Integers = (),
    *,
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    if indices.shape != x.shape:
        raise ShapeError(f"expected an index for each element of {x.shape}; got {indices.shape}")
    slides = slides_of(x.shape[2:], kernel_shape, strides, pads=pads)
    space = [slide.reach(slide.length) - slide.before - slide.after for slide in slides]
    shape = sizes_of(output_shape or (*x.shape[:2], *space))
    zeros = full((math.prod(shape),), 0, x.dtype)
    return reshaped(scatter(zeros, [indices], x), shape)
