"""Reverse mode.

A graph is replayed forward, then walked backward. The contributions to a value are kept wide,
added up, and rounded once to the value's format. The backward step of each source operation is a
source operation again, so `narrow` and a second derivative treat it like any other.

A branch or a loop's body is recomputed on the way back. A loop keeps only its carried values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce

from narrowcast.autodiff.activity import dependences, reached_operands, result_masks
from narrowcast.autodiff.common import (
    Changes,
    Step,
    chosen,
    derivative_of,
    gradient_type,
    or_zeros,
    partials,
    reapply,
    record,
    refuse_bits,
    slot,
    spread,
    zeros_like,
)
from narrowcast.autodiff.custom import CustomRule, custom_rule_of
from narrowcast.autodiff.linear import stand_in, transpose_linear, unbroadcast
from narrowcast.errors import UnsupportedError
from narrowcast.formats import DType, kind, promote, wide
from narrowcast.ir import Graph, Node
from narrowcast.library import control
from narrowcast.library.core import convert, positions, widen
from narrowcast.trace import Operation, Tracer, lift, splice, trace_nested

Pullback = Callable[[Changes], Changes]
NodePullback = Callable[[Changes, Sequence[bool]], Changes]
"""From the results' cotangents, and which operands want theirs, to wide contributions."""


def pull_back(
    graph: Graph, arguments: Sequence[Tracer], active: Sequence[bool]
) -> tuple[list[Tracer], Pullback]:
    """Replay `graph`. Returns its outputs, and a function from their cotangents to the inputs'.

    Those are wide, and not yet rounded, since an input may have other uses outside the graph.
    """
    is_active = dependences(graph, active)
    values = {node: [x] for node, x in zip(graph.inputs, arguments, strict=True)}
    tape: list[tuple[Node, NodePullback]] = []

    def value_of(node: Node) -> Tracer:
        holder, index = slot(node)
        return values[holder][index]

    for node in graph.nodes:
        if node.op not in ("input", "result"):
            operands = list(map(value_of, node.inputs))
            if any(is_active[operand] for operand in node.inputs):
                values[node], pullback = _forward(node, operands)
                tape.append((node, pullback))
            else:
                values[node] = reapply(node, operands)

    def pullback_of_graph(cotangents: Changes) -> Changes:
        received: dict[tuple[Node, int], list[Tracer]] = defaultdict(list)

        def send(nodes: Sequence[Node], contributions: Changes) -> None:
            for node, contribution in zip(nodes, contributions, strict=True):
                if contribution is not None and is_active[node]:
                    received[slot(node)].append(contribution)

        def total(node: Node, index: int, dtype_of: Callable[[DType], DType]) -> Tracer | None:
            terms, dtype = received.pop((node, index), []), dtype_of(values[node][index].dtype)
            if len(terms) == 1 and terms[0].dtype == dtype:
                return terms[0]
            return record(_sum, node, terms, dtype) if terms else None

        send(graph.outputs, cotangents)
        for node, pullback in reversed(tape):
            totals = [total(node, index, gradient_type) for index in range(len(values[node]))]
            reached = reached_operands(node, [g is not None for g in totals])
            wanted = [
                flag and is_active[x] > 0 for x, flag in zip(node.inputs, reached, strict=True)
            ]
            if any(wanted):
                send(node.inputs, pullback(totals, wanted))
        return [total(node, 0, wide) for node in graph.inputs]

    return list(map(value_of, graph.outputs)), pullback_of_graph


@partial(Operation, name="gradient sum")
def _sum(terms: Sequence[Tracer], dtype: DType) -> Tracer:
    work = promote(*(wide(term.dtype) for term in terms))
    return convert(reduce(Tracer.__add__, (convert(term, work) for term in terms)), dtype)


def _forward(node: Node, operands: list[Tracer]) -> tuple[list[Tracer], NodePullback]:
    if rule := custom_rule_of(node):
        return _custom(node, rule, operands)
    if node.op == "loop":
        return _loop(node, operands)
    if node.op == "cond":
        return reapply(node, operands), partial(_cond, node, operands)

    def pullback(cotangents: Changes, wanted: Sequence[bool]) -> Changes:
        given = [g for g in cotangents if g is not None]
        has = tuple(g is not None for g in cotangents)
        return spread(record(_gradient, node, operands, given, Step(node), has, wanted), wanted)

    return reapply(node, operands), pullback


@partial(Operation, name="gradient")
def _gradient(
    operands: Sequence[Tracer],
    given: Sequence[Tracer],
    step: Step,
    has: tuple[bool, ...],
    wanted: tuple[bool, ...],
) -> tuple[Tracer, ...]:
    operands, cotangents = step.in_own_types(operands), spread([widen(g) for g in given], has)
    return tuple(chosen(_contributions(step.node, operands, cotangents, wanted), operands, wanted))


def _contributions(
    node: Node, operands: list[Tracer], cotangents: Changes, wanted: Sequence[bool]
) -> Changes:
    derivative = derivative_of(node)
    if node.op == "call" and not derivative:
        return pull_back(node["composite"].body, operands, wanted)[1](cotangents)
    refuse_bits(node, wanted)
    if function := stand_in(node):
        graph, _ = trace_nested(lambda *values: [function(*values)], operands)
        return pull_back(graph, operands, wanted)[1](cotangents)
    multiply = partials(node, operands) if derivative else None

    def contribution(position: int) -> Tracer:
        given = {result: g for result, g in enumerate(cotangents) if g is not None}
        if multiply is None:
            return transpose_linear(node, operands, position, given[0])
        terms = [multiply(at, position, g) for at, g in given.items() if derivative[at][position]]
        return unbroadcast(reduce(Tracer.__add__, terms), operands[position].shape)

    return [contribution(position) if flag else None for position, flag in enumerate(wanted)]


