"""Decide which source operations `narrow` rounds.

The decision reads only an outline of the program: who reads whom, and as what. It knows no shapes,
so it is made once for a model, and the compiler and every report agree on it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.ir import Graph, Node, Outline, Source, Step, subgraphs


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


def assign(outline: Outline, narrowing: Narrowing) -> Assignment:
    kept = _matching(narrowing.keep, [step.source for step in outline.steps if step.source])
    constants, data_steps = _constant_steps(outline), _data_steps(outline)
    narrowed = data_steps - kept - narrowing.kept_ids - constants
    return Assignment(dict.fromkeys(narrowed, narrowing.fmt), frozenset(constants))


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


def _constant_steps(outline: Outline) -> set[int]:
    varying, constants = set(outline.inputs), set()
    for step in outline.steps:
        if not varying.isdisjoint((*step.data, *step.positions)):
            varying.update(step.results)
        elif step.source:
            constants.add(step.source.id)
    return constants


def _data_steps(outline: Outline) -> set[int]:
    """The operations whose results feed anything but shapes, indices and sizes."""
    read = {value for step in outline.steps for value in (*step.data, *step.positions)}
    as_data, steps = set(outline.outputs), set()
    for step in reversed(outline.steps):
        if read.isdisjoint(step.results) or not as_data.isdisjoint(step.results):
            as_data.update(step.data)
            steps |= {step.source.id} if step.source else set()
    return steps


def outline_of(graph: Graph) -> Outline:
    """The outline of a traced function. A call's results are known by the call itself."""

    def names(nodes: Sequence[Node]) -> tuple[Hashable, ...]:
        return tuple(node.inputs[0] if node.op == "result" else node for node in nodes)

    steps: list[Step] = []
    inputs, outputs = list(names(graph.inputs)), list(names(graph.outputs))
    for node in graph.nodes:
        if node.op == "call":
            at = node["composite"].indices
            data = [x for index, x in enumerate(node.inputs) if index not in at]
            indices = [x for index, x in enumerate(node.inputs) if index in at]
            steps.append(Step(node.source, names(data), names(indices), (node,)))
        elif node.op not in ("input", "const", "result"):
            for inner in map(outline_of, subgraphs(node)):
                steps += inner.steps
                inputs += [*inner.inputs, node]
                outputs += inner.outputs
            steps.append(Step(None, names(node.inputs), (), (node,)))
    return Outline(steps, inputs, outputs)
