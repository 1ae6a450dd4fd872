"""Stages: the loop nests that fusion produces, and the steps of control flow around them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from narrowcast.formats import DType
from narrowcast.ir import Node, Shape, Source
from narrowcast.ir.contraction import matrix_sizes, rule_of
from narrowcast.schedule.access import Access, Buffer
from narrowcast.schedule.plans import ProductPlan
from narrowcast.schedule.terms import Term


@dataclass(frozen=True, eq=False)
class MapStage:
    """Evaluates `term`, which is a store, at every index of `shape`."""

    shape: Shape
    term: Term
    check: Node | None = None
    """The `check_index` node whose error this stage may report."""
    overwrites: bool = False
    """Whether it replaces data that earlier stages read, so that none may move past it."""
    order: Literal["any", "rows", "serial"] = "any"
    """Whether each row, or the whole stage, must be evaluated in order."""

    @property
    def destination(self) -> Access:
        assert self.term.access is not None
        return self.term.access

    @property
    def items(self) -> int:
        return math.prod(self.shape[:-1] if self.order == "rows" else self.shape)

    def accesses(self) -> list[Access]:
        return self.term.accesses()


@dataclass(frozen=True, eq=False)
class ReduceStage:
    """Combines `term` along the last axis of `shape`, as one block of the written order."""

    shape: Shape
    term: Term
    combine: str
    accumulator: DType
    destination: Access
    source: Source | None

    @property
    def items(self) -> int:
        return math.prod(self.shape[:-1])

    def accesses(self) -> list[Access]:
        return [*self.term.accesses(), self.destination]


@dataclass(frozen=True, eq=False)
class DotStage:
    """Computes `dot` from its operands, then evaluates `term`, a store, at each element."""

    dot: Node
    a: Access
    b: Access
    term: Term
    """With a vendor's engine, it only stores the product, in row-major order."""
    plan: ProductPlan
    emitter: Any = None
    """What its method gave the back end to carry it out with."""
    parameters: tuple[Access, ...] = ()
    """The further operands of a product of codes, or the totals that a matrix unit starts from."""
    row_axes: Shape = ()
    """If set, `term` has these axes in place of the rows of the one matrix."""
    roundings: tuple[DType | None, DType | None] = (None, None)
    """What `a` and `b` are rounded to as they are read."""

    @property
    def tail_shape(self) -> Shape:
        return (*self.row_axes, self.shape[-1]) if self.row_axes else self.shape

    @property
    def shape(self) -> Shape:
        return self.dot.shape

    @property
    def items(self) -> int:
        """The rows of all its matrices."""
        return math.prod(self.shape[:-1])

    @property
    def depth(self) -> int:
        return matrix_sizes(self.dot).depth

    @property
    def accumulator(self) -> DType:
        return self.dot.dtype

    @property
    def initial_type(self) -> DType | None:
        """The stored type of the totals that a matrix unit starts from, if it has any."""
        buffer = self.parameters[0].buffer if self.parameters and rule_of(self.dot) else None
        return buffer.dtype if buffer else None

    @property
    def source(self) -> Source | None:
        return self.dot.source

    @property
    def destination(self) -> Access:
        assert self.term.access is not None
        return self.term.access

    def accesses(self) -> list[Access]:
        return [self.a, self.b, *self.term.accesses(), *self.parameters]


@dataclass(frozen=True, eq=False)
class SortStage:
    """Gives the positions that sort each row of `keys`. Only the first `count` are ever read."""

    shape: Shape
    keys: Term
    count: int
    destination: Access
    source: Source | None

    @property
    def items(self) -> int:
        return math.prod(self.shape[:-1])

    def accesses(self) -> list[Access]:
        return [*self.keys.accesses(), self.destination]


@dataclass(frozen=True, eq=False)
class ScalarLoopStage:
    """A whole loop whose body works on single elements. Its last stage writes the loop's flag."""

    body: list[MapStage]
    shape: Shape = ()
    items: int = 1

    @property
    def destination(self) -> Access:
        return self.body[-1].destination

    @property
    def sources(self) -> tuple[Source, ...]:
        terms = (term for stage in self.body for term in stage.term.ordered())
        return tuple(sorted({term.source for term in terms if term.source}))

    @property
    def checks(self) -> tuple[Node, ...]:
        return tuple(stage.check for stage in self.body if stage.check)

    def accesses(self) -> list[Access]:
        return [access for stage in self.body for access in stage.accesses()]


Stage = MapStage | ReduceStage | DotStage | SortStage | ScalarLoopStage
Leaf = TypeVar("Leaf")
Tree = TypeVar("Tree")


@dataclass(frozen=True, eq=False)
class LoopStep(Generic[Leaf]):
    """Repeats `body` while the bool in `flag` is true."""

    flag: Buffer
    body: Sequence[Leaf | LoopStep[Leaf] | BranchStep[Leaf]]

    @property
    def inner(self) -> Sequence[Any]:
        return self.body


@dataclass(frozen=True, eq=False)
class BranchStep(Generic[Leaf]):
    flag: Buffer
    if_true: Sequence[Leaf | LoopStep[Leaf] | BranchStep[Leaf]]
    if_false: Sequence[Leaf | LoopStep[Leaf] | BranchStep[Leaf]]

    @property
    def inner(self) -> Sequence[Any]:
        return [*self.if_true, *self.if_false]


def walk(steps: Sequence[Tree]) -> Iterator[Tree]:
    """Every step of a tree, each before the steps inside it."""
    for step in steps:
        yield step
        if isinstance(step, LoopStep | BranchStep):
            yield from walk(step.inner)


StageStep = Stage | LoopStep[Stage] | BranchStep[Stage]
