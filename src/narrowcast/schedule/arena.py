"""Place the temporary buffers in one arena, reusing the space of those that are dead."""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from narrowcast.schedule.access import Buffer
from narrowcast.schedule.stages import BranchStep, LoopStep


class _Leaf(Protocol):
    @property
    def buffers(self) -> list[Buffer]: ...


_ENDLESS = 2**128

_UserOfBuffers = _Leaf | LoopStep[Any] | BranchStep[Any]


def plan_arena(steps: Sequence[_UserOfBuffers]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, and the size of the arena, in bytes."""
    offsets: dict[Buffer, int] = {}
    gaps, size = [(0, _ENDLESS)], 0
    occupied: list[tuple[int, int, int]] = []  # A heap of the last use, the start and the end.
    for buffer, (first, last) in _lifetimes(steps).items():
        while occupied and occupied[0][0] < first:
            _give_back(gaps, *heapq.heappop(occupied)[1:])
        length = aligned(buffer.nbytes)
        offsets[buffer] = start = _take(gaps, length)
        if length:
            heapq.heappush(occupied, (last, start, start + length))
        size = max(size, start + length)
    return offsets, size


def _take(gaps: list[tuple[int, int]], length: int) -> int:
    """The start of the first gap that has room, which then shrinks."""
    at, (start, end) = next((at, x) for at, x in enumerate(gaps) if x[1] - x[0] >= length)
    gaps[at : at + 1] = [(start + length, end)] if start + length < end else []
    return start


def _give_back(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Gaps stay in order, and those that touch become one."""
    at = bisect.bisect(gaps, (start, end))
    if gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))


def _lifetimes(steps: Sequence[_UserOfBuffers]) -> dict[Buffer, tuple[int, int]]:
    """The first and last use of each temporary, in order of first use."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    clock = itertools.count()

    def use(buffers: Iterable[Buffer | None], time: int) -> list[Buffer]:
        temporaries = [buffer for buffer in buffers if buffer and buffer.kind == "temporary"]
        for buffer in temporaries:
            lifetimes[buffer] = (lifetimes.get(buffer, (time,))[0], time)
        return temporaries

    def visit(step: _UserOfBuffers) -> list[Buffer]:
        """Returns the temporaries that the step uses."""
        time = next(clock)
        if not isinstance(step, LoopStep | BranchStep):
            return use(step.buffers, time)
        used = use([step.flag], time) + [buffer for inner in step.inner for buffer in visit(inner)]
        # What comes from before a loop is needed again on its next trip.
        if isinstance(step, LoopStep):
            use([buffer for buffer in used if lifetimes[buffer][0] <= time], next(clock))
        return used

    for step in steps:
        visit(step)
    return lifetimes


def aligned(nbytes: int) -> int:
    return -(-nbytes // 64) * 64
