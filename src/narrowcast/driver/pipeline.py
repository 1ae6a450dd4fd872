"""The pipeline, from a traced or imported graph to something that runs, on any back end."""

from collections.abc import Sequence

from narrowcast.backends.protocol import Runnable
from narrowcast.backends.registry import backend_of
from narrowcast.backends.weights import WeightStore
from narrowcast.ir import Graph, verify
from narrowcast.schedule.access import Strides
from narrowcast.transforms.inline import inline
from narrowcast.transforms.loosen import loosen
from narrowcast.transforms.simplify import simplify

PASSES = [loosen, inline, simplify]


def prepare(graph: Graph) -> Graph:
    for run_pass in PASSES:
        graph = run_pass(graph)
    verify(graph)
    return graph


def compile_graph(
    graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore
) -> Runnable:
    """A function from arguments with these strides to results, all in stored form."""
    backend = backend_of(device)
    prepared = inline(graph) if backend.is_oracle else prepare(graph)
    return backend.compile(prepared, strides, device, weights)
