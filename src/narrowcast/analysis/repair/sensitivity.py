"""What each rounding in a model costs at its outputs, for all of them at once.

Each value `x` that would be rounded becomes `x + dial * (rounded(x) - x)`. With every dial at 0
this is the wide model, and an output's derivative by a dial is, to first order, the error that
this one rounding causes. Reverse mode gives that error's projection on a random vector of signs for
every dial in one run, and the mean square of such projections is the error's squared norm.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.subject import Subject
from narrowcast.api.programs import Programs, Traced
from narrowcast.autodiff.reverse import pull_back
from narrowcast.errors import UnsupportedError
from narrowcast.formats import Format
from narrowcast.formats.rounding import decode, encode
from narrowcast.ir import Graph, Node, Rewritten, Source, make, placeholder, replay, results
from narrowcast.library.casts import cast
from narrowcast.library.gradients import stop_gradient
from narrowcast.library.logic import where
from narrowcast.passes.assign import Assignment, Narrowing
from narrowcast.passes.narrow import constant_values, only_moves
from narrowcast.passes.options import with_options
from narrowcast.trace import Stored, Tracer, tracing

PROBES = 12
"""Each estimate is then good to about 40%, and they differ by orders of magnitude."""


class Rounding(NamedTuple):
    operations: frozenset[int]
    """It happens unless all of these stay wide: the value's reader, and whatever wrote it."""
    cost: float
    """The square of the relative error that it causes."""


def roundings(wide: Subject, sample: Any, narrowing: Narrowing) -> list[Rounding]:
    """Those that can be estimated: none inside a subgraph, and none that only decide a shape."""
    graph, arguments = _joined(wide, sample)
    with tracing():
        dials = _Dials(graph, wide.assignment(graph, sample, narrowing), narrowing)
        outputs = dials.outputs()
        probes = [placeholder(*output.type) for output in outputs]
        inputs = (*graph.inputs, *dials.operations)
        active = [node in dials.operations for node in inputs]
        try:
            values, pullback = pull_back(
                Graph(inputs, outputs), list(map(Tracer, inputs)), active, [True] * len(outputs)
            )
            gradients = pullback(list(map(Tracer, probes)))
        except UnsupportedError:  # Some operator has no derivative.
            return []
    found = {x: g.node for x, g in zip(inputs, gradients, strict=True) if g is not None}
    if not found:
        return []
    program = Graph((*inputs, *probes), (*found.values(), *(x.node for x in values)))
    zeros = [_stored(np.zeros(()), dial) for dial in dials.operations]
    costs = _mean_squares(program, [*arguments, *zeros], probes)
    return [Rounding(dials.operations[x], cost) for x, cost in zip(found, costs, strict=True)]


def _joined(wide: Subject, sample: Any) -> tuple[Graph, list[Stored]]:
    """The segments that a sample goes through as one graph, and its arguments."""
    joiner = _Joiner()
    outputs = tuple(node for node, _ in wide.bound(sample).run(joiner))
    return Graph(tuple(joiner.inputs), outputs), list(joiner.inputs.values())


class _Joiner:
    """An evaluator that also records where each value comes from."""

    def __init__(self) -> None:
        self.inputs: dict[Node, Stored] = {}

    def given(self, array: Stored) -> tuple[Node, Stored]:
        node = placeholder(array.dtype, array.data.shape)
        self.inputs[node] = array
        return node, array

    def array(self, value: tuple[Node, Stored]) -> Stored:
        return value[1]

    def run(self, graph: Graph, arguments: list[tuple[Node, Stored]]) -> list[tuple[Node, Stored]]:
        nodes = replay(graph, [node for node, _ in arguments])
        arrays = _run(graph, [array for _, array in arguments]) if nodes else []
        return list(zip(nodes, arrays, strict=True))


def _run(graph: Graph, arguments: list[Stored]) -> list[Stored]:
    return Programs().get(None, arguments, "cpu", lambda: Traced(graph, None))(arguments)


