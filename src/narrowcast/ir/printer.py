"""A graph as text, one node to a line."""

import itertools
from collections.abc import Callable, Iterator

from narrowcast.formats.rounding import decode
from narrowcast.ir.graph import Graph, Node
from narrowcast.ir.primitives import BUNDLES, result_types

_NOT_LISTED = ("dtype", "shape", "value", "composite", "failure")

Notes = Callable[[Node], list[str]]
"""What else to say of a node, after its attributes."""


def print_graph(graph: Graph, notes: Notes = lambda node: []) -> str:
    return "\n".join(_lines(graph, "graph", itertools.count(), notes))


def _lines(graph: Graph, title: str, numbers: Iterator[int], notes: Notes) -> Iterator[str]:
    names = {node: f"%{next(numbers)}" for node in graph.inputs}
    yield f"{title}({', '.join(f'{names[node]}: {node.type}' for node in graph.inputs)}):"
    for node in graph.nodes:
        if node.op == "result":
            names[node] = f"{names[node.inputs[0]]}.{node['index']}"
        elif node.op != "input":
            names[node] = f"%{next(numbers)}"
            operands = [names[read] for read in node.inputs]
            yield f"  {names[node]}: {_describe(node, operands, notes(node))}"
            for name, value in node.attributes.items():
                if isinstance(value, Graph):
                    yield from (f"    {line}" for line in _lines(value, name, numbers, notes))
    yield f"  return {', '.join(names[output] for output in graph.outputs)}"


def _describe(node: Node, arguments: list[str], notes: list[str]) -> str:
    arguments += [
        f"{name}={value}"
        for name, value in node.attributes.items()
        if name not in _NOT_LISTED and not isinstance(value, Graph)
    ]
    if node.op == "const":
        arguments += [
            str(decode(node["value"].data, node.dtype).item()) if node.size == 1 else "..."
        ]
    arguments += notes + ["loose"] * node.loose
    if node.op in ("dot", "reduce"):
        arguments += [f"mode={node.mode}"]
    types = result_types(node) if node.op in BUNDLES else [node.type]
    op = f"call {node['composite'].name}" if node.op == "call" else node.op
    comment = f"  # {node.source.op} at {node.source.name!r}" if node.source else ""
    return f"{', '.join(map(str, types))} = {op}({', '.join(arguments)}){comment}"
