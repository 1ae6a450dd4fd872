"""A whole graph as a module: its nodes in order, with branches and loops as regions."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from narrowcast.backends.stablehlo import accumulation, movement
from narrowcast.backends.stablehlo.elementwise import compute
from narrowcast.backends.stablehlo.syntax import element_type
from narrowcast.backends.stablehlo.tensors import HloFunction, HloTensor
from narrowcast.ir import BUNDLES, ELEMENTWISE, Graph, Node
from narrowcast.ir.contraction import windows_of, written_out


def to_stablehlo(graph: Graph) -> str:
    """A module whose `main` takes the inputs of a graph without calls, and returns its outputs."""
    main = HloFunction([(element_type(x.dtype), x.shape) for x in graph.inputs])
    text = main.definition("public @main", _emit(main, graph, main.parameters))
    functions = "\n\n".join([text, *main.definitions])
    return f"module @narrowcast {{\n{textwrap.indent(functions, '  ')}\n}}\n"


def _emit(function: HloFunction, graph: Graph, arguments: Sequence[HloTensor]) -> list[HloTensor]:
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    source = None
    for node in graph.nodes:
        if node.op == "input":
            continue
        if node.source and node.source != source:
            source = node.source
            function.line(f"// {str(source)!a}")  # Escaped, so no name can end the comment.
        values[node] = _emit_node(function, node, [values[operand] for operand in node.inputs])
    return [values[output] for output in graph.outputs]


def _emit_node(
    function: HloFunction, node: Node, operands: list[Any]
) -> HloTensor | list[HloTensor]:
    if node.op not in BUNDLES and not node.size:
        return movement.zero_bits(function, node.dtype, node.shape)
    if node.op in ELEMENTWISE:
        dtypes = [operand.dtype for operand in node.inputs]
        return compute(node.op, operands, dtypes, node.dtype, **node.attributes)
    if windows_of(node):
        return _emit(function, written_out(node), operands)[0]
    if node.op == "const":
        return movement.constant(function, node["value"].data, node.dtype)
    if node.op == "iota":
        return function.iota(node.shape, 0) + int(node["start"])
    return _RULES[node.op](node, *operands)


def _cond(node: Node, condition: HloTensor, *operands: HloTensor) -> list[HloTensor]:
    function, graphs = condition.function, (node["if_true"], node["if_false"])
    branches = [partial(_emit, function, graph, operands) for graph in graphs]
    results = [(element_type(x.dtype), x.shape) for x in graphs[0].outputs]
    return function.with_regions("if", [condition], branches, [], results)


def _loop(node: Node, go: HloTensor, *operands: HloTensor) -> list[HloTensor]:
    function, body, count, trips = go.function, node["body"], node["carries"], node["trips"]
    end = count + node["scanned"]
    rows = body.outputs[count + 1 :]
    stacks = [movement.zero_bits(function, row.dtype, (trips, *row.shape)) for row in rows]
    if trips == 0:
        return [*operands[:count], *stacks]

    def goes_on(trip: HloTensor, go: HloTensor, *_: HloTensor) -> HloTensor:
        return go if trips is None else go & (trip < trips)

    def step(trip: HloTensor, _: HloTensor, *state: HloTensor) -> list[HloTensor]:
        scanned = [operand.row(trip) for operand in operands[count:end]]
        outputs = _emit(function, body, [trip, *state[:count], *scanned, *operands[end:]])
        pairs = zip(state[count:], outputs[count + 1 :], strict=True)
        return [trip + 1, *outputs[: count + 1], *(x.with_row(trip, row) for x, row in pairs)]

    initial = [function.constant(0), go, *operands[:count], *stacks]
    return function.repeat_while(goes_on, step, *initial)[2:]


_RULES: dict[str, Callable[..., HloTensor | list[HloTensor]]] = {
    "reshape": lambda node, x: x.reshape(*node.shape),
    "transpose": lambda node, x: x.transpose(node["axes"]),
    "broadcast": lambda node, x: x.broadcast(node.shape),
    "slice": movement.sliced,
    "window": movement.window,
    "concat": movement.concat,
    "check_index": movement.check_index,
    "take": movement.take,
    "sort": movement.sort,
    "scatter": accumulation.scatter,
    "cumulative": accumulation.cumulative,
    "reduce": accumulation.reduce,
    "dot": accumulation.dot,
    "cond": _cond,
    "loop": _loop,
    "result": lambda node, bundle: bundle[node["index"]],
}
