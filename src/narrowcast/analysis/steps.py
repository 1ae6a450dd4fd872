"""Go through a graph one source operation at a time, holding only the values still to be read."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from narrowcast.ir import Graph, Node
from narrowcast.trace import Stored

Value = TypeVar("Value")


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
    return list(map(read, graph.outputs))
