"""Split a stage into a kernel, which is compiled, and the numbers that it is called with."""

import math
from dataclasses import dataclass

from narrowcast.formats import DType, Format, promote, storage, wide
from narrowcast.ir import Node, Shape, Source, order
from narrowcast.schedule import kernels
from narrowcast.schedule.access import Access, Buffer, Panels, coalesce
from narrowcast.schedule.kernels import (
    Body,
    DotKernel,
    Instruction,
    Kernel,
    Layout,
    MapKernel,
    ReduceKernel,
    Step,
)
from narrowcast.schedule.stages import DotStage, MapStage, ReduceStage, Stage
from narrowcast.schedule.terms import Term
from narrowcast.targets import Target


@dataclass(frozen=True, eq=False)
class Call:
    kernel: Kernel
    items: int
    numbers: tuple[int, ...]
    """The size of each axis, then the kernel's own numbers."""
    operands: list[Access]
    operations: int
    """Roughly how many operations on single elements it performs."""
    sources: tuple[Source, ...]
    check: Node | None = None


def lower_stage(stage: Stage, target: Target, threads: int) -> Call:
    if isinstance(stage, MapStage):
        return _lower_map(stage)
    if isinstance(stage, ReduceStage):
        return _lower_reduce(stage)
    return _lower_dot(stage, target, threads)


def _lower_map(stage: MapStage) -> Call:
    shape, operands = _simplify_axes(stage.shape, stage.accesses(), kept_last=0)
    kernel = MapKernel(len(shape), _body(stage.term, operands, axis=-1))
    operations = stage.items * len(kernel.body)
    return Call(kernel, stage.items, shape, operands, operations, _sources(stage.term), stage.check)


def _lower_reduce(stage: ReduceStage) -> Call:
    shape, operands = _simplify_axes(stage.shape, stage.accesses(), kept_last=1)

    def gathers(axis: int) -> int:
        return sum(abs(x.strides[axis]) > 1 for x in operands[:-1] if x.buffer)

    across = order.is_sequential(stage.accumulator) or (shape[-2] > 1 and gathers(-2) < gathers(-1))
    body = _body(stage.term, operands, axis=-2 if across else -1)
    kernel = ReduceKernel(len(shape), body, stage.combine, stage.accumulator, across)
    operations = math.prod(shape) * (len(body) + 1)
    return Call(
        kernel, stage.items, shape, operands, operations, _sources(stage.term, stage.source)
    )


def _lower_dot(stage: DotStage, target: Target, threads: int) -> Call:
    shape, (a, b, *tail) = _simplify_axes(stage.shape, stage.accesses(), kept_last=2)
    *batch, rows, columns = shape
    if columns == 1 and rows > 1:  # The transposed product has the same terms, along its rows.
        swap = [*range(len(batch)), -1, -2]
        b, a, *tail = (access.transposed(swap) for access in (a, b, *tail))
        rows, columns = columns, rows

    assert a.buffer is not None and b.buffer is not None
    work: DType = stage.accumulator
    if isinstance(work, Format):
        work = promote(*(wide(dtype) for dtype in (a.buffer.dtype, b.buffer.dtype, work)))
    width = 2 * target.vector_bytes // max(storage(work).itemsize, 4)
    panel_stride = width * b.strides[-1]
    b_type = b.buffer.dtype
    if b.buffer.kind == "weight" and rows > 1 and not any(b.strides[:-2]):
        b, panel_stride = _packed(b, stage.depth, columns, width), stage.depth * width

    kernel = DotKernel(
        rank=len(shape),
        body=_body(stage.term, tail, axis=-1),
        a=(a.buffer.dtype, _layout(a.strides[-1], a.strides[-2])),
        b=(b_type, _layout(b.strides[-1], b.strides[-2])),
        accumulator=stage.accumulator,
        work=work,
        width=width,
        single_row=rows == 1,
    )
    parts = -(-threads // math.prod(batch))
    block = _block(kernel, rows, columns, target.tile_rows, parts)
    tasks = math.prod(batch) * -(-rows // block[0]) * -(-columns // block[1])
    numbers = (*batch, rows, columns, stage.depth, *block, panel_stride)
    operations = math.prod(shape) * (stage.depth + len(kernel.body))
    return Call(
        kernel, tasks, numbers, [a, b, *tail], operations, _sources(stage.term, stage.source)
    )


def _block(kernel: DotKernel, rows: int, columns: int, tile_rows: int, parts: int) -> Shape:
    """The rows and columns of a task: as many as fit, in blocks that `parts` threads can share."""
    if kernel.single_row and kernel.b[1] != "lanes":
        return 1, kernel.width  # Each column is then read from its start to its end.
    most_columns = kernels.VECTOR_COLUMNS if kernel.single_row else kernels.BLOCK_COLUMNS
    down, across = -(-rows // kernels.BLOCK_ROWS), -(-columns // most_columns)

    def split(size: int, blocks: int, multiple: int) -> int:
        return -(-size // (blocks * multiple)) * multiple

    while down * across < 4 * parts and down * across % parts:
        height, breadth = split(rows, down, tile_rows), split(columns, across, kernel.width)
        if breadth > kernel.width and (breadth >= height or height <= 2 * tile_rows):
            across += 1
        elif height > 2 * tile_rows:
            down += 1
        else:
            break
    return split(rows, down, tile_rows), split(columns, across, kernel.width)


def _packed(b: Access, depth: int, columns: int, width: int) -> Access:
    """A weight matrix as panels, which the weight store makes once."""
    assert b.buffer is not None
    panels = Panels(b.offset, (depth, columns), b.strides[-2:], width)
    size = -(-columns // width) * depth * width
    buffer = Buffer(b.buffer.dtype, size, "weight", weight=b.buffer.weight, panels=panels)
    return Access(buffer, 0, (*b.strides[:-2], width, 1))


def _layout(lane_stride: int, step_stride: int) -> Layout:
    return "lanes" if lane_stride == 1 else "steps" if step_stride == 1 else "strided"


def _simplify_axes(
    shape: Shape, accesses: list[Access], kept_last: int
) -> tuple[Shape, list[Access]]:
    """Coalesce all but the last `kept_last` axes."""
    split = len(shape) - kept_last
    sizes, strides = coalesce(shape[:split], [access.strides[:split] for access in accesses])
    return (*sizes, *shape[split:]), [
        access._replace(strides=(*leading, *access.strides[split:]))
        for access, leading in zip(accesses, strides, strict=True)
    ]


def _body(root: Term, operands: list[Access], axis: int) -> Body:
    """`root` as instructions. `operands` are its accesses in order, and `axis` the vector axis."""
    remaining = iter(operands)
    positions = {term: position for position, term in enumerate(root.ordered())}
    return tuple(
        Instruction(
            term.op,
            term.dtype,
            tuple(positions[operand] for operand in term.operands),
            term.attributes,
            _STEPS.get(next(remaining).strides[axis], "strided") if term.access else None,
        )
        for term in positions
    )


_STEPS: dict[int, Step] = {0: "same", 1: "next"}


def _sources(root: Term, first: Source | None = None) -> tuple[Source, ...]:
    sources = {first, *(term.source for term in root.ordered())}
    return tuple(sorted(source for source in sources if source))
