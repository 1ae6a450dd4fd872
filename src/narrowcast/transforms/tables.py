"""Round a constant table before it is looked up, rather than its rows after. No bit changes.

Moving data never rounds, so a narrowed embedding reads its original table. A running model holds
that anyway, but an exported one need only hold what the rows become.
"""

from collections import defaultdict

from narrowcast.formats import storage
from narrowcast.ir import ELEMENTWISE, Graph, Node, make, retyped, rewrite


def shrink_tables(graph: Graph) -> Graph:
    takes = _takes_behind(graph)
    read = {x for node in graph.nodes if node not in takes for x in node.inputs}
    results = (read | set(graph.outputs)) & takes.keys()
    sizes: defaultdict[Node, int] = defaultdict(int)
    for node in results:
        sizes[takes[node]] += storage(node.dtype).itemsize
    shrinks = {take for take, size in sizes.items() if size < storage(take.dtype).itemsize}
    tables: dict[Node, Node] = {}
    indices: dict[Node, Node] = {}

    def rule(node: Node, inputs: list[Node]) -> Node:
        take = takes.get(node)
        if take is None or take not in shrinks:
            return node.with_inputs(inputs)
        if node is take:
            tables[take], indices[take] = inputs
        else:
            shape = tables[take].shape
            operands = (
                tables[x] if x in takes else make("broadcast", *x.inputs, shape=shape)
                for x in node.inputs
            )
            tables[node] = retyped(node, *operands)
        return make("take", tables[node], indices[take], source=take.source, **take.attributes)

    return rewrite(graph, rule)


def _takes_behind(graph: Graph) -> dict[Node, Node]:
    """Each node that is a function of elements taken from one constant table, and the `take`."""
    takes: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op == "take" and node.inputs[0].op == "const" and node.inputs[0].size:
            takes[node] = node
        elif node.op in ELEMENTWISE:
            first, *others = {takes.get(x) for x in node.inputs if not _is_one_number(x)} or {None}
            if first and not others:
                takes[node] = first
    return takes


def _is_one_number(node: Node) -> bool:
    return node.op == "broadcast" and node.inputs[0].op == "const" and not node.inputs[0].shape
