"""Fast mode: mark the roundings between operations that fusion may skip.

The last rounding of an operation and the first readers in the next one become loose. Where both
land in one kernel, the reader takes the float32 value. Nothing else changes: a rounding inside an
operation may be what the operation is for, so only the `CONTINUOUS` ones take part.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from narrowcast.formats import FLOAT32, DType, Format
from narrowcast.ir import (
    ARITHMETIC,
    VIEWS,
    Composite,
    Graph,
    Node,
    Rewritten,
    Trait,
    depends_on_sizes,
    is_widening,
    make,
    order,
    results,
    rewrite,
    subgraphs,
    with_subgraphs,
)


def loosen(graph: Graph) -> Graph:
    return _loosened(graph) if _has_fast(graph) else graph


def loosens_by_size(graph: Graph) -> bool:
    """Whether a loose node is made of constants and sizes alone.

    For fixed sizes it is computed ahead, and so rounded. Where they vary it would be fused.
    """
    fed, sized = set(graph.inputs), set[Node]()
    for node in graph.nodes:
        if any(map(loosens_by_size, subgraphs(node))):
            return True
        if node in fed or not fed.isdisjoint(node.inputs):
            fed.add(node)
        elif depends_on_sizes(node) or not sized.isdisjoint(node.inputs):
            sized.add(node)
    return any(node.loose for node in sized)


def _has_fast(graph: Graph) -> bool:
    return any(
        node.mode.is_fast or (node.op in ("cond", "loop") and any(map(_has_fast, subgraphs(node))))
        for node in graph.nodes
    )


def _loosened(graph: Graph) -> Graph:
    def rule(node: Node, inputs: list[Node]) -> Rewritten:
        if node.op != "call" or node["composite"].role != "cast":
            return _with_loose_body(node, inputs)
        # A cast to the format that a value already has would vanish, and its rounding with it.
        computed = [x.op == "result" and _is_narrow(x.dtype) for x in inputs]
        settled = [
            make("bitcast", x, dtype=x.dtype, source=node.source) if is_computed else x
            for x, is_computed in zip(inputs, computed, strict=True)
        ]
        return results(node.with_inputs(settled))

    return rewrite(graph, rule)


def _with_loose_body(node: Node, inputs: list[Node]) -> Node:
    if node.op != "call":
        return with_subgraphs(node, inputs, _loosened)
    if not node.mode.is_fast or Trait.CONTINUOUS not in (node.source or node["composite"]).traits:
        return node.with_inputs(inputs)
    return make("call", *inputs, composite=_loose_body(node["composite"]), source=node.source)


@lru_cache(maxsize=2048)
def _loose_body(composite: Composite) -> Composite:
    last = set(_behind_views(composite.body.outputs))

    def rule(node: Node, inputs: list[Node]) -> Node:
        is_first = any(x.op == "input" and _is_narrow(x.dtype) for x in _behind_views(node.inputs))
        if node.op == "reduce" and is_first and not order.is_sequential(node.dtype):
            return node.with_inputs([_loose(make("cast", *inputs, dtype=FLOAT32))])
        if node.op in ARITHMETIC and _is_narrow(node.dtype) and not node.attributes:
            may_skip = is_first or node in last
        elif node.op == "cast" and node.attributes.keys() == {"dtype"}:
            before = node.inputs[0].dtype
            widens = is_first and is_widening(before, dtype=node.dtype)
            rounds = node in last and _is_narrow(node.dtype) and isinstance(before, Format)
            may_skip = widens or rounds
        else:
            return _with_loose_body(node, inputs)
        return _loose(node.with_inputs(inputs)) if may_skip else node.with_inputs(inputs)

    return replace(composite, body=rewrite(composite.body, rule))


def _behind_views(nodes: Iterable[Node]) -> Iterable[Node]:
    for node in nodes:
        while node.op in VIEWS:
            node = node.inputs[0]
        yield node


def _is_narrow(dtype: DType) -> bool:
    return isinstance(dtype, Format) and dtype != FLOAT32 and dtype.wide == FLOAT32


def _loose(node: Node) -> Node:
    return replace(node, loose=True)
