"""Group stages into launches, so that those over the same rows read them from cache.

A launch divides each of its stages into the same number of units. A worker takes a chunk of units
and runs every stage on it, so softmax and layer norm pass over memory once. That is right only if
each unit reads nothing but its own part of what the launch has written.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast.backends.cpu.schedule import kernels
from narrowcast.backends.cpu.schedule.calls import Call, lower_stage
from narrowcast.ir import Source
from narrowcast.ir.sizes import common_divisor, largest, smallest, typical
from narrowcast.schedule.access import Buffer
from narrowcast.schedule.arena import aligned
from narrowcast.schedule.bodies import RunningKernel, as_scalar_loop
from narrowcast.schedule.rows import fills_buffer, rows_read
from narrowcast.schedule.stages import (
    BranchStep,
    DotStage,
    LoopStep,
    MapStage,
    Stage,
    StageStep,
)
from narrowcast.schedule.tails import fuse_tails
from narrowcast.schedule.work import Work, work_of
from narrowcast.targets import Target

CHUNK_ELEMENTS = 16384
"""A chunk's rows stay in the first two levels of cache from one stage to the next."""
MOST_STAGES = 16
SMALL_ELEMENTS = 1024
"""Stages this small share a launch whatever they read."""
ENOUGH_UNITS = 16
"""A launch with fewer units than this is not divided further just to take in another stage."""
OPERATIONS_PER_THREAD = 2**17
"""Less work than this is done before another thread could have joined in."""


@dataclass(frozen=True, eq=False)
class CpuLaunch:
    calls: list[Call]
    units: int
    chunk: int
    threads: int
    """The most threads that are worth using."""
    local: dict[Buffer, int]
    """The buffers that only this launch uses, with their offsets in a worker's scratch."""
    scratch_bytes: int
    work: Work

    @property
    def sources(self) -> list[Source]:
        return [source for call in self.calls for source in call.sources]

    @property
    def buffers(self) -> list[Buffer]:
        """What it uses outside its workers' scratch."""
        used = (operand.buffer for call in self.calls for operand in call.operands)
        return [buffer for buffer in used if buffer and buffer not in self.local]


CpuStep = CpuLaunch | LoopStep[CpuLaunch] | BranchStep[CpuLaunch]


class _Group:
    """The stages of a launch, while it is being put together."""

    def __init__(self, first: Stage) -> None:
        self.stages = [first]
        self.written = {first.destination.buffer}
        self.units = 0 if isinstance(first, DotStage) else first.items
        if isinstance(first, MapStage) and first.order == "serial":
            self.units = 1
        self.elements = math.prod(first.shape)  # In its largest stage.

    def take(self, stage: Stage) -> bool:
        """Add `stage` if it may join, and gains by it."""
        if isinstance(stage, DotStage) or not self.units or len(self.stages) == MOST_STAGES:
            return False
        elements = largest(self.elements, math.prod(stage.shape))
        if typical(elements) <= SMALL_ELEMENTS:
            units = 1  # One worker runs the stages in order, so they may read anything.
        else:
            reads = [access for access in stage.accesses() if access.buffer in self.written]
            if not (reads and fills_buffer(stage) and fills_buffer(self.stages[0])):
                return False
            rows = (rows_read(stage.shape, x) for x in reads)
            units = common_divisor(self.units, stage.items, *rows)
            if typical(units) < max(2, min(typical(self.units), ENOUGH_UNITS)):
                return False
        self.stages.append(stage)
        self.written.add(stage.destination.buffer)
        self.units, self.elements = units, elements
        return True


@dataclass(frozen=True)
class LaunchPlanner:
    target: Target
    threads: int
    uses: Counter[Buffer | None]

    def plan(self, steps: Sequence[StageStep]) -> list[CpuStep]:
        planned: list[_Group | CpuStep] = []
        for step in fuse_tails(steps, self.uses):
            if isinstance(step, LoopStep) and (whole := as_scalar_loop(step.body)):
                planned.append(LoopStep(step.flag, [self._launch(_Group(whole))]))
            elif isinstance(step, LoopStep):
                planned.append(LoopStep(step.flag, self.plan(step.body)))
            elif isinstance(step, BranchStep):
                planned.append(
                    BranchStep(step.flag, self.plan(step.if_true), self.plan(step.if_false))
                )
            elif not (planned and isinstance(planned[-1], _Group) and planned[-1].take(step)):
                planned.append(_Group(step))
        return [self._launch(step) if isinstance(step, _Group) else step for step in planned]

    def _launch(self, group: _Group) -> CpuLaunch:
        calls = [lower_stage(stage, self.target, self.threads) for stage in group.stages]
        units, chunk = calls[0].items, 1
        if group.units:
            units, chunk = group.units, largest(1, CHUNK_ELEMENTS * group.units // group.elements)
        if group.units and len(calls) == 1:  # No later stage needs its rows in cache.
            chunk = largest(chunk, smallest(8 * chunk, units // (ENOUGH_UNITS * self.threads)))
        for call in calls:
            if isinstance(call.kernel, kernels.ReduceKernel) and call.kernel.across:
                chunk = largest(chunk, kernels.STRIP * units // call.items)
            elif isinstance(call.kernel, RunningKernel) and not call.kernel.scalar:
                chunk = largest(chunk, self.target.vector_bytes)
        chunk = smallest(chunk, units)

        scratch_bytes = aligned(max(kernels.scratch_needed(call.kernel) for call in calls))
        inside = Counter(buffer for call in calls for buffer in {x.buffer for x in call.operands})
        local = {}
        for buffer in (stage.destination.buffer for stage in group.stages[:-1]):
            private = inside[buffer] == self.uses[buffer] and buffer not in local
            if buffer and buffer.kind == "temporary" and private:
                local[buffer] = scratch_bytes
                scratch_bytes += aligned(buffer.nbytes // units * chunk)
        worthwhile = sum(call.operations for call in calls) // OPERATIONS_PER_THREAD
        threads = largest(1, smallest(worthwhile, -(-units // chunk)))
        return CpuLaunch(
            calls, units, chunk, threads, local, scratch_bytes, work_of(group.stages, local)
        )
