"""Scales for 8-bit operands, from the largest values that the samples give them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from narrowcast.analysis.cluster.workers import Map
from narrowcast.analysis.measure.statistics import extent
from narrowcast.formats import Format
from narrowcast.frontends.onnx.model import Model
from narrowcast.trace import stored

SPARE_RANGE = 2.0
"""A float loses no precision to a larger scale, so there is room for inputs that were not seen."""


def calibrate(
    model: Model,
    names: Sequence[str],
    samples: Iterable[Mapping[str, Any]],
    operands: Format,
    map_: Map,
) -> dict[str, float]:
    """The size of one unit of `operands` for each of the named values."""
    peaks = dict.fromkeys(names, 0.0)
    for _, found in map_(partial(_peaks, model, names), samples if names else ()):
        peaks = {name: max(peak, found[name]) for name, peak in peaks.items()}
    return {name: SPARE_RANGE * peak / operands.max for name, peak in peaks.items()}


def _peaks(model: Model, names: Sequence[str], sample: Mapping[str, Any]) -> dict[str, float]:
    return {name: extent(stored(value)).peak for name, value in model(sample, names).items()}
