"""Place the temporary buffers in one arena, reusing the space of those that are dead."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from narrowcast.ir.sizes import has_sizes, largest, typical
from narrowcast.schedule.access import Buffer
from narrowcast.schedule.stages import BranchStep, LoopStep


class _Leaf(Protocol):
    @property
    def buffers(self) -> list[Buffer]: ...


_ENDLESS = 2**128
_Lifetimes = dict[Buffer, tuple[int, int]]

_UserOfBuffers = _Leaf | LoopStep[Any] | BranchStep[Any]


def plan_arena(steps: Sequence[_UserOfBuffers]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, and the size of the arena, in bytes."""
    lifetimes = _lifetimes(steps)
    varies = any(has_sizes(buffer.size) for buffer in lifetimes)
    return _in_slots(lifetimes) if varies else _in_gaps(lifetimes)


def _in_slots(lifetimes: _Lifetimes) -> tuple[dict[Buffer, int], int]:
    """Buffers of about one size take turns in a slot, which is as large as the largest of them.

    Whether one fits in a gap would change with the sizes. This holds for all of them.
    """
    slots: list[list[Buffer]] = []
    free: defaultdict[int, list[int]] = defaultdict(list)  # By the binary digits of their size.
    occupied: list[tuple[int, int, int]] = []  # A heap of the last use, the digits and the slot.
    for buffer, (first, last) in lifetimes.items():
        while occupied and occupied[0][0] < first:
            _, digits, slot = heapq.heappop(occupied)
            free[digits].append(slot)
        own = typical(buffer.nbytes).bit_length()
        digits = next((x for x in (own, own + 1, own + 2) if free[x]), own)
        if not free[digits]:
            free[digits].append(len(slots))
            slots.append([])
        slots[slot := free[digits].pop()].append(buffer)
        heapq.heappush(occupied, (last, digits, slot))
    offsets, size = dict[Buffer, int](), 0
    for buffers in slots:
        offsets |= dict.fromkeys(buffers, size)
        size += aligned(largest(*(buffer.nbytes for buffer in buffers)))
    return offsets, size


def _in_gaps(lifetimes: _Lifetimes) -> tuple[dict[Buffer, int], int]:
    offsets: dict[Buffer, int] = {}
    gaps, size = [(0, _ENDLESS)], 0
    occupied: list[tuple[int, int, int]] = []  # A heap of the last use, the start and the end.
    for buffer, (first, last) in lifetimes.items():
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


def _lifetimes(steps: Sequence[_UserOfBuffers]) -> _Lifetimes:
    """The first and last use of each temporary, in order of first use."""
    lifetimes: _Lifetimes = {}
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
