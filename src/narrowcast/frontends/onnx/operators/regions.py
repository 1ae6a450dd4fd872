"""Pools over regions of interest, whose corners the program computes. Each rounds once."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, INT64, wide
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.control import loop
from narrowcast.ops.core import convert, full, positions, widen
from narrowcast.ops.elementwise.arithmetic import clip, maximum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.signs import copysign
from narrowcast.ops.elementwise.whole_numbers import ceil, floor, trunc
from narrowcast.ops.moving.indexing import checked, take
from narrowcast.ops.moving.shapes import along, expand_dims, moveaxis, sizes_of, swapaxes
from narrowcast.ops.nn.interpolation import linear_taps, total_of, weighted_pixels
from narrowcast.ops.reducing.reductions import any_, max_
from narrowcast.trace import Indices, Tracer, lift

_TRANSFORMATIONS = ("half_pixel", "output_half_pixel")


class _Bins(NamedTuple):
    """How each region is divided along one axis. Axes: (regions, rows, columns)."""

    starts: Tracer
    size: Tracer
    samples: Tracer
    """How many places in each bin are read."""


@operator("RoiAlign", since=16, traits=Trait.SAMPLING)
def roi_align(
    x: Tracer,
    rois: Tracer,
    batch_indices: Indices,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tracer:
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMATIONS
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
    for axis, count in enumerate(sizes_of((output_height, output_width)), start=1):
        start, end = corners[:, 2 - axis], corners[:, 4 - axis]
        size = (end - start if is_centred else maximum(end - start, 1)) / count
        samples = lift(sampling_ratio) if sampling_ratio > 0 else maximum(ceil(size), 0)
        starts = start + along(positions(count), axis, 3) * size
        bins.append(_Bins(starts, size, convert(samples, INT64)))
    images = checked(batch_indices, len(x))
    trips = sampling_ratio**2 if sampling_ratio > 0 else None
    return convert(_pooled(widen(x), along(images, 0, 3), bins, mode, trips), x.dtype)


# Before opset 16 there is no such attribute, and regions are not shifted by half a pixel.
operator("RoiAlign", since=10, traits=Trait.SAMPLING)(
    functools.update_wrapper(
        functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"), roi_align
    )
)


def _pooled(x: Tracer, images: Tracer, bins: list[_Bins], mode: str, trips: int | None) -> Tracer:
    """Each trip reads one more place in every bin that has one left."""
    rows, columns = bins
    samples, always = rows.samples * columns.samples, full((), True, BOOL)

    def add_sample(trip: Tracer, carried: Sequence[Tracer], _: object) -> list[Tracer]:
        taps, inside = [], trip < samples
        steps = trip // columns.samples, trip % columns.samples
        for each, step, length in zip(bins, steps, x.shape[2:], strict=True):
            share = each.size / maximum(each.samples, 1)
            places = each.starts + (convert(step, share.dtype) + 0.5) * share
            inside = inside & (places >= -1) & (places <= length)
            taps.append(linear_taps(clip(places, 0, length - 1)))
        terms = [where(inside, term, 0) for term in weighted_pixels(x, images, taps)]
        if mode == "avg":
            pooled = carried[0] + total_of(terms)
        else:  # ONNX compares the four weighted pixels, not their sum.
            peak = functools.reduce(maximum, terms)
            pooled = where(trip < samples, maximum(carried[0], peak), carried[0])
        # Only a loop that never stops early has a gradient.
        return [always if trips else trip + 1 < max_(samples, initial=0), pooled]

    shape = (x.shape[1], len(images), rows.starts.shape[1], columns.starts.shape[2])
    start = full(shape, 0 if mode == "avg" else -math.inf, wide(x.dtype))
    (pooled,) = loop(always, add_sample, [start], [], trips)
    pooled = pooled / maximum(samples, 1) if mode == "avg" else where(samples > 0, pooled, 0)
    return swapaxes(pooled, 0, 1)


@operator("MaxRoiPool")
def max_roi_pool(
    x: Tracer, rois: Tracer, *, pooled_shape: Integers, spatial_scale: float = 1.0
) -> Tracer:
    """Each bin looks along a whole axis, and ignores what is not its own. An empty bin gives 0."""
    if x.ndim != 4 or rois.shape[1:] != (5,) or len(pooled_shape) != 2:
        raise ShapeError(
            "expected images, five numbers for each region and two pooled sizes; "
            f"got shapes {x.shape}, {rois.shape} and {pooled_shape}"
        )
    scaled = widen(rois)[:, 1:] * spatial_scale
    corners = trunc(scaled + copysign(lift(0.5), scaled))
    pooled, filled = take(widen(x), convert(rois[:, 0], INT64), 0), full((), True, BOOL)
    for axis, count in enumerate(sizes_of(pooled_shape), start=2):
        start, end = (along(corners[:, at - axis], 0, 5) for at in (3, 5))
        size, bins = maximum(end - start + 1, 1) / count, along(positions(count), axis, 5)
        pixels = positions(x.shape[axis]) - start
        inside = (pixels >= floor(bins * size)) & (pixels < ceil((bins + 1) * size))
        lines = expand_dims(moveaxis(pooled, axis, -1), axis)
        pooled, filled = max_(where(inside, lines, -math.inf), -1), filled & any_(inside, -1)
    return convert(where(filled, pooled, 0), x.dtype)
