"""Fit the operands of stages to what a GPU kernel can be given: few pointers, all aligned."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from narrowcast.schedule.access import Access, Buffer, whole
from narrowcast.schedule.stages import (
    BranchStep,
    DotStage,
    LoopStep,
    MapStage,
    ReduceStage,
    StageStep,
)
from narrowcast.schedule.terms import Term

MOST_ACCESSES = 20
"""A term with more is stored. It has three operands at most, so it stays within `MOST_POINTERS`."""


def fit_operands(steps: Sequence[StageStep], starts: Sequence[int]) -> list[StageStep]:
    """`starts` gives how many elements each input begins after its pointer."""

    def moved(access: Access) -> Access:
        if access.buffer and access.buffer.kind == "input":
            return access._replace(offset=access.offset + starts[access.buffer.position])
        return access

    fitted: list[StageStep] = []
    for step in steps:
        match step:
            case LoopStep(flag, body):
                fitted.append(LoopStep(flag, fit_operands(body, starts)))
            case BranchStep(flag, yes, no):
                fitted.append(BranchStep(flag, fit_operands(yes, starts), fit_operands(no, starts)))
            case MapStage() | ReduceStage():
                fitted += _split(replace(step, term=step.term.through(moved)))
            case DotStage():
                a, b, *parameters = map(moved, (step.a, step.b, *step.parameters))
                fitted.append(replace(step, a=a, b=b, parameters=tuple(parameters)))
            case _:
                fitted.append(step)
    return fitted


def _split(stage: MapStage | ReduceStage) -> Iterator[StageStep]:
    """Store the parts of a term that read too much, and read them back. The term is changed."""
    reads: dict[Term, set[Term]] = {}
    for term in stage.term.ordered():
        reads[term] = {term} if term.access else set()
        reads[term].update(*(reads[operand] for operand in term.operands))
        if len(reads[term]) <= MOST_ACCESSES or term.op in ("running", "check_index"):
            continue
        if any(x.access and x.access.buffer is stage.destination.buffer for x in reads[term]):
            continue  # It is the store, or what a scatter reads between its stores.
        place = whole(Buffer(term.dtype, math.prod(stage.shape)), stage.shape)
        yield MapStage(stage.shape, Term("store", term.dtype, (term.through(_same),), access=place))
        term.op, term.operands, term.attributes, term.access = "load", (), (), place
        reads[term] = {term}
    yield stage


def _same(access: Access) -> Access:
    return access
