"""Cut a model into segments, wherever a shape or a branch depends on the values of the inputs.

A graph has static shapes, so the import stops at such a node. The graph so far gives the values
that the node needs and all that later nodes will read. Once it has run, the import goes on, with
constants for the former and new inputs for the latter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import UINT64, Format
from narrowcast.frontends.onnx.read.binding import Binder, Needed, substituted, tensor, tensors_in
from narrowcast.frontends.onnx.read.nodes import (
    SEED,
    KnownTensor,
    Name,
    SourceBody,
    SourceNode,
    SourceValue,
    needed,
)
from narrowcast.ir import Graph, Node, Source, TensorType, ancestors, current_mode, placeholder
from narrowcast.ir.sizes import scoped_cache

SEGMENTS_KEPT = 256
"""For each model, whatever formats it is narrowed to. The least recently used goes first."""


@dataclass(frozen=True, eq=False)
class Split:
    """An import that was interrupted."""

    reader: Source
    asked: tuple[Node, ...]
    """The values that `reader` needs."""
    carried: tuple[Node, ...]
    """The values that become the next segment's inputs."""
    values: Mapping[Name, SourceValue]
    pending: Sequence[SourceNode]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Segment:
    graph: Graph
    split: Split | None = None
    """How to go on, unless this is the last. What it takes are inputs or outputs of `graph`."""
    draws: bool = False
    """Whether `graph` has one more input, its last, for the seed of the call."""


Held = TypeVar("Held")
"""What the caller runs segments on: arrays, tracers, or something of its own."""

Answer = Callable[[Split, list[Held]], Iterable[KnownTensor]]
"""Tells the importer the values that a split has asked for."""


class Segments:
    """The segments of one model that have been imported so far."""

    def __init__(self, body: SourceBody) -> None:
        self._first: Callable[..., Segment] = scoped_cache(SEGMENTS_KEPT)(
            lambda mode, *key: _start(body, *key)
        )
        self._following: Callable[..., Segment] = scoped_cache(SEGMENTS_KEPT)(
            lambda mode, *key: _resume(*key)
        )

    def first(
        self, inputs: Mapping[str, TensorType | KnownTensor], outputs: tuple[str, ...]
    ) -> Segment:
        """The graph has an input for each of `inputs`, in that order, even if it is known."""
        return self._first(current_mode(), tuple(inputs.items()), outputs)

    def following(
        self, segment: Segment, values: Sequence[Held], answer: Answer[Held]
    ) -> tuple[Segment, list[Held]]:
        """The next segment and its arguments, less any seed.

        `values` are this one's arguments, and then its results.
        """
        split, graph = segment.split, segment.graph
        assert split
        held = dict(zip((*graph.inputs, *graph.outputs), values, strict=True))
        answers = tuple(answer(split, [held[node] for node in split.asked]))
        arguments = [held[node] for node in split.carried]
        return self._following(current_mode(), split, answers), arguments


def _start(
    body: SourceBody,
    given: Sequence[tuple[str, TensorType | KnownTensor]],
    outputs: tuple[str, ...],
) -> Segment:
    inputs = {name: placeholder(x.dtype, x.shape) for name, x in given}
    values = dict(body.constants)
    values.update(
        (name, x.as_constant() if isinstance(x, KnownTensor) else inputs[name]) for name, x in given
    )
    nodes = needed(body.nodes, outputs)
    defined = {*values, *(name for node in nodes for name in node.outputs if name)}
    if unknown := [name for name in outputs if name not in defined]:
        raise ArgumentError(
            f"expected names of values, such as {list(body.outputs)}; got {unknown}"
        )
    return _segment(Binder(values, nodes), tuple(inputs.values()), outputs)


def _resume(split: Split, answers: Sequence[KnownTensor]) -> Segment:
    inputs = {node: placeholder(*node.type) for node in split.carried}
    new = inputs | {node: x.as_constant() for node, x in zip(split.asked, answers, strict=True)}
    for node in ancestors(tensors_in(split.values.values()), stop=new.__contains__):
        if node not in new:
            new[node] = node.with_inputs([new[operand] for operand in node.inputs])
    binder = Binder(substituted(split.values, new), split.pending)
    return _segment(binder, tuple(inputs.values()), split.outputs)


def _segment(binder: Binder, inputs: tuple[Node, ...], outputs: tuple[str, ...]) -> Segment:
    seed = binder.values[SEED] = placeholder(UINT64, ())
    split = None
    try:
        binder.run()
    except Needed as interruption:
        values, asked = binder.live_values(outputs), interruption.nodes
        values.pop(SEED, None)  # The next segment has its own, if it draws.
        carried = _carried(tensors_in(values.values()), set(asked))
        split = Split(interruption.reader, asked, carried, values, binder.pending[::-1], outputs)
        results = (*asked, *carried)
    else:
        if others := [name for name in outputs if not isinstance(binder.values[name], Node)]:
            raise UnsupportedError(f"expected output {others[0]!r} to be a tensor; got a sequence")
        results = tuple(map(tensor, binder.read(outputs)))
    draws = seed in ancestors(results)
    computed = tuple(node for node in results if not (split and node.op == "input"))
    return Segment(Graph((*inputs, seed) if draws else inputs, computed), split, draws)


def _carried(live: Sequence[Node], asked: set[Node]) -> tuple[Node, ...]:
    """The values to hand on, so that the next segment has all those that are `live`.

    What follows from constants and answers is built again instead. Weights then stay in the weight
    store, shapes stay known, and `narrow` still sees which floats to clamp as constants.
    """
    rebuilt = set(asked)
    for node in ancestors(live, stop=asked.__contains__):
        if node.op != "input" and rebuilt.issuperset(_sources_of_elements(node)):
            rebuilt.add(node)
    reached = ancestors(live, stop=lambda node: node in asked or node not in rebuilt)
    return tuple(node for node in reached if node not in rebuilt)


def _sources_of_elements(node: Node) -> Sequence[Node]:
    """A node's operands, less the indices with which it picks floats."""
    if node.op != "call" or (composite := node["composite"]).role != "move":
        return node.inputs
    gives_floats = all(isinstance(output.dtype, Format) for output in composite.body.outputs)
    indices = composite.indices if gives_floats else ()
    return [x for at, x in enumerate(node.inputs) if at not in indices]
