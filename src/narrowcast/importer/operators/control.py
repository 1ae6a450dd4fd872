"""If, Loop and Scan.

Each becomes a compiled branch or loop if it can. It cannot if its types differ between branches or
trips, or if a shape inside it depends on data. Then its body is imported in line, once for each
time that it runs, and the program is split wherever the way on is not known.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from narrowcast.errors import Error, ModelError, ShapeError
from narrowcast.formats import BOOL, INT64, Format
from narrowcast.importer.binding import Binder, Needed, evaluated, tensor, varies
from narrowcast.importer.calls import FOLD_LIMIT
from narrowcast.importer.nodes import ABSENT, Body, Name, SourceNode, Value, numbers
from narrowcast.importer.registry import structural
from narrowcast.ir import Node, Shape, Source, ancestors, placeholder, results
from narrowcast.library import control, shapes
from narrowcast.library.core import convert, full, normalize_axis, primitive, reshaped
from narrowcast.trace import Operation, Tracer, lift

Integers = Sequence[int]


@structural("If")
def branch(
    binder: Binder, condition: Value, *, then_branch: Body, else_branch: Body
) -> Sequence[Value] | None:
    node, flag = binder.node, tensor(condition)
    for body in (then_branch, else_branch):
        _require_arity(body, 0, len(node.outputs))
    if varies(flag):
        # A branch may be invalid for these shapes, which is no error unless it is taken.
        with suppress(Needed, Error):
            bodies = (partial(_tracers, binder, body, []) for body in (then_branch, else_branch))
            return _named(control.cond(_scalar(flag), *bodies), node.source)
    taken = then_branch if _number(binder, flag) else else_branch
    handing_on = replace(node, run=_inputs_as_results, inputs=taken.outputs, attributes={})
    binder.enter(taken, [], handing_on)
    return None


def _inputs_as_results(binder: Binder, node: SourceNode) -> Sequence[Value]:
    return binder.read(node.inputs)


@structural("Loop", positions=(0,))
def loop(
    binder: Binder, limit: Value = None, go: Value = None, *carried: Value, body: Body
) -> Sequence[Value] | None:
    _require_arity(body, 2 + len(carried), 1 + max(len(binder.node.outputs), len(carried)))
    flag = _TRUE if go is None else go
    return _Repetition(binder.node, body, len(carried), flag_shape=tensor(flag).shape).start(
        binder, limit, flag, carried, []
    )


@structural("Scan", since=9)
def scan(
    binder: Binder,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Integers = (),
    scan_input_directions: Integers = (),
    scan_output_axes: Integers = (),
    scan_output_directions: Integers = (),
) -> Sequence[Value] | None:
    node, count = binder.node, len(inputs) - num_scan_inputs
    if not 0 <= count < len(inputs):
        raise ModelError(f"expected 1 to {len(inputs)} scanned inputs; got {num_scan_inputs}")
    _require_arity(body, len(inputs), max(len(node.outputs), count))
    layouts = _layouts(num_scan_inputs, scan_input_axes, scan_input_directions)
    scanned = [
        binder.apply(_as_rows, Tracer(tensor(x)), *layout).node
        for x, layout in zip(inputs[count:], layouts, strict=True)
    ]
    if len(lengths := {x.shape[0] for x in scanned}) > 1:
        raise ShapeError(f"expected scanned inputs of one length; got {sorted(lengths)}")
    go = _private(node, "go")
    as_loop = replace(
        body,
        inputs=(ABSENT, go, *body.inputs),
        outputs=(go, *body.outputs),
        declared=(None, *body.declared),
    )
    layouts = _layouts(len(body.outputs) - count, scan_output_axes, scan_output_directions)
    limit = lift(np.int64(lengths.pop())).node
    return _Repetition(node, as_loop, count, layouts).start(
        binder, limit, _TRUE, inputs[:count], scanned
    )


@dataclass(frozen=True)
class _Repetition:
    """A loop whose body maps (trip, go, *carried, *scanned rows) to (go, *carried, *rows)."""

    node: SourceNode
    body: Body
    count: int
    """How many values it carries."""
    layouts: Sequence[tuple[int, int]] = ()
    """The axis and direction in which each kind of row is stacked, if not the first, forward."""
    flag_shape: Shape = ()

    def start(
        self,
        binder: Binder,
        limit: Value,
        go: Value,
        carried: Sequence[Value],
        scanned: Sequence[Node],
    ) -> Sequence[Value] | None:
        if flag := self._stable_flag(binder, carried, scanned):
            stops_early = varies(flag) or not numbers(evaluated(flag))
            return self._compiled(binder, stops_early, limit, tensor(go), carried, scanned)
        most = None if limit is None else _number(binder, tensor(limit))
        state = [_private(self.node, f"state {at}") for at in range(1 + self.count)]
        binder.define(state, [go, *carried])
        binder.define([self._scanned, *self._stacks], [tuple(scanned), *[()] * len(self._stacks)])
        binder.pending.append(self._trip(0, most, state))
        return None

    # As one compiled loop.

    def _traced(
        self, binder: Binder, trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]
    ) -> list[Tracer]:
        arguments = [trip.node, self._true, *(x.node for x in (*carried, *rows))]
        flag, *outputs = _tracers(binder, self.body, arguments)
        return [_scalar(flag.node), *outputs]

    def _stable_flag(
        self, binder: Binder, carried: Sequence[Value], scanned: Sequence[Node]
    ) -> Node | None:
        """Try the body out. Gives the flag that it computes, if it is one graph for every trip."""
        if not all(isinstance(value, Node) for value in carried):
            return None
        trip = Tracer(placeholder(INT64, ()))
        before = [Tracer(placeholder(*tensor(x).type)) for x in carried]
        rows = [Tracer(placeholder(x.dtype, x.shape[1:])) for x in scanned]
        try:
            flag, *after = self._traced(binder, trip, before, rows)
        except Needed as needed:
            if outer := _outer_sizes(needed.nodes, trip.node.serial):
                raise Needed(outer, needed.reader) from None
            return None
        except Error:  # If a trip does run, importing it in line raises this again.
            return None
        is_stable = all(x.node.type == y.node.type for x, y in zip(before, after, strict=False))
        return flag.node if is_stable else None

    def _compiled(
        self,
        binder: Binder,
        stops_early: bool,
        limit: Value,
        go: Node,
        carried: Sequence[Value],
        scanned: Sequence[Node],
    ) -> Sequence[Value]:
        body = partial(self._traced, binder)
        values, flag = [Tracer(tensor(x)) for x in carried], _scalar(go)
        has_rows = len(self.body.outputs) > 1 + self.count
        most = None if limit is None else tensor(limit)
        if most and not stops_early and (has_rows or not (varies(most) or varies(go))):
            most, go = binder.known(most, go)
            trips = max(int(_number(binder, most)), 0) if _number(binder, go) else 0
        elif has_rows:
            # The rows need a shape, so a first loop, which makes none, counts the trips.
            counted = binder.ask(lambda: _while(body, most, flag, values, self.node.source)[0])
            trips = numbers(counted)
        else:
            return _while(body, most, flag, values, self.node.source)[1:]
        outputs = control.loop(
            lift(True),
            lambda *arguments: [lift(True), *body(*arguments)[1:]],
            values,
            list(map(Tracer, scanned)),
            trips,
        )
        return self._laid_out(binder, _named(outputs, self.node.source))

    # Unrolled. Its state is among the binder's values, so that it survives a split.

    def _trip(self, trip: int, most: float | None, state: Sequence[Name]) -> SourceNode:
        """`state` names the flag, the carried values, and the rows of the trip before."""
        inputs = (self._scanned, *self._stacks, *state)
        run = partial(self._run_trip, trip, most)
        return replace(self.node, run=run, inputs=inputs, attributes={"body": self.body})

    def _run_trip(
        self, trip: int, most: float | None, binder: Binder, node: SourceNode
    ) -> Sequence[Value] | None:
        scanned, *values = binder.read(node.inputs)
        stacks, (go, *values) = values[: len(self._stacks)], values[len(self._stacks) :]
        carried, rows = values[: self.count], values[self.count :]
        if rows:
            stacks = [(*_all(stack), tensor(row)) for stack, row in zip(stacks, rows, strict=True)]
        if (most is not None and trip >= most) or not _number(binder, tensor(go)):
            stacked = [self._stacked(binder, at, _all(stack)) for at, stack in enumerate(stacks)]
            return self._laid_out(binder, [*carried, *stacked])
        binder.define(self._stacks, stacks)
        rows = [binder.apply(_row, Tracer(x), trip).node for x in _all(scanned)]
        arguments = [lift(np.int64(trip)).node, self._true, *carried, *rows]
        binder.enter(self.body, arguments, self._trip(trip + 1, most, self.body.outputs))
        return None

    def _stacked(self, binder: Binder, position: int, rows: Sequence[Node]) -> Node:
        if rows:
            stacked: Tracer = binder.apply(shapes.stack, list(map(Tracer, rows)))
            return stacked.node
        declared = self.body.declared[1 + self.count + position]
        if declared is None:
            raise ModelError("it ran no trips, and its body does not declare the type of a row")
        sizes = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        return full((0, *sizes), 0, declared.dtype).node

    def _laid_out(self, binder: Binder, outputs: Sequence[Value]) -> Sequence[Value]:
        pairs = zip(outputs[self.count :], self.layouts, strict=False)
        stacks = [binder.apply(_from_rows, Tracer(tensor(x)), *layout).node for x, layout in pairs]
        return [*outputs[: self.count], *stacks] if self.layouts else outputs

    @property
    def _scanned(self) -> Name:
        return _private(self.node, "scanned")

    @property
    def _stacks(self) -> list[Name]:
        kinds = len(self.body.outputs) - 1 - self.count
        return [_private(self.node, f"stack {at}") for at in range(kinds)]

    @property
    def _true(self) -> Node:
        """A trip only runs if its flag is set, so a body that hands the flag on never stops."""
        return lift(np.ones(self.flag_shape, bool)).node


_TRUE = lift(np.True_).node


def _while(
    body: control.Body, limit: Node | None, go: Tracer, values: Sequence[Tracer], source: Source
) -> list[Node]:
    """The number of trips that ran, and then the carried values."""

    def within_limit(trips: Tracer, flag: Tracer) -> Tracer:
        if limit is None:
            return flag
        return primitive("and", flag, primitive("less", trips, _scalar(limit, INT64)))

    def trip(number: Tracer, state: Sequence[Tracer], _: Sequence[Tracer]) -> list[Tracer]:
        flag, *outputs = body(number, state[1:], [])
        trips = primitive("add", number, lift(np.int64(1)))
        return [within_limit(trips, flag), trips, *outputs[: len(values)]]

    none = lift(np.int64(0))
    return _named(control.loop(within_limit(none, go), trip, [none, *values], [], None), source)


def _outer_sizes(needed: Sequence[Node], boundary: int) -> list[Node]:
    """The small integers from outside a loop that `needed` follows from, if that is all it takes.

    Nodes from `boundary` on were made inside the loop.
    """
    reached = ancestors(needed, stop=lambda node: node.serial < boundary)
    outer = [node for node in reached if node.serial < boundary and varies(node)]
    if any(node.op == "input" and node.serial >= boundary for node in reached):
        return []
    return [] if any(isinstance(x.dtype, Format) or x.size > FOLD_LIMIT for x in outer) else outer


def _tracers(binder: Binder, body: Body, arguments: Sequence[Value]) -> list[Tracer]:
    return [Tracer(tensor(value)) for value in binder.nested(body, arguments)]


def _named(outputs: Sequence[Tracer], source: Source) -> list[Node]:
    """The results of a branch or a loop, which reports and profiles can then name."""
    if not outputs:
        return []
    bundle = outputs[0].node.inputs[0]
    return list(results(bundle.with_inputs(bundle.inputs, source)))


def _scalar(value: Node, dtype: np.dtype[np.generic] = BOOL) -> Tracer:
    if value.size != 1:
        raise ShapeError(f"expected one {dtype} value; got {value.type}")
    return convert(reshaped(Tracer(value), ()), dtype)


def _number(binder: Binder, value: Node) -> float:
    if value.size != 1:
        raise ShapeError(f"expected one value; got {value.type}")
    number: float = np.ravel(numbers(binder.known(value, of_data=True)[0]))[0].item()
    return number


def _all(value: Value) -> tuple[Node, ...]:
    assert isinstance(value, tuple)
    return value


def _private(node: SourceNode, name: str) -> Name:
    """A name that no value of the model has: their scopes are numbered from 0 up."""
    return (-2 - node.source.id, name)


def _require_arity(body: Body, inputs: int, outputs: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) < outputs:
        raise ModelError(
            f"expected a subgraph with {inputs} inputs and {outputs} outputs; "
            f"got {len(body.inputs)} and {len(body.outputs)}"
        )


def _layouts(count: int, axes: Integers, directions: Integers) -> list[tuple[int, int]]:
    if not {len(axes), len(directions)} <= {0, count}:
        raise ModelError(f"expected {count} axes and directions; got {axes} and {directions}")
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


def _moving(function: Callable[..., Tracer]) -> Operation[Tracer]:
    return Operation(function, "move")


@_moving
def _as_rows(x: Tracer, axis: int, backward: int) -> Tracer:
    rows = shapes.moveaxis(x, axis, 0)
    return control.flipped(rows) if backward else rows


@_moving
def _from_rows(rows: Tracer, axis: int, backward: int) -> Tracer:
    ordered = control.flipped(rows) if backward else rows
    return shapes.moveaxis(ordered, 0, normalize_axis(axis, rows.ndim))


@_moving
def _row(rows: Tracer, trip: int) -> Tracer:
    return reshaped(shapes.cut(rows, 0, trip, trip + 1), rows.shape[1:])
