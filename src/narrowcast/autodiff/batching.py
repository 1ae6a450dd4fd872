"""Batching: replay a graph with a new leading axis on some of its values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from narrowcast.autodiff.common import Changes, reapply, slot, spread
from narrowcast.autodiff.custom import CustomRule, custom_rule_of, custom_vjp
from narrowcast.formats import BOOL, INT64, DType
from narrowcast.ir import (
    ELEMENTWISE,
    Composite,
    Graph,
    Node,
    make,
    math_mode,
    placeholder,
    results,
    subgraphs,
)
from narrowcast.library import control
from narrowcast.library.arithmetic import clip
from narrowcast.library.core import convert, full, positions, primitive, reshaped, stretch
from narrowcast.library.shapes import moveaxis
from narrowcast.trace import Tracer, trace_nested
from narrowcast.trace.operation import inside_body


class Value(NamedTuple):
    tracer: Tracer
    batched: bool


class Batch(NamedTuple):
    size: int
    live: Tracer | None = None
    """Which elements really run this code. The others must not fail on an index, or loop."""

    def whole(self, value: Value) -> Tracer:
        return (
            value.tracer
            if value.batched
            else stretch(value.tracer, (self.size, *value.tracer.shape))
        )

    def only(self, flags: Tracer) -> Batch:
        return Batch(self.size, flags if self.live is None else primitive("and", self.live, flags))

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        values = {(node, 0): x for node, x in zip(graph.inputs, arguments, strict=True)}
        for node in graph.nodes:
            if node.op not in ("input", "result"):
                operands = [values[slot(operand)] for operand in node.inputs]
                if any(x.batched for x in operands) or (self.live is not None and _can_stall(node)):
                    with math_mode(node.mode):
                        new = self._step(node, operands)
                else:
                    new = [Value(x, False) for x in reapply(node, [x.tracer for x in operands])]
                values.update(((node, index), value) for index, value in enumerate(new))
        return [values[slot(output)] for output in graph.outputs]

    def run_whole(self, graph: Graph, arguments: Sequence[Value]) -> list[Tracer]:
        return [self.whole(value) for value in self.run(graph, arguments)]

    def _step(self, node: Node, operands: list[Value]) -> list[Value]:
        if node.op == "call":
            new = self._call(node, operands)
        elif node.op == "cond":
            new = self._cond(node, operands)
        elif node.op == "loop":
            new = self._loop(node, operands)
        else:
            with inside_body():  # The library adds primitives here, not source operations.
                new = [self._primitive(node, operands)]
        return [Value(x, True) for x in new]

    def _primitive(self, node: Node, operands: list[Value]) -> Tracer:
        if node.op == "take":
            return self._take(node["axis"], *operands)
        if node.op == "dot" and not operands[1].batched and len(node.shape) == 2:
            a, b = operands[0].tracer, operands[1].tracer
            rows = reshaped(a, (self.size * a.shape[1], a.shape[2]))
            return reshaped(primitive("dot", rows, b, **node.attributes), (self.size, *node.shape))
        x, *others = map(self.whole, operands)
        attributes = dict(node.attributes)
        match node.op:
            case "reshape":
                attributes["shape"] = (self.size, *node.shape)
            case "broadcast":
                x = _aligned(x, len(node.shape))
                attributes["shape"] = (self.size, *node.shape)
            case "transpose":
                attributes["axes"] = (0, *(axis + 1 for axis in node["axes"]))
            case "slice":
                attributes["ranges"] = (range(self.size), *node["ranges"])
            case "window" | "concat":
                attributes["axis"] += 1
            case "check_index":
                x = x if self.live is None else _choose(self.live, x, full(x.shape, 0, x.dtype))
            case "scatter":
                indices, updates = self._flat_indices(others[0], x.shape[1]), others[1]
                flat = primitive(
                    "scatter", _merged(x), _merged(indices), _merged(updates), **attributes
                )
                return reshaped(flat, x.shape)
            case _:
                assert node.op in ELEMENTWISE or node.op in _ALONG_LAST_AXES, node
        return primitive(node.op, x, *others, **attributes)

    def _take(self, axis: int, table: Value, indices: Value) -> Tracer:
        if not indices.batched:
            return primitive("take", table.tracer, indices.tracer, axis=axis + 1)
        if not table.batched:
            return moveaxis(primitive("take", table.tracer, indices.tracer, axis=axis), axis, 0)
        x = moveaxis(table.tracer, axis + 1, 1)
        taken = primitive(
            "take", _merged(x), self._flat_indices(indices.tracer, x.shape[1]), axis=0
        )
        rank = indices.tracer.ndim
        return moveaxis(taken, range(1, rank), range(axis + 1, axis + rank))

    def _flat_indices(self, indices: Tracer, length: int) -> Tracer:
        """Indices into each element's rows, as indices into all the rows."""
        return (
            clip(indices, 0, length - 1) + _aligned(positions(self.size), indices.ndim - 1) * length
        )

    def _call(self, node: Node, operands: list[Value]) -> list[Tracer]:
        composite: Composite = node["composite"]
        if rule := custom_rule_of(node):
            tracers, count = list(map(self.whole, operands)), len(composite.body.outputs)
            return list(custom_vjp(tracers[:-count], tracers[-count:], self._custom_rule(rule)))
        if composite.form and composite.form.operation.derivative:  # It is elementwise.
            rank = max(len(operand.shape) for operand in node.inputs)
            pairs = zip(operands, composite.weak, strict=True)
            aligned = [
                Tracer((_aligned(x, rank) if batched else x).node, weak)
                for (x, batched), weak in pairs
            ]
            new = composite.form.record(aligned, node.source)
            return list(new) if isinstance(new, tuple) else [new]
        live = [self.live] if self.live is not None and _can_stall(node) else []
        batched = _batched(composite, tuple(x.batched for x in operands), self.size, bool(live))
        nodes = [x.node for x in (*(operand.tracer for operand in operands), *live)]
        return list(
            map(Tracer, results(make("call", *nodes, composite=batched, source=node.source)))
        )

    def _custom_rule(self, rule: CustomRule) -> CustomRule:
        def mapped(
            function: Callable[..., list[Tracer]], arguments: Sequence[Tracer]
        ) -> list[Tracer]:
            one_each = [Tracer(placeholder(x.dtype, x.shape[1:])) for x in arguments]
            graph, captured = trace_nested(function, one_each)
            shared = [Value(Tracer(node), False) for node in captured]
            return Batch(self.size).run_whole(
                graph, [*(Value(x, True) for x in arguments), *shared]
            )

        def forward(arguments: Sequence[Tracer]) -> tuple[list[Tracer], list[Tracer], object]:
            found: list[tuple[int, object]] = []

            def flat(*values: Tracer) -> list[Tracer]:
                outputs, saved, context = rule.forward(values)
                found.append((len(outputs), context))
                return [*outputs, *saved]

            both = mapped(flat, arguments)
            count, context = found[0]
            return both[:count], both[count:], context

        def backward(context: object, saved: Sequence[Tracer], given: Sequence[Tracer]) -> Changes:
            present: list[bool] = []

            def flat(*values: Tracer) -> list[Tracer]:
                cotangents = rule.backward(context, values[: len(saved)], values[len(saved) :])
                present.extend(g is not None for g in cotangents)
                return [g for g in cotangents if g is not None]

            return spread(mapped(flat, [*saved, *given]), present)

        return CustomRule(rule.name, forward, backward, rule.arity)

    def _cond(self, node: Node, operands: list[Value]) -> list[Tracer]:
        (flag, batched), *rest = operands
        if not batched:
            branches = (
                partial(self.run_whole, node[name], rest) for name in ("if_true", "if_false")
            )
            return control.cond(flag, *branches)
        if_true = self.only(flag).run_whole(node["if_true"], rest)
        if_false = self.only(primitive("not", flag)).run_whole(node["if_false"], rest)
        return list(map(partial(_choose, flag), if_true, if_false))

    def _loop(self, node: Node, operands: list[Value]) -> list[Tracer]:
        """If the elements may stop at different trips, it runs until the last does."""
        body, count = node["body"], node["carries"]
        end = 1 + count + node["scanned"]
        go, scanned = operands[0], operands[1 + count : end]
        together = not go.batched and body.outputs[0].op == "const"
        carried = [self.whole(value) for value in operands[1 : 1 + count]]
        running = self.only(self.whole(go)).live
        assert running is not None

        def step(trip: Tracer, values: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
            batch = self if together else Batch(self.size, values[-1])
            inputs = [Value(trip, False), *(Value(x, True) for x in values[:count])]
            inputs += [Value(row, value.batched) for row, value in zip(rows, scanned, strict=True)]
            again, *outputs = batch.run(body, [*inputs, *operands[end:]])
            new = [self.whole(output) for output in outputs]
            if together:
                return [again.tracer, *new]
            old = [*values[:count], *(full(row.shape, 0, row.dtype) for row in new[count:])]
            new = list(map(partial(_choose, values[-1]), new, old))
            still = primitive("and", values[-1], self.whole(again))
            return [_any(still), *new[:count], still, *new[count:]]

        rows = [_swapped(x) if batched else x for x, batched in scanned]
        if together:
            final = control.loop(go.tracer, step, carried, rows, node["trips"])
        else:
            final = control.loop(_any(running), step, [*carried, running], rows, node["trips"])
            del final[count]
        return [*final[:count], *map(_swapped, final[count:])]


_ALONG_LAST_AXES = ("reduce", "cumulative", "sort", "dot")


@lru_cache(maxsize=2048)
def _batched(composite: Composite, flags: tuple[bool, ...], size: int, masked: bool) -> Composite:
    """The same operation on batched operands, with one more for the live elements if `masked`."""
    pairs = zip(composite.body.inputs, flags, strict=True)
    inputs = [placeholder(x.dtype, (size, *x.shape) if flag else x.shape) for x, flag in pairs]
    live = [placeholder(BOOL, (size,))] * masked
    with inside_body():
        batch = Batch(size, *map(Tracer, live))
        outputs = batch.run_whole(composite.body, list(map(Value, map(Tracer, inputs), flags)))

    def retrace(dtypes: tuple[DType, ...]) -> Composite:
        return _batched(composite.retrace(dtypes[: len(flags)]), flags, size, masked)

    body = Graph((*inputs, *live), tuple(output.node for output in outputs))
    weak = composite.weak + (False,) * masked
    indices = composite.indices | set(range(len(flags), len(weak)))
    return replace(composite, body=body, weak=weak, indices=indices, retrace=retrace, form=None)


def _can_stall(node: Node) -> bool:
    """Whether `node` could fail or run forever on an element that should not be running it."""
    inner = (each for graph in subgraphs(node) for each in graph.nodes)
    return node.op in ("check_index", "loop") or any(map(_can_stall, inner))


def _aligned(x: Tracer, rank: int) -> Tracer:
    """A batched value with axes of size 1 after the first, so that each element has `rank`."""
    return reshaped(x, (x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:]))


def _merged(x: Tracer) -> Tracer:
    return reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _swapped(x: Tracer) -> Tracer:
    return primitive("transpose", x, axes=(1, 0, *range(2, x.ndim)))


def _choose(flags: Tracer, if_true: Tracer, if_false: Tracer) -> Tracer:
    return primitive(
        "select", stretch(_aligned(flags, if_true.ndim - 1), if_true.shape), if_true, if_false
    )


def _any(flags: Tracer) -> Tracer:
    return convert(primitive("reduce", flags, combine="add", accumulator=INT64), BOOL)
