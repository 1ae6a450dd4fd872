"""The one traversal that graph-to-graph passes are written with."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from narrowcast.ir.graph import Graph, Node
from narrowcast.ir.mode import mode_variable
from narrowcast.ir.primitives import make

Rewritten = Node | tuple[Node, ...]
Rule = Callable[[Node, list[Node]], Rewritten]


def replay(graph: Graph, arguments: Sequence[Node], rule: Rule = Node.with_inputs) -> list[Node]:
    """Rebuild `graph` on `arguments` and return its outputs.

    `rule(node, new_inputs)` gives each node's replacement. For a node with several results, that
    is another such node, or a tuple of the results themselves. The nodes that a rule makes get the
    math mode of the node that they replace, whatever the caller's is.
    """
    values = dict(zip(graph.inputs, arguments, strict=True))
    unpacked: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        if node.op == "input":
            continue
        if node.op == "result" and node.inputs[0] in unpacked:
            values[node] = unpacked[node.inputs[0]][node["index"]]
        elif node.op == "result":
            bundle = values[node.inputs[0]]
            same = bundle is node.inputs[0]
            values[node] = node if same else make("result", bundle, index=node["index"])
        elif isinstance(new := _in_mode(rule, node, [values[x] for x in node.inputs]), Node):
            values[node] = new
        else:
            unpacked[node] = new
    return [values[output] for output in graph.outputs]


def _in_mode(rule: Rule, node: Node, inputs: list[Node]) -> Rewritten:
    if node.mode == mode_variable.get():
        return rule(node, inputs)
    token = mode_variable.set(node.mode)
    try:
        return rule(node, inputs)
    finally:
        mode_variable.reset(token)


def rewrite(graph: Graph, rule: Rule) -> Graph:
    return Graph(graph.inputs, tuple(replay(graph, graph.inputs, rule)))


def retyped(node: Node, *inputs: Node) -> Node:
    """The operation of `node` on inputs of other types."""
    new = make(node.op, *inputs, source=node.source, **node.attributes)
    return replace(new, loose=True) if node.loose else new


def with_subgraphs(node: Node, inputs: Sequence[Node], transform: Callable[[Graph], Graph]) -> Node:
    """`node` on new inputs, with `transform` applied to the subgraphs of a cond or a loop."""
    if node.op not in ("cond", "loop"):
        return node.with_inputs(inputs)
    attributes = {
        name: transform(value) if isinstance(value, Graph) else value
        for name, value in node.attributes.items()
    }
    return make(node.op, *inputs, source=node.source, **attributes)
