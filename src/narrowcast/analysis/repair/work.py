"""How much of a model's arithmetic each of its products does."""

from collections import Counter
from collections.abc import Iterable

from narrowcast.ir import Graph, Source, subgraphs
from narrowcast.passes.options import is_product


def product_work(graphs: Iterable[Graph]) -> Counter[int]:
    """Multiply-adds by source id. A loop's body counts once."""
    work: Counter[int] = Counter()

    def add(graph: Graph, product: Source | None) -> None:
        for node in graph.nodes:
            if node.op == "dot" and product:
                work[product.id] += node.size * node.inputs[0].shape[-1]
            elif node.op == "call":
                own = node.source if node.source and is_product(node.source) else None
                if product or own:
                    add(node["composite"].body, product or own)
            elif node.op in ("cond", "loop"):
                for inner in subgraphs(node):
                    add(inner, product)

    for graph in graphs:
        add(graph, None)
    return work
