"""A program reduced to who reads whom: all that is known of it before shapes are bound."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from narrowcast.formats import BOOL
from narrowcast.ir.graph import Graph, Node, Source, Trait
from narrowcast.ir.primitives import subgraphs

Values = tuple[Hashable, ...]


class Step(NamedTuple):
    source: Source | None
    """None if it only hands values on, into or out of a branch or a loop."""
    results: Values
    data: Values
    """The values that it computes with or moves."""
    indices: Values = ()
    """The values that say which elements it takes."""
    sizes: Values = ()
    """The values that it reads as sizes, axes or settings."""
    measured: Values = ()
    """The values of which it reads only the shape or the type."""
    is_cast: bool = False

    def has(self, traits: Trait) -> bool:
        """Whether its operation has any of these."""
        return self.source is not None and bool(self.source.traits & traits)

    @property
    def positions(self) -> Values:
        """All that it reads otherwise than as data."""
        return (*self.indices, *self.sizes, *self.measured)


class Block(NamedTuple):
    """A branch, or the body of a loop."""

    owner: Source | None
    is_loop: bool
    ids: frozenset[int]
    """The source operations in it, those of the blocks inside it included."""


class Outline(NamedTuple):
    steps: Sequence[Step]
    """In order of evaluation."""
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    blocks: Sequence[Block] = ()
    """Each comes before those inside it."""

    @property
    def sources(self) -> dict[int, Source]:
        return {step.source.id: step.source for step in self.steps if step.source}

    @property
    def casts(self) -> set[int]:
        return {step.source.id for step in self.steps if step.source and step.is_cast}

    def after(self, values: Iterable[Hashable], through: Callable[[Step], Values]) -> set[Hashable]:
        """`values`, and all that follows from them. `through` says which reads of a step count."""
        reached = set(values)
        for step in self.steps:
            if not reached.isdisjoint(through(step)):
                reached.update(step.results)
        return reached

    def before(
        self, values: Iterable[Hashable], through: Callable[[Step], Values]
    ) -> set[Hashable]:
        """`values`, and all that they follow from."""
        reached = set(values)
        for step in reversed(self.steps):
            if not reached.isdisjoint(step.results):
                reached.update(through(step))
        return reached

    def writers(self, values: set[Hashable]) -> set[int]:
        """The source operations that give any of these values."""
        return {x.source.id for x in self.steps if x.source and not values.isdisjoint(x.results)}


def outline_of(graph: Graph) -> Outline:
    """The outline of a traced function. A call's results are known by the call itself."""

    def names(nodes: Iterable[Node]) -> tuple[Hashable, ...]:
        return tuple(node.inputs[0] if node.op == "result" else node for node in nodes)

    steps: list[Step] = []
    blocks: list[Block] = []
    inputs, outputs = list(names(graph.inputs)), list(names(graph.outputs))
    for node in graph.nodes:
        if node.op == "call":
            # A mask chooses as the condition of `where` does, which is data.
            at = {x for x in node["composite"].indices if node.inputs[x].dtype != BOOL}
            data = names(x for index, x in enumerate(node.inputs) if index not in at)
            indices, is_cast = names(node.inputs[x] for x in at), node["composite"].role == "cast"
            steps.append(Step(node.source, (node,), data, indices, is_cast=is_cast))
        elif node.op in ("cond", "loop"):
            ends: list[Hashable] = []
            for inner in map(outline_of, subgraphs(node)):
                entering = zip(
                    names(node.inputs[1:]), inner.inputs[node.op == "loop" :], strict=False
                )
                steps += [*(Step(None, (new,), (old,)) for old, new in entering), *inner.steps]
                ids = frozenset(step.source.id for step in inner.steps if step.source)
                blocks += [Block(node.source, node.op == "loop", ids), *inner.blocks]
                inputs += [*inner.inputs, node]
                ends += inner.outputs
            outputs += [*ends, *names(node.inputs)]
            steps.append(Step(None, (node,), tuple(ends)))
        elif node.op not in ("input", "const", "result"):
            steps.append(Step(None, (node,), names(node.inputs)))
    return Outline(steps, inputs, outputs, blocks)