def _mean_squares(program: Graph, arguments: list[Stored], probes: list[Node]) -> list[float]:
    """`program` gives the projections, and then the model's outputs."""
    programs, generator = Programs(), np.random.default_rng(0)

    def run(signs: Iterable[Any]) -> list[Any]:
        given = [*arguments, *map(_stored, signs, probes)]
        compiled = programs.get(None, given, "cpu", lambda: Traced(program, None))
        return [decode(*result[:2]) for result in compiled(given)]

    outputs = run(np.zeros(probe.shape) for probe in probes)[-len(probes) :]
    weights = [np.isfinite(y) / (np.linalg.norm(y[np.isfinite(y)]) or 1) for y in outputs]
    projections = [
        run(weight * generator.choice([-1, 1], weight.shape) for weight in weights)[: -len(probes)]
        for _ in range(PROBES)
    ]
    squares = np.square(np.nan_to_num(projections, posinf=0, neginf=0))
    return list(map(float, squares.mean(axis=0)))


def _stored(values: Any, like: Node) -> Stored:
    return Stored(encode(np.asarray(values, np.float64), like.dtype), like.dtype)


class _Dials:
    """A graph with a dial for each rounding."""

    def __init__(self, graph: Graph, assignment: Assignment, narrowing: Narrowing) -> None:
        self.operations: dict[Node, frozenset[int]] = {}
        self._graph, self._assignment, self._narrowing = graph, assignment, narrowing
        self._constants = constant_values(graph, assignment)
        self._writers: dict[Node, frozenset[int]] = {}

    def outputs(self) -> tuple[Node, ...]:
        """The graph's float outputs."""
        pairs = zip(
            self._graph.outputs, replay(self._graph, self._graph.inputs, self._rule), strict=True
        )
        return tuple(self._read(new, self._writers_of(old)) for old, new in pairs if _is_float(old))

    def _rule(self, node: Node, inputs: list[Node]) -> Rewritten:
        if node.op != "call" or not node.source or node in self._constants:
            return node.with_inputs(inputs)
        composite = node["composite"]
        data = [at for at, x in enumerate(inputs) if _is_float(x) and at not in composite.indices]
        if only_moves(composite):
            writers = (self._writers_of(node.inputs[at]) for at in data)
            self._writers[node] = frozenset[int]().union(*writers)
            return node.with_inputs(inputs)
        self._writers[node] = own = frozenset(self._assignment.formats.keys() & {node.source.id})
        constants = {at for at in data if node.inputs[at] in self._constants}
        for at in set(data) - constants:
            inputs[at] = self._read(inputs[at], own | self._writers_of(node.inputs[at]))
        call = node.with_inputs(inputs)
        return self._with_inner_error(call, node.source, constants) if own else call

    def _with_inner_error(self, call: Node, source: Source, constants: set[int]) -> Rewritten:
        """One dial for an operation's weights and options. A weight's gradient would be large."""
        composite = with_options(call["composite"], self._narrowing)
        if composite is call["composite"] and not constants:
            return call
        operands = [
            self._rounded(Tracer(x)).node if at in constants else x
            for at, x in enumerate(call.inputs)
        ]
        changed = results(make("call", *operands, composite=composite, source=source))
        return tuple(
            self._dialed(Tracer(y), Tracer(z), frozenset([source.id])) if _is_float(y) else y
            for y, z in zip(results(call), changed, strict=True)
        )

    def _read(self, x: Node, operations: frozenset[int]) -> Node:
        return self._dialed(Tracer(x), self._rounded(Tracer(x)), operations) if operations else x

    def _rounded(self, x: Tracer) -> Tracer:
        return cast(cast(x, self._narrowing.fmt, saturate=True), x.dtype)

    def _dialed(self, x: Tracer, changed: Tracer, operations: frozenset[int]) -> Node:
        dial = placeholder(x.dtype, ())
        self.operations[dial] = operations
        # A value out of range is a mask, or has been kept wide already.
        error = where(abs(x) <= self._narrowing.fmt.max, changed - x, 0)
        return (x + Tracer(dial) * stop_gradient(error)).node

    def _writers_of(self, x: Node) -> frozenset[int]:
        return self._writers.get(x.inputs[0] if x.op == "result" else x, frozenset())


def _is_float(x: Node) -> bool:
    return isinstance(x.dtype, Format)
