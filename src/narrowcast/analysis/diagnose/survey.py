"""Run a program wide and narrow side by side, and keep a few numbers about each operation.

Each operation runs three times: wide on the wide run's operands, narrow on those, which gives its
own error, and narrow on the narrow run's. The wide run decides shapes, branches and trip counts.
Nothing is kept of a value once its last reader has run.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from narrowcast.analysis.diagnose.hazards import Origins, Reading
from narrowcast.analysis.diagnose.observations import THIN, Observations, effort, least
from narrowcast.analysis.diagnose.positions import is_ramp, position_chains
from narrowcast.analysis.measure.metric import worst
from narrowcast.analysis.measure.statistics import (
    Extent,
    as_numbers,
    converted,
    extent,
    relative_error,
)
from narrowcast.analysis.report.records import Operation
from narrowcast.analysis.run.steps import Stepper, step_through
from narrowcast.analysis.run.versions import (
    NARROW,
    CompiledBody,
    Trial,
    Versions,
    constant_operands,
    held,
)
from narrowcast.errors import IndexRangeError
from narrowcast.formats import Format, storage
from narrowcast.ir import Graph, Node
from narrowcast.ir.traits import computes, product_work, rounded_operands
from narrowcast.trace import Stored, stored

EVERY_TRIP_UNTIL = 256
"""Later trips of a loop are surveyed ever more sparsely, and the last one always."""


@dataclass(eq=False)
class Twins:
    """One value, in the wide run and in the narrow one."""

    wide: Stored
    narrow: Stored
    makers: frozenset[int] = frozenset()
    """The operations that computed its elements."""
    origins: Origins = field(default_factory=frozenset)

    @cached_property
    def extent(self) -> Extent:
        return extent(self.wide)

    @cached_property
    def error(self) -> float | None:
        if self.narrow is self.wide:
            return 0.0
        return relative_error(self.narrow, self.wide, self.extent.peak)


def survey(stepper: Stepper, with_errors: bool) -> Observations:
    """Without errors, only the wide run is made."""
    seen = Observations()
    stepper.bound.run(
        _Survey(stepper.versions, stepper.everywhere(NARROW) if with_errors else {}, seen)
    )
    seen.positions = position_chains(stepper.bound, seen)
    return seen


class _Survey:
    def __init__(self, versions: Versions, everything: Trial, seen: Observations) -> None:
        self.versions, self._everything, self._seen = versions, everything, seen
        self._formats: set[Format] = set()

    def given(self, array: Stored) -> Twins:
        wide = held(array)
        return Twins(wide, wide)

    def array(self, value: Twins) -> Stored:
        return value.wide

    def run(self, graph: Graph, arguments: list[Twins]) -> list[Twins]:
        constants = self.versions.constants(graph)

        def step(node: Node, operands: list[Twins]) -> Sequence[Twins]:
            if node.op == "cond":
                taken = node["if_true" if operands[0].wide.data else "if_false"]
                return self.run(taken, operands[1:])
            if node.op == "loop":
                return self._loop(node, operands)
            return self._operation(node, operands, constants)

        return step_through(graph, arguments, self.given, step)

    def _operation(self, node: Node, operands: list[Twins], constants: set[Node]) -> list[Twins]:
        fmt, given = self.versions.format_of(node), [x.wide for x in operands]
        wide = self.versions.run(node, given, constants, {})
        differs = self._everything and (fmt or self.versions.kernel_of(node, (), self._everything))
        own = narrow = self._narrow(node, given, constants, wide) if differs else wide
        if any(x.narrow is not x.wide for x in operands):
            narrow = self._narrow(node, [x.narrow for x in operands], constants, own)
        work = product_work(node["composite"]) if node.op == "call" else 0
        self._seen.effort += effort(work, sum(x.data.size for x in (*given, *wide)))
        if node.source and node in constants and given and isinstance(given[0].dtype, Format):
            with np.errstate(all="ignore"):
                self._seen.ramps.update([node.source.id] * is_ramp(as_numbers(given[0])))
        if not (node.source and (fmt or computes(node))) or node in constants:
            return _moved(operands, wide, narrow)

        source = node.source
        values = [Twins(*both, frozenset([source.id])) for both in zip(wide, narrow, strict=True)]
        own_error = worst(
            x.error if mine is x.narrow else relative_error(mine, x.wide, x.extent.peak)
            for mine, x in zip(own, values, strict=True)
        )
        is_constant = constant_operands(node, constants)
        rounded = [(operands[at], is_constant[at]) for at in rounded_operands(node)]
        self._seen.record(
            Operation(
                id=source.id,
                node=source.name,
                op=source.op,
                fmt=fmt,
                peak=max((x.extent.peak for x in values), default=0.0),
                smallest=least(x.extent.smallest for x in values),
                operand_peak=max((x.extent.peak for x, fixed in rounded if not fixed), default=0.0),
                own_error=own_error,
                inherited_error=worst(x.error for x in operands),
                total_error=worst(x.error for x in values),
                work=work,
                layer=source.layer,
            )
        )
        if not any(isinstance(x.dtype, Format) for x in wide):
            self._seen.deciding.add(source.id)
            if fmt and any(fixed and not _is_held(x, fmt) for x, fixed in rounded):
                self._seen.inexact.add(source.id)
        self._seen.packing.update([source.id] * self.versions.recipe.packs(node))
        self._seen.rows[source.id] += math.prod(wide[0].data.shape[:-1])
        if 0 < work <= THIN * sum(x.data.size for x in wide):
            self._seen.thin.add(source.id)
        origins: Origins = frozenset().union(*(x.origins for x in operands))
        if fmt:
            self._formats.add(fmt)
            readings = [Reading(x.extent, fixed, x.origins) for x, fixed in rounded]
            extents = [x.extent for x in values]
            spoils = own_error is None and self._survives_its_operands(
                node, given, constants, values
            )
            origins = self._seen.hazards.watch(source, fmt, readings, extents, spoils)
            for x, fixed in rounded:
                if fixed and x.wide.data.size == 1:
                    self._seen.constants.setdefault(source.id, x.extent.peak)
            for maker in frozenset().union(*(x.makers for x in operands)):
                self._seen.readers[maker].add(source.id)
        for value in values:
            value.origins = origins
        return values

    def _survives_its_operands(
        self, node: Node, operands: list[Stored], constants: set[Node], values: list[Twins]
    ) -> bool:
        """If not, Inf or NaN is no overflow: an operand was rounded to a pole."""
        trial: Trial = dict.fromkeys(self._everything, frozenset(["operands"]))
        pairs = zip(self.versions.run(node, operands, constants, trial), values, strict=True)
        return all(relative_error(new, x.wide, x.extent.peak) is not None for new, x in pairs)

    def _narrow(
        self, node: Node, operands: list[Stored], constants: set[Node], otherwise: list[Stored]
    ) -> list[Stored]:
        try:
            return self.versions.run(node, operands, constants, self._everything)
        except IndexRangeError:  # The narrow run itself may never take this branch or trip.
            return otherwise

    def _loop(self, loop: Node, operands: list[Twins]) -> list[Twins]:
        body, count, trips = loop["body"], loop["carries"], loop["trips"]
        go, *rest = operands
        end = count + loop["scanned"]
        carried, scanned, invariant = rest[:count], rest[count:end], rest[end:]
        stacks = [self._stack(row, trips) for row in body.outputs[count + 1 :]]
        unwatched = self.versions.compiled(body, {}), self.versions.compiled(body, self._everything)
        for trip in itertools.count() if trips is None else range(trips):
            if not go.wide.data:
                break
            counter = self.given(stored(np.array(trip, np.int64)))
            arguments = [counter, *carried, *(_row(x, trip) for x in scanned), *invariant]
            outputs = None
            if not _is_watched(trip) and trip + 1 != trips:
                outputs = self._unwatched_trip(unwatched, arguments, count)
            if outputs:
                self._seen.add_work(body)
            go, *outputs = outputs or self.run(body, arguments)
            carried = outputs[:count]
            for stack, row in zip(stacks, outputs[count:], strict=True):
                stack.wide.data[trip], stack.narrow.data[trip] = row.wide.data, row.narrow.data
                stack.makers, stack.origins = row.makers, stack.origins | row.origins
        return [*carried, *stacks]

    def _unwatched_trip(
        self, bodies: tuple[CompiledBody, CompiledBody], arguments: list[Twins], count: int
    ) -> list[Twins] | None:
        """None if the trip needs a look after all: it is the last, or it spoils a value."""
        wide = bodies[0]([x.wide for x in arguments])
        try:
            narrow = bodies[1]([x.narrow for x in arguments])
        except IndexRangeError:
            return None
        if not wide[0].data:
            return None
        outputs = _moved(arguments, wide, narrow)
        pairs = zip(arguments[1 : count + 1], outputs[1:], strict=False)
        if any(self._gets_spoiled(old, new) for old, new in pairs):
            return None
        self._seen.skipped_trips = True
        return outputs

    def _gets_spoiled(self, old: Twins, new: Twins) -> bool:
        passes_a_limit = any(old.extent.peak <= fmt.max < new.extent.peak for fmt in self._formats)
        return passes_a_limit or (new.error is None and old.error is not None)

    def _stack(self, row: Node, trips: int) -> Twins:
        wide, narrow = (
            held(Stored(np.zeros((trips, *row.shape), storage(row.dtype)), row.dtype))
            for _ in range(2)
        )
        return Twins(wide, narrow)


def _moved(operands: list[Twins], wide: list[Stored], narrow: list[Stored]) -> list[Twins]:
    makers = frozenset[int]().union(*(x.makers for x in operands))
    origins: Origins = frozenset().union(*(x.origins for x in operands))
    return [Twins(*both, makers, origins) for both in zip(wide, narrow, strict=True)]


def _is_held(value: Twins, fmt: Format) -> bool:
    return relative_error(converted(value.wide, fmt), value.wide, value.extent.peak) == 0


def _row(stack: Twins, trip: int) -> Twins:
    wide, narrow = (Stored(x.data[trip, ...], x.dtype) for x in (stack.wide, stack.narrow))
    return Twins(wide, narrow, stack.makers, stack.origins)


def _is_watched(trip: int) -> bool:
    """Sixteen trips are watched each time the count doubles."""
    return trip < EVERY_TRIP_UNTIL or trip % (1 << trip.bit_length() - 5) == 0
