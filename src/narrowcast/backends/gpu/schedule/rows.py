"""Stages over the same rows share a launch, so that a softmax or a norm is one kernel.

The stages divide into the same number of units, each of which reads only its own part of what they
write. A block takes a few units, and keeps its parts of those buffers in a pool of shared memory.
No sum changes its order, so no bit changes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from narrowcast.backends.gpu.schedule.kernels import (
    ALIGNMENT,
    MOST_POINTERS,
    GpuMapKernel,
    GpuReduceKernel,
    RowsKernel,
    RowsPart,
)
from narrowcast.backends.gpu.schedule.launches import GpuLaunch, in_grids, partials_of
from narrowcast.backends.gpu.schedule.vectors import dividing, widest_vector
from narrowcast.formats import storage
from narrowcast.schedule.access import Access, Buffer, whole
from narrowcast.schedule.arena import plan_arena
from narrowcast.schedule.bodies import body_of, count_gathers, simplify_axes, sources_of
from narrowcast.schedule.rows import fills_buffer, rows_read
from narrowcast.schedule.stages import MapStage, ReduceStage, StageStep
from narrowcast.schedule.terms import Term, load
from narrowcast.schedule.work import work_of
from narrowcast.targets import Target

POOLS = (16 * 2**10, 32 * 2**10, 48 * 2**10)
"""In bytes. A smaller one lets more blocks share a multiprocessor. PTX declares none larger."""
BLOCK_ELEMENTS = 2048
"""What a block takes, if its rows are shorter: 16 bytes of bfloat16 for each thread."""
MOST_ROW_ELEMENTS = 8192
"""A longer row is better spread over several blocks."""
MOST_STAGES = 16

RowStage = MapStage | ReduceStage


def share_rows(
    steps: Sequence[StageStep], uses: Counter[Buffer | None], target: Target
) -> Iterator[StageStep | Rows]:
    """The steps, with those that share a launch as one. Maps alone gain too little by it."""
    at = 0
    while at < len(steps):
        rows = _longest(steps[at : at + MOST_STAGES], uses, min(POOLS[-1], target.shared_bytes))
        if rows and any(isinstance(stage, ReduceStage) for stage in rows.stages):
            yield rows
            at += len(rows.stages)
        else:
            yield steps[at]
            at += 1


def _longest(
    steps: Sequence[StageStep], uses: Counter[Buffer | None], pool_bytes: int
) -> Rows | None:
    """The most of the first steps that can share a launch, if two can."""
    stages: list[RowStage] = []
    units: list[int] = []
    for stage in steps:
        if not _may_share(stage):
            break
        written = {earlier.destination.buffer for earlier in stages}
        reads = [access for access in stage.accesses() if access.buffer in written]
        if stages and (not reads or any(access.lookup for access in reads)):
            break
        stages.append(stage)
        units.append(
            math.gcd(*units[-1:], stage.items, *(rows_read(stage.shape, x) for x in reads))
        )
    options = (Rows(stages[:n], units[n - 1], uses) for n in range(len(stages), 1, -1))
    return next((rows for rows in options if rows.fits(pool_bytes)), None)


def _may_share(step: StageStep) -> TypeGuard[RowStage]:
    if isinstance(step, MapStage):
        return step.order == "any" and not step.check and fills_buffer(step)
    if not (isinstance(step, ReduceStage) and fills_buffer(step)):
        return False
    # A reduction across the rows of a large array has a kernel that reads them in order.
    return math.prod(step.shape) <= BLOCK_ELEMENTS or not count_gathers(step.accesses()[:-1], -1)


class _Part(NamedTuple):
    stage: RowStage
    sums: tuple[Access, ...] = ()
    """Where a reduction has its partial sums."""

    @property
    def accesses(self) -> list[Access]:
        return [*self.stage.accesses(), *self.sums]


class _Use(NamedTuple):
    buffers: list[Buffer]


class Rows:
    """Stages that share a launch, and the parts that carry them out."""

    def __init__(self, stages: list[RowStage], units: int, uses: Counter[Buffer | None]) -> None:
        self.stages, self._units = stages, units
        self._row = max(math.prod(stage.shape) for stage in stages) // units
        self._parts: list[_Part] = []
        self._pooled: set[Buffer] = set()
        self._homes: dict[Buffer | None, Buffer] = {}
        """For each buffer that is written and read back, the one in the pool that stands for it."""
        inside = Counter(x for stage in stages for x in {y.buffer for y in stage.accesses()})
        for stage in stages:
            buffer = stage.destination.buffer
            assert buffer is not None
            if is_read_back := inside[buffer] > 1:
                self._homes[buffer] = self._new(buffer)
            self._add(stage)
            if is_read_back and (buffer.kind != "temporary" or uses[buffer] > inside[buffer]):
                shape = (buffer.size,)
                self._store(load(whole(self._homes[buffer], shape)), shape, buffer)

    def fits(self, pool_bytes: int) -> bool:
        outside = [x for part in self._parts for x in part.accesses if x.buffer not in self._pooled]
        has_room = len(outside) <= MOST_POINTERS - 2 and self._row <= MOST_ROW_ELEMENTS
        return has_room and self._pool_for(1)[1] <= pool_bytes

    def lower(self, target: Target) -> list[GpuLaunch]:
        chunk = 1 << max(BLOCK_ELEMENTS // self._row, 1).bit_length() - 1
        while chunk > 1 and self._pool_for(chunk)[1] > POOLS[0]:
            chunk //= 2
        offsets, nbytes = self._pool_for(chunk)

        def placed(access: Access) -> Access:
            if access.buffer is None or access.buffer not in self._pooled:
                return access
            start = offsets[access.buffer] // storage(access.buffer.dtype).itemsize
            strides = (-self._share(access.buffer.size, chunk), *access.strides)
            return Access(None, start + access.offset, strides)

        parts, numbers, operands = [], list[int](), list[Access]()
        for part in self._parts:
            kernel, own, accesses = self._lower_part(part, chunk, target)
            parts.append(RowsPart(kernel, tuple(x.buffer in self._pooled for x in accesses)))
            numbers += own
            operands += map(placed, accesses)
        whole_kernel = RowsKernel(tuple(parts), next(x for x in POOLS if x >= nbytes))
        each = (sources_of(x.term, getattr(x, "source", None)) for x in self.stages)
        sources, grid = tuple(sorted(set().union(*each))), -(-self._units // chunk)
        launch = GpuLaunch(whole_kernel, grid, tuple(numbers), operands, sources)
        return in_grids(
            [launch],
            work_of(self.stages, [x for x in self._homes if x and x not in launch.buffers]),
        )

    def _lower_part(
        self, part: _Part, chunk: int, target: Target
    ) -> tuple[GpuMapKernel | GpuReduceKernel, tuple[int, ...], list[Access]]:
        stage, count = part.stage, self._share(part.stage.items, chunk)
        is_map = isinstance(stage, MapStage)
        shape, accesses = simplify_axes(stage.shape, part.accesses, kept_last=0 if is_map else 1)
        rank, body = len(shape), body_of(stage.term, accesses, axis=-1)
        if isinstance(stage, ReduceStage):
            rule = stage.combine, stage.accumulator, partials_of(stage)
            return GpuReduceKernel(rank, body, *rule, False, lanes=1), (*shape, count), accesses
        # Each block's part of a buffer must begin with a whole vector.
        moving = (x.buffer for x in accesses if x.strides[-1])
        shares = (self._share(x.size, chunk) for x in moving if x and x in self._pooled)
        most = dividing(math.gcd(shape[-1], count, *shares), ALIGNMENT)
        lanes = widest_vector(target, accesses, -1, most, len(body))
        numbers = (*shape[:-1], shape[-1] // lanes, count // lanes)
        return GpuMapKernel(rank, body, lanes), numbers, accesses

    def _share(self, size: int, chunk: int) -> int:
        """A block's part of so many."""
        return size // self._units * chunk

    def _pool_for(self, chunk: int) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset in the pool, and the pool's size, for so many units."""
        parts = {x: replace(x, size=self._share(x.size, chunk)) for x in self._pooled}
        used = ([x.buffer for x in part.accesses if x.buffer] for part in self._parts)
        offsets, nbytes = plan_arena([_Use([parts[x] for x in xs if x in parts]) for xs in used])
        return {buffer: offsets[part] for buffer, part in parts.items()}, nbytes

    def _add(self, stage: RowStage) -> None:
        def moved(access: Access) -> Access:
            return access._replace(buffer=self._homes.get(access.buffer, access.buffer))

        term = stage.term.through(moved)
        if isinstance(stage, MapStage):
            self._parts.append(_Part(replace(stage, term=term)))
            return
        if any(x.buffer not in self._pooled and x.strides[-1] for x in term.accesses()):
            # Only 32 threads can add up a row. All of the block can fetch and compute its terms.
            narrow = term.unwidened()
            terms = self._new(Buffer(narrow.dtype, math.prod(stage.shape)))
            term = load(self._store(narrow, stage.shape, terms)).cast(term.dtype)
        spaced = (*stage.shape[:-1], partials_of(stage) | 1)  # Rows then start in different banks.
        sums = whole(self._new(Buffer(stage.accumulator, math.prod(spaced))), spaced)
        reduction = replace(stage, term=term, destination=moved(stage.destination))
        self._parts.append(_Part(reduction, (sums,)))

    def _store(self, value: Term, shape: tuple[int, ...], buffer: Buffer) -> Access:
        store = Term("store", value.dtype, (value,), access=whole(buffer, shape))
        self._parts.append(_Part(MapStage(shape, store)))
        return whole(buffer, shape)

    def _new(self, like: Buffer) -> Buffer:
        self._pooled.add(buffer := Buffer(like.dtype, like.size))
        return buffer
