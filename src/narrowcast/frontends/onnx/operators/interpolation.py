"""Reading an image between its pixels.

Along each axis, a place becomes a few taps, and the pixel at every combination of taps is gathered
and weighted. The cubic kernel also takes NumPy arrays, for places that are known at import.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from narrowcast.formats import BOOL, INT64
from narrowcast.ops.core import convert, full, primitive, reshaped
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import floor, rint
from narrowcast.ops.moving.shapes import swapaxes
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


def taps_around(places: Tracer, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(convert(rint(places), INT64), None)]
    below = floor(places)
    pixel, past = convert(below, INT64), places - below
    if mode == "linear":
        return [Tap(pixel, 1 - past), Tap(pixel + 1, past)]
    return [
        Tap(pixel - 1, cubic_beyond_one(1 + past)),
        Tap(pixel, cubic_within_one(past)),
        Tap(pixel + 1, cubic_within_one(1 - past)),
        Tap(pixel + 2, cubic_beyond_one(2 - past)),
    ]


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