def _custom(
    node: Node, rule: CustomRule, operands: list[Tracer]
) -> tuple[list[Tracer], NodePullback]:
    count = len(operands) - len(node["composite"].body.outputs)
    results, saved, context = rule.forward(operands[: rule.arity])
    # Under `narrow` the arguments are narrow, but the results keep the types that they had.
    results = [convert(new, old.dtype) for new, old in zip(results, operands[count:], strict=True)]

    def pullback(cotangents: Changes, wanted: Sequence[bool]) -> Changes:
        if any(wanted[rule.arity :]):
            raise UnsupportedError(
                f"{rule.name} closes over a value that is being differentiated, which its "
                "custom_vjp cannot account for. Pass the value as an argument"
            )
        pairs = zip(or_zeros(cotangents, results), results, strict=True)
        given = [convert(g, gradient_type(result.dtype)) for g, result in pairs]
        return [*rule.backward(context, saved, given), *[None] * (len(operands) - rule.arity)]

    return results, pullback


def _cond(
    node: Node, operands: list[Tracer], cotangents: Changes, wanted: Sequence[bool]
) -> Changes:
    def backward(branch: Graph) -> list[Tracer]:
        contributions = pull_back(branch, operands[1:], wanted[1:])[1](cotangents)
        return chosen(contributions, operands[1:], wanted[1:])

    branches = (partial(backward, node[name]) for name in ("if_true", "if_false"))
    return spread(control.cond(operands[0], *branches), wanted)


def _loop(node: Node, operands: list[Tracer]) -> tuple[list[Tracer], NodePullback]:
    body, count, trips = node["body"], node["carries"], node["trips"]
    go, end = operands[0], 1 + count + node["scanned"]
    carried, scanned, invariant = operands[1 : 1 + count], operands[1 + count : end], operands[end:]

    def saving(trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        return [*splice(body, [x.node for x in (trip, *carried, *rows, *invariant)]), *carried]

    def pullback(cotangents: Changes, wanted: Sequence[bool]) -> Changes:
        if trips is None or not all(map(_is_true, (node.inputs[0], body.outputs[0]))):
            raise UnsupportedError(
                "reverse mode needs a loop with a fixed number of trips; got a while loop. "
                "Use scan, or fori_loop with bounds that are not traced, or jvp"
            )
        history = control.loop(go, saving, carried, scanned, trips)[len(body.outputs) - 1 :]
        return [None, *_loop_backward(node, operands[1:], history, cotangents, wanted[1:])]

    return reapply(node, operands), pullback


def _is_true(node: Node) -> bool:
    return node.op == "const" and bool(node["value"].data)


def _loop_backward(
    node: Node,
    operands: list[Tracer],
    history: list[Tracer],
    cotangents: Changes,
    wanted: Sequence[bool],
) -> Changes:
    """A loop over the trips in reverse.

    It carries the cotangents of the carried values, and wide totals for the values that every trip
    reads. It stacks the cotangents of the scanned rows.
    """
    body, count, trips = node["body"], node["carries"], node["trips"]
    end = count + node["scanned"]
    # A carried value passes cotangents on even if its first value wants none.
    inside = [*_carried_on_the_way(node, cotangents, wanted), *wanted[count:]]
    flowing, summed = inside[:count], inside[end:]
    stacked = [g for g in cotangents[count:] if g is not None]
    start = chosen(cotangents[:count], operands[:count], flowing)
    start += [zeros_like(x) for x, flag in zip(operands[end:], summed, strict=True) if flag]

    def step(_: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        inputs = [*rows[: end + 1], *operands[end:]]
        seeds = [None, *spread(carried, flowing)]
        seeds += spread(rows[end + 1 :], [g is not None for g in cotangents[count:]])
        new, inputs = pull_back(body, inputs, [False, *inside])[1](seeds)[1:], inputs[1:]
        pairs = zip(carried[sum(flowing) :], chosen(new[end:], inputs[end:], summed), strict=True)
        return [
            lift(True),
            *chosen(new[:count], inputs[:count], flowing),
            *(record(_sum, node, pair, pair[0].dtype) for pair in pairs),
            *chosen(new[count:end], inputs[count:end], inside[count:end]),
        ]

    rows = [positions(trips), *history, *operands[count:end], *stacked]
    results = control.loop(lift(True), step, start, list(map(control.flipped, rows)), trips)
    return [
        *spread(results, flowing),
        *spread(list(map(control.flipped, results[len(start) :])), inside[count:end]),
        *spread(results[sum(flowing) :], summed),
    ]


def _carried_on_the_way(node: Node, cotangents: Changes, wanted: Sequence[bool]) -> list[bool]:
    """The carried floats that depend on a wanted operand, and that a cotangent depends on."""
    depend = result_masks(node, [False, *wanted])
    reached = reached_operands(node, [g is not None for g in cotangents])[1:]
    carried = node.inputs[1 : 1 + node["carries"]]
    return [
        bool(depend[at]) and reached[at] and kind(x.dtype) == "f" for at, x in enumerate(carried)
    ]
