"""How many bytes a program's weights take, in the formats that their readers need."""

from collections import defaultdict

from narrowcast.analysis.run.steps import Stepper
from narrowcast.formats import Format
from narrowcast.ir import Graph, Node, subgraphs
from narrowcast.ir.traits import computes
from narrowcast.transforms.precision.recipe import Recipe


def weight_bytes(stepper: Stepper) -> tuple[int, int]:
    """The size of the float weights when narrowed, and as they are. Scalars do not count."""
    needs: dict[Node, float] = {}
    for graph, _ in stepper.graphs:
        for node, bits in _needed_bits(graph, stepper.versions.recipe).items():
            if node.op == "const" and node.size > 1 and isinstance(node.dtype, Format):
                needs[node] = max(needs.get(node, 0), bits)
    narrow = sum(node.size * min(bits, _own_bits(node)) for node, bits in needs.items())
    return round(narrow / 8), round(sum(node.size * _own_bits(node) for node in needs) / 8)


def _needed_bits(graph: Graph, recipe: Recipe) -> dict[Node, float]:
    """For each value, the widest format that a reader wants. Moves pass their readers' wish on."""
    needs: dict[Node, float] = defaultdict(float, {x: _own_bits(x) for x in graph.outputs})
    for node in reversed(graph.nodes):
        wanted = [needs[node]] * len(node.inputs)
        if node.op in ("cond", "loop"):
            inner_graphs = subgraphs(node)
            for inner in inner_graphs:
                for value, bits in _needed_bits(inner, recipe).items():
                    needs[value] = max(needs[value], bits)
            # The last inputs of a subgraph are the operands after the flag.
            places = range(1 - len(node.inputs), 0)
            wanted = [0, *(max(needs[inner.inputs[at]] for inner in inner_graphs) for at in places)]
        elif precision := recipe.precision_of(node):
            edges = precision.edges(node, [True] * len(node.inputs))
            read = {at: (edge.codes or edge.fmt).bits for at, edge in edges.items()}
            wanted = [read.get(at, _own_bits(x)) for at, x in enumerate(node.inputs)]
        elif node.source and computes(node) and node.source.id not in recipe.constants:
            wanted = [_own_bits(x) for x in node.inputs]
        for operand, bits in zip(node.inputs, wanted, strict=True):
            needs[operand] = max(needs[operand], bits)
    return needs


def _own_bits(node: Node) -> float:
    return node.dtype.bits if isinstance(node.dtype, Format) else 0
