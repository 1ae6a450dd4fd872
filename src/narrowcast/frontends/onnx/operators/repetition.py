"""A Loop or a Scan, as one compiled loop or unrolled.

It is compiled if one graph serves every trip. Otherwise its body is imported in line for each trip,
and the program is split wherever it is not known whether another follows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from narrowcast.errors import Error, ModelError
from narrowcast.formats import INT64, Format
from narrowcast.frontends.onnx.operators.subgraphs import (
    known_number,
    named,
    private_name,
    scalar,
    traced_body,
)
from narrowcast.frontends.onnx.read.binding import Binder, Needed, evaluated, tensor, varies
from narrowcast.frontends.onnx.read.calls import FOLD_LIMIT
from narrowcast.frontends.onnx.read.nodes import Name, SourceBody, SourceNode, SourceValue, numbers
from narrowcast.ir import Node, Shape, Source, ancestors, placeholder
from narrowcast.ops import control
from narrowcast.ops.core import full, normalize_axis, primitive, reshaped
from narrowcast.ops.moving import shapes
from narrowcast.support.limits import MOST_UNROLLED, require_at_most
from narrowcast.trace import Tracer, lift, operation


@dataclass(frozen=True)
class Repetition:
    """A loop whose body maps (trip, go, *carried, *scanned rows) to (go, *carried, *rows)."""

    node: SourceNode
    body: SourceBody
    count: int
    """How many values it carries."""
    layouts: Sequence[tuple[int, int]] = ()
    """The axis and direction in which each kind of row is stacked, if not the first, forward."""
    flag_shape: Shape = ()

    def start(
        self,
        binder: Binder,
        limit: SourceValue,
        go: SourceValue,
        carried: Sequence[SourceValue],
        scanned: Sequence[Node],
    ) -> Sequence[SourceValue] | None:
        if flag := self._stable_flag(binder, carried, scanned):
            stops_early = varies(flag) or not numbers(evaluated(flag))
            return self._compiled(binder, stops_early, limit, tensor(go), carried, scanned)
        most = None if limit is None else known_number(binder, tensor(limit))
        state = [private_name(self.node, f"state {at}") for at in range(1 + self.count)]
        binder.define(state, [go, *carried])
        binder.define([self._scanned, *self._stacks], [tuple(scanned), *[()] * len(self._stacks)])
        binder.pending.append(self._trip(0, most, state))
        return None

    # As one compiled loop.

    def _traced(
        self, binder: Binder, trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]
    ) -> list[Tracer]:
        arguments = [trip.node, self._true, *(x.node for x in (*carried, *rows))]
        flag, *outputs = traced_body(binder, self.body, arguments)
        return [scalar(flag.node), *outputs]

    def _stable_flag(
        self, binder: Binder, carried: Sequence[SourceValue], scanned: Sequence[Node]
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
        limit: SourceValue,
        go: Node,
        carried: Sequence[SourceValue],
        scanned: Sequence[Node],
    ) -> Sequence[SourceValue]:
        body = partial(self._traced, binder)
        values, flag = [Tracer(tensor(x)) for x in carried], scalar(go)
        has_rows = len(self.body.outputs) > 1 + self.count
        most = None if limit is None else tensor(limit)
        if most and not stops_early and (has_rows or not (varies(most) or varies(go))):
            most, go = binder.known(most, go)
            trips = max(int(known_number(binder, most)), 0) if known_number(binder, go) else 0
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
        return self._laid_out(binder, named(outputs, self.node.source))

    # Unrolled. Its state is among the binder's values, so that it survives a split.

    def _trip(self, trip: int, most: float | None, state: Sequence[Name]) -> SourceNode:
        """`state` names the flag, the carried values, and the rows of the trip before."""
        inputs = (self._scanned, *self._stacks, *state)
        run = partial(self._run_trip, trip, most)
        return replace(self.node, run=run, inputs=inputs, attributes={"body": self.body})

    def _run_trip(
        self, trip: int, most: float | None, binder: Binder, node: SourceNode
    ) -> Sequence[SourceValue] | None:
        scanned, *values = binder.read(node.inputs)
        stacks, (go, *values) = values[: len(self._stacks)], values[len(self._stacks) :]
        carried, rows = values[: self.count], values[self.count :]
        if rows:
            stacks = [
                (*_elements(stack), tensor(row)) for stack, row in zip(stacks, rows, strict=True)
            ]
        if (most is not None and trip >= most) or not known_number(binder, tensor(go)):
            stacked = [
                self._stacked(binder, at, _elements(stack)) for at, stack in enumerate(stacks)
            ]
            return self._laid_out(binder, [*carried, *stacked])
        require_at_most(MOST_UNROLLED, trip + 1, "trips of a loop that has to be unrolled")
        binder.define(self._stacks, stacks)
        rows = [binder.apply(_row, Tracer(x), trip).node for x in _elements(scanned)]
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

    def _laid_out(self, binder: Binder, outputs: Sequence[SourceValue]) -> Sequence[SourceValue]:
        pairs = zip(outputs[self.count :], self.layouts, strict=False)
        stacks = [binder.apply(_from_rows, Tracer(tensor(x)), *layout).node for x, layout in pairs]
        return [*outputs[: self.count], *stacks] if self.layouts else outputs

    @property
    def _scanned(self) -> Name:
        return private_name(self.node, "scanned")

    @property
    def _stacks(self) -> list[Name]:
        kinds = len(self.body.outputs) - 1 - self.count
        return [private_name(self.node, f"stack {at}") for at in range(kinds)]

    @property
    def _true(self) -> Node:
        """A trip only runs if its flag is set, so a body that hands the flag on never stops."""
        return lift(np.ones(self.flag_shape, bool)).node


def _while(
    body: control.LoopBody, limit: Node | None, go: Tracer, values: Sequence[Tracer], source: Source
) -> list[Node]:
    """The number of trips that ran, and then the carried values."""

    def within_limit(trips: Tracer, flag: Tracer) -> Tracer:
        if limit is None:
            return flag
        return primitive("and", flag, primitive("less", trips, scalar(limit, INT64)))

    def trip(number: Tracer, state: Sequence[Tracer], _: Sequence[Tracer]) -> list[Tracer]:
        flag, *outputs = body(number, state[1:], [])
        trips = primitive("add", number, lift(np.int64(1)))
        return [within_limit(trips, flag), trips, *outputs[: len(values)]]

    none = lift(np.int64(0))
    return named(control.loop(within_limit(none, go), trip, [none, *values], [], None), source)


def _outer_sizes(needed: Sequence[Node], boundary: int) -> list[Node]:
    """The small integers from outside a loop that `needed` follows from, if that is all it takes.

    Nodes from `boundary` on were made inside the loop.
    """
    reached = ancestors(needed, stop=lambda node: node.serial < boundary)
    outer = [node for node in reached if node.serial < boundary and varies(node)]
    if any(node.op == "input" and node.serial >= boundary for node in reached):
        return []
    return [] if any(isinstance(x.dtype, Format) or x.size > FOLD_LIMIT for x in outer) else outer


def _elements(value: SourceValue) -> tuple[Node, ...]:
    assert isinstance(value, tuple)
    return value


@operation(role="move")
def _from_rows(rows: Tracer, axis: int, backward: int) -> Tracer:
    ordered = shapes.flipped(rows) if backward else rows
    return shapes.moveaxis(ordered, 0, normalize_axis(axis, rows.ndim))


@operation(role="move")
def _row(rows: Tracer, trip: int) -> Tracer:
    return reshaped(shapes.cut(rows, 0, trip, trip + 1), rows.shape[1:])
