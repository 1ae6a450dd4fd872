"""CPU kernels: the structure of a stage, without its sizes, strides or addresses.

A kernel is a hashable value, and equal kernels share their machine code. All that a kernel knows
of an operand's layout is its step along the vector axis.

The ABI is `kernel(arguments, frame, scratch, begin, end)`. It works on the units from `begin` to
`end`. `arguments` is an array of 64-bit words:

    items in a unit, the size of each axis, the kernel's own numbers, then for each operand:
    slot, offset, rewind, lookup stride, lookup size, the stride of each axis

An operand's address is `frame[slot] + offset - begin * rewind` bytes. Slot `LOCAL` stands for the
worker's `scratch`, where a launch keeps the rows that only it reads. Strides count elements.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

from narrowcast.backends.cpu.schedule.short_forms import SafeRange
from narrowcast.formats import DType, storage
from narrowcast.formats.cards import UnitRule
from narrowcast.ir import Node, Source, order
from narrowcast.schedule.access import Access
from narrowcast.schedule.bodies import KernelBody, LoopKernel, RunningKernel
from narrowcast.schedule.codes import Codes


class Frame(IntEnum):
    """The words that describe one run. The addresses of the inputs and outputs follow them."""

    LOCAL = -1
    STATUS = 0
    """Zero, or what stopped the run: a kernel's `arguments` plus the number of its failed check,
    or -1 for an interrupt."""
    DETAIL = 1
    THREADS = 2
    SCRATCH = 3
    SCRATCH_BYTES = 4
    RESUME = 5
    """The instruction at which a run that has paused goes on, or -1 once it is over."""
    ABSOLUTE = 6
    """Always zero: the slot of an operand whose offset is its address."""
    ARENA = 7
    ARRAYS = 8


Layout = Literal["lanes", "steps", "strided", "panels"]
"""Along which axis a matrix is contiguous: the one across a vector, the other one, or neither. The
weight store's panels are contiguous along both, and are padded to whole vectors."""

STRIP = 512
"""How many columns a reduction across rows works on at a time."""
BLOCK_ROWS, BLOCK_COLUMNS, VECTOR_COLUMNS = 264, 512, 4096
"""The largest block of a product that one task computes, and of one with a single row."""
SQUARE = 128
"""The side of what a transposed map works on at a time."""
SORTED_IN_SCRATCH, SORT_SLACK, PACKED_POSITION_BITS = 4096, 48, 29
"""The most entries that a sort keeps in scratch, how many more whole vectors may touch, and the
bits that a 32-bit key leaves for its position in a float64."""
SHORT_TILE = 4
"""The rows of a register tile at the edge. With fewer, each sum would wait for its last term."""
PADDING = 16
"""Added to the rows of scratch matrices, so that they do not all fall in one set of the cache."""


@dataclass(frozen=True)
class MapKernel:
    """An item is an element. Vectors run along the last axis."""

    rank: int
    body: KernelBody
    scalar: bool = False
    """Whether it takes one element at a time, because one may read what the last has written."""
    vectors: int = 1
    """How many vectors it works on at once, so that their chains of dependent steps overlap."""
    safe_range: SafeRange | None = None
    """Where it may round by short forms. It then reads nothing that it writes."""


@dataclass(frozen=True)
class TurningKernel:
    """A map that reads some operands transposed. An item is a square of its last two axes."""

    rank: int
    body: KernelBody
    turned: tuple[int, ...]
    """The operands that are contiguous along the last axis but one."""

    @property
    def scratch_bytes(self) -> int:
        return len(self.turned) * SQUARE * (SQUARE + 2 * PADDING) * 8


@dataclass(frozen=True)
class SortKernel:
    """An item is a row. `body` gives its keys, and the next operand is its destination.

    Its own numbers are how many positions are wanted, how many entries it gathers before it sorts
    them, and its room for entries. Its work space has four words for each of those.
    """

    rank: int
    body: KernelBody
    is_packed: bool
    """Whether a key and its position share a word."""
    in_scratch: bool
    """If not, its last operand is a work space for each row."""

    @property
    def scratch_bytes(self) -> int:
        return 4 * (SORTED_IN_SCRATCH + SORT_SLACK) * 8 * self.in_scratch


@dataclass(frozen=True)
class ReduceKernel:
    """An item is a result. The last axis is reduced, and the last operand is the destination."""

    rank: int
    body: KernelBody
    combine: str
    accumulator: DType
    across: bool
    """Whether vectors run across results, rather than along the reduced axis."""
    is_long: bool = False
    """Whether its rows are worth a second loop, which takes all the partial sums at once."""

    @property
    def scratch_bytes(self) -> int:
        return order.PARTIALS * (STRIP + PADDING) * 8 * self.across


@dataclass(frozen=True)
class DotKernel:
    """An item is a block of results. `a` and `b` are the first operands; `body` is the tail.

    Its own numbers are the depth, a block's rows and columns, and the distance from one panel of
    `b` to the next.
    """

    rank: int
    body: KernelBody
    a: tuple[DType, Layout]
    b: tuple[DType, Layout]
    accumulator: DType
    work: DType
    """The hardware type that holds both operands and the accumulator."""
    width: int
    """The columns of a register tile."""
    single_row: bool
    multiplier: type[Any]
    """The class that emits its innermost loops, which its method names."""
    codes: Codes | None = None
    """If set, `b` is the bytes of packed codes, and their parameters are the last operands."""
    rule: UnitRule | None = None
    """If set, it adds as this matrix unit does."""
    initial: DType | None = None
    """If set, the last operand has this type, and holds the totals that the unit starts from."""
    by_rows: bool = False
    """Whether an item is a whole row instead."""
    splits_rows: bool = False
    """Whether all its axes but the last are the rows of one matrix."""
    patch_axes: tuple[int, int] = (0, 0)
    """If `a` is patches, how many axes its rows and its terms have. The size and the stride of
    each are further numbers."""
    roundings: tuple[DType | None, DType | None] = (None, None)
    """What `a` and `b` are rounded to as they are packed."""

    @property
    def scratch_elements(self) -> tuple[int, int, int]:
        """The packed rows of `a`, a panel of `b` or a row of partial sums, and the totals."""
        depth = order.PRODUCT_BLOCK + PADDING
        if self.single_row:
            return depth, VECTOR_COLUMNS, VECTOR_COLUMNS
        return BLOCK_ROWS * depth, self.width * depth, BLOCK_ROWS * (BLOCK_COLUMNS + PADDING)

    @property
    def scratch_bytes(self) -> int:
        return sum(self.scratch_elements) * storage(self.work).itemsize


CpuKernel = (
    MapKernel | TurningKernel | RunningKernel | ReduceKernel | DotKernel | SortKernel | LoopKernel
)


@dataclass(frozen=True, eq=False)
class Call:
    kernel: CpuKernel
    items: int
    numbers: tuple[int, ...]
    """The size of each axis, then the kernel's own numbers."""
    operands: list[Access]
    operations: int
    """Roughly how many operations on single elements it performs."""
    sources: tuple[Source, ...]
    checks: tuple[Node, ...] = ()
    """The `check_index` nodes that it may report, in the order of its instructions."""


def scratch_needed(kernel: CpuKernel) -> int:
    return 0 if isinstance(kernel, MapKernel | RunningKernel | LoopKernel) else kernel.scratch_bytes
