"""Which stages share a launch, so that those over the same rows read them from cache.

A group divides each of its stages into the same number of units. A worker takes a chunk of units
and runs every stage on it, so softmax and layer norm pass over memory once, and attention's scores
are never stored whole. That is right only if each unit reads nothing but its own part of what the
group has written.
"""

import math

from narrowcast.backends.cpu.schedule.calls import turning_axis
from narrowcast.backends.cpu.schedule.kernels import SHORT_TILE
from narrowcast.ir import Shape, order
from narrowcast.ir.sizes import common_divisor, largest, typical
from narrowcast.schedule.access import Access, Buffer
from narrowcast.schedule.rows import fills_buffer, rows_read
from narrowcast.schedule.stages import DotStage, MapStage, Stage

MOST_STAGES = 16
SMALL_ELEMENTS = 1024
"""Stages this small share a launch whatever they read."""
ENOUGH_UNITS = 16
"""A launch with fewer units than this is not divided further just to take in another stage."""
PRODUCT_ROWS = 96
"""Each chunk packs a product's second matrix anew, which is cheap beside this many rows."""


class Group:
    """The stages of a launch, while it is being put together."""

    def __init__(self, first: Stage, threads: int) -> None:
        self.stages, self._threads = [first], threads
        self.written = {first.destination.buffer}
        self.units = first.items
        """Zero if its one stage is cut into tasks of its own kind."""
        in_blocks = isinstance(first, DotStage) and not self._goes_by_rows(first)
        if in_blocks or turning_axis(first) is not None:
            self.units = 0
        elif isinstance(first, MapStage) and first.order == "serial":
            self.units = 1
        self.elements = math.prod(first.shape)  # In its largest stage.

    @property
    def product(self) -> DotStage | None:
        """The product that it starts with."""
        return self.stages[0] if isinstance(self.stages[0], DotStage) else None

    @property
    def buffers(self) -> set[Buffer | None]:
        return {x.buffer for stage in self.stages for x in stage.accesses() if x.buffer}

    def take(self, stage: Stage) -> bool:
        """Add `stage` if it may join, and gains by it."""
        if not self.units or len(self.stages) == MOST_STAGES or turning_axis(stage) is not None:
            return False
        if isinstance(stage, DotStage) and not (self.product and self._goes_by_rows(stage)):
            return False
        elements = largest(self.elements, math.prod(stage.shape))
        if typical(elements) <= SMALL_ELEMENTS and not self.product:
            units = 1  # One worker runs the stages in order, so they may read anything.
        else:
            parts = [rows_read(*read) for read in _reads(stage) if read[1].buffer in self.written]
            if not (parts and fills_buffer(stage) and fills_buffer(self.stages[0])):
                return False
            units = common_divisor(self.units, stage.items, *parts)
            if typical(units) < max(2, min(typical(self.units), ENOUGH_UNITS)):
                return False
            if self.product and typical(units) < typical(self.units):
                return False  # A unit would be many rows, and their results too large to keep.
        self.stages.append(stage)
        self.written.add(stage.destination.buffer)
        self.units, self.elements = units, elements
        return True

    def may_follow(self, other: "Group") -> bool:
        """Whether it could run after `other`, which was planned to come later."""
        if any(_changes_data(stage) for stage in other.stages):
            return False
        return self.written.isdisjoint(other.buffers) and other.written.isdisjoint(self.buffers)

    def _goes_by_rows(self, dot: DotStage) -> bool:
        """Whether it is like attention's: a thin second matrix, and rows for every thread."""
        *batch, rows, columns = map(typical, dot.shape)
        is_plain = not dot.row_axes and "prologue" not in dot.dot.attributes
        if not is_plain or dot.b.buffer is None or dot.b.buffer.kind == "weight":
            return False
        is_thin = min(typical(dot.depth), columns) <= order.PRODUCT_BLOCK
        is_shared = math.prod(batch) * max(rows // PRODUCT_ROWS, 1) >= self._threads
        return is_thin and is_shared and min(rows, columns) > SHORT_TILE and 1 not in dot.shape[-2:]


def _reads(stage: Stage) -> list[tuple[Shape | None, Access]]:
    """Its accesses, each with the shape of its loop, or None if every row reads all of it."""
    if not isinstance(stage, DotStage):
        return [(stage.shape, access) for access in stage.accesses()]
    tail = ((stage.shape, access) for access in stage.accesses()[2:])
    return [((*stage.shape[:-1], stage.depth), stage.a), (None, stage.b), *tail]


def _changes_data(stage: Stage) -> bool:
    buffer = stage.destination.buffer
    overwrites = isinstance(stage, MapStage) and stage.overwrites
    return overwrites or buffer is None or buffer.kind == "input"
