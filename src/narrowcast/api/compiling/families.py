"""Which of a program's sizes vary from call to call, and the programs that are general in them.

A call is described by one tuple of numbers: each argument's shape, and then its strides. A number
varies once two calls have differed in it. Sizes of 0 and 1 never do, since broadcasting and empty
arrays make other programs of them. A family's guards restate the whole tuple, so it is used only
for calls that it was traced for.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from narrowcast.api.compiling.growing import Prefix
from narrowcast.ir import Shape
from narrowcast.ir.sizes import Scope, has_sizes
from narrowcast.ir.sizes.scope import Dimension
from narrowcast.schedule.access import Strides
from narrowcast.trace import Stored

Numbers = tuple[int, ...]
Made = TypeVar("Made")

FAMILIES_KEPT = 32
"""For each kind of arguments. The least recently used goes first."""

PATIENCE = 6
"""After this many general programs in a row that served one shape each, they are seldom tried."""

FIRST_TOP, TOPS_APART = 16, 32
"""The ranges of a size end at 16, 512, 16,384 and so on. A program is tuned for the end."""

_LARGEST_STRIDE = 2**63


class Layout(NamedTuple):
    shape: Shape
    strides: Strides


def strides_of(argument: Stored) -> Strides:
    data = argument.data
    pairs = zip(data.shape, data.strides, strict=True)
    return tuple([stride // data.itemsize if size > 1 else 0 for size, stride in pairs])


class Call(NamedTuple):
    arguments: Sequence[Stored]
    numbers: Numbers
    fed_back: set[int] | None
    """The arguments that seem to be results of the call before. None if no memory may be reused."""


Family = Callable[[Call], Made | None]
"""A general program. It gives None for a call that it does not fit."""


class History(Generic[Made]):
    """The calls with one kind of arguments: the same types and ranks, but any sizes.

    A race between threads can only make it compile once more.
    """

    def __init__(self) -> None:
        self.results: Collection[Shape] = ()
        """The shapes of the last call's."""
        self._first: Numbers | None = None
        self._varying: set[int] = set()
        self._families: list[Family[Made]] = []
        self._unrewarded = 0
        """How many shapes were compiled for, since a general program last served a new one."""

    def call(self, arguments: Sequence[Stored], reuses: bool) -> Call:
        arrays: list[Any] = [argument.data for argument in arguments]
        numbers = tuple(itertools.chain(*((*x.data.shape, *strides_of(x)) for x in arguments)))
        fed_back = {
            at for at, x in enumerate(arrays) if type(x) is Prefix or x.shape in self.results
        }
        self._first = self._first or numbers
        return Call(arguments, numbers, fed_back if reuses else None)

    def find(self, call: Call) -> Made | None:
        for family in (families := self._families):
            if (made := family(call)) is not None:
                self._families = [family, *(x for x in families if x is not family)]
                self._unrewarded = 0
                return made
        return None

    def add(self, family: Family[Made]) -> None:
        self._families = [family, *self._families[: FAMILIES_KEPT - 1]]

    def forget(self) -> None:
        """Drop the programs, which are stale."""
        self._families = []
        self.note_failure()

    def note_failure(self) -> None:
        self._unrewarded += PATIENCE

    def layouts(self, scope: Scope, call: Call) -> list[Layout] | None:
        """The arguments' layouts in sizes of `scope`, if a general program is worth trying."""
        pairs = enumerate(zip(call.numbers, self._first or (), strict=True))
        self._varying |= {at for at, (new, old) in pairs if new != old}
        dimensions: dict[int, int] = {}  # Equal sizes are taken to stay equal, until they part.
        layouts, start = [], 0
        for argument in call.arguments:
            shape, rank = list(argument.data.shape), len(argument.data.shape)
            for axis, size in enumerate(shape):
                if size > 1 and start + axis in self._varying:
                    if size not in dimensions:
                        dimensions[size] = _size(scope, start + axis, size)
                    shape[axis] = dimensions[size]
            strides = self._strides(scope, argument, shape, start + rank)
            layouts.append(Layout(tuple(shape), strides))
            start += 2 * rank
        if not has_sizes(tuple(layouts)):
            return None
        self._unrewarded += 1
        is_tried = self._unrewarded <= PATIENCE or self._unrewarded.bit_count() == 1
        return layouts if is_tried else None

    def _strides(self, scope: Scope, argument: Stored, shape: list[int], start: int) -> Strides:
        """A stride that steps over the whole of an inner axis is taken to go on doing so."""
        given, sizes = strides_of(argument), argument.data.shape
        strides, spans = list(given), dict[int, Any]()
        for axis in sorted(range(len(given)), key=lambda axis: abs(given[axis])):
            stride = given[axis]
            if abs(stride) in spans:
                strides[axis] = spans[abs(stride)] * (1 if stride > 0 else -1)
            elif abs(stride) > 1 and start + axis in self._varying:
                ends = (2, _LARGEST_STRIDE) if stride > 0 else (-_LARGEST_STRIDE, -2)
                strides[axis] = scope.dimension(Dimension(start + axis, *ends), stride, stride)
            if stride:
                spans[abs(stride) * sizes[axis]] = abs(strides[axis]) * shape[axis]
        return tuple(strides)


def _size(scope: Scope, position: int, size: int) -> int:
    lowest, highest = 2, FIRST_TOP
    while size > highest:
        lowest, highest = highest + 1, highest * TOPS_APART
    return scope.dimension(Dimension(position, lowest, highest), size, highest)
