"""What a program took from its function's surroundings, and whether it is still true.

A writable array that only went into the program is one more argument of it. For all else the
program holds as long as nothing changes, and then the function is traced again.
"""

from __future__ import annotations

import gc
import pickle
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from types import CellType
from typing import Any

import numpy as np

from narrowcast import forking
from narrowcast.api.array import Array, DeviceArray
from narrowcast.api.programs import Traced, constants_in, trace_function
from narrowcast.api.surroundings import objects
from narrowcast.api.surroundings.walk import Place, Walk
from narrowcast.api.surroundings.watched import Snapshot, Viewing, Watch, Watched, unwatched
from narrowcast.errors import Error, TraceError
from narrowcast.formats import Data
from narrowcast.ir import (
    Constant,
    Graph,
    Node,
    TensorType,
    placeholder,
    replay,
    subgraphs,
    with_subgraphs,
)
from narrowcast.trace import Stored, Tracer, active_trace, stored
from narrowcast.trace.context import user_line
from narrowcast.trace.tree import flatten

PATIENCE = 5.0
"""Seconds to wait for another thread's trace, which may itself be waiting for this thread."""

_turns = [threading.RLock()]
forking.in_child(lambda: _turns.append(threading.RLock()))


class Reads:
    def __init__(
        self,
        walk: Walk,
        statics: Sequence[Any],
        viewings: Sequence[tuple[int, Viewing]],
        snapshots: dict[int, Snapshot],
    ) -> None:
        """`viewings` and `snapshots` know the walk's arrays by their positions."""
        self._viewings, self._snapshots = viewings, snapshots
        self.is_lasting = True
        """False if the function itself changes what it reads, and so is traced at each call."""
        self.found = _Found(walk, statics, viewings, snapshots)

    def arrays(self, function: Callable[..., Any], statics: Sequence[Any]) -> list[Any] | None:
        """The program's further arguments, or None if it is stale.

        A new array or container in place of one like it costs a walk, and no trace.
        """
        if not self.is_lasting:
            return None
        if (found := self.found).stands(statics):
            return found.arrays
        with _turn():
            walk = Walk(function, statics)
        if walk.description != found.walk.description or walk.generators != found.walk.generators:
            return None
        found = _Found(walk, statics, self._viewings, self._snapshots)
        if not found.stands(statics):
            return None
        self.found = found
        return found.arrays


class _Found:
    """A walk, arranged so that it is quick to check."""

    def __init__(
        self,
        walk: Walk,
        statics: Sequence[Any],
        viewings: Sequence[tuple[int, Viewing]],
        snapshots: dict[int, Snapshot],
    ) -> None:
        self.walk = walk
        distinct = {(id(x.holder), x.key): x[:4] for x in walk.places}
        self._places: list[Any] = list(distinct.values())
        values = [(snapshot.matches, walk.arrays[at], True) for at, snapshot in snapshots.items()]
        self._facts = [*walk.facts, *values]
        self._statics = [(at, x) for at, x in enumerate(statics) if not objects.is_frozen(x)]
        self.arrays = [_view(walk.arrays[at], viewing) for at, viewing in viewings]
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


def watching(
    function: Callable[..., Any],
    statics: Sequence[Any],
    call: Callable[[list[Tracer]], Any],
    arguments: Sequence[Stored],
) -> tuple[Traced, list[Any]]:
    """Trace a `call` of `function` for a program to keep, and give its further arguments."""
    with ExitStack() as turn:
        has_turn = turn.enter_context(_turn())
        walk = Walk(function, statics)
        tells_them_apart = not walk.global_names.isdisjoint({"type", "id"})
        watches = _watches(walk) if has_turn and not tells_them_apart else {}
        if watches:
            before = _Before(walk, except_for=watches)
            try:
                return _traced(before, statics, watches, call, arguments)
            except Exception as error:  # Code in C may have refused a `Watched`.
                before.snapshots |= {at: x.seen for at, x in watches.items() if x.seen}
                if isinstance(error, Error) or before.changed_array() or before.changed_number():
                    raise
    return _traced(_Before(walk), statics, {}, call, arguments)


@contextmanager
def traced_once(call: str, function: Any, *others: Any, repeats: bool = True) -> Iterator[None]:
    """Refuse a body that changes what it reads, since the change would happen exactly once."""
    before = _Before(Walk(function, others))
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


class _Before:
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


