"""What an operation costs if it stays wide: its arithmetic, and the weights that it reads."""

from collections import Counter
from collections.abc import Container, Hashable, Iterable

from narrowcast.importer.source_graph import SourceGraph
from narrowcast.ir import Graph, Source, subgraphs
from narrowcast.passes import traits


def product_work(graphs: Iterable[Graph]) -> Counter[int]:
    """Multiply-adds by source id. A loop's body counts once."""
    work: Counter[int] = Counter()

    def add(graph: Graph, product: Source | None) -> None:
        for node in graph.nodes:
            if node.op == "dot" and product:
                work[product.id] += node.size * node.inputs[0].shape[-1]
            elif node.op == "call":
                own = (
                    node.source if node.source and traits.product_work(node["composite"]) else None
                )
                if product or own:
                    add(node["composite"].body, product or own)
            elif node.op in ("cond", "loop"):
                for inner in subgraphs(node):
                    add(inner, product)

    for graph in graphs:
        add(graph, None)
    return work


def weight_shares(source: SourceGraph, computing: Container[int]) -> dict[int, float]:
    """The share of the weights that each operation reads, directly or through a lookup or view."""
    sizes: dict[Hashable, int] = {name: x.size for name, x in source.body.constants.items()}
    total, shares = max(sum(sizes.values()), 1), {}
    for step in source.outline.steps:
        size = sum(sizes.get(name, 0) for name in set(step.data))
        if step.source and step.source.id in computing:
            shares[step.source.id] = size / total
        else:
            sizes |= dict.fromkeys(step.results, min(size, total))
    return shares
