"""Layers that engines fuse are narrow or wide as a whole, so the search sees each as one node."""

from collections.abc import Iterable, Mapping, Set

from narrowcast.ir import Source, Trait


class Units:
    """One member, its leader, stands for each unit. Any other node stands for itself."""

    def __init__(self, units: Iterable[frozenset[int]]) -> None:
        self._members = {min(unit): unit for unit in units if unit}
        self._leaders = {x: leader for leader, unit in self._members.items() for x in unit}

    def leaders(self, ids: Iterable[int]) -> frozenset[int]:
        return frozenset(self._leaders.get(x, x) for x in ids)

    def members(self, leaders: Iterable[int]) -> set[int]:
        return {x for leader in leaders for x in self._members.get(leader, [leader])}

    def whole(self, ids: Iterable[int]) -> set[int]:
        return self.members(self.leaders(ids))

    def summed(self, prices: Mapping[int, float]) -> dict[int, float]:
        return {x: sum(prices.get(y, 0) for y in self.members([x])) for x in self.leaders(prices)}


def stays_whole(
    unit: frozenset[int], sources: Mapping[int, Source], products: Set[int], large: Set[int]
) -> bool:
    """Fusion is not worth a wide product. And an RMS norm whose squares overflow gets only their
    mean wide, as such models' own code has it."""
    traits = {trait for x in unit for trait in sources[x].traits}
    is_rms_norm = Trait.ROOT in traits and Trait.DIFFERENCE not in traits
    return unit.isdisjoint(products) and not (is_rms_norm and unit & large)
