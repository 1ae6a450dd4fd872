"""Split a stage into launches: a kernel, which is compiled, and its grid, numbers and operands."""

import math
from dataclasses import dataclass, replace

from narrowcast.backends.gpu.schedule import tiles
from narrowcast.backends.gpu.schedule.kernels import (
    ALIGNMENT,
    THREADS,
    GpuDotKernel,
    GpuKernel,
    GpuMapKernel,
    GpuReduceKernel,
    MergeKernel,
    ScatterKernel,
    block_size,
)
from narrowcast.backends.gpu.schedule.vectors import dividing, widest_vector
from narrowcast.formats import INT64
from narrowcast.ir import Node, Shape, Source, order
from narrowcast.ir.contraction import rule_of
from narrowcast.schedule.access import Access, Buffer, whole
from narrowcast.schedule.bodies import (
    RunningKernel,
    body_of,
    count_gathers,
    loop_kernel,
    simplify_axes,
    sources_of,
)
from narrowcast.schedule.stages import (
    DotStage,
    MapStage,
    ReduceStage,
    ScalarLoopStage,
    SortStage,
    Stage,
)
from narrowcast.schedule.terms import Term, counting, load
from narrowcast.schedule.work import Work, work_of
from narrowcast.targets import Target

MOST_BLOCKS = 2**22
"""In one launch. AMD and some OpenCL drivers count a grid's threads in 32 bits."""
LONG_MAP = 2**14
"""From this many elements, vectors are worth a second launch for the ends of the rows."""
SCATTER_THREADS = 2048
"""A scatter's rows are shared out until it has this many. Each reads every index."""
_MOST_PARTIAL_LANES = 8
"""More would not fit the 32 KiB of shared memory that OpenCL promises."""


@dataclass(frozen=True, eq=False)
class GpuLaunch:
    kernel: GpuKernel
    grid: int
    """How many blocks it has, along one axis."""
    numbers: tuple[int, ...]
    """The size of each axis, then the kernel's own numbers."""
    operands: list[Access]
    sources: tuple[Source, ...]
    checks: tuple[Node, ...] = ()
    """The `check_index` nodes that it may report, in the order of its instructions."""
    first_block: int = 0
    work: Work | None = None
    """That of its stage, which may have other launches."""

    @property
    def block(self) -> int:
        """How many threads a block has, along one axis."""
        return block_size(self.kernel)

    @property
    def buffers(self) -> list[Buffer]:
        return [operand.buffer for operand in self.operands if operand.buffer]


def lower_stage(stage: Stage, target: Target) -> list[GpuLaunch]:
    return in_grids(_lower(stage, target), work_of([stage]))


def in_grids(launches: list[GpuLaunch], work: Work) -> list[GpuLaunch]:
    """The launches that do some work, each in as many parts as its grid needs."""
    return [
        replace(launch, grid=min(launch.grid - first, MOST_BLOCKS), first_block=first, work=work)
        for launch in launches
        for first in range(0, launch.grid, MOST_BLOCKS)
    ]


def _lower(stage: Stage, target: Target) -> list[GpuLaunch]:
    match stage:
        case MapStage(order="rows"):
            return [_lower_running(stage)]
        case MapStage(order="serial"):
            return [_lower_scatter(stage)]
        case MapStage():
            return _lower_map(stage, target)
        case ReduceStage():
            return [_lower_reduce(stage, target)]
        case DotStage():
            return [_lower_dot(stage, target)]
        case SortStage():
            return _lower_sort(stage, target)
        case ScalarLoopStage():
            kernel, operands = loop_kernel(stage)
            return [GpuLaunch(kernel, 1, (), operands, stage.sources, stage.checks)]


def _lower_map(stage: MapStage, target: Target) -> list[GpuLaunch]:
    (*leading, length), operands = simplify_axes(stage.shape, stage.accesses(), kept_last=0)
    body = body_of(stage.term, operands, axis=-1)
    most = length if stage.items >= LONG_MAP else dividing(length, ALIGNMENT)
    lanes = widest_vector(target, operands, -1, most, len(body))
    sources, checks = sources_of(stage.term), (stage.check,) if stage.check else ()

    def part(start: int, vectors: int, lanes: int) -> GpuLaunch:
        shape = (*leading, vectors)
        moved = [x._replace(offset=x.offset + start * x.strides[-1]) for x in operands]
        kernel = GpuMapKernel(len(shape), body, lanes)
        return GpuLaunch(kernel, _blocks(shape), shape, moved, sources, checks)

    vectors, rest = divmod(length, lanes)
    return [part(0, vectors, lanes), part(length - rest, rest, 1)]


def _lower_running(stage: MapStage) -> GpuLaunch:
    shape, operands = simplify_axes(stage.shape, stage.accesses(), kept_last=1)
    kernel = RunningKernel(len(shape), body_of(stage.term, operands, axis=-2), scalar=True)
    return GpuLaunch(kernel, _blocks(shape[:-1]), shape, operands, sources_of(stage.term))


