"""Scales for 8-bit operands, from the largest values that the samples give them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from narrowcast.api.model import Model
from narrowcast.formats import Format

SPARE_RANGE = 2.0
"""A float loses no precision to a larger scale, so there is room for inputs that were not seen."""


def calibrate(
    model: Model, names: Sequence[str], samples: Iterable[Mapping[str, Any]], operands: Format
) -> dict[str, float]:
    """The size of one unit of `operands` for each of the named values."""
    peaks = dict.fromkeys(names, 0.0)
    for sample in samples if names else ():
        for name, value in model(sample, names).items():
            magnitudes = np.abs(np.asarray(value))
            peak = magnitudes.max(initial=0, where=np.isfinite(magnitudes))
            peaks[name] = max(peaks[name], float(peak))
    return {name: SPARE_RANGE * peak / operands.max for name, peak in peaks.items()}
