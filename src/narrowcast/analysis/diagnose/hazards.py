"""Where values leave a format's range. Whether that does any damage is measured elsewhere.

A hazard starts at one operation. Those that go on to read the value while it is still out of range
are its followers: they show the symptoms, and have to stay wide with it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from narrowcast.analysis.measure.statistics import Extent
from narrowcast.analysis.run.versions import Harm
from narrowcast.formats import Format
from narrowcast.ir import Source
from narrowcast.trace.values import overflows

Site = Literal["constant", "operand", "result", "inside"]


@dataclass(eq=False)
class Hazard:
    source: Source
    fmt: Format
    harm: Harm
    place: Site
    value: float
    """The magnitude that is furthest out."""
    followers: set[int] = field(default_factory=set)

    @property
    def is_large(self) -> bool:
        return self.harm in ("overflow", "large constant")


Origins = frozenset[Hazard]
"""The hazards because of which a value is out of range."""


class Reading(NamedTuple):
    """An operand that gets rounded."""

    extent: Extent
    is_constant: bool
    origins: Origins


def _too_large(extent: Extent, fmt: Format) -> float | None:
    if overflows(extent.peak, fmt):
        return extent.peak
    return math.inf if extent.has_inf and not fmt.has_inf else None


def _too_small(extent: Extent, fmt: Format) -> float | None:
    """Any large array has a few subnormals, so those count only where they are the rule."""
    if 0 < extent.typical < fmt.smallest_normal:
        return extent.typical
    return extent.smallest if 0 < extent.smallest <= fmt.smallest_positive / 2 else None


def _depth(extent: Extent, fmt: Format) -> int:
    """How far a typical value has sunk: 1 among the subnormals, and 2 with two bits or fewer."""
    limits = fmt.smallest_normal, min(4 * fmt.smallest_positive, fmt.smallest_normal)
    return sum(0 < extent.typical < limit for limit in limits)


class _Side(NamedTuple):
    """One end of the range."""

    is_large: bool
    outside: Callable[[Extent, Format], float | None]
    furthest: Callable[[list[float]], float]
    of_constants: Harm
    of_values: Harm


_LARGE = _Side(True, _too_large, max, "large constant", "overflow")
_SMALL = _Side(False, _too_small, min, "small constant", "underflow")


class Hazards:
    def __init__(self) -> None:
        self.found: dict[tuple[int, Harm], Hazard] = {}

    def watch(
        self,
        source: Source,
        fmt: Format,
        operands: Sequence[Reading],
        results: Sequence[Extent],
        spoils: bool,
    ) -> Origins:
        """Note one run of a narrow operation, and give the origins of its results.

        `spoils` says that it gave Inf or NaN by itself, where the wide one did not.
        """
        large, small = (self._on(side, source, fmt, operands, results) for side in (_LARGE, _SMALL))
        if spoils and large is None and small is None:
            peak = max(extent.peak for extent in results)
            self.note(Hazard(source, fmt, "overflow", "inside", peak))
        return frozenset([*(large or ()), *(small or ())])

    def _on(
        self,
        side: _Side,
        source: Source,
        fmt: Format,
        operands: Sequence[Reading],
        results: Sequence[Extent],
    ) -> set[Hazard] | None:
        """The origins of the results on one side, or None if nothing is out of range there."""

        def outside(extents: Sequence[Extent]) -> list[float]:
            return [value for extent in extents if (value := side.outside(extent, fmt))]

        def start(harm: Harm, place: Site, values: list[float]) -> Hazard:
            return self.note(Hazard(source, fmt, harm, place, side.furthest(values)))

        strays = [x for x in operands if not x.is_constant and side.outside(x.extent, fmt)]
        origins = {each for x in strays for each in x.origins if each.is_large == side.is_large}
        depths = (
            max(_depth(x, fmt) for x in each) for each in (results, [x.extent for x in strays])
        )
        if origins and not side.is_large and next(depths) > next(depths):
            origins = set()  # What was only small is lost here.
        constants = outside([x.extent for x in operands if x.is_constant])
        given = outside(results)
        for origin in origins:
            origin.followers.add(source.id)
            if given and origin.source == source and origin.place == "result":  # Round a loop.
                start(origin.harm, "result", given)
        # A clamped constant explains a large result. A tiny weight says nothing about a small one.
        values = [*given, *outside([x.extent for x in strays])]
        if values and not (origins or (constants and side.is_large)):
            place: Site = "result" if side.furthest(values) in given else "operand"
            origins.add(start(side.of_values, place, values))
        if constants:
            origins.add(start(side.of_constants, "constant", constants))
        return origins if given else set() if origins else None

    def note(self, new: Hazard) -> Hazard:
        side = _LARGE if new.is_large else _SMALL
        hazard = self.found.setdefault((new.source.id, new.harm), new)
        if side.furthest([hazard.value, new.value]) != hazard.value:
            hazard.place, hazard.value = new.place, new.value
        hazard.followers |= new.followers
        return hazard
