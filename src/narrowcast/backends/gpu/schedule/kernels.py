"""GPU kernels: the structure of a stage, without its sizes, strides or addresses.

As on the CPU, a kernel is a hashable value, and equal kernels share their machine code. Its
parameters are pointers to global memory, each a multiple of `ALIGNMENT`:

    the status, then the buffer of each operand that is in memory

and then 64-bit numbers:

    the first block, the code of the first check, the size of each axis, the kernel's own numbers,
    then for each operand: offset, [lookup stride, lookup size,] the stride of each axis

Offsets and strides count elements. Numbers after the first `MOST_NUMBERS` are in a table, which is
one more pointer. The status is two words: zero or the code of a check that failed, and its index.
"""

from dataclasses import dataclass
from typing import NamedTuple

from narrowcast.formats import DType
from narrowcast.formats.cards import UnitRule
from narrowcast.schedule.bodies import KernelBody, LoopKernel, RunningKernel
from narrowcast.targets.matrices import MatrixInstruction

ALIGNMENT = 16
"""The bytes of the widest access."""
BANK_BYTES = 128
"""What all the banks of shared memory give at once."""
THREADS = 256
"""In a block of any kernel but a loop or a product."""
MOST_POINTERS, MOST_NUMBERS = 68, 60
"""Together they fill the 1,024 bytes of parameters that OpenCL promises."""


@dataclass(frozen=True)
class GpuMapKernel:
    """A thread takes one vector along the last axis, whose size counts vectors."""

    rank: int
    body: KernelBody
    lanes: int


@dataclass(frozen=True)
class ScatterKernel:
    """The last axis is the updates, in order. A thread applies those whose row it owns.

    The first axis counts the owners, a power of two. `index` is the part of `body` that names the
    row, and its operands come first.
    """

    rank: int
    index: KernelBody
    body: KernelBody


@dataclass(frozen=True)
class MergeKernel:
    """One pass of a merge sort, a thread to an element. Its own number is the length of a run.

    Its operands are the source and the destination, each a row of keys and then their positions.
    """

    rank: int


@dataclass(frozen=True)
class GpuReduceKernel:
    """A thread keeps `lanes` partial sums. The last axis is reduced into the last operand."""

    rank: int
    body: KernelBody
    combine: str
    accumulator: DType
    partials: int
    """How many partial sums a result has, leaving out those that no element reaches."""
    across: bool
    """Whether lanes and neighbouring threads take different results, rather than the same one."""
    lanes: int

    @property
    def results(self) -> int:
        """How many a block computes."""
        return THREADS * self.lanes // self.partials


class RowsPart(NamedTuple):
    """A stage of a `RowsKernel`. A reduction's partial sums are one more operand, the last."""

    kernel: GpuMapKernel | GpuReduceKernel
    in_pool: tuple[bool, ...]
    """For each operand, whether it is in the block's shared memory."""


@dataclass(frozen=True)
class RowsKernel:
    """A block takes a few rows through all the parts, with a barrier after each.

    Its own numbers are, for each part, the size of each axis and how many items a block takes. An
    operand in the pool has no pointer, and its strides begin with one for the block's number.
    """

    parts: tuple[RowsPart, ...]
    pool_bytes: int
    rank = 0


class Side(NamedTuple):
    """The rows, or the columns, of a block of a product."""

    threads: int
    each: int
    """How many of them a thread computes."""

    @property
    def size(self) -> int:
        return self.threads * self.each

    @property
    def run(self) -> int:
        """How many of a thread's are next to each other. Four floats are the widest access."""
        return min(self.each, 4)


class Tile(NamedTuple):
    rows: Side
    columns: Side
    depth: int
    """How many steps are in shared memory at a time. It divides a block of the written order."""

    @property
    def threads(self) -> int:
        return self.rows.threads * self.columns.threads


class TileOperand(NamedTuple):
    """How one operand of a product is read."""

    dtype: DType
    along_depth: bool
    """Whether lanes and neighbouring threads take different steps, rather than the same one."""
    lanes: int


@dataclass(frozen=True)
class GpuDotKernel:
    """A block takes a tile. `a` and `b` are the first operands; its own number is the depth."""

    rank: int
    body: KernelBody
    lanes: int
    """Of `body`, which is the tail."""
    a: TileOperand
    b: TileOperand
    accumulator: DType
    tile: Tile
    rule: UnitRule | None = None
    """If set, it adds as this matrix unit does."""
    initial: DType | None = None
    """If set, the last operand has this type, and holds the totals that the unit starts from."""


class MatrixTile(NamedTuple):
    rows: int
    columns: int
    warps: tuple[int, int]
    """How many share it, down and across."""
    stages: int
    """How many stretches of the depth shared memory has room for."""

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * BANK_BYTES

    @property
    def shared_bytes(self) -> int:
        """For the stages, and before and after them for the float32 totals."""
        return max(self.stages * self.stage_bytes, 4 * self.rows * self.columns)


@dataclass(frozen=True)
class GpuMatrixKernel:
    """As a `GpuDotKernel`, by matrix instructions.

    The contiguous axis of `a` and of `b` is whole vectors: zeros must follow a size that is not.
    """

    rank: int
    body: KernelBody
    lanes: int
    a: TileOperand
    b: TileOperand
    instruction: MatrixInstruction
    tile: MatrixTile
    initial: DType | None
    """If set, the last operand has this type, and holds the totals to start from."""

    @property
    def threads(self) -> int:
        return self.tile.warps[0] * self.tile.warps[1] * self.instruction.lanes

    @property
    def depth(self) -> int:
        """How many steps a stage has."""
        return BANK_BYTES // self.instruction.itemsize


GpuKernel = (
    GpuMapKernel
    | ScatterKernel
    | MergeKernel
    | RunningKernel
    | GpuReduceKernel
    | RowsKernel
    | GpuDotKernel
    | GpuMatrixKernel
    | LoopKernel
)


def block_size(kernel: GpuKernel) -> int:
    if isinstance(kernel, GpuDotKernel):
        return kernel.tile.threads
    if isinstance(kernel, GpuMatrixKernel):
        return kernel.threads
    return 1 if isinstance(kernel, LoopKernel) else THREADS


def launch_shared_bytes(kernel: GpuKernel) -> int:
    """The shared memory that its launch must ask for in CUDA, where a kernel's own has 48 KiB."""
    return kernel.tile.shared_bytes if isinstance(kernel, GpuMatrixKernel) else 0
