"""Calling a user's function on copies of its arguments, without losing a write.

In plain Python a write to an argument reaches the caller, and every other name for that memory.
Here it reaches only the copy. So the function must return what it wrote to, and that must share
no memory with another argument.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import product
from typing import Any

from narrowcast.api.compiling.growing import Withheld
from narrowcast.api.compiling.leaf_names import leaf_names, parameter_names
from narrowcast.backends.device import DeviceData
from narrowcast.errors import ArgumentError, TraceError
from narrowcast.formats import Data
from narrowcast.support.memory import address_of
from narrowcast.trace import Stored, Tracer, active_trace
from narrowcast.trace.context import user_line
from narrowcast.trace.regions import Region
from narrowcast.trace.tracer import View, copy_of
from narrowcast.trace.tree import flatten, unflatten

_SHARED = (
    "expected an argument that the function writes to to have its own memory; got one that shares "
    "it with another array, which would not see the write. Pass a copy"
)


def call_on_copies(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, with a copy of each tracer, and of each container of tracers."""
    copies = list(map(_copied, args)), {name: _copied(x) for name, x in kwargs.items()}
    pairs = zip((*copies[0], *copies[1].values()), (*args, *kwargs.values()), strict=True)
    trees = [_Argument(copy, is_copy=copy is not given) for copy, given in pairs]
    result = function(*copies[0], **copies[1])

    returned = flatten(result)[0]
    for place, tree in zip((*range(len(args)), *kwargs), trees, strict=True):
        if (path := tree.lost_write(returned)) is not None:
            name = ".".join(filter(None, [str(parameter_names(function).get(place, place)), path]))
            raise TraceError(
                f"{user_line()}: {getattr(function, '__name__', 'the function')} writes to its "
                f"argument {name}; expected that among its results, since the caller's does not "
                "change. Return it, or write to a copy, or write x = x - y for x -= y"
            )
    tracers = [leaf for tree in trees for leaf in tree.leaves if isinstance(leaf, Tracer)]
    _note_writes([leaf for tree in trees for leaf in tree.written()], tracers)
    return result


def _copied(tree: Any) -> Any:
    leaves, structure = flatten(tree)
    if not any(isinstance(leaf, Tracer) for leaf in leaves):
        return tree
    return unflatten((copy_of(x) if isinstance(x, Tracer) else x for x in leaves), structure)


class _Argument:
    """One argument, and what it held before the call."""

    def __init__(self, value: Any, is_copy: bool) -> None:
        self._value, self._is_copy = value, is_copy
        self.leaves, self._structure = flatten(value)
        self._nodes = [x.node if isinstance(x, Tracer) else None for x in self.leaves]

    def written(self) -> list[Tracer]:
        pairs = zip(self.leaves, self._nodes, strict=True)
        return [leaf for leaf, node in pairs if node and leaf.node is not node]

    def lost_write(self, returned: Sequence[Any]) -> str | None:
        """The path to a part that was written to or replaced, and is not returned."""
        if not self._is_copy:
            return None
        leaves, structure = flatten(self._value)
        if structure != self._structure:
            return None if leaves and all(_is_among(x, returned) for x in leaves) else ""
        written = set(map(id, self.written()))
        for at, (old, new) in enumerate(zip(self.leaves, leaves, strict=True)):
            if (new is not old or id(old) in written) and not _is_among(new, returned):
                return leaf_names(structure)[at]
        return None


def _is_among(leaf: Any, returned: Sequence[Any]) -> bool:
    """A view of all of it will do."""
    if not isinstance(leaf, Tracer):
        return any(x is leaf for x in returned)
    whole = (x for x in returned if isinstance(x, Tracer) and x.size == leaf.size)
    return any(x.node is leaf.node or x._memory().owner is leaf for x in whole)


def _note_writes(written: Sequence[Tracer], tracers: Sequence[Tracer]) -> None:
    """What the program's own arguments share is known only when it is called."""
    trace = active_trace()
    if trace is None or not written:
        return
    relatives = defaultdict(list)
    for tracer in tracers:
        relatives[id(_origins(tracer)[-1].owner)].append(tracer)
    for tracer in written:
        source = _origins(tracer)[-1].owner
        if any(x is not tracer and _share_memory(tracer, x) for x in relatives[id(source)]):
            raise ArgumentError(f"{user_line()}: {_SHARED}")
        if source.node in trace.inputs:
            trace.written.add(trace.inputs[source.node])


def _share_memory(first: Tracer, second: Tracer) -> bool:
    pairs = product(_origins(first), _origins(second))
    return next(a.region.overlaps(b.region) for a, b in pairs if a.owner is b.owner)


def _origins(copy: Tracer) -> list[View]:
    """The memory that it is a copy of, then what that is a copy or a view of, and so on."""
    origins = []
    while origin := copy._origin or copy._view:
        origins.append(origin)
        copy = origin.owner
    return origins


def bytes_of(argument: Stored) -> Region:
    data = argument.data
    return Region((*data.shape, data.itemsize), (*data.strides, 1))


class SeparateMemory:
    """Checks at each call that no argument shares memory with one at `written`."""

    def __init__(self, written: Collection[int], layouts: Sequence[Region]) -> None:
        """`layouts` are what `bytes_of` gives for the arguments of every call."""
        self._written, self._bytes = written, layouts
        self._spans = [region.span for region in self._bytes]

    def __call__(self, arguments: Sequence[Data | DeviceData]) -> None:
        addresses = list(map(_address, arguments))
        starts = [x + span.start for x, span in zip(addresses, self._spans, strict=True)]
        reaching: list[int] = []
        for at in sorted(range(len(starts)), key=starts.__getitem__):
            reaching = [x for x in reaching if addresses[x] + self._spans[x].stop > starts[at]]
            for other in reaching:
                if at in self._written or other in self._written:
                    distance = addresses[at] - addresses[other]
                    if self._bytes[other].overlaps(self._bytes[at].moved(distance)):
                        raise ArgumentError(f"{user_line()}: {_SHARED}")
            reaching.append(at)


def _address(data: Data | DeviceData) -> int:
    """A device's blocks may have no addresses, so each gets a range of its own, past the host's."""
    if isinstance(data, Withheld):  # Nothing shares its memory but itself.
        return id(data) << 64
    if isinstance(data, DeviceData):
        return (id(data.memory) << 64) + data.offset
    return address_of(data)
