"""The `cond` and `loop` primitives, built from Python functions of flat lists of tracers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from narrowcast.formats import INT64
from narrowcast.ir import Graph, Node, make, placeholder, results
from narrowcast.trace import Tracer, trace_nested
from narrowcast.trace.regions import unless_row_major

T = TypeVar("T")
BranchBody = Callable[[], Sequence[Tracer]]
LoopBody = Callable[[Tracer, Sequence[Tracer], Sequence[Tracer]], Sequence[Tracer]]
"""From the trip's number, the carried values and the scanned rows, to (go, *carried, *rows)."""


def cond(flag: Tracer, if_true: BranchBody, if_false: BranchBody) -> list[Tracer]:
    """Whatever the branches close over becomes an operand of both."""
    traced = [trace_nested(branch, []) for branch in (if_true, if_false)]
    operands = list(dict.fromkeys(node for _, captured in traced for node in captured))
    graphs = []
    for graph, captured in traced:
        own = dict(zip(captured, graph.inputs, strict=True))
        inputs = tuple(own.get(node) or placeholder(*node.type) for node in operands)
        graphs.append(Graph(inputs, graph.outputs))
    node = make("cond", flag.node, *operands, if_true=graphs[0], if_false=graphs[1])
    return [Tracer(result) for result in results(node)]


def loop(
    go: Tracer,
    body: LoopBody,
    carried: Sequence[Tracer],
    scanned: Sequence[Tracer],
    trips: int | None,
) -> list[Tracer]:
    """The final carried values, then the stacked rows."""
    count = len(carried)
    rows = list(map(row_of, scanned))
    graph, captured = trace_nested(
        lambda trip, *values: body(trip, values[:count], values[count:]),
        [Tracer(placeholder(INT64, ()), weak=True), *carried, *rows],
    )
    operands = [*(x.node for x in (go, *carried, *scanned)), *captured]
    node = make("loop", *operands, body=graph, carries=count, scanned=len(rows), trips=trips)
    return [Tracer(result) for result in results(node)]


def loop_operands(loop: Node, values: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """What lines up with a loop's operands or its body's inputs: carried, scanned and shared."""
    scanned = 1 + loop["carries"]
    shared = scanned + loop["scanned"]
    return values[1:scanned], values[scanned:shared], values[shared:]


def row_of(x: Tracer) -> Tracer:
    """A stand-in for one row of `x`, which may be any of them."""
    row = Tracer(placeholder(x.dtype, x.shape[1:]))
    layout = x._layout()
    row._origin, row._strides = x._memory(), unless_row_major(layout.shape[1:], layout.strides[1:])
    return row
