"""Resizing an image by scales that are known while tracing.

NumPy works out which elements each output reads, and with which weights. The program only gathers
and adds, one axis at a time, and rounds once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowcast.formats import Format
from narrowcast.ops.core import convert, full, primitive, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import rint
from narrowcast.ops.moving.shapes import along
from narrowcast.ops.nn.interpolation import cubic_beyond_one, cubic_within_one, total_of
from narrowcast.ops.reducing.accumulation import mean_type
from narrowcast.support.limits import MOST_UNROLLED, require_at_most, require_numbers
from narrowcast.trace import Tracer, lift

Places = NDArray[np.float64]
"""Positions along an axis, at which each element stands at its index."""
Nearest = Callable[[NDArray[np.float32]], NDArray[np.float32]]
"""From places to the whole ones that are read for them, as `np.floor` is."""


class Rescaling(NamedTuple):
    """How the length of one axis changes, and the usual ways to line the outputs up with it."""

    old: int
    new: int
    scale: float

    def outputs(self) -> Places:
        require_numbers(self.new, "the places of the outputs")
        return np.arange(self.new, dtype=np.float64)

    def centres_aligned(self) -> Places:
        """Each element is the centre of a cell, and the first cells start together."""
        return (self.outputs() + 0.5) / self.scale - 0.5

    def corners_aligned(self) -> Places:
        """The first elements coincide, and so do the last."""
        return self.outputs() * (self.old - 1) / max(self.new - 1, 1)


class Sampling(NamedTuple):
    """Where each output stands among the inputs along one axis."""

    axis: int
    places: Places
    sharpness: float
    """Under 1, it widens a filter by its inverse. The axis's own scale prevents aliasing."""


class Filter(NamedTuple):
    radius: int
    weight: Callable[[Places], Places]
    """Of the element at a distance."""
    skips_outside: bool = False
    """Whether a tap beyond an end has no weight. Otherwise it reads that end."""


LINEAR = Filter(1, lambda distances: np.maximum(1 - distances, 0))


def cubic(slope: float) -> Filter:
    def weight(distances: Places) -> Places:
        far = cubic_beyond_one(np.minimum(distances, 2), slope)
        return np.where(distances < 1, cubic_within_one(distances, slope), far)

    return Filter(2, weight)


def resize(
    x: Tracer, samplings: Sequence[Sampling], method: Nearest | Filter, *, filler: float | None
) -> Tracer:
    """With a `filler`, that is the value at a place beyond an end."""
    result = widen(convert(x, mean_type(x.dtype))) if isinstance(method, Filter) else x
    for sampling in samplings:
        if isinstance(method, Filter):
            result = _blended(result, sampling, method)
        else:  # Scales are float32, and only in float32 is 1 / (1 / 3) the 3 that was meant.
            result = _at(result, sampling.axis, method(sampling.places.astype(np.float32)))
    if filler is not None:
        for axis, places, _ in samplings:
            outside = along(lift((places < 0) | (places > x.shape[axis] - 1)), axis, x.ndim)
            result = where(outside, full((), filler, result.dtype), result)
    if isinstance(method, Filter) and not isinstance(x.dtype, Format):
        result = rint(result)
    return convert(result, x.dtype)


def _blended(x: Tracer, sampling: Sampling, method: Filter) -> Tracer:
    axis, places, sharpness = sampling
    sharpness = min(sharpness, 1) if places.size else 1
    radius = math.ceil(method.radius / sharpness)
    require_at_most(MOST_UNROLLED, 2 * radius, "inputs to blend along an axis")
    require_numbers(2 * radius * places.size, "the weights")
    indices = np.floor(places) + np.arange(1 - radius, radius + 1, dtype=np.float64)[:, None]
    weights = method.weight(abs(indices - places) * sharpness)
    if method.skips_outside:
        weights = weights * ((indices >= 0) & (indices < x.shape[axis]))
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals)
    terms = [
        _at(x, axis, row) * along(convert(lift(factors), x.dtype), axis, x.ndim)
        for row, factors in zip(indices, weights, strict=True)
    ]
    return total_of(terms)


def _at(x: Tracer, axis: int, indices: NDArray[np.floating]) -> Tracer:
    """An index beyond an end reads that end."""
    return primitive("take", x, lift(indices.astype(np.int64)), axis=axis)
