"""A term as a kernel's instructions, and its accesses as the kernel's operands, on any device.

A body holds no size, stride or address, so equal bodies share their machine code. The two kernels
that are the same on every device are here too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from narrowcast.formats import DType
from narrowcast.ir import Shape, Source
from narrowcast.schedule.access import Access, coalesce
from narrowcast.schedule.placement import KERNEL_LIMIT
from narrowcast.schedule.stages import MapStage, ScalarLoopStage, StageStep
from narrowcast.schedule.terms import Term

Advance = Literal["same", "next", "second", "strided"]
"""Which element of an operand the next lane of a vector takes."""
ADVANCES: Mapping[int, Advance] = {0: "same", 1: "next"}


class Instruction(NamedTuple):
    op: str
    dtype: DType
    operands: tuple[int, ...]
    """Positions of earlier instructions."""
    attributes: tuple[tuple[str, Any], ...]
    step: Advance | None
    """Set if it uses the kernel's next operand."""


KernelBody = tuple[Instruction, ...]


@dataclass(frozen=True)
class RunningKernel:
    """An item is a row, which the body totals from left to right. Vectors run across rows."""

    rank: int
    body: KernelBody
    scalar: bool


@dataclass(frozen=True)
class LoopKernel:
    """Repeats its bodies, on one element each, until the last stores false or time is up."""

    bodies: tuple[KernelBody, ...]
    registers: tuple[int | None, ...]
    """For each operand, which of the loop's variables it is, if it is one."""
    rank = 0


def count_gathers(operands: list[Access], axis: int) -> int:
    """How many of these operands a vector along `axis` would have to gather."""
    return sum(abs(operand.strides[axis]) > 1 for operand in operands if operand.buffer)


def simplify_axes(
    shape: Shape, accesses: list[Access], kept_last: int
) -> tuple[Shape, list[Access]]:
    """Coalesce all but the last `kept_last` axes."""
    split = len(shape) - kept_last
    sizes, strides = coalesce(shape[:split], [access.strides[:split] for access in accesses])
    return (*sizes, *shape[split:]), [
        access._replace(strides=(*leading, *access.strides[split:]))
        for access, leading in zip(accesses, strides, strict=True)
    ]


def body_of(
    root: Term, operands: list[Access], axis: int, steps: Mapping[int, Advance] = ADVANCES
) -> KernelBody:
    """`root` as instructions. `operands` are its accesses in order, and `axis` the vector axis."""
    remaining = iter(operands)
    positions = {term: position for position, term in enumerate(root.ordered())}
    return tuple(
        Instruction(
            term.op,
            term.dtype,
            tuple(positions[operand] for operand in term.operands),
            term.attributes,
            steps.get(next(remaining).strides[axis], "strided") if term.access else None,
        )
        for term in positions
    )


def sources_of(root: Term, first: Source | None = None) -> tuple[Source, ...]:
    sources = {first, *(term.source for term in root.ordered())}
    return tuple(sorted(source for source in sources if source))


def as_scalar_loop(body: Sequence[StageStep]) -> ScalarLoopStage | None:
    """A loop as one stage, if its steps are few and each computes one element.

    A launch for each of them would cost far more than they do.
    """
    stages = [x for x in body if isinstance(x, MapStage) and (x.items, x.order) == (1, "any")]
    size = sum(len(stage.term.ordered()) for stage in stages)
    return (
        ScalarLoopStage(stages) if len(stages) == len(body) and size <= 4 * KERNEL_LIMIT else None
    )


def loop_kernel(loop: ScalarLoopStage) -> tuple[LoopKernel, list[Access]]:
    """The kernel, and its operands."""
    bodies = tuple(
        body_of(stage.term, simplify_axes(stage.shape, stage.accesses(), kept_last=0)[1], axis=-1)
        for stage in loop.body
    )
    operands = [access._replace(strides=()) for access in loop.accesses()]
    written = dict.fromkeys(stage.destination.buffer for stage in loop.body)
    variables = {x: number for number, x in enumerate(written) if x and x.size == 1}
    registers = tuple(variables.get(x.buffer) if x.buffer else None for x in operands)
    return LoopKernel(bodies, registers), operands
