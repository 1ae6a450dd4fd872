"""Batching: replay a graph with a new leading axis on some of its values.

Each element gets the bits that it would get alone. A source operation stays one source operation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

from narrowcast.formats import BOOL, INT64, DType, kind
from narrowcast.ir import Composite, Graph, Node, make, math_mode, placeholder, results, subgraphs
from narrowcast.ir.contraction import windows_of, written_out
from narrowcast.ops import control
from narrowcast.ops.core import convert, full, primitive, reshaped, stretch
from narrowcast.ops.gradients import straight_through
from narrowcast.trace import Tracer, trace_nested
from narrowcast.trace.operation import inside_body
from narrowcast.transforms.autodiff.batch_rules import (
    BatchValue,
    aligned,
    batch_primitive,
    shares_right_operand,
)
from narrowcast.transforms.autodiff.changes import Changes, packed, present, unpacked
from narrowcast.transforms.autodiff.custom import (
    CustomBackward,
    CustomRule,
    custom_rule_of,
    custom_vjp,
)
from narrowcast.transforms.autodiff.elementwise import derivative_of
from narrowcast.transforms.autodiff.steps import reapply, slot, steps

T = TypeVar("T")


class Batch(NamedTuple):
    size: int
    live: Tracer | None = None
    """Which elements really run this code. The others must not fail on an index, or loop."""

    def run(self, graph: Graph, arguments: Sequence[BatchValue]) -> list[BatchValue]:
        values = dict(zip(map(slot, graph.inputs), arguments, strict=True))
        for node in steps(graph):
            operands = [values[slot(operand)] for operand in node.inputs]
            batched = any(x.batched for x in operands) or bool(self._mask_for(node))
            with math_mode(node.mode):
                tracers = [x.tracer for x in operands]
                new = self._step(node, operands) if batched else reapply(node, tracers)
            values |= {(node, index): BatchValue(x, batched) for index, x in enumerate(new)}
        return [values[slot(output)] for output in graph.outputs]

    def run_whole(self, graph: Graph, arguments: Sequence[BatchValue]) -> list[Tracer]:
        return [value.whole(self.size) for value in self.run(graph, arguments)]

    def map(
        self, function: Callable[..., tuple[Sequence[Tracer], T]], arguments: Sequence[Tracer]
    ) -> tuple[list[Tracer], T]:
        """`function` of each element. Beside its arrays it returns a note, which is passed on."""
        notes: list[T] = []

        def arrays(*values: Tracer) -> Sequence[Tracer]:
            outputs, note = function(*values)
            notes.append(note)
            return outputs

        graph, captured = trace_nested(arrays, [control.row_of(x) for x in arguments])
        shared = [BatchValue(Tracer(node), False) for node in captured]
        return self.run_whole(graph, [*(BatchValue(x, True) for x in arguments), *shared]), notes[0]

    def _only(self, flags: Tracer) -> Tracer:
        return flags if self.live is None else primitive("and", self.live, flags)

    def _mask_for(self, node: Node) -> list[Tracer]:
        """The live elements, if `node` has to know them."""
        return [self.live] if self.live is not None and _can_stall(node) else []

    def _step(self, node: Node, operands: list[BatchValue]) -> list[Tracer]:
        if rule := custom_rule_of(node):
            return self._custom(node, rule, operands)
        match node.op:
            case "call":
                return self._call(node, operands)
            case "cond":
                return self._cond(node, operands)
            case "loop":
                return self._loop(node, operands)
            case "dot" if windows_of(node) and not shares_right_operand(node, operands):
                return self.run_whole(written_out(node), operands)
            case "check_index" if self.live is not None:
                operands = [BatchValue(_masked(self.live, operands[0].whole(self.size)), True)]
        with inside_body():  # The library adds primitives here, not source operations.
            return [batch_primitive(node, operands, self.size)]

    def _call(self, node: Node, operands: list[BatchValue]) -> list[Tracer]:
        flags, mask = tuple(x.batched for x in operands), self._mask_for(node)
        elementwise = derivative_of(node) is not None
        composite = _batched(node["composite"], flags, self.size, bool(mask), elementwise)
        pairs = zip([*(x.tracer for x in operands), *mask], composite.body.inputs, strict=True)
        nodes = [reshaped(x, parameter.shape).node for x, parameter in pairs]
        call = make("call", *nodes, composite=composite, source=node.source)
        return list(map(Tracer, results(call)))

    def _custom(self, node: Node, rule: CustomRule, operands: list[BatchValue]) -> list[Tracer]:
        """A marker again, whose rule is mapped. It takes the live elements as its last operand."""
        size, mask = self.size, [] if self.live is None else [self.live]
        tracers = [operand.whole(size) for operand in operands]
        count = len(tracers) - len(node["composite"].body.outputs)

        def forward(values: Sequence[Tracer]) -> tuple[list[Tracer], list[Tracer], CustomBackward]:
            def one(*values: Tracer) -> tuple[list[Tracer], tuple[int, CustomBackward]]:
                outputs, residuals, backward = rule.forward(values)
                return [*outputs, *residuals], (len(outputs), backward)

            both, (split, backward) = Batch(size, *values[count:]).map(one, values[:count])
            return both[:split], [*values[count:], *both[split:]], partial(mapped, backward)

        def mapped(
            backward: CustomBackward, saved: Sequence[Tracer], given: Sequence[Tracer]
        ) -> Changes:
            live, residuals = saved[: len(mask)], saved[len(mask) :]

            def one(*values: Tracer) -> tuple[list[Tracer], list[bool]]:
                cotangents = backward(values[: len(residuals)], values[len(residuals) :])
                return packed(cotangents), present(cotangents)

            return unpacked(*Batch(size, *live).map(one, [*residuals, *given]))

        new_rule = replace(rule, forward=forward)
        return list(custom_vjp([*tracers[:count], *mask], tracers[count:], new_rule))

    def _cond(self, node: Node, operands: list[BatchValue]) -> list[Tracer]:
        """If the elements may disagree, both branches run, and each element keeps its own."""
        (flag, batched), *rest = operands
        if not batched:
            branches = (partial(self.run_whole, node[x], rest) for x in ("if_true", "if_false"))
            return control.cond(flag, *branches)

        def run(branch: Graph, taken: Tracer) -> list[Tracer]:
            guarded = [self._guarded(taken, value) for value in rest]
            return Batch(self.size, self._only(taken)).run_whole(branch, guarded)

        choices = run(node["if_true"], flag), run(node["if_false"], primitive("not", flag))
        return list(map(partial(_choose, flag), *choices))

    def _guarded(self, taken: Tracer, value: BatchValue) -> BatchValue:
        """`value`, with derivatives only where a branch is taken. Elsewhere they may be NaN."""
        if kind(value.tracer.dtype) != "f":
            return value
        x = value.whole(self.size)
        return BatchValue(straight_through(x, _masked(taken, x)), True)

    def _loop(self, node: Node, operands: list[BatchValue]) -> list[Tracer]:
        first, scanned, shared = control.loop_operands(node, operands)
        go, count, start = operands[0], len(first), [x.whole(self.size) for x in first]
        stacks = [_swapped(x) if batched else x for x, batched in scanned]

        def run_body(
            batch: Batch, trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]
        ) -> tuple[BatchValue, list[Tracer]]:
            inputs = [BatchValue(trip, False), *(BatchValue(x, True) for x in carried)]
            inputs += [
                BatchValue(row, value.batched) for row, value in zip(rows, scanned, strict=True)
            ]
            again, *outputs = batch.run(node["body"], [*inputs, *shared])
            return again, [output.whole(self.size) for output in outputs]

        def together(
            trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]
        ) -> list[Tracer]:
            again, outputs = run_body(self, trip, carried, rows)
            return [again.tracer, *outputs]

        def apart(trip: Tracer, carried: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
            """The loop runs until the last element stops. Those that have, keep their values."""
            running, *values = carried
            again, outputs = run_body(Batch(self.size, running), trip, values, rows)
            still = primitive("and", running, again.whole(self.size))
            kept = map(partial(_choose, running), outputs, values)
            return [_any(still), still, *kept, *(_masked(running, x) for x in outputs[count:])]

        if not go.batched and node["body"].outputs[0].op == "const":
            final = control.loop(go.tracer, together, start, stacks, node["trips"])
        else:
            running = self._only(go.whole(self.size))
            final = control.loop(_any(running), apart, [running, *start], stacks, node["trips"])[1:]
        return [*final[:count], *map(_swapped, final[count:])]


@lru_cache(maxsize=2048)
def _batched(
    composite: Composite, flags: tuple[bool, ...], size: int, masked: bool, elementwise: bool
) -> Composite:
    """The same operation on batched operands, with one more for the live elements if `masked`.

    An elementwise operation takes operands that broadcast together, and so keeps its derivative.
    """
    parameters = composite.body.inputs
    rank = max((len(x.shape) for x in parameters), default=0) if elementwise else 0
    inputs, arguments = [], []
    for x, flag in zip(parameters, flags, strict=True):
        leading = (size, *[1] * (rank - len(x.shape))) if flag else ()
        inputs.append(placeholder(x.dtype, (*leading, *x.shape)))
        arguments.append(BatchValue(reshaped(Tracer(inputs[-1]), (*leading[:1], *x.shape)), flag))
    live = [placeholder(BOOL, (size,))] if masked else []
    with inside_body():
        outputs = Batch(size, *map(Tracer, live)).run_whole(composite.body, arguments)

    def retrace(dtypes: tuple[DType, ...]) -> Composite:
        return _batched(composite.retrace(dtypes[: len(flags)]), flags, size, masked, elementwise)

    return replace(
        composite,
        body=Graph((*inputs, *live), tuple(output.node for output in outputs)),
        weak=composite.weak + (False,) * len(live),
        indices=composite.indices | ({len(flags)} if masked else set()),
        retrace=retrace,
        form=composite.form if elementwise else None,
    )


def _can_stall(node: Node) -> bool:
    """Whether `node` could fail or run forever on an element that should not be running it."""
    if derivative_of(node):  # It is elementwise, so it has no index and does not wait.
        return False
    inner = (each for graph in subgraphs(node) for each in graph.nodes)
    return node.op in ("check_index", "loop") or any(map(_can_stall, inner))


def _swapped(x: Tracer) -> Tracer:
    return primitive("transpose", x, axes=(1, 0, *range(2, x.ndim)))


def _choose(flags: Tracer, if_true: Tracer, if_false: Tracer) -> Tracer:
    condition = stretch(aligned(flags, if_true.ndim - 1), if_true.shape)
    return primitive("select", condition, if_true, if_false)


def _masked(flags: Tracer, x: Tracer) -> Tracer:
    return _choose(flags, x, full(x.shape, 0, x.dtype))


def _any(flags: Tracer) -> Tracer:
    return convert(primitive("reduce", flags, combine="add", accumulator=INT64), BOOL)
