"""Forward mode. Each tangent is computed wide, by a source operation of its own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from narrowcast.autodiff.activity import reached_operands, result_masks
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
)
from narrowcast.autodiff.custom import custom_rule_of
from narrowcast.autodiff.linear import apply_linear, stand_in
from narrowcast.errors import UnsupportedError
from narrowcast.formats import DType
from narrowcast.ir import BUNDLES, Graph, Node
from narrowcast.ir.primitives import result_types
from narrowcast.library import control
from narrowcast.library.core import convert, widen
from narrowcast.trace import Operation, Tracer, trace_nested


def push_forward(
    graph: Graph, arguments: Sequence[Tracer], tangents: Changes, wanted: Sequence[bool]
) -> tuple[list[Tracer], Changes]:
    """Replay `graph`. Returns its outputs, and the tangents of those that are wanted."""
    needed = {slot(output) for output, flag in zip(graph.outputs, wanted, strict=True) if flag}
    steps = [node for node in graph.nodes if node.op not in ("input", "result")]
    wanted_of = {}
    for node in reversed(steps):
        count = len(result_types(node)) if node.op in BUNDLES else 1
        wanted_of[node] = [(node, index) in needed for index in range(count)]
        reached = reached_operands(node, wanted_of[node])
        needed.update(slot(x) for x, flag in zip(node.inputs, reached, strict=True) if flag)

    values = {(node, 0): x for node, x in zip(graph.inputs, arguments, strict=True)}
    changes = {(node, 0): g for node, g in zip(graph.inputs, tangents, strict=True)}
    for node in steps:
        operands = [values[slot(x)] for x in node.inputs]
        pairs = zip(node.inputs, reached_operands(node, wanted_of[node]), strict=True)
        given = [changes.get(slot(x)) if flag else None for x, flag in pairs]
        masks = result_masks(node, [g is not None for g in given])
        moving = [flag and mask > 0 for flag, mask in zip(wanted_of[node], masks, strict=True)]
        results, new = (
            _step(node, operands, given, moving) if any(moving) else (reapply(node, operands), [])
        )
        values.update(((node, index), x) for index, x in enumerate(results))
        changes.update(((node, index), g) for index, g in enumerate(new))
    slots = [slot(output) for output in graph.outputs]
    return [values[each] for each in slots], [changes.get(each) for each in slots]


def _step(
    node: Node, operands: list[Tracer], tangents: Changes, wanted: list[bool]
) -> tuple[list[Tracer], Changes]:
    if rule := custom_rule_of(node):
        raise UnsupportedError(
            f"forward mode cannot pass through {rule.name}, whose custom_vjp is for reverse mode"
        )
    if node.op in ("cond", "loop"):
        return (_cond if node.op == "cond" else _loop)(node, operands, tangents, wanted)
    results = reapply(node, operands)
    dtypes = [gradient_type(x.dtype) for x, flag in zip(results, wanted, strict=True) if flag]
    given, has = [g for g in tangents if g is not None], [g is not None for g in tangents]
    new = record(_tangent, node, operands, given, Step(node), has, wanted, dtypes)
    return results, spread(new, wanted)


@partial(Operation, name="tangent")
def _tangent(
    operands: Sequence[Tracer],
    given: Sequence[Tracer],
    step: Step,
    has: tuple[bool, ...],
    wanted: tuple[bool, ...],
    dtypes: tuple[DType, ...],
) -> tuple[Tracer, ...]:
    operands = step.in_own_types(operands)
    new = _tangents(step.node, operands, spread([widen(g) for g in given], has), wanted)
    kept = [g for g, flag in zip(new, wanted, strict=True) if flag and g is not None]
    return tuple(convert(g, dtype) for g, dtype in zip(kept, dtypes, strict=True))


def _tangents(
    node: Node, operands: list[Tracer], tangents: Changes, wanted: Sequence[bool]
) -> Changes:
    derivative = derivative_of(node)
    if node.op == "call" and not derivative:
        return push_forward(node["composite"].body, operands, tangents, wanted)[1]
    refuse_bits(node, [g is not None for g in tangents])
    if function := stand_in(node):
        graph, _ = trace_nested(lambda *values: [function(*values)], operands)
        return or_zeros(*push_forward(graph, operands, tangents, wanted)[::-1])
    if not derivative:
        return [apply_linear(node, operands, tangents)]
    multiply = partials(node, operands)

    def tangent(result: int) -> Tracer:
        moving = [
            (at, g) for at, g in enumerate(tangents) if g is not None and derivative[result][at]
        ]
        return reduce(Tracer.__add__, (multiply(result, at, g) for at, g in moving))

    return [tangent(result) if flag else None for result, flag in enumerate(wanted)]


def _cond(
    node: Node, operands: list[Tracer], tangents: Changes, wanted: list[bool]
) -> tuple[list[Tracer], Changes]:
    def both(branch: Graph) -> list[Tracer]:
        outputs, new = push_forward(branch, operands[1:], tangents[1:], wanted)
        return [*outputs, *chosen(new, outputs, wanted)]

    results = control.cond(
        operands[0], partial(both, node["if_true"]), partial(both, node["if_false"])
    )
    return results[: len(wanted)], spread(results[len(wanted) :], wanted)


def _loop(
    node: Node, operands: list[Tracer], tangents: Changes, wanted: list[bool]
) -> tuple[list[Tracer], Changes]:
    """The same loop, in which tangents are carried, scanned and stacked beside their values."""
    (go, *operands), tangents = operands, tangents[1:]
    count = node["carries"]
    end = count + node["scanned"]
    masks = result_masks(node, [False, *(g is not None for g in tangents)])
    reached = reached_operands(node, wanted)[1:]
    flowing = [masks[at] > 0 and reached[at] for at in range(count)]
    has_rows, stacked = [g is not None for g in tangents[count:end]], wanted[count:]

    def step(trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        inputs = [trip, *carried[:count], *rows[: end - count], *operands[end:]]
        given = [None, *spread(carried[count:], flowing), *spread(rows[end - count :], has_rows)]
        outputs, new = push_forward(
            node["body"], inputs, [*given, *tangents[end:]], [False, *flowing, *stacked]
        )
        split = count + 1
        carried_on = chosen(new[1:split], outputs[1:split], flowing)
        return [
            *outputs[:split],
            *carried_on,
            *outputs[split:],
            *chosen(new[split:], outputs[split:], stacked),
        ]

    carried = [*operands[:count], *chosen(tangents[:count], operands[:count], flowing)]
    scanned = [*operands[count:end], *(g for g in tangents[count:end] if g is not None)]
    results = control.loop(go, step, carried, scanned, node["trips"])
    rows = results[len(carried) :]
    new = [*spread(results[count:], flowing), *spread(rows[len(stacked) :], stacked)]
    return [*results[:count], *rows[: len(stacked)]], new
