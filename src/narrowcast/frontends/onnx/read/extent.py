"""How large a model is once its functions are written out, found without writing them out.

A few bytes can describe more nodes than any machine could import, and subgraphs and functions are
imported by recursion. Invariant: a model that passes is within these limits, and has no cycle of
calls. Measuring takes time in proportion to the file.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from onnx import AttributeProto, ModelProto, NodeProto

from narrowcast.errors import ModelError
from narrowcast.frontends.onnx.read.functions import Opsets, opsets_of
from narrowcast.frontends.onnx.read.inlining import OwnFunctions
from narrowcast.support.limits import require_at_most

MOST_NODES = 1_000_000
DEEPEST = 24
"""Subgraphs and functions inside one another."""
DEEPEST_LOOPS = 8
"""A loop's body is tried out before it is imported, so each level at least doubles the work."""


class _ModelExtent(NamedTuple):
    nodes: int = 0
    depth: int = 0
    loops: int = 0

    def beside(self, other: "_ModelExtent") -> "_ModelExtent":
        deepest = max(self.depth, other.depth), max(self.loops, other.loops)
        return _ModelExtent(self.nodes + other.nodes, *deepest)


def check_extent(model: ModelProto) -> None:
    functions = OwnFunctions(model)
    measured: dict[object, _ModelExtent | None] = {}

    def of_nodes(nodes: Sequence[NodeProto], opsets: Opsets, level: int) -> _ModelExtent:
        _check(_ModelExtent(len(nodes), level))
        total = _ModelExtent()
        for node in nodes:
            _check(total := total.beside(of_node(node, opsets, level)))
        return total

    def of_attributes(
        attributes: Iterable[AttributeProto], opsets: Opsets, level: int
    ) -> _ModelExtent:
        total = _ModelExtent()
        for each in attributes:
            if each.ref_attr_name:
                total = total.beside(_ModelExtent(nodes=1))
            if each.HasField("g"):
                nodes, depth, loops = of_nodes(each.g.node, opsets, level + 1)
                total = total.beside(_ModelExtent(nodes, depth + 1, loops))
        return total

    def of_node(node: NodeProto, opsets: Opsets, level: int) -> _ModelExtent:
        function = functions.called_by(node, opsets)
        if function is None:
            nodes, depth, loops = of_attributes(node.attribute, opsets, level)
            return _ModelExtent(nodes + 1, depth, loops + (node.op_type in ("Loop", "Scan")))
        opsets = {**opsets, **opsets_of(function)}
        key = (function.domain, function.name, function.overload, *opsets.items())
        if key not in measured:
            measured[key] = None
            measured[key] = of_nodes(function.node, opsets, level + 1)
        if (body := measured[key]) is None:
            raise ModelError(f"function {function.name} calls itself")
        # A graph that is passed to a function could be put in at each of its references.
        passed = [x for x in (*node.attribute, *function.attribute_proto) if x.HasField("g")]
        nodes, depth, loops = of_attributes(passed, opsets, level)
        return _ModelExtent(
            1 + body.nodes * (1 + nodes), 1 + body.depth + depth, body.loops + loops
        )

    of_nodes(model.graph.node, opsets_of(model), 0)


def _check(extent: _ModelExtent) -> None:
    require_at_most(MOST_NODES, extent.nodes, "nodes, with each function written out at each call")
    require_at_most(DEEPEST, extent.depth, "levels of subgraphs and functions")
    require_at_most(DEEPEST_LOOPS, extent.loops, "levels of loops")
