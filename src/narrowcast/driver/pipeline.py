"""The pipeline, from a traced or imported graph to something that runs, on any back end."""

from collections.abc import Sequence

from narrowcast.backends.protocol import General, Runnable
from narrowcast.backends.registry import backend_of
from narrowcast.backends.weights import WeightStore
from narrowcast.ir import Graph, verify
from narrowcast.ir.sizes import fix_all
from narrowcast.schedule.access import Strides
from narrowcast.transforms.inline import inline
from narrowcast.transforms.loosen import loosen, loosens_by_size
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


def compile_general(
    graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore
) -> General:
    """The same for every size that passes the guards of the open scope."""
    prepared = prepare(graph)
    if loosens_by_size(prepared):
        fix_all()
    return backend_of(device).compile_general(prepared, strides, weights)
