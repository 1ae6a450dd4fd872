"""Putting `Watched` objects in the places of arrays, and the arrays back."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CellType
from typing import Any

from narrowcast.api.surroundings import objects
from narrowcast.api.surroundings.walk import Place
from narrowcast.api.surroundings.watched import Watched, unwatched
from narrowcast.support import forking

PATIENCE = 5.0
"""Seconds to wait for another thread's trace, which may itself be waiting for this thread."""

_turns = [threading.RLock()]
forking.in_child(lambda: _turns.append(threading.RLock()))


@contextmanager
def turn() -> Iterator[bool]:
    """Threads take turns, so that a walk does not meet what another has put in arrays' places."""
    lock = _turns[-1]
    has_turn = lock.acquire(timeout=PATIENCE)
    try:
        yield has_turn
    finally:
        if has_turn:
            lock.release()


@contextmanager
def replaced(places: Sequence[Place], by: dict[int, Watched]) -> Iterator[None]:
    """A place that has been given another value meanwhile keeps that."""

    def replacement(value: Any) -> Any:
        if not isinstance(value, tuple):
            return by.get(id(value), value)
        parts = list(map(replacement, value))
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else tuple.__new__(type(value), parts)

    done = []
    try:
        for place in places:
            new = replacement(place.value)
            if place.put and new is not place.value and place.now() is place.value:
                done.append((place, place.put, new))
                place.put(new)
        yield
    finally:
        for place, put, new in done:
            if place.now() is new:
                put(place.value)
        by.clear()  # So that `take_back` finds only those that the function kept.


def take_back(kept: list[Watched]) -> None:
    """Where the function has stored a `Watched`, as in a cache, put the array itself."""
    for holder in gc.get_referrers(*kept) if kept else ():
        if isinstance(holder, CellType):
            holder.cell_contents = unwatched(holder.cell_contents)
        elif type(holder) is list:
            holder[:] = map(unwatched, holder)
        else:
            table = holder if isinstance(holder, dict) else objects.own_attributes(holder)
            table.update({key: unwatched(x) for key, x in table.items() if type(x) is Watched})
