"""Reading an image between its pixels.

Along each axis, a place becomes a few taps, and the pixel at every combination of taps is gathered
and weighted. The cubic kernel also takes NumPy arrays, for places that are known while tracing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, INT64
from narrowcast.ops.core import convert, full, positions, primitive, reshaped, widen
from narrowcast.ops.elementwise.arithmetic import clip, minimum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import floor, rint
from narrowcast.ops.moving.shapes import along, swapaxes
from narrowcast.ops.reducing.accumulation import mean_type
from narrowcast.trace import Tracer

Distance = TypeVar("Distance", Tracer, NDArray[np.float64])

CUBIC_SLOPE = -0.75


def cubic_within_one(distance: Distance, slope: float = CUBIC_SLOPE) -> Distance:
    """The middle of Keys's cubic kernel. `slope` is the kernel's at a distance of 1."""
    return (distance * (slope + 2) - (slope + 3)) * distance * distance + 1


def cubic_beyond_one(distance: Distance, slope: float = CUBIC_SLOPE) -> Distance:
    return (distance - 1) * (distance - 2) * (distance - 2) * slope


class Tap(NamedTuple):
    """For each place, a pixel along one axis. One outside the image reads as zero."""

    pixel: Tracer
    weight: Tracer | None


Taps = Callable[[Tracer], list[Tap]]
"""From places along an axis to the pixels that are read for them."""
EdgeRule = Callable[[Tracer, int], Tracer]
"""From pixels, and the length of their axis, to the pixels that stand in for those outside."""


def nearest_tap(places: Tracer) -> list[Tap]:
    return [Tap(convert(rint(places), INT64), None)]


def linear_taps(places: Tracer) -> list[Tap]:
    below = floor(places)
    pixel, past = convert(below, INT64), places - below
    return [Tap(pixel, 1 - past), Tap(pixel + 1, past)]


def cubic_taps(places: Tracer) -> list[Tap]:
    below = floor(places)
    pixel, past = convert(below, INT64), places - below
    return [
        Tap(pixel - 1, cubic_beyond_one(1 + past)),
        Tap(pixel, cubic_within_one(past)),
        Tap(pixel + 1, cubic_within_one(1 - past)),
        Tap(pixel + 2, cubic_beyond_one(2 - past)),
    ]


def clamped(pixel: Tracer, length: int) -> Tracer:
    return clip(pixel, 0, length - 1)


def mirrored(pixel: Tracer, length: int, *, aligns_corners: bool) -> Tracer:
    """Mirrors stand on the outermost pixels with `aligns_corners`, and else just beyond them."""
    if length == 1:
        return clamped(pixel, length)
    period = 2 * (length - 1) if aligns_corners else 2 * length
    pixel = pixel % period
    return minimum(pixel, period - (not aligns_corners) - pixel)


def sample_grid(
    x: Tracer, grid: Tracer, taps_around: Taps, edge: EdgeRule | None, *, aligns_corners: bool
) -> Tracer:
    """The images `x` at the places in `grid`, rounded once. With no `edge`, zeros surround them.

    A place is a coordinate for each axis, the last axis first. -1 and 1 are the centres of the
    outermost pixels with `aligns_corners`, and else their outer sides.
    """
    if x.ndim < 3 or (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
        raise ShapeError(f"expected a grid of places in images of {x.shape}; got {grid.shape}")
    values = x if taps_around is nearest_tap else widen(convert(x, mean_type(x.dtype)))
    taps = []
    for axis, length in enumerate(x.shape[2:], start=1):
        shifted = widen(grid[..., -axis]) + 1
        places = shifted / 2 * (length - 1) if aligns_corners else (shifted * length - 1) / 2
        around = taps_around(places)
        taps.append([Tap(edge(at, length), weight) for at, weight in around] if edge else around)
    images = along(positions(len(x)), 0, grid.ndim - 1)
    return swapaxes(convert(total_of(weighted_pixels(values, images, taps)), x.dtype), 0, 1)


def weighted_pixels(x: Tracer, images: Tracer, taps: Sequence[Sequence[Tap]]) -> list[Tracer]:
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


def total_of(terms: Sequence[Tracer]) -> Tracer:
    return sum(terms[1:], terms[0])
