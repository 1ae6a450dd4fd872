"""Reverse mode.

A graph is replayed forward, then walked backward. The contributions to a value are kept wide,
added up, and rounded once to the value's format. The backward step of each source operation is a
source operation again, so `narrow` and a second derivative treat it like any other.

A branch or a loop's body is recomputed on the way back. A loop keeps only its carried values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

from narrowcast.errors import UnsupportedError
from narrowcast.formats import DType
from narrowcast.ir import Graph, Node, replay
from narrowcast.ir.contraction import windows_of, written_out
from narrowcast.ops import control
from narrowcast.ops.core import convert, full, positions, primitive, widen
from narrowcast.ops.gradients import straight_through
from narrowcast.ops.moving.shapes import flipped
from narrowcast.trace import Indices, Operation, Tracer, lift
from narrowcast.trace.context import user_line
from narrowcast.transforms.autodiff.activity import carried_on_the_way, flow, flows, refuse_bits
from narrowcast.transforms.autodiff.changes import (
    Changes,
    filled,
    gradient_type,
    or_zeros,
    packed,
    present,
    rounded_to,
    total,
    unpacked,
)
from narrowcast.transforms.autodiff.custom import CustomRule, custom_rule_of
from narrowcast.transforms.autodiff.elementwise import Jacobian, derivative_of
from narrowcast.transforms.autodiff.linear import transpose_linear, unbroadcast
from narrowcast.transforms.autodiff.stand_ins import stand_in
from narrowcast.transforms.autodiff.steps import (
    ResultSlot,
    StaticNode,
    reapply,
    record,
    slot,
    steps,
)

Pullback = Callable[[Changes], Changes]
Taped = tuple[list[Tracer], Callable[[Changes, Sequence[bool]], Changes]]
"""A node's results, and the way from their cotangents to the wanted operands' contributions."""


def pull_back(
    graph: Graph, arguments: Sequence[Tracer], active: Sequence[bool], wanted: Sequence[bool]
) -> tuple[list[Tracer], Pullback]:
    """Replay `graph`. Returns its outputs, and the way from the wanted ones' cotangents back.

    What reaches an input is not yet rounded, since the input may have uses outside the graph.
    """
    moving = flows(graph, active, wanted)
    values = {node: [x] for node, x in zip(graph.inputs, arguments, strict=True)}
    tape = {}

    def values_of(nodes: Sequence[Node]) -> list[Tracer]:
        return [values[holder][index] for holder, index in map(slot, nodes)]

    for node in steps(graph):
        if node in moving:
            values[node], tape[node] = _taped(node, values_of(node.inputs))
        else:
            values[node] = reapply(node, values_of(node.inputs))

    def pullback(cotangents: Changes) -> Changes:
        received: dict[ResultSlot, list[Tracer]] = defaultdict(list)

        def send(nodes: Sequence[Node], contributions: Changes, flags: Sequence[bool]) -> None:
            for node, contribution in compress(zip(nodes, contributions, strict=True), flags):
                received[slot(node)] += packed([contribution])

        send(graph.outputs, cotangents, wanted)
        for node, step_back in reversed(tape.items()):
            formats = enumerate(rounded_to(value.dtype) for value in values[node])
            totals = [_summed(node, received[node, index], fmt) for index, fmt in formats]
            reached = flow(node, moving[node].operands, present(totals)).operands
            if any(reached):
                send(node.inputs, step_back(totals, reached), reached)
        pairs = zip(graph.inputs, active, strict=True)
        return [_summed(node, received[node, 0], None) if flag else None for node, flag in pairs]

    return values_of(graph.outputs), pullback


def _backward(
    graph: Graph, arguments: Sequence[Tracer], active: Sequence[bool], cotangents: Changes
) -> Changes:
    return pull_back(graph, arguments, active, present(cotangents))[1](cotangents)


def _summed(node: Node, terms: list[Tracer], dtype: DType | None) -> Tracer | None:
    if len(terms) == 1 and dtype in (None, terms[0].dtype):
        return terms[0]
    return record(_sum, node, terms, dtype and full((), 0, dtype)) if terms else None


@partial(Operation, name="gradient sum")
def _sum(terms: Sequence[Tracer], like: Tracer | None) -> Tracer:
    """Its format comes as an operand, so that it is wide too where a program is widened."""
    return total(terms) if like is None else convert(total(terms), like.dtype)


def _taped(node: Node, operands: list[Tracer]) -> Taped:
    if rule := custom_rule_of(node):
        return _custom(node, rule, operands)
    if node.op == "loop":
        return _loop(node, operands)
    if node.op == "cond":
        return reapply(node, operands), partial(_cond_backward, node, operands)

    def step_back(cotangents: Changes, wanted: Sequence[bool]) -> Changes:
        step = StaticNode(node)
        arguments = *step.split(operands), packed(cotangents), step, present(cotangents), wanted
        return unpacked(record(_gradient, node, *arguments), wanted)

    return reapply(node, operands), step_back


@partial(Operation, name="gradient")
def _gradient(
    data: Sequence[Tracer],
    indices: Sequence[Indices],
    given: Sequence[Tracer],
    step: StaticNode,
    flowing: tuple[bool, ...],
    wanted: tuple[bool, ...],
) -> tuple[Tracer, ...]:
    node, operands = step.join(data, indices)
    contributions = _contributions(node, operands, unpacked(map(widen, given), flowing), wanted)
    return tuple(compress(map(or_zeros, contributions, operands), wanted))


def _contributions(
    node: Node, operands: list[Tracer], cotangents: Changes, wanted: Sequence[bool]
) -> Changes:
    derivative = derivative_of(node)
    if node.op == "call" and not derivative:
        return _backward(node["composite"].body, operands, wanted, cotangents)
    refuse_bits(node, wanted)
    if graph := written_out(node) if windows_of(node) else stand_in(node, operands):
        return _backward(graph, operands, wanted, cotangents)
    places = list(compress(range(len(operands)), wanted))
    if derivative:
        jacobian = Jacobian(node, derivative, operands)
        new = [unbroadcast(jacobian.cotangent(at, cotangents), operands[at].shape) for at in places]
    else:
        new = [transpose_linear(node, operands, at, *packed(cotangents)) for at in places]
    return unpacked(new, wanted)


def _custom(node: Node, rule: CustomRule, operands: list[Tracer]) -> Taped:
    count = len(operands) - len(node["composite"].body.outputs)
    ours, residuals, backward = rule.forward(operands[:count])
    # The types differ if `narrow` rounded the function. It never saw the rule, so its values win.
    results = [
        new if new.dtype == old.dtype else straight_through(old, new)
        for new, old in zip(ours, operands[count:], strict=True)
    ]

    def step_back(cotangents: Changes, wanted: Sequence[bool]) -> Changes:
        if any(wanted[rule.arity :]):
            raise UnsupportedError(
                f"{rule.name}: it closes over a value that is being differentiated, which its "
                "custom_vjp cannot account for. Pass the value as an argument"
            )
        pairs = zip(cotangents, results, strict=True)
        given = [convert(or_zeros(g, x), gradient_type(x.dtype)) for g, x in pairs]
        return [*backward(residuals, given), *[None] * (len(operands) - rule.arity)]

    return results, step_back


def _cond_backward(
    node: Node, operands: list[Tracer], cotangents: Changes, wanted: Sequence[bool]
) -> Changes:
    flag, *values = operands

    def backward(branch: Graph) -> list[Tracer]:
        return filled(_backward(branch, values, wanted[1:], cotangents), values, wanted[1:])

    branches = (partial(backward, node[name]) for name in ("if_true", "if_false"))
    return unpacked(control.cond(flag, *branches), wanted)


def _loop(node: Node, operands: list[Tracer]) -> Taped:
    """The same loop, which also stacks the carried values that each trip starts from."""
    body, trips = node["body"], node["trips"]
    if trips is None or not (_is_true(node.inputs[0]) and _is_true(body.outputs[0])):
        raise UnsupportedError(
            f"{user_line()}: reverse mode needs a loop with a fixed number of trips; got a while "
            "loop. Use scan, or fori_loop with bounds that are not traced, or jvp"
        )
    first, scanned, shared = control.loop_operands(node, operands)

    def saving(trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        outputs = replay(body, [x.node for x in (trip, *carried, *rows, *shared)])
        return [*map(Tracer, outputs), *carried]

    results, count = control.loop(lift(True), saving, first, scanned, trips), len(body.outputs) - 1
    return results[:count], partial(_loop_backward, node, operands, results[count:])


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

    It carries the cotangents of the carried values, and wide totals for the values that all trips
    share. It stacks the cotangents of the scanned rows.
    """
    first, scanned, shared = control.loop_operands(node, operands)
    _, stacked, summed = control.loop_operands(node, wanted)
    flowing = carried_on_the_way(node, wanted, present(cotangents))
    of_last, of_stacks = cotangents[: len(first)], cotangents[len(first) :]
    read = [positions(node["trips"]), *history, *scanned]

    def step(_: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        inputs = [*rows[: len(read)], *shared]
        seeds = [
            None,
            *unpacked(carried, flowing),
            *unpacked(rows[len(read) :], present(of_stacks)),
        ]
        new = _backward(node["body"], inputs, [False, *flowing, *stacked, *summed], seeds)
        to_carried, to_rows, to_shared = control.loop_operands(node, new)
        values, row_values, _shared = control.loop_operands(node, inputs)
        # A bare primitive adds these up, so that not even `narrow` rounds at every trip.
        totals = map(
            partial(primitive, "add"), carried[sum(flowing) :], filled(to_shared, shared, summed)
        )
        carried_on = filled(to_carried, values, flowing)
        return [lift(True), *carried_on, *totals, *filled(to_rows, row_values, stacked)]

    start = [*filled(of_last, first, flowing), *filled([None] * len(shared), shared, summed)]
    rows = [flipped(x) for x in (*read, *packed(of_stacks))]
    results = control.loop(lift(True), step, start, rows, node["trips"])
    totals = [record(_sum, node, [x], None) for x in results[sum(flowing) : len(start)]]
    return [
        None,
        *unpacked(results, flowing),
        *unpacked(map(flipped, results[len(start) :]), stacked),
        *unpacked(totals, summed),
    ]
