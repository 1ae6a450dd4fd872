"""Tracing a function for a program that is kept, and noting what it takes from outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from narrowcast.api.arrays.array import Array, DeviceArray, WithheldArray
from narrowcast.api.compiling.programs import Traced, constants_in, trace_function
from narrowcast.api.surroundings.effects import Before, refuse_traced_updates
from narrowcast.api.surroundings.reads import Reads, Uses
from narrowcast.api.surroundings.replacing import replaced, take_back, turn
from narrowcast.api.surroundings.walk import Walk
from narrowcast.api.surroundings.watched import (
    Snapshot,
    Watch,
    view_of,
)
from narrowcast.errors import Error
from narrowcast.ir import (
    Constant,
    Graph,
    Node,
    Shape,
    TensorType,
    placeholder,
    replay,
    subgraphs,
    with_subgraphs,
)
from narrowcast.trace import Stored, Tracer, active_trace, stored


def watching(
    function: Callable[..., Any],
    statics: Sequence[Any],
    call: Callable[[list[Tracer]], Any],
    arguments: Sequence[Stored],
    shapes: Sequence[Shape],
) -> tuple[Traced, list[Any]]:
    """Trace a `call` of `function` for a program to keep, and give its further arguments."""
    with ExitStack() as held:
        has_turn = held.enter_context(turn())
        walk = Walk(function, statics)
        tells_them_apart = not walk.global_names.isdisjoint({"type", "id"})
        if tells_them_apart:
            shapes = [tuple(map(int, shape)) for shape in shapes]
        watches = _watches(walk) if has_turn and not tells_them_apart else {}
        if watches:
            before = Before(walk, except_for=watches)
            try:
                return _traced(before, statics, watches, call, arguments, shapes)
            except Exception as error:  # Code in C may have refused a `Watched`.
                before.snapshots |= {at: x.seen for at, x in watches.items() if x.seen}
                if isinstance(error, Error) or before.changed_array() or before.changed_number():
                    raise
    return _traced(Before(walk), statics, {}, call, arguments, shapes)


def _traced(
    before: Before,
    statics: Sequence[Any],
    watches: dict[int, Watch],
    call: Callable[[list[Tracer]], Any],
    arguments: Sequence[Stored],
    shapes: Sequence[Shape],
) -> tuple[Traced, list[Any]]:
    walk, evaluated = before.walk, set[Constant]()

    def watched_call(tracers: list[Tracer]) -> Any:
        trace = active_trace()
        assert trace
        trace.evaluated = evaluated
        for watch in watches.values():
            watch.trace = trace
        with replaced(walk.array_places, {id(x.array): x.stand_in() for x in watches.values()}):
            return call(tracers)

    try:
        traced = trace_function(watched_call, arguments, shapes)
    finally:
        for watch in watches.values():
            watch.trace = None
    take_back([kept for watch in watches.values() for kept in watch.kept()])
    refuse_traced_updates(walk)

    used, viewings, inputs = constants_in(traced.graph), [], {}
    for at, watch in watches.items():
        if watch.seen or not all(_is_unread(watch, node, evaluated) for node in watch.constants):
            before.snapshots[at] = watch.seen or Snapshot(watch.array)
            continue
        for node, viewing in watch.constants.items():
            if node["value"] in used:
                viewings.append((at, viewing))
                inputs[node["value"]] = node.type
    reads = Reads(walk, statics, Uses(viewings, before.snapshots))
    reads.is_lasting = reads.found.stands(statics) and not before.has_drawn()
    return traced._replace(graph=_as_inputs(traced.graph, inputs), reads=reads), reads.found.arrays


def _is_unread(watch: Watch, constant: Node, evaluated: set[Constant]) -> bool:
    """A model may have computed a shape from it, or the function written to it by another name."""
    present = stored(view_of(watch.array, watch.constants[constant])).data
    return constant["value"] not in evaluated and np.array_equal(constant["value"].data, present)


def _watches(walk: Walk) -> dict[int, Watch]:
    """For each array that something else can replace, and that a program can read in place."""

    def is_raw(array: Any) -> bool:
        if type(array) in (np.ndarray, np.memmap):
            return bool(array.dtype.isnative and array.flags.aligned and not array.dtype.hasobject)
        return type(array) in (Array, DeviceArray, WithheldArray)

    numbered = enumerate(walk.arrays)
    return {at: Watch(x) for at, x in numbered if id(x) not in walk.fixed and is_raw(x)}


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
