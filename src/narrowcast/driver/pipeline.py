"""The pipeline, from a traced or imported graph to something that runs, on any back end."""

from collections.abc import Callable, Collection, Sequence, Set
from typing import NamedTuple

from narrowcast.backends.protocol import General, Runnable
from narrowcast.backends.registry import backend_of
from narrowcast.backends.weights import WeightStore
from narrowcast.ir import Graph, verify
from narrowcast.schedule.access import Strides, row_major
from narrowcast.schedule.revising import Revision, revising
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


class Reuse(NamedTuple):
    """How `revising`, and then `appending`, rewrote a program to build on its inputs' memory."""

    revisions: Sequence[Revision] = ()
    growths: Sequence[Growth] = ()
    copied: Set[int] = frozenset()
    """The inputs that could have grown in place too, had they been fed back."""


def compile_reusing(
    graph: Graph, strides: Sequence[Strides], device: str, weights: WeightStore
) -> tuple[Runnable, Reuse]:
    """`compile_graph`, for a back end that takes sizes, and so can make an output in place."""
    backend = backend_of(device)
    revised, revisions = revising(prepare(graph, backend.passes), strides)
    return backend.compile(revised, strides, device, weights), Reuse(revisions)


def compile_general(
    graph: Graph,
    strides: Sequence[Strides],
    device: str,
    weights: WeightStore,
    fed_back: Collection[int] | None,
) -> tuple[General, Reuse] | None:
    """The same for every size that passes the guards of the open scope, if its bits allow that.

    `fed_back` are the inputs that are likely to be earlier results. With None, nothing is reused.
    """
    backend = backend_of(device)
    prepared = prepare(graph, backend.passes)
    if loosens_by_size(prepared):
        return None
    if fed_back is None:
        return backend.compile_general(prepared, strides, weights), Reuse()
    revised, revisions = revising(prepared, strides)
    appended, growths = appending(revised, fed_back)
    rooms = [
        row_major(roomy(graph.outputs[growth.output].shape, growth.axis))
        for growth in growths
        for _ in growth.rooms
    ]
    program = backend.compile_general(appended, [*strides, *rooms], weights)
    return program, Reuse(revisions, growths, growing_inputs(revised).difference(fed_back))
