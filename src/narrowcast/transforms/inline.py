"""Replace every call by its body. Each primitive remembers the source operation it came from."""

from narrowcast.ir import Graph, Node, Rewritten, Source, replay, with_subgraphs


def inline(graph: Graph) -> Graph:
    return Graph(graph.inputs, _expand(graph, list(graph.inputs), None))


def _expand(graph: Graph, arguments: list[Node], source: Source | None) -> tuple[Node, ...]:
    def rule(node: Node, inputs: list[Node]) -> Rewritten:
        if node.op == "call":
            return _expand(node["composite"].body, inputs, source or node.source)
        if node.op in ("cond", "loop"):
            return with_subgraphs(
                node, inputs, lambda sub: Graph(sub.inputs, _expand(sub, list(sub.inputs), source))
            )
        return node if node.op == "const" else node.with_inputs(inputs, source)

    return tuple(replay(graph, arguments, rule))
