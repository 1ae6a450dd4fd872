"""Results that take the memory of an earlier one, which nobody holds any more.

A caller still holds an argument while the program runs, so that is never written to. But in a loop,
the result before it has usually been dropped. It differs from the argument in a few known elements,
and with those copied, it is the memory for the next result. An array that anything but such a
program has seen is never reused, nor is anything assumed about its values.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from narrowcast.api.compiling.growing import Derive, Withheld, as_dense
from narrowcast.backends.protocol import Runnable
from narrowcast.formats import Data
from narrowcast.schedule.revising import Revision
from narrowcast.support.memory import allocate
from narrowcast.trace import Stored


class _Earlier(NamedTuple):
    holder: weakref.ref[Revised]
    private: list[Data]
    """Its memory, unless that has been shown or taken."""
    changed: Data
    """The positions at which the result after it differs."""


class Revised(Withheld):
    __slots__ = ("__weakref__", "_data", "_earlier", "_private", "rounding")

    def __init__(self, data: Data, source: Any, changed: Data, rounding: Hashable) -> None:
        """`source` is what it was made from, if that differs from it only where `changed`."""
        self.rounding = rounding
        """The key of what all its values are known to have been through, if anything."""
        self._data, self._private = data, [data]
        self.shape, self.dtype, self.strides = data.shape, data.dtype, data.strides
        self._earlier: list[_Earlier] = []
        if type(source) is Revised:
            self._earlier.append(_Earlier(weakref.ref(source), source._private, changed))

    def dense(self) -> Data:
        self.rounding = None
        self._private.clear()
        self._earlier.clear()
        return self._data

    def spare(self) -> Data:
        """Other memory with its values. Each `pop` is atomic, so one thread at most reuses any."""
        try:
            holder, private, changed = self._earlier.pop()
            spare = None if holder() else private.pop()
        except IndexError:
            spare = None
        if spare is None:
            return _copy(self._data)
        spare.reshape(-1)[changed] = self._data.reshape(-1)[changed]
        return spare


def revised(runnable: Runnable, revisions: Sequence[Revision], derive: Derive) -> Runnable:
    """The program that `revising` rewrote, from its rewritten form."""

    def run(arguments: Sequence[Any]) -> list[Data]:
        given, sources = list(arguments), {}
        for at, _, rounding in revisions:
            old = arguments[at]
            if type(old) is Revised and (rounding is None or old.rounding == rounding.key):
                given[at], sources[at] = old.spare(), old
            elif rounding:
                given[at] = derive(rounding, Stored(as_dense(old), rounding.dtype))
            else:
                given[at] = _copy(as_dense(old))
        results: list[Any] = runnable(given)
        for (at, output, rounding), changed in zip(
            revisions, results[-len(revisions) :], strict=True
        ):
            results[output] = Revised(
                given[at], sources.get(at), changed, rounding and rounding.key
            )
        return results[: -len(revisions)]

    return run


def _copy(data: Data) -> Data:
    copy, _ = allocate(data.shape, data.dtype)
    copy[...] = data
    return copy
