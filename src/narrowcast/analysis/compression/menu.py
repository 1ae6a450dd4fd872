"""Each weight's choices, with their sizes and estimated costs; and the best mix for a size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.compression.curvature import Curvature
from narrowcast.analysis.compression.knapsack import cheapest
from narrowcast.analysis.compression.rounding import (
    Calibration,
    Rounding,
    calibrated,
    calibration_of,
    can_calibrate,
    nearest,
    nearest_values,
)
from narrowcast.api.program import Offer, Packer, Weight
from narrowcast.formats import Data
from narrowcast.formats.weights import PackedWeight, WeightFormat

ROWS = 256
"""How many of a weight's rows are rounded to price a format. They are drawn by their shares."""


class Choice(NamedTuple):
    fmt: WeightFormat | None
    """None leaves the weight as it is."""
    size: int
    cost: float
    """The square of the relative error that it is expected to cause at the outputs."""
    is_unpacked: bool = False


Mix = tuple[Choice, ...]
"""One for each weight."""


class Item:
    """One weight, ready to be priced and packed."""

    def __init__(
        self, weight: Weight, offers: Sequence[Offer], packer: Packer, curvature: Curvature
    ) -> None:
        self.weight, self._offers, self._packer = weight, offers, packer
        self._activations, self._diagonal = curvature.activations, curvature.diagonal
        self.is_estimated = bool(curvature.diagonal.any())
        shares = np.cumsum(curvature.rows if self.is_estimated else np.ones(weight.shape[0]))
        self._rows = np.searchsorted(shares, (np.arange(ROWS) + 0.5) * (shares[-1] / ROWS))
        self._calibration: Calibration | None = None
        if self.is_estimated and any(can_calibrate(offer.fmt) for offer in offers):
            self._calibration = calibration_of(curvature)
        self._calibrated: dict[WeightFormat, PackedWeight] = {}

    @property
    def stake(self) -> float:
        """The cost of losing the whole weight."""
        return float(np.square(self._drawn()).mean(axis=0) @ self._diagonal)

    def choices(self, rounding: Rounding, unknown_stake: float) -> list[Choice]:
        """From the smallest up, and each cheaper than the one before."""
        (rows, depth), drawn = self.weight.shape, self._drawn()
        flat = np.full(depth, unknown_stake / (np.square(drawn).sum(axis=1).mean() or 1))
        found = [Choice(None, self.weight.copies * rows * depth * self.weight.fmt.bits // 8, 0.0)]
        for fmt, size, is_unpacked, activation_block in self._offers:
            importance = self._diagonal if self.is_estimated else flat
            if calibration := self._calibration_for(fmt, rounding):
                importance = calibration.importance
            errors = np.square(nearest_values(drawn, fmt) - drawn, dtype=np.float64)
            cost = errors.mean(axis=0) @ importance + self._activations.get(
                activation_block or 0, 0
            )
            found += [Choice(fmt, size, float(cost), is_unpacked)] if np.isfinite(cost) else []
        worthwhile: list[Choice] = []
        for choice in sorted(found, key=lambda each: (each.size, each.cost)):
            if not worthwhile or choice.cost < worthwhile[-1].cost:
                worthwhile.append(choice)
        return worthwhile

    def is_calibrated(self, fmt: WeightFormat | None) -> bool:
        return bool(fmt and self._calibration_for(fmt, "calibrated"))

    def packed(self, fmt: WeightFormat, rounding: Rounding) -> PackedWeight:
        if not (calibration := self._calibration_for(fmt, rounding)):
            return nearest(self._matrix(), fmt)
        if fmt not in self._calibrated:
            self._calibrated[fmt] = calibrated(self._matrix(), fmt, calibration)
        return self._calibrated[fmt]

    def _calibration_for(self, fmt: WeightFormat, rounding: Rounding) -> Calibration | None:
        return self._calibration if rounding == "calibrated" and can_calibrate(fmt) else None

    def _matrix(self) -> Data:
        return np.ascontiguousarray(self._packer.matrix(self.weight), np.float32)

    def _drawn(self) -> Data:
        return np.ascontiguousarray(self._packer.matrix(self.weight)[self._rows], np.float32)


class Menu:
    """The choices of all the weights, for one way of rounding."""

    def __init__(self, items: Sequence[Item], rounding: Rounding) -> None:
        self.items, self.rounding = items, rounding
        # A weight that no derivative reaches is taken to matter as much as any that one does.
        stake = max((item.stake for item in items if item.is_estimated), default=1.0)
        self._choices = [item.choices(rounding, stake) for item in items]

    @property
    def smallest(self) -> Mix:
        return tuple(choices[0] for choices in self._choices)

    @property
    def finest(self) -> Mix:
        """With every weight packed that can be."""
        packed = ([x for x in choices if x.fmt] or choices for choices in self._choices)
        return tuple(choices[-1] for choices in packed)

    @property
    def largest(self) -> Mix:
        return tuple(choices[-1] for choices in self._choices)

    def within(self, size: int) -> Mix:
        """The best mix whose weights take at most `size` bytes, or else the smallest."""
        chosen = cheapest([[(x.size, x.cost) for x in each] for each in self._choices], size)
        return tuple(choices[at] for choices, at in zip(self._choices, chosen, strict=True))

    def packed(self, mix: Mix) -> Mapping[str, PackedWeight]:
        pairs = zip(self.items, mix, strict=True)
        return {x.weight.name: x.packed(fmt, self.rounding) for x, (fmt, *_) in pairs if fmt}


def size_of(mix: Mix) -> int:
    return sum(choice.size for choice in mix)
