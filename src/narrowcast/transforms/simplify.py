"""Remove work without changing a bit: no-ops, repeated nodes, and arithmetic on small constants.

There is no algebra here. `x + 0` is not `x`, and a cast that rounds is never dropped.
"""

from contextlib import suppress

from narrowcast.errors import Error
from narrowcast.formats import is_same_type
from narrowcast.ir import (
    BUNDLES,
    ELEMENTWISE,
    Graph,
    Node,
    constant,
    depends_on_sizes,
    is_widening,
    make,
    retyped,
    rewrite,
    with_subgraphs,
)
from narrowcast.ir.sizes import span
from narrowcast.reference import interpret

_FOLD_LIMIT = 16
"""Larger constants are computed by compiled code, once, and kept in the weight store."""


def simplify(graph: Graph) -> Graph:
    known: dict[object, Node] = {}

    def share(node: Node) -> Node:
        return known.setdefault(node.key(node.inputs), node)

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op in BUNDLES:
            return with_subgraphs(node, inputs, simplify)
        key = node.key(tuple(inputs))
        if key not in known:
            known[key] = share(simplest(node.with_inputs(inputs)))
        return known[key]

    def simplest(node: Node) -> Node:
        first = node.inputs[0] if node.inputs else node
        if _changes_nothing(node):
            return first
        if (node.op == first.op == "reshape") or (node.op == "cast" and _is_widening(first)):
            return simplest(retyped(node, first.inputs[0], *node.inputs[1:]))
        if node.op in ELEMENTWISE and all(map(_is_splat, node.inputs)):
            scalar = share(simplest(retyped(node, *(splat.inputs[0] for splat in node.inputs))))
            return make("broadcast", scalar, shape=node.shape)
        return _folded(node)

    return rewrite(graph, rule)


def _changes_nothing(node: Node) -> bool:
    match node.op:
        case "reshape" | "broadcast":
            return node.shape == node.inputs[0].shape
        case "slice":
            return bool(node["ranges"] == tuple(map(span, node.inputs[0].shape)))
        case "concat":
            return len(node.inputs) == 1
        case "cast":
            same = is_same_type(node.dtype, node.inputs[0].dtype)
            return same and not node.attributes.get("saturate")
    return False


def _is_widening(node: Node) -> bool:
    return node.op == "cast" and is_widening(node.inputs[0].dtype, **node.attributes)


def _is_splat(node: Node) -> bool:
    return node.op == "broadcast" and not node.inputs[0].shape


def _folded(node: Node) -> Node:
    operands = (x.inputs[0] if node.op in ELEMENTWISE and _is_splat(x) else x for x in node.inputs)
    small = all(x.op == "const" and x.size <= _FOLD_LIMIT for x in operands)
    small = small and bool(node.inputs) and not depends_on_sizes(node)
    if small and node.size <= _FOLD_LIMIT and node.op != "broadcast":
        with suppress(Error):  # Reported when the program runs, if it gets that far.
            return constant(interpret(Graph((), (node,)), [])[0], node.dtype)
    return node
