"""Operators that read an image between its pixels, at places that the program computes.

Along each axis, a place becomes a few taps. The pixel at every combination of taps is gathered and
weighted, in float32 or wider, and the result is rounded once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, INT64, wide
from narrowcast.importer.operators.arguments import require_choice
from narrowcast.importer.operators.convolutions import kernel_of, with_bias
from narrowcast.importer.operators.interpolation import cubic_beyond_one, cubic_within_one
from narrowcast.importer.operators.sliding import Integers, slides_of
from narrowcast.importer.registry import operator
from narrowcast.library.arithmetic import clip, maximum, minimum
from narrowcast.library.control import loop
from narrowcast.library.core import convert, full, positions, primitive, reshaped, widen
from narrowcast.library.logic import where
from narrowcast.library.products import matmul
from narrowcast.library.reductions import max_, mean_type
from narrowcast.library.shapes import along, moveaxis, sizes_of, swapaxes
from narrowcast.library.whole_numbers import ceil, floor, rint
from narrowcast.trace import Indices, Tracer, lift


class _Tap(NamedTuple):
    """For each place, a pixel along one axis. One outside the image reads as zero."""

    pixel: Tracer
    weight: Tracer | None


def _taps(places: Tracer, mode: str) -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(convert(rint(places), INT64), None)]
    below = floor(places)
    pixel, past = convert(below, INT64), places - below
    if mode == "linear":
        return [_Tap(pixel, 1 - past), _Tap(pixel + 1, past)]
    return [
        _Tap(pixel - 1, cubic_beyond_one(1 + past)),
        _Tap(pixel, cubic_within_one(past)),
        _Tap(pixel + 1, cubic_within_one(1 - past)),
        _Tap(pixel + 2, cubic_beyond_one(2 - past)),
    ]


def _terms(x: Tracer, images: Tracer, taps: Sequence[Sequence[_Tap]]) -> list[Tracer]:
    """The weighted pixels around each place, from its one of `images`: (channels, *places)."""
    batch, channels, *space = x.shape
    pixels = reshaped(swapaxes(x, 0, 1), (channels, batch * math.prod(space)))
    terms = []
    for corner in itertools.product(*taps):
        index, inside = images, full((), True, BOOL)
        for tap, length in zip(corner, space, strict=True):
            index = index * length + tap.pixel
            inside = inside & (tap.pixel >= 0) & (tap.pixel < length)
        term = where(inside, primitive("take", pixels, index, axis=1), full((), 0, x.dtype))
        weights = [tap.weight for tap in corner if tap.weight is not None]
        terms.append(term * math.prod(weights[1:], start=weights[0]) if weights else term)
    return terms


def _total(terms: Sequence[Tracer]) -> Tracer:
    return sum(terms[1:], terms[0])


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
                for tap in _taps(places, mode)
            ]
        )
    images = along(positions(len(x)), 0, grid.ndim - 1)
    return swapaxes(convert(_total(_terms(values, images, taps)), x.dtype), 0, 1)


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
        taps.append(_taps(moveaxis(offsets, 1 + rank, 0)[axis] + (start + within), "linear"))
    columns = _total(_terms(images, along(positions(count), 0, 1 + 2 * rank), taps))
    if mask is not None:
        columns = columns * reshaped(widen(mask), columns.shape[1:])
    columns = reshaped(
        swapaxes(columns, 0, 1), (batch, group, channels // group * area, math.prod(places))
    )
    total = matmul(reshaped(widen(w), (group, len(w) // group, math.prod(w.shape[1:]))), columns)
    return with_bias(reshaped(total, (batch, len(w), *places)), bias, x.dtype)


class _Bins(NamedTuple):
    """How each region is divided along one axis. Axes: (regions, rows, columns)."""

    starts: Tracer
    size: Tracer
    samples: Tracer
    """How many places in each bin are read."""


def _roi_align(since: int, default_transformation: str) -> None:
    @operator("RoiAlign", since=since)
    def roi_align(
        x: Tracer,
        rois: Tracer,
        batch_indices: Indices,
        *,
        coordinate_transformation_mode: str = default_transformation,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1.0,
    ) -> Tracer:
        transformations = ("half_pixel", "output_half_pixel")
        require_choice(
            "coordinate_transformation_mode", coordinate_transformation_mode, transformations
        )
        require_choice("mode", mode, ("avg", "max"))
        if x.ndim != 4 or rois.shape != (batch_indices.size, 4):
            raise ShapeError(
                "expected images, and four numbers and an index for each region; "
                f"got shapes {x.shape}, {rois.shape} and {batch_indices.shape}"
            )
        is_centred = coordinate_transformation_mode == "half_pixel"
        corners = widen(rois)[..., None, None] * spatial_scale - (0.5 if is_centred else 0)
        bins = []
        for axis, count in [(1, output_height), (2, output_width)]:
            start, end = corners[:, 2 - axis], corners[:, 4 - axis]
            size = (end - start if is_centred else maximum(end - start, 1)) / count
            samples = lift(sampling_ratio) if sampling_ratio > 0 else maximum(ceil(size), 0)
            starts = start + along(positions(count), axis, 3) * size
            bins.append(_Bins(starts, size, convert(samples, INT64)))
        images = primitive("check_index", convert(batch_indices, INT64), size=len(x))
        trips = sampling_ratio**2 if sampling_ratio > 0 else None
        return convert(_pooled(widen(x), along(images, 0, 3), bins, mode, trips), x.dtype)


def _pooled(x: Tracer, images: Tracer, bins: list[_Bins], mode: str, trips: int | None) -> Tracer:
    """Each trip reads one more place in every bin that has one left."""
    rows, columns = bins
    samples = rows.samples * columns.samples

    def add_sample(trip: Tracer, carried: Sequence[Tracer], _: object) -> list[Tracer]:
        taps, inside = [], trip < samples
        steps = trip // columns.samples, trip % columns.samples
        for each, step, length in zip(bins, steps, x.shape[2:], strict=True):
            share = each.size / maximum(each.samples, 1)
            places = each.starts + (convert(step, share.dtype) + 0.5) * share
            inside = inside & (places >= -1) & (places <= length)
            taps.append(_taps(clip(places, 0, length - 1), "linear"))
        terms = [where(inside, term, 0) for term in _terms(x, images, taps)]
        if mode == "avg":
            pooled = carried[0] + _total(terms)
        else:  # ONNX compares the four weighted pixels, not their sum.
            peak = functools.reduce(maximum, terms)
            pooled = where(trip < samples, maximum(carried[0], peak), carried[0])
        return [trip + 1 < max_(samples, initial=0), pooled]

    shape = (x.shape[1], len(images), rows.starts.shape[1], columns.starts.shape[2])
    start = full(shape, 0 if mode == "avg" else -math.inf, wide(x.dtype))
    (pooled,) = loop(full((), True, BOOL), add_sample, [start], [], trips)
    pooled = pooled / maximum(samples, 1) if mode == "avg" else where(samples > 0, pooled, 0)
    return swapaxes(pooled, 0, 1)


_roi_align(10, "output_half_pixel")
_roi_align(16, "half_pixel")
