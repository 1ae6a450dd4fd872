"""The names and ids of a module's source operations.

An id counts from the last time that a submodule was entered or left. So it is the same for every
shape, although a shape can add a slice here or spare a mask there.
"""

import re
from collections import Counter

from narrowcast.frontends.torch.capture.places import Place
from narrowcast.ir import Source, Trait
from narrowcast.ir.graph import Typing

_ROOM = 2**24
"""For the operations of each kind between two submodules."""


class Sources:
    def __init__(self) -> None:
        self.places: dict[int, Place] = {}
        self._counts = Counter[int]()

    def new(
        self, op: str, place: Place, typing: Typing | None, *, computes: bool, traits: Trait
    ) -> Source:
        group = 2 * place.stretch + (not computes)
        id_ = group * _ROOM + self._counts[group]
        self._counts[group] += 1
        self.places[id_] = place
        callers = tuple(Source(-1, visit.kind, visit.path) for visit in place.visits)
        layer = re.sub(r"\.(?!\d+(\.|$))", "/", place.path)
        return Source(id_, op, str(place), callers, layer, traits, typing)
