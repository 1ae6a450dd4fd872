"""Choose the powers of two that bring large values into a format's range, with room to spare.

The front end says which rescalings leave the function as it is. This picks among them by the peaks
that the samples gave. It only proposes: the rescaled program is examined afresh, like any other.
"""

import math
from collections.abc import Iterator, Sequence, Set
from functools import cache
from typing import NamedTuple

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.diagnose.ranges import HEADROOM, HEADROOM_AFTERWARD
from narrowcast.analysis.report.records import Operation
from narrowcast.api.program import Scales
from narrowcast.formats import Format
from narrowcast.support.text import counted
from narrowcast.transforms.homogeneity import Freedom

VOUCHING_ROWS = 64
"""Fewer tokens than this say little of a layer whose twin overflows. On "hi", the third layer of
flan-t5-small's encoder stays 73 times below f16's limit, and 2 of 69 other texts pass that."""

ROOMS = (128, HEADROOM_AFTERWARD, 16, 8, 4)
"""How many times larger than in the samples a rescaled value may become: the first that harms
nothing small. These values are outliers, so only samples with few rows need the first."""

FAINTEST_PEAK = 16
"""In units of the smallest normal value. Under a lower peak, most of a tensor is subnormal."""


class Region(NamedTuple):
    """Values that were scaled down together."""

    largest: Operation
    exponent: int
    constants: int


class Rescaling:
    def __init__(
        self, scales: Scales, seen: Observations, large: Sequence[Operation], fmt: Format
    ) -> None:
        """`large` are the operations whose results lack headroom."""
        self._seen, self._fmt = seen, fmt
        self._magnitudes = cache(lambda name: scales.magnitudes(name, fmt.smallest_normal))
        narrow = seen.narrow
        self._freedoms = [
            each._replace(operations={x: y for x, y in each.operations.items() if x in narrow})
            for each in scales.freedoms
        ]
        self.exponents = Freedom({}, {})
        self.regions: list[Region] = []
        self.fragile: set[int] = set()
        """The operations on squares of what was rescaled. Squares span twice as many binades, so
        no one scale fits those of every layer and input, and they must be wide."""
        for operation in large:
            if self._peak(operation.id, self.exponents) > fmt.max / HEADROOM:
                self._lower(operation.id)

    def _lower(self, id_: int) -> None:
        rooms = ROOMS[self._seen.rows[id_] >= VOUCHING_ROWS :]
        ways = list(self._ways(id_))
        for room, way in ((room, way) for room in rooms for way in ways):
            peaks = {x: self._peak(x, self.exponents) for x, y in way.operations.items() if y == 1}
            largest = max(peaks, key=peaks.__getitem__)
            if not math.isfinite(peaks[largest]):
                continue
            steps = math.ceil(math.log2(peaks[largest] * room / self._fmt.max))
            after = self.exponents.plus(way, -steps)
            fragile = self._fragile(way, after, room)
            if self._is_harmless(way, after, room, fragile):
                self.exponents, self.fragile = after, self.fragile | fragile
                region = Region(self._seen.operations[largest], -steps, len(way.constants))
                self.regions.append(region)
                return

    def _ways(self, id_: int) -> Iterator[Freedom]:
        """Those in which a step doubles the operation's result, each moving as little as it can."""
        others = [x for x in reversed(self._freedoms) if id_ not in x.operations]
        for freedom in self._freedoms:
            if (sign := freedom.operations.get(id_, 0)) in (1, -1):
                way = Freedom({}, {}).plus(freedom, sign)
                for other in others:
                    if shared := other.operations.keys() & way.operations.keys():
                        own, theirs = (x.operations[min(shared)] for x in (way, other))
                        undone = way.plus(other, -own // theirs)
                        way = min(way, undone, key=lambda each: len(each.operations))
                yield way

    def _fragile(self, way: Freedom, after: Freedom, room: float) -> set[int]:
        """The squares, their roots, and the inverse of a root if that has too little room."""
        seen, products = self._seen, self._seen.products.keys()

        def with_readers(ids: Set[int]) -> set[int]:
            return {*ids, *(y for x in ids for y in seen.readers.get(x, ()))} - products

        found = with_readers({x for x, y in way.operations.items() if abs(y) > 1} - products)
        inverses = (x for x in with_readers(found) - found if way.operations.get(x, 0) < 0)
        return found | with_readers(
            {x for x in inverses if self._peak(x, after) * room > self._fmt.max}
        )

    def _is_harmless(self, way: Freedom, after: Freedom, room: float, fragile: Set[int]) -> bool:
        """Whether what grows has as much room as what shrinks, and that is clear of underflow."""
        largest, floor = self._fmt.max, self._fmt.smallest_normal
        for id_ in way.operations.keys() - fragile:
            peak, shrinks = self._peak(id_, after), way.operations[id_] > 0
            if 0 < peak < FAINTEST_PEAK * floor if shrinks else peak * room > largest:
                return False
        for name in way.constants:
            factor, found = 2.0 ** after.constants.get(name, 0), self._magnitudes(name)
            if found.largest * factor > largest or (factor < 1 and found.usual * factor < floor):
                return False
        return True

    def _peak(self, id_: int, exponents: Freedom) -> float:
        return self._seen.operations[id_].peak * 2.0 ** exponents.operations.get(id_, 0)

    def notes(self) -> Iterator[str]:
        for largest, exponent, constants in self.regions:
            peak = self._peak(largest.id, self.exponents)
            yield (
                f"{largest.op} at {largest.node} reaches {largest.peak:.3g}, and {self._fmt} ends "
                f"at {self._fmt.max:.5g}; rescaling {counted(constants, 'constant')} puts it at "
                f"1/{2**-exponent} scale, with {self._fmt.max / peak:.0f}x headroom"
            )