def _traced(
    before: _Before,
    statics: Sequence[Any],
    watches: dict[int, Watch],
    call: Callable[[list[Tracer]], Any],
    arguments: Sequence[Stored],
) -> tuple[Traced, list[Any]]:
    walk, evaluated = before.walk, set[Constant]()

    def watched_call(tracers: list[Tracer]) -> Any:
        trace = active_trace()
        assert trace
        trace.evaluated = evaluated
        for watch in watches.values():
            watch.trace = trace
        with _replaced(walk.array_places, {id(x.array): x.stand_in() for x in watches.values()}):
            return call(tracers)

    try:
        traced = trace_function(watched_call, arguments)
    finally:
        for watch in watches.values():
            watch.trace = None
    _take_back([kept for watch in watches.values() for kept in watch.kept()])
    _refuse_traced_updates(walk)

    used, viewings, inputs = constants_in(traced.graph), [], {}
    for at, watch in watches.items():
        if watch.seen or not all(_is_unread(watch, node, evaluated) for node in watch.constants):
            before.snapshots[at] = watch.seen or Snapshot(watch.array)
            continue
        for node, viewing in watch.constants.items():
            if node["value"] in used:
                viewings.append((at, viewing))
                inputs[node["value"]] = node.type
    reads = Reads(walk, statics, viewings, before.snapshots)
    reads.is_lasting = reads.found.stands(statics) and not before.has_drawn()
    return traced._replace(graph=_as_inputs(traced.graph, inputs), reads=reads), reads.found.arrays


def _is_unread(watch: Watch, constant: Node, evaluated: set[Constant]) -> bool:
    """A model may have computed a shape from it, or the function written to it by another name."""
    present = stored(_view(watch.array, watch.constants[constant])).data
    return constant["value"] not in evaluated and np.array_equal(constant["value"].data, present)


def _view(array: Any, viewing: Viewing) -> Any:
    return reduce(lambda value, function: function(value), viewing, array)


def _watches(walk: Walk) -> dict[int, Watch]:
    """For each array that something else can replace, and that a program can read in place."""

    def is_raw(array: Any) -> bool:
        if type(array) in (np.ndarray, np.memmap):
            return bool(array.dtype.isnative and array.flags.aligned and not array.dtype.hasobject)
        return type(array) in (Array, DeviceArray)

    numbered = enumerate(walk.arrays)
    return {at: Watch(x) for at, x in numbered if id(x) not in walk.fixed and is_raw(x)}


@contextmanager
def _turn() -> Iterator[bool]:
    """Threads take turns, so that a walk does not meet what another has put in arrays' places."""
    lock = _turns[-1]
    has_turn = lock.acquire(timeout=PATIENCE)
    try:
        yield has_turn
    finally:
        if has_turn:
            lock.release()


@contextmanager
def _replaced(places: Sequence[Place], by: dict[int, Watched]) -> Iterator[None]:
    """A place that has been given another value meanwhile keeps that."""

    def replacement(value: Any) -> Any:
        if not isinstance(value, tuple):
            return by.get(id(value), value)
        parts = list(map(replacement, value))
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else tuple.__new__(type(value), parts)

    replaced = []
    try:
        for place in places:
            new = replacement(place.value)
            if place.put and new is not place.value and place.now() is place.value:
                replaced.append((place, place.put, new))
                place.put(new)
        yield
    finally:
        for place, put, new in replaced:
            if place.now() is new:
                put(place.value)
        by.clear()


def _refuse_traced_updates(walk: Walk) -> None:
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
            f"stores it in {name}, outside itself. Return the new value, and assign it after the call"
        )


def _take_back(kept: list[Watched]) -> None:
    """Where the function has stored a `Watched`, as in a cache, put the array itself."""
    for holder in gc.get_referrers(*kept) if kept else ():
        if isinstance(holder, CellType):
            holder.cell_contents = unwatched(holder.cell_contents)
        elif type(holder) is list:
            holder[:] = map(unwatched, holder)
        else:
            table = holder if isinstance(holder, dict) else objects.own_attributes(holder)
            table.update({key: unwatched(x) for key, x in table.items() if type(x) is Watched})


def _as_inputs(graph: Graph, constants: dict[Constant, TensorType]) -> Graph:
    """`graph` with these constants as further inputs, which it hands on to its loops and branches.

    Until here they were constants, so `narrow` and the derivatives have treated them as weights.
    """
    inputs = {constant: placeholder(*type_) for constant, type_ in constants.items()}

    def rule(node: Node, operands: list[Node]) -> Node:
        if node.op == "const":
            return inputs.get(node["value"], node)
        if node.op not in ("cond", "loop"):
            return node.with_inputs(operands)
        inside = set().union(*map(constants_in, subgraphs(node)))
        needed = {constant: type_ for constant, type_ in constants.items() if constant in inside}
        operands += [inputs[constant] for constant in needed]
        return with_subgraphs(node, operands, lambda inner: _as_inputs(inner, needed))

    if not constants:
        return graph
    return Graph((*graph.inputs, *inputs.values()), tuple(replay(graph, graph.inputs, rule)))
