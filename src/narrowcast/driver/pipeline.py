"""The pipeline, from a traced or imported graph to something that runs, on any back end."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from narrowcast.backends.protocol import General, Runnable
from narrowcast.backends.registry import backend_of
from narrowcast.backends.weights import WeightStore
from narrowcast.ir import Graph, verify
from narrowcast.ir.sizes import fix_all
from narrowcast.schedule.access import Strides, row_major
from narrowcast.transforms.appending import Growth, appending, growing_inputs, roomy
from narrowcast.transforms.inline import inline
from narrowcast.transforms.loosen import loosen, loosens_by_size
from narrowcast.transforms.simplify import simplify

PASSES = [loosen, inline, simplify]


def prepare(graph: Graph, further: Sequence[Callable[[Graph], Graph]] = ()) -> Graph:
    for run_pass in (*PASSES, *further):
        graph = run_pass(graph)
    verify(graph)
    return graph


def compile_graph(
    graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore
) -> Runnable:
    """A function from arguments with these strides to results, all in stored form."""
    backend = backend_of(device)
    prepared = inline(graph) if backend.is_oracle else prepare(graph, backend.passes)
    return backend.compile(prepared, strides, device, weights)


class Generalized(NamedTuple):
    program: General
    growths: list[Growth]
    """If there are any, the program has the arguments and results that `appending` describes."""
    copied: set[int]
    """The inputs that could have grown in place too, had they been fed back."""


def compile_general(
    graph: Graph,
    strides: Sequence[Strides],
    device: str,
    weights: WeightStore,
    fed_back: Collection[int],
) -> Generalized:
    """The same for every size that passes the guards of the open scope.

    `fed_back` are the inputs that are likely to be earlier results.
    """
    backend = backend_of(device)
    prepared = prepare(graph, backend.passes)
    if loosens_by_size(prepared):
        fix_all()
    appended, growths = appending(prepared, fed_back)
    rooms = [
        row_major(roomy(graph.outputs[growth.output].shape, growth.axis))
        for growth in growths
        for _ in growth.rooms
    ]
    program = backend.compile_general(appended, [*strides, *rooms], weights)
    return Generalized(program, growths, growing_inputs(prepared).difference(fed_back))
