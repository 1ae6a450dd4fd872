"""Go through a program one source operation at a time, holding only the values still to be read."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from narrowcast.analysis.run.versions import (
    CONTROL,
    Harms,
    OperationPrograms,
    Trial,
    Versions,
    held,
)
from narrowcast.api.arrays.array import as_arrays
from narrowcast.api.program import Bound, Program
from narrowcast.errors import AllocationError, IndexRangeError, LimitError, ModelError, ShapeError
from narrowcast.ir import Graph, Node, subgraphs
from narrowcast.support.memory import release_pages
from narrowcast.trace import Stored
from narrowcast.trace.tree import flatten, unflatten
from narrowcast.transforms.precision.grouping import Grouping
from narrowcast.transforms.precision.narrowing import Narrowing
from narrowcast.transforms.trips import TRIP_LIMIT

Value = TypeVar("Value")
Later = Callable[[], Stored]

DERAILED = (AllocationError, IndexRangeError, LimitError, ModelError, ShapeError)
"""What a narrow run may raise and the wide one not, once rounding reaches an index or a size."""

_RELEASED = 2**25
"""After a larger weight is read, a model's mapped pages are given back."""

FAR_PAST = 16
"""A narrow loop is stopped after at least this many times the wide run's trips."""


def derailment(error: Exception) -> str:
    """What went wrong, to follow "gives"."""
    return "a loop that does not end" if _is_stopped(error) else "an impossible index or size"


def _is_stopped(error: Exception) -> bool:
    return isinstance(error, IndexRangeError) and error.source == TRIP_LIMIT


def named(outputs: Any) -> dict[str, Any]:
    """The arrays in a result, under their keys if it is a plain dict, or else by number."""
    leaves, _ = flatten(outputs)
    if isinstance(outputs, dict) and len(outputs) == len(leaves):
        return dict(zip(map(str, outputs), leaves, strict=True))
    return {f"output {position}": leaf for position, leaf in enumerate(leaves)}


class Stepper:
    """A program with one sample, which can be run with any mix of its operations' versions."""

    def __init__(
        self,
        bound: Bound,
        narrowing: Narrowing | None,
        programs: OperationPrograms,
        grouping: Grouping | None = None,
    ) -> None:
        self.bound, self.versions = bound, Versions(narrowing, bound.outline, programs, grouping)
        self.has_loops = any(block.is_loop for block in bound.outline.blocks)
        if self.has_loops:
            self.versions.most_trips = FAR_PAST * self._wide_trips()

    def _wide_trips(self) -> int:
        """A bound on the trips of every loop in the wide run, found by running it."""
        for power in itertools.count(4, 2):
            self.versions.most_trips = 2**power
            try:
                self.arrays({})
                break
            except IndexRangeError as error:
                if not _is_stopped(error):
                    raise
        return 1 << power

    def everywhere(self, harms: Harms) -> Trial:
        return self.versions.on_engine(dict.fromkeys(self.bound.outline.sources, harms))

    def arrays(self, trial: Trial) -> list[Stored]:
        return self.bound.run(Mix(self.versions, trial))

    def outputs(self, trial: Trial) -> Any:
        """As the program nests them, but never narrower than float32."""
        return unflatten(as_arrays(self.arrays(trial), "cpu"), self.bound.structure)

    @property
    def graphs(self) -> list[tuple[Graph, list[Later]]]:
        """Those of the wide run, with their arguments: several if shapes depend on data."""
        lazy = _Lazy(Mix(self.versions, {}))
        self.bound.run(lazy)
        return lazy.graphs

    def has_weights(self) -> bool:
        """Whether the narrowing has any to store in their format, had none been kept wide."""
        narrowing = self.versions.narrowing
        assert narrowing
        recipe = replace(narrowing, keep=()).recipe(self.bound.outline)
        return any(recipe.packs(x) for graph, _ in self.graphs for x in _operations_in(graph))

    def narrow_operations(self, program: Program) -> set[int]:
        """Every source operation that rounds, whether or not this sample runs it."""
        recipe, declared = self.versions.recipe, program.declared_formats()
        if declared is None:
            return {x for graph, _ in self.graphs for x in _narrow_in(graph, self.versions)}
        return {
            id_
            for id_, formats in declared.items()
            if id_ not in recipe.kept | recipe.constants
            and (id_ in recipe.precisions or any(fmt != fmt.wide for fmt in formats))
        }


def _operations_in(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node) if node.op in CONTROL else ():
            yield from _operations_in(inner)


def _narrow_in(graph: Graph, versions: Versions) -> Iterator[int]:
    constants = versions.constants(graph)
    for node in graph.nodes:
        if node.op in CONTROL:
            yield from (x for inner in subgraphs(node) for x in _narrow_in(inner, versions))
        elif node.source and versions.format_of(node) and node not in constants:
            yield node.source.id


class Mix:
    """The evaluator in which each operation suffers what a trial says."""

    def __init__(self, versions: Versions, trial: Trial) -> None:
        self._versions, self._plan, self._graphs = versions, trial, itertools.count()

    def given(self, array: Stored) -> Stored:
        return held(array)

    def array(self, value: Stored) -> Stored:
        return value

    def run(self, graph: Graph, arguments: list[Stored]) -> list[Stored]:
        versions = self._versions
        if versions.most_trips and next(self._graphs) > versions.most_trips:  # An unrolled loop.
            stop = IndexRangeError()
            stop.source = TRIP_LIMIT
            raise stop
        constants = versions.constants(graph)
        return step_through(
            graph,
            arguments,
            held,
            lambda node, operands: versions.run(node, operands, constants, self._plan),
        )


class _Lazy:
    """Collects graphs, and runs one only if a later one depends on its values."""

    def __init__(self, mix: Mix) -> None:
        self._mix, self.graphs = mix, list[tuple[Graph, list[Later]]]()

    def given(self, array: Stored) -> Later:
        return partial(held, array)

    def array(self, value: Later) -> Stored:
        return value()

    def run(self, graph: Graph, arguments: list[Later]) -> list[Later]:
        self.graphs.append((graph, arguments))
        results = cache(lambda: self._mix.run(graph, [x() for x in arguments]))
        return [partial(lambda at: results()[at], at) for at in range(len(graph.outputs))]


def step_through(
    graph: Graph,
    arguments: Sequence[Value],
    given: Callable[[Stored], Value],
    step: Callable[[Node, list[Value]], Sequence[Value]],
) -> list[Value]:
    """The outputs of `graph`, where `step(node, operands)` gives each operation's results."""
    values: dict[Node, Sequence[Value]] = {
        node: [value] for node, value in zip(graph.inputs, arguments, strict=True)
    }
    last_reader: dict[Node, Node | None] = {x: node for node in graph.nodes for x in node.inputs}
    last_reader |= dict.fromkeys(graph.outputs)

    def read(node: Node) -> Value:
        # Weights all come first in a graph, so each is made when it is read, and never kept.
        if node.op == "const":
            return given(Stored(node["value"].data, node.dtype))
        return values[node][0]

    for node in graph.nodes:
        if node.op == "result":
            values[node] = [values[node.inputs[0]][node["index"]]]
        elif node.op not in ("input", "const"):
            values[node] = step(node, list(map(read, node.inputs)))
        for operand in node.inputs:
            if last_reader[operand] is node:
                values.pop(operand, None)
            if operand.op == "const" and operand.size > _RELEASED:
                release_pages(operand["value"].data)
    return list(map(read, graph.outputs))
