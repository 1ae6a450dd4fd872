"""Replaying a graph's nodes, and adding the source operations that are their derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from narrowcast.ir import BUNDLES, Graph, Node, make, math_mode, placeholder, results
from narrowcast.ops.core import convert
from narrowcast.trace import Operation, Tracer
from narrowcast.trace.context import in_body
from narrowcast.trace.operation import new_source

ResultSlot = tuple[Node, int]


def slot(value: Node) -> ResultSlot:
    """The node that computes `value`, and which of its results that is."""
    return (value.inputs[0], value["index"]) if value.op == "result" else (value, 0)


def steps(graph: Graph) -> list[Node]:
    """The nodes that compute something, in order of evaluation."""
    return [node for node in graph.nodes if node.op not in ("input", "result")]


def reapply(node: Node, operands: Sequence[Tracer]) -> list[Tracer]:
    """The results of `node` on other operands of the same types."""
    if node.op == "const":
        return [Tracer(node)]
    new = replace(node, inputs=tuple(operand.node for operand in operands))
    return [Tracer(x) for x in (results(new) if new.op in BUNDLES else [new])]


def record(operation: Operation[Any], origin: Node, *args: Any) -> Any:
    """Call `operation` as part of the derivative of `origin`, with its name, line and math mode."""
    form, operands = operation.bind(args, {})
    source = None
    if origin.source and not in_body.get():
        source = new_source(f"{operation.name} of {origin.source.op}")
        source = source._replace(
            name=origin.source.name, layer=origin.source.layer, typing=origin.source.typing
        )
    with math_mode(origin.mode):
        return form.record(operands, source)


class StaticNode:
    """A node as a static argument. Calls of one composite are equal, and share their derivative.

    The derivative takes the node's operands in the roles that they had, as data, Python numbers
    or indices, so `narrow` rounds them for the derivative just as it does for the node.
    """

    def __init__(self, node: Node) -> None:
        # Cut off from its graph, so that the cache of traced operations keeps no weights alive.
        self._node = replace(node, inputs=tuple(placeholder(*x.type) for x in node.inputs))
        self._key = node.key(tuple(x.type for x in node.inputs))
        is_call = node.op == "call"
        self._indices = node["composite"].indices if is_call else frozenset()
        self._weak = node["composite"].weak if is_call else (False,) * len(node.inputs)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticNode) and self._key == other._key

    def split(self, operands: Sequence[Tracer]) -> tuple[list[Tracer], list[Tracer]]:
        """The node's operands, as data and indices."""
        marked = [Tracer(x.node, weak) for x, weak in zip(operands, self._weak, strict=True)]
        data = [x for at, x in enumerate(marked) if at not in self._indices]
        return data, [marked[at] for at in sorted(self._indices)]

    def join(self, data: Sequence[Tracer], indices: Sequence[Tracer]) -> tuple[Node, list[Tracer]]:
        """The node and its operands again. Under `narrow`, they may have other types by now."""
        node, operands = self._node, [Tracer(x.node) for x in data]
        for at, index in zip(sorted(self._indices), indices, strict=True):
            operands.insert(at, Tracer(index.node))
        old, new = (tuple(x.dtype for x in group) for group in (node.inputs, operands))
        if node.op != "call" or old == new:
            return node, list(map(convert, operands, old))
        composite = node["composite"].retrace(new)
        return make("call", *(x.node for x in operands), composite=composite), operands
