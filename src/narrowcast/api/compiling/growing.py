"""Results that share memory with the argument that they lengthen, though nobody can tell.

Such a result is a `Prefix`: the first rows of a room, which only programs that append can see. No
row is written twice. Whoever claims the space after a prefix first appends there, and anyone else
gets a room of their own. All other uses of it, a write above all, go to a dense copy that then
takes its place.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from narrowcast.backends.protocol import Runnable
from narrowcast.formats import Data
from narrowcast.ir import Shape
from narrowcast.schedule.access import row_major
from narrowcast.support import forking
from narrowcast.support.memory import allocate
from narrowcast.trace import Stored
from narrowcast.transforms.appending import Derivation, Growth, roomy

_lock = forking.lock()

Derive = Callable[[Derivation, Stored], Data]
"""Takes an array through a derivation's steps."""


class _Room:
    __slots__ = ("axis", "data", "filled")

    def __init__(self, rows: Data, shape: Shape, axis: int) -> None:
        """It starts with `rows`, and is claimed for an array of `shape`."""
        self.data, _ = allocate(roomy(shape, axis), rows.dtype)
        self.axis, self.filled = axis, shape[axis]
        self.first(rows.shape[axis])[...] = rows

    def first(self, count: int) -> Data:
        return self.data[(slice(None),) * self.axis + (slice(count),)]

    def claim(self, length: int, shape: Shape, axis: int) -> bool:
        """Take the space from `length` rows up to `shape`, if it is free and laid out for that."""
        if axis != self.axis or self.data.shape != roomy(shape, axis):
            return False
        with _lock:
            if self.filled != length:
                return False
            self.filled = shape[axis]
        return True


class Withheld:
    """A result whose memory only programs have seen. It describes itself as a dense array."""

    __slots__ = ("dtype", "shape", "strides")

    dtype: np.dtype[Any]
    shape: Shape
    strides: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def dense(self) -> Data:
        """Memory of its own, for any use. It is the same at each call."""
        raise NotImplementedError


class Prefix(Withheld):
    __slots__ = ("_dense", "_own", "rooms")

    def __init__(self, shape: Shape, rooms: dict[Hashable, _Room]) -> None:
        """The first room has its values. The others have what programs derive from them."""
        self._own: _Room | None = next(iter(rooms.values()))
        self._dense: Data | None = None
        self.shape, self.rooms, self.dtype = shape, rooms, self._own.data.dtype
        self.strides = tuple([stride * self.itemsize for stride in row_major(shape)])

    def rows(self) -> Data:
        """Its values, only to be read."""
        own = self._own
        return self.dense() if own is None else own.first(self.shape[own.axis])

    def dense(self) -> Data:
        if (own := self._own) is not None:
            copy, _ = allocate(self.shape, self.dtype)
            copy[...] = own.first(self.shape[own.axis])
            with _lock:
                if self._dense is None:
                    self._dense, self._own, self.rooms = copy, None, {}
        assert self._dense is not None
        return self._dense


def as_dense(data: Any) -> Data:
    return data.dense() if isinstance(data, Withheld) else data


def growing(
    runnable: Runnable, growths: Sequence[Growth], shapes: Sequence[Shape], derive: Derive
) -> Runnable:
    """The program that `appending` rewrote, from its rewritten form. `shapes` are its results'."""
    pasts = {growth.input for growth in growths}

    def run(arguments: Sequence[Data]) -> list[Data]:
        rooms = [_rooms(x, arguments[x.input], shapes[x.output], derive) for x in growths]
        spaces = [room.data for each in rooms for room in each]
        given = [_UNREAD if at in pasts else x for at, x in enumerate(arguments)]
        results: list[Any] = runnable([*given, *spaces])[: -len(spaces)]
        for growth, each in zip(growths, rooms, strict=True):
            keyed = {derivation.key: x for derivation, x in zip(growth.rooms, each, strict=True)}
            results.insert(growth.output, Prefix(shapes[growth.output], keyed))
        return results

    return run


_UNREAD = np.empty(0, np.uint8)


def _rooms(growth: Growth, past: Any, shape: Shape, derive: Derive) -> list[_Room]:
    """For each of the growth's derivations, a room with the old rows, claimed for the new."""
    axis, rooms = growth.axis, []
    known = past.rooms if type(past) is Prefix else {}
    for derivation in growth.rooms:
        room = known.get(derivation.key)
        if room is None:
            rows = past.rows() if type(past) is Prefix else as_dense(past)
            room = _Room(
                derive(derivation, Stored(rows, growth.rooms[0].dtype))
                if derivation.steps
                else rows,
                shape,
                axis,
            )
        elif not room.claim(past.shape[axis], shape, axis):
            room = _Room(room.first(past.shape[room.axis]), shape, axis)
        rooms.append(room)
    return rooms
