"""Decide which source operations `narrow` rounds.

The decision reads only an outline of the program: who reads whom, and as what. It knows no shapes,
so it is made once for a model, and the compiler and every report agree on it.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import BOOL, FLOAT32, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.ir import Block, Graph, Node, Outline, Source, Step, subgraphs


@dataclass(frozen=True)
class Narrowing:
    """What the user asked `narrow` for."""

    fmt: Format
    keep: tuple[str, ...] = ()
    accumulate: Format | None = None
    saturate: bool = False
    operands: Format | BlockFormat | None = None
    kept_ids: frozenset[int] = frozenset()
    """Further source operations that stay wide."""
    widens: bool = False
    """Whether it instead makes a program that is already narrow wide."""

    @property
    def formats(self) -> list[Format]:
        """Every format that it rounds to. The integers of a block count as 6 mantissa bits."""
        operands = (
            self.operands.element if isinstance(self.operands, BlockFormat) else self.operands
        )
        if isinstance(operands, np.dtype):
            operands = Format(1, 6, specials="finite")
        return [fmt for fmt in (self.fmt, self.accumulate, operands) if fmt]


WIDENING = Narrowing(FLOAT32, widens=True)


class Assignment(NamedTuple):
    formats: dict[int, Format]
    """The format of each source operation that is narrowed, by its id."""
    constants: frozenset[int]
    """The source operations that depend on no input, and are folded wide."""
    kept: frozenset[int] = frozenset()
    """Those that were asked to be wide, even if the program has them narrow."""


def assign(outline: Outline, narrowing: Narrowing) -> Assignment:
    sources = [step.source for step in outline.steps if step.source]
    kept = _matching(narrowing.keep, sources) | narrowing.kept_ids
    varying = outline.writers(outline.after(outline.inputs, lambda x: (*x.data, *x.positions)))
    narrowed = (_data_steps(outline) | _choosing_steps(outline)) & varying
    return Assignment(
        dict.fromkeys(narrowed - kept, narrowing.fmt),
        frozenset(source.id for source in sources if source.id not in varying),
        frozenset(kept),
    )


def _matching(patterns: Sequence[str], sources: list[Source]) -> set[int]:
    matched = set()
    for pattern in patterns:
        found = {
            source.id
            for source in sources
            for named in (source, *source.callers)
            if pattern.lower() == named.op.lower()
            or pattern == named.name
            or fnmatchcase(named.name, pattern)
        }
        if not found:
            types = ", ".join(sorted({source.op for source in sources}))
            example = f", or a glob over names such as {sources[-1].name!r}" if sources else ""
            raise ArgumentError(
                f"keep={pattern!r} matches nothing; expected an operator type ({types}){example}"
            )
        matched |= found
    return matched


def _data_steps(outline: Outline) -> set[int]:
    """The operations whose results feed anything but shapes, indices and sizes."""
    read = {value for step in outline.steps for value in (*step.data, *step.positions)}
    unread = (x for step in outline.steps if read.isdisjoint(step.results) for x in step.results)
    return outline.writers(outline.before([*outline.outputs, *unread], lambda step: step.data))


def _choosing_steps(outline: Outline) -> set[int]:
    """The arithmetic that works out an index from the inputs' values, and not from their shapes.

    A cast is none, so an index that comes as a float stays exact.
    """
    indices = (value for step in outline.steps for value in step.indices)
    valued = outline.after(outline.inputs, lambda x: (*x.data, *x.indices, *x.sizes))
    casts = {value for step in outline.steps if step.is_cast for value in step.results}
    return outline.writers(outline.before(indices, lambda step: step.data) & valued - casts)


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
