"""Reverse mode as two programs: one that runs forward and saves values, and one that runs back.

Only what was computed is saved. A weight's rounding or a view is made again on the way back.
"""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.formats import BOOL, Format
from narrowcast.ir import Graph, Node, ancestors, placeholder
from narrowcast.ir.traits import only_moves
from narrowcast.trace import Tracer, tracing
from narrowcast.transforms.autodiff.changes import Changes
from narrowcast.transforms.autodiff.reverse import pull_back


class TwoPasses:
    def __init__(self, graph: Graph, active: Sequence[bool], count: int) -> None:
        """Derivatives run from the first `count` outputs to the `active` inputs."""
        wanted = [at < count and isinstance(x.dtype, Format) for at, x in enumerate(graph.outputs)]
        with tracing():
            outputs, self._pullback = pull_back(graph, [*map(Tracer, graph.inputs)], active, wanted)
        self._inputs, self._outputs = graph.inputs, [x.node for x in outputs]
        boundary = placeholder(BOOL, ()).serial
        gradients = (x.node for x in self._pulled(wanted)[1] if x is not None)

        def is_saved(node: Node) -> bool:
            return node.serial < boundary and not _is_cheap(node)

        self._residuals = list(filter(is_saved, ancestors(gradients, stop=is_saved)))
        self.forward = Graph(graph.inputs, (*self._outputs, *self._residuals))
        """It gives the outputs, and then the residuals."""

    def backward(self, given: Sequence[bool]) -> tuple[Graph, list[int]]:
        """From the inputs, the residuals and the cotangents that are `given`, to the gradients.

        Also returns the positions of the inputs that get one.
        """
        cotangents, gradients = self._pulled(given)
        found = {at: x.node for at, x in enumerate(gradients) if x is not None}
        saved = {x: placeholder(*x.type) for x in self._residuals}
        values = dict(saved)
        for node in ancestors(found.values(), stop=saved.__contains__):
            if node not in saved:
                values[node] = node.with_inputs([values[x] for x in node.inputs])
        inputs = (*self._inputs, *saved.values(), *cotangents)
        return Graph(inputs, tuple(values[x] for x in found.values())), list(found)

    def _pulled(self, given: Sequence[bool]) -> tuple[list[Node], Changes]:
        pairs = zip(self._outputs, given, strict=True)
        seeds = [Tracer(placeholder(*x.type)) if flag else None for x, flag in pairs]
        with tracing():
            return [x.node for x in seeds if x is not None], self._pullback(seeds)


def _is_cheap(node: Node) -> bool:
    if node.op == "result":
        return node.inputs[0].op == "call" and _is_cheap(node.inputs[0])
    if node.op == "call":
        return only_moves(node["composite"])
    return node.op in ("input", "const", "cast")
