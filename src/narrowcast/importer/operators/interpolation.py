"""The cubic kernel: an element's weight by its distance, for NumPy arrays and tracers alike."""

from __future__ import annotations

from typing import Any, TypeVar

from numpy.typing import NDArray

from narrowcast.trace import Tracer

Distance = TypeVar("Distance", Tracer, NDArray[Any])

CUBIC_SLOPE = -0.75


def cubic_within_one(distance: Distance, slope: float = CUBIC_SLOPE) -> Distance:
    """The middle of Keys's cubic kernel. `slope` is the kernel's at a distance of 1."""
    return (distance * (slope + 2) - (slope + 3)) * distance * distance + 1


def cubic_beyond_one(distance: Distance, slope: float = CUBIC_SLOPE) -> Distance:
    return (distance - 1) * (distance - 2) * (distance - 2) * slope
