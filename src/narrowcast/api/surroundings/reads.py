"""What a program took from its function's surroundings, and whether it is still true.

A writable array that only went into the program is one more argument of it. For all else the
program holds as long as nothing changes, and then the function is traced again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from narrowcast.api.surroundings import objects
from narrowcast.api.surroundings.replacing import turn
from narrowcast.api.surroundings.walk import Walk
from narrowcast.api.surroundings.watched import (
    Snapshot,
    Viewing,
    view_of,
)
from narrowcast.formats import Data


class Uses(NamedTuple):
    """What became of a walk's arrays, which are known by their positions in it."""

    viewings: Sequence[tuple[int, Viewing]]
    """The views that are the program's further arguments."""
    snapshots: dict[int, Snapshot]
    """The values that the program holds for."""


class Reads:
    def __init__(self, walk: Walk, statics: Sequence[Any], uses: Uses) -> None:
        self._uses = uses
        self.is_lasting = True
        """False if the function itself changes what it reads, and so is traced at each call."""
        self.found = _Found(walk, statics, uses)

    def arrays(self, function: Callable[..., Any], statics: Sequence[Any]) -> list[Any] | None:
        """The program's further arguments, or None if it is stale.

        A new array or container in place of one like it costs a walk, and no trace.
        """
        if not self.is_lasting:
            return None
        if (found := self.found).stands(statics):
            return found.arrays
        with turn():
            walk = Walk(function, statics)
        if walk.description != found.walk.description or walk.generators != found.walk.generators:
            return None
        found = _Found(walk, statics, self._uses)
        if not found.stands(statics):
            return None
        self.found = found
        return found.arrays


class _Found:
    """A walk, arranged so that it is quick to check."""

    def __init__(self, walk: Walk, statics: Sequence[Any], uses: Uses) -> None:
        self.walk, (viewings, snapshots) = walk, uses
        distinct = {(id(x.holder), x.key): x[:4] for x in walk.places}
        self._places: list[Any] = list(distinct.values())
        values = [(snapshot.matches, walk.arrays[at], True) for at, snapshot in snapshots.items()]
        self._facts = [*walk.facts, *values]
        self._statics = [(at, x) for at, x in enumerate(statics) if not objects.is_frozen(x)]
        self.arrays = [view_of(walk.arrays[at], viewing) for at, viewing in viewings]
        self.data: list[Data] = [getattr(array, "_data", array) for array in self.arrays]

    def stands(self, statics: Sequence[Any]) -> bool:
        """This is on the way of every call, where plain loops are the quickest."""
        try:
            for get, holder, key, value in self._places:
                if get(holder, key) is not value:
                    return False
        except (LookupError, AttributeError, ValueError):
            return False
        for function, value, expected in self._facts:
            if function(value) != expected:
                return False
        for at, value in self._statics:  # noqa: SIM110
            if statics[at] is not value:
                return False
        return True
