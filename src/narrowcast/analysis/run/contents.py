"""What a program has that is narrow already, before anything narrows it."""

from collections.abc import Iterator
from typing import NamedTuple

from narrowcast.analysis.run.steps import Stepper
from narrowcast.analysis.run.versions import CONTROL
from narrowcast.formats import Format, kind
from narrowcast.ir import Graph, Node, subgraphs
from narrowcast.ir.traits import only_moves, product_work
from narrowcast.transforms.precision.widen import narrow_formats

_SETTING = 64
"""A constant of up to this many elements is no weight."""


class Contents(NamedTuple):
    formats: frozenset[Format] = frozenset()
    """The floats narrower than float32 that it computes in or stores."""
    has_narrow_weights: bool = False
    is_quantized: bool = False
    """Whether it has weights of 8 bits or fewer."""
    weight_bytes: int = 0
    """In float32."""

    @property
    def rounded_weights(self) -> str | None:
        """How they are stored, if that has lost something already."""
        return "quantised" if self.is_quantized else "16-bit" if self.has_narrow_weights else None

    def joined(self, other: "Contents") -> "Contents":
        return Contents._make([self.formats | other.formats, *map(max, self[1:], other[1:])])


def contents_of(stepper: Stepper) -> Contents:
    graphs = [graph for graph, _ in stepper.graphs]
    weights = {weight for graph in graphs for weight in _weights(graph)}
    formats = frozenset(fmt for graph in graphs for fmt in narrow_formats(graph))
    fewest, count = min(map(_bits, weights), default=32), sum(weight.size for weight in weights)
    return Contents(formats, fewest < 32, fewest <= 8, 4 * count)


def _weights(graph: Graph) -> Iterator[Node]:
    """The large constants that are multiplied or become floats, directly or after a lookup."""
    behind: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "const" and node.size > _SETTING and kind(node.dtype) != "b":
            behind[node] = [node]
        elif node.op == "result":
            behind[node] = behind.get(node.inputs[0], [])
        elif node.op in CONTROL:
            yield from (x for inner in subgraphs(node) for x in _weights(inner))
        elif node.op == "call":
            composite = node["composite"]
            data = (x for at, x in enumerate(node.inputs) if at not in composite.indices)
            found = [weight for x in data for weight in behind.get(x, ())]
            if only_moves(composite):
                behind[node] = found
            elif product_work(composite) or kind(composite.body.outputs[0].dtype) == "f":
                yield from (x for x in found if isinstance(x.dtype, Format) or _bits(x) <= 8)


def _bits(weight: Node) -> int:
    return weight.dtype.bits if isinstance(weight.dtype, Format) else 8 * weight.dtype.itemsize