def _lower_scatter(stage: MapStage) -> GpuLaunch:
    """Updates collide only in one column of one row, so the rest may go in any order."""
    _, index = stage.term.operands
    updates, *within = stage.shape
    accesses = [*index.accesses(), *stage.accesses()]
    updates_last = [x.transposed([*range(1, len(stage.shape)), 0]) for x in accesses]
    sizes, operands = simplify_axes((*within, updates), updates_last, kept_last=1)
    assert stage.destination.lookup is not None
    useful = min(SCATTER_THREADS // math.prod(within), stage.destination.lookup[1], updates)
    shape = (2 ** max(useful.bit_length() - 1, 0), *sizes)
    operands = [x._replace(strides=(0, *x.strides)) for x in operands]
    kernel = ScatterKernel(
        len(shape),
        index=body_of(index, operands, axis=-1),
        body=body_of(stage.term, operands[len(index.accesses()) :], axis=-1),
    )
    return GpuLaunch(kernel, _blocks(shape[:-1]), shape, operands, sources_of(stage.term))


def _lower_sort(stage: SortStage, target: Target) -> list[GpuLaunch]:
    """The work space is two halves that take turns, each with keys and then their positions."""
    length, sources = stage.shape[-1], (stage.source,) if stage.source else ()
    work = whole(Buffer(INT64, 4 * math.prod(stage.shape)), (*stage.shape[:-1], 4 * length))

    def quarter(number: int) -> Access:
        return work._replace(offset=number * length)

    def store(value: Term, destination: Access) -> list[GpuLaunch]:
        term = Term("store", INT64, (value,), access=destination, source=stage.source)
        return _lower_map(MapStage(stage.shape, term), target)

    positions = counting(0, (*[0] * (len(stage.shape) - 1), 1))
    launches = store(stage.keys, quarter(0)) + store(positions, quarter(1))
    for number in range(passes := (length - 1).bit_length()):
        halves = [quarter(2 * (each % 2)) for each in (number, number + 1)]
        shape, operands = simplify_axes(stage.shape, halves, kept_last=1)
        numbers = (*shape, 2**number)
        launches.append(
            GpuLaunch(MergeKernel(len(shape)), _blocks(shape), numbers, operands, sources)
        )
    return launches + store(load(quarter(2 * (passes % 2) + 1)), stage.destination)


def partials_of(stage: ReduceStage) -> int:
    if order.is_sequential(stage.accumulator):
        return 1
    return min(1 << (stage.shape[-1] - 1).bit_length(), order.PARTIALS)


def _lower_reduce(stage: ReduceStage, target: Target) -> GpuLaunch:
    shape, operands = simplify_axes(stage.shape, stage.accesses(), kept_last=1)
    read, partials = operands[:-1], partials_of(stage)
    across = shape[-2] > 1 and count_gathers(read, -2) < count_gathers(read, -1)
    axis = -2 if across else -1
    body = body_of(stage.term, operands, axis)
    most = dividing(shape[axis], min(partials, _MOST_PARTIAL_LANES))
    lanes = widest_vector(target, read, axis, most, len(body))
    kernel = GpuReduceKernel(
        len(shape), body, stage.combine, stage.accumulator, partials, across, lanes
    )
    grid = -(-stage.items // kernel.results)
    return GpuLaunch(kernel, grid, shape, operands, sources_of(stage.term, stage.source))


def _lower_dot(stage: DotStage, target: Target) -> GpuLaunch:
    shape, (a, b, *tail) = simplify_axes(stage.shape, stage.accesses(), kept_last=2)
    *batch, rows, columns = shape
    swap, rule = [*range(len(batch)), -1, -2], rule_of(stage.dot)
    if columns == 1 and rows > 1:  # The transposed product has the same terms, along its rows.
        b, a, *tail = (access.transposed(swap) for access in (a, b, *tail))
        rows, columns, rule = columns, rows, rule and rule.transposed
    shape, b = (*batch, rows, columns), b.transposed(swap)

    tile, factors = tiles.choose(target, shape, stage.depth, a, b, stage.accumulator, bool(rule))
    body = body_of(stage.term, tail, axis=-1)
    kernel = GpuDotKernel(
        rank=len(shape),
        body=body,
        lanes=widest_vector(target, tail, -1, dividing(columns, tile.columns.run), len(body)),
        a=factors[0],
        b=factors[1],
        accumulator=stage.accumulator,
        tile=tile,
        rule=rule,
        initial=stage.initial_type,
    )
    grid, sources = tiles.count_tiles(shape, tile), sources_of(stage.term, stage.source)
    return GpuLaunch(kernel, grid, (*shape, stage.depth), [a, b, *tail], sources)


def _blocks(shape: Shape) -> int:
    """How many give a thread to each element."""
    return -(-math.prod(shape) // THREADS)
