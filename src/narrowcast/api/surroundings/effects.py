"""What a function changes outside itself. It does so only when it is traced."""

from __future__ import annotations

import pickle
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from types import CellType
from typing import Any

import numpy as np

from narrowcast.api.arrays.array import Array
from narrowcast.api.surroundings.walk import Walk
from narrowcast.api.surroundings.watched import Snapshot, unwatched
from narrowcast.errors import TraceError
from narrowcast.trace import Tracer
from narrowcast.trace.context import user_line
from narrowcast.trace.tree import flatten


class Before:
    """What a function may change by running, as it was before."""

    def __init__(self, walk: Walk, except_for: Container[int] = ()) -> None:
        self.walk = walk
        numbered = enumerate(walk.arrays)
        self.snapshots = {at: Snapshot(x) for at, x in numbered if at not in except_for}
        self._states = list(map(_state, walk.generators))

    def changed_array(self) -> bool:
        return not all(x.matches(self.walk.arrays[at]) for at, x in self.snapshots.items())

    def changed_number(self) -> bool:
        """Or put another array in the place of one. Filling a cache is no such change."""
        numeric = (int, float, np.generic, np.ndarray, Array)
        places = (place for place in self.walk.places if isinstance(place.value, numeric))
        return any(unwatched(place.now()) is not unwatched(place.value) for place in places)

    def has_drawn(self) -> bool:
        return self._states != list(map(_state, self.walk.generators))


def _state(generator: Any) -> object:
    """One that does not show its state counts as always changing."""
    with suppress(NotImplementedError):
        return object() if isinstance(generator, Iterator) else pickle.dumps(generator)
    return object()


@contextmanager
def traced_once(call: str, function: Any, *others: Any, repeats: bool = True) -> Iterator[None]:
    """Refuse a body that changes what it reads, since the change would happen exactly once."""
    before = Before(Walk(function, others))
    yield
    if before.changed_array() or before.changed_number():
        raise TraceError(
            f"{call}: expected a function that only returns its changes, since it is traced once; "
            "got one that changes an array or a number outside itself. Pass that in, and return it"
        )
    if repeats and before.has_drawn():
        raise TraceError(
            f"{call}: expected a function that gives the same for the same arguments, since it is "
            "traced once; got one that draws from a generator. Draw first, and pass the values in"
        )


def refuse_traced_updates(walk: Walk) -> None:
    """After `state.w = state.w - g`, a tracer would take the place of the user's data."""
    changed = (x for x in (*walk.places, *walk.tallies) if x.now() is not x.value)
    updated = [x for x in changed if Tracer in map(type, flatten(x.now())[0])]
    for place in updated:
        if place.put:
            place.put(place.value)
    if updated:
        name = "a variable" if isinstance(updated[0].holder, CellType) else repr(updated[0].key)
        raise TraceError(
            f"{user_line()}: expected a function that returns what it computes; got one that "
            f"stores it in {name}, outside itself. Return the value, and assign it after the call"
        )
