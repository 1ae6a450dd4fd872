"""Make a launch of each group of stages: its chunks, its threads, and what it keeps in scratch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from narrowcast.backends.cpu.schedule import kernels
from narrowcast.backends.cpu.schedule.calls import lower_stage
from narrowcast.backends.cpu.schedule.groups import ENOUGH_UNITS, PRODUCT_ROWS, Group
from narrowcast.backends.cpu.schedule.kernels import Call
from narrowcast.ir import Source
from narrowcast.ir.sizes import derived, largest, smallest
from narrowcast.schedule.access import Buffer
from narrowcast.schedule.arena import aligned
from narrowcast.schedule.bodies import RunningKernel, as_scalar_loop
from narrowcast.schedule.stages import BranchStep, LoopStep, Stage, StageStep
from narrowcast.schedule.tails import fuse_tails
from narrowcast.schedule.work import Work, work_of
from narrowcast.targets import Target

CHUNK_ELEMENTS = 16384
"""A chunk's rows stay in the first two levels of cache from one stage to the next."""
PRODUCT_CHUNK_ELEMENTS = 2**17
"""With products, more rows at a time matter more than the second level of cache."""
MOST_PASSED = 8
"""How many later groups one may wait for, so that it can take in a stage that comes after them."""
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


@dataclass(frozen=True)
class LaunchPlanner:
    target: Target
    threads: int
    uses: Counter[Buffer | None]

    def plan(self, steps: Sequence[StageStep]) -> list[CpuStep]:
        planned: list[Group | CpuStep] = []
        for step in fuse_tails(steps, self.uses, splits_rows=True):
            if isinstance(step, LoopStep) and (whole := as_scalar_loop(step.body)):
                planned.append(LoopStep(step.flag, [self._launch(Group(whole, self.threads))]))
            elif isinstance(step, LoopStep):
                planned.append(LoopStep(step.flag, self.plan(step.body)))
            elif isinstance(step, BranchStep):
                planned.append(
                    BranchStep(step.flag, self.plan(step.if_true), self.plan(step.if_false))
                )
            elif not _join(planned, step):
                planned.append(Group(step, self.threads))
        return [self._launch(step) if isinstance(step, Group) else step for step in planned]

    def _launch(self, group: Group) -> CpuLaunch:
        is_alone = len(group.stages) == 1
        calls = [lower_stage(x, self.target, self.threads, not is_alone) for x in group.stages]
        if not group.units or (group.product and is_alone):
            units, chunk = calls[0].items, 1
        elif group.product:
            units, sizes = group.units, group.product.shape[-2:]
            chunk = derived(_rows_at_a_time, units, *sizes, self.threads, self.target.tile_rows)
        else:
            units, chunk = group.units, largest(1, CHUNK_ELEMENTS * group.units // group.elements)
            if is_alone:  # No later stage needs its rows in cache.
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


def _join(planned: list[Group | CpuStep], stage: Stage) -> bool:
    """Add `stage` to the last group, or to one of products that can be put off until now.

    A model often computes attention's values, or a mask, between the stages of its scores.
    """
    passed: list[Group] = []
    for group in reversed(planned[-MOST_PASSED:]):
        if not isinstance(group, Group):
            break
        may_wait = group.product and group.units and all(map(group.may_follow, passed))
        if (not passed or may_wait) and group.take(stage):
            planned.append(planned.pop(-1 - len(passed)))
            return True
        passed.append(group)
    return False


def _rows_at_a_time(all_rows: int, rows: int, columns: int, threads: int, tile_rows: int) -> int:
    """Whole matrices if they are small, and otherwise about equal parts of one."""
    most = min(max(PRODUCT_CHUNK_ELEMENTS // columns, PRODUCT_ROWS), kernels.BLOCK_ROWS)
    most = min(most, -(-all_rows // threads))
    if rows <= most:
        return rows * max(min(CHUNK_ELEMENTS // columns, most) // rows, 1)
    parts = -(-rows // most)
    return -(-rows // (parts * tile_rows)) * tile_rows
