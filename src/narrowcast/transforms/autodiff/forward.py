"""Forward mode. Each tangent is computed wide, by a source operation of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress

from narrowcast.errors import UnsupportedError
from narrowcast.formats import Format
from narrowcast.ir import Graph, Node
from narrowcast.ops import control
from narrowcast.ops.core import convert, widen
from narrowcast.trace import Indices, Operation, Tracer
from narrowcast.transforms.autodiff.activity import carried_on_the_way, flows, refuse_bits
from narrowcast.transforms.autodiff.changes import (
    Changes,
    filled,
    or_zeros,
    packed,
    present,
    rounded_to,
    unpacked,
)
from narrowcast.transforms.autodiff.custom import custom_rule_of
from narrowcast.transforms.autodiff.elementwise import Jacobian, derivative_of
from narrowcast.transforms.autodiff.linear import apply_linear
from narrowcast.transforms.autodiff.stand_ins import stand_in
from narrowcast.transforms.autodiff.steps import StaticNode, reapply, record, slot, steps

Dual = tuple[list[Tracer], Changes]
"""Values, and their tangents."""


def push_forward(
    graph: Graph, arguments: Sequence[Tracer], tangents: Changes, wanted: Sequence[bool]
) -> Dual:
    """Replay `graph`. Returns its outputs, and the tangents of those that are wanted."""
    moving = flows(graph, present(tangents), wanted)
    values = dict(zip(map(slot, graph.inputs), arguments, strict=True))
    changes = dict(zip(map(slot, graph.inputs), tangents, strict=True))
    for node in steps(graph):
        operands = [values[slot(x)] for x in node.inputs]
        if flow := moving.get(node):
            pairs = zip(node.inputs, flow.operands, strict=True)
            given = [changes[slot(x)] if flag else None for x, flag in pairs]
            results, new = _step(node, operands, given, flow.results)
            changes |= {(node, index): g for index, g in enumerate(new)}
        else:
            results = reapply(node, operands)
        values |= {(node, index): x for index, x in enumerate(results)}
    outputs = list(map(slot, graph.outputs))
    return [values[each] for each in outputs], [changes.get(each) for each in outputs]


def _step(node: Node, operands: list[Tracer], tangents: Changes, wanted: list[bool]) -> Dual:
    if rule := custom_rule_of(node):
        raise UnsupportedError(
            f"{rule.name}: forward mode cannot pass through a custom_vjp. Use grad, vjp or jacobian"
        )
    if node.op in ("cond", "loop"):
        return (_cond if node.op == "cond" else _loop)(node, operands, tangents, wanted)
    step, results = StaticNode(node), reapply(node, operands)
    formats = [rounded_to(x.dtype) for x in compress(results, wanted)]
    arguments = *step.split(operands), packed(tangents), step, present(tangents), wanted, formats
    return results, unpacked(record(_tangent, node, *arguments), wanted)


@partial(Operation, name="tangent")
def _tangent(
    data: Sequence[Tracer],
    indices: Sequence[Indices],
    given: Sequence[Tracer],
    step: StaticNode,
    active: tuple[bool, ...],
    wanted: tuple[bool, ...],
    formats: tuple[Format | None, ...],
) -> tuple[Tracer, ...]:
    new = _tangents(*step.join(data, indices), unpacked(map(widen, given), active), wanted)
    pairs = zip(packed(list(compress(new, wanted))), formats, strict=True)
    return tuple(convert(g, fmt or g.dtype) for g, fmt in pairs)


def _tangents(
    node: Node, operands: list[Tracer], tangents: Changes, wanted: Sequence[bool]
) -> Changes:
    derivative = derivative_of(node)
    if node.op == "call" and not derivative:
        return push_forward(node["composite"].body, operands, tangents, wanted)[1]
    refuse_bits(node, present(tangents))
    if derivative:
        jacobian = Jacobian(node, derivative, operands)
        return [jacobian.tangent(at, tangents) if flag else None for at, flag in enumerate(wanted)]
    if graph := stand_in(node, operands):
        outputs, new = push_forward(graph, operands, tangents, wanted)
        return [or_zeros(new[0], outputs[0])]
    return [apply_linear(node, operands, tangents)]


def _cond(node: Node, operands: list[Tracer], tangents: Changes, wanted: list[bool]) -> Dual:
    def both(branch: Graph) -> list[Tracer]:
        outputs, new = push_forward(branch, operands[1:], tangents[1:], wanted)
        return [*outputs, *filled(new, outputs, wanted)]

    branches = (partial(both, node[name]) for name in ("if_true", "if_false"))
    results = control.cond(operands[0], *branches)
    return results[: len(wanted)], unpacked(results[len(wanted) :], wanted)


def _loop(node: Node, operands: list[Tracer], tangents: Changes, wanted: list[bool]) -> Dual:
    """The same loop, in which tangents are carried, scanned and stacked beside their values."""
    first, scanned, shared = control.loop_operands(node, operands)
    first_tangents, scanned_tangents, shared_tangents = control.loop_operands(node, tangents)
    count, split = len(first), 1 + len(first)
    flowing, stacked = carried_on_the_way(node, present(tangents), wanted), wanted[count:]

    def step(trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        row_tangents = unpacked(rows[len(scanned) :], present(scanned_tangents))
        outputs, new = push_forward(
            node["body"],
            [trip, *carried[:count], *rows[: len(scanned)], *shared],
            [None, *unpacked(carried[count:], flowing), *row_tangents, *shared_tangents],
            [False, *flowing, *stacked],
        )
        return [
            *outputs[:split],
            *filled(new[1:split], outputs[1:split], flowing),
            *outputs[split:],
            *filled(new[split:], outputs[split:], stacked),
        ]

    start = [*first, *filled(first_tangents, first, flowing)]
    rows = [*scanned, *packed(scanned_tangents)]
    results = control.loop(operands[0], step, start, rows, node["trips"])
    last, stacks = results[: len(start)], results[len(start) :]
    new = [*unpacked(last[count:], flowing), *unpacked(stacks[len(stacked) :], stacked)]
    return [*last[:count], *stacks[: len(stacked)]], new
