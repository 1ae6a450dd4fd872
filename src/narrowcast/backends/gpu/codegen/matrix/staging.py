"""An operand's way into shared memory, 16 bytes at a time and with its codes unchanged.

Whatever lies beyond the matrix arrives as zeros, and is never read from global memory.
"""

from typing import NamedTuple, TypeVar

from narrowcast.backends.gpu.codegen.builder import AlignedPointer
from narrowcast.backends.gpu.codegen.thread import Thread
from narrowcast.backends.gpu.schedule.kernels import (
    ALIGNMENT,
    BANK_BYTES,
    GpuMatrixKernel,
    TileOperand,
)
from narrowcast.backends.llvm.entry import KernelOperand
from narrowcast.backends.llvm.values import I32, I64, Value

Number = TypeVar("Number", int, Value)

_VECTORS = BANK_BYTES // ALIGNMENT


class Panels(NamedTuple):
    """A matrix in shared memory, as panels whose rows each span all the banks.

    A row's vectors are permuted by its number, so that a column of 8 vectors spans the banks too,
    and so do 4 rows of 2.
    """

    rows: int
    itemsize: int

    @property
    def width(self) -> int:
        return BANK_BYTES // self.itemsize

    def offset(self, row: Number, column: Number) -> Number:
        turn = (row % 4 * 2 + row // 4 % 2) * (self.width // _VECTORS)
        return (column // self.width * self.rows + row) * self.width + (column % self.width ^ turn)

    def find(
        self, memory: AlignedPointer, offset: Value, rows: int, columns: int
    ) -> AlignedPointer:
        """The element so far from the one at `offset`. The way must have none of that one's bits.

        Most of it is then a constant, which costs an access nothing.
        """
        way, period = self.offset(rows, columns), _VECTORS * self.width
        return memory + (offset ^ way % period) + way // period * period


class Strip:
    """The lines of one operand that a tile needs. A row is whichever is contiguous in memory."""

    def __init__(
        self,
        thread: Thread,
        kernel: GpuMatrixKernel,
        factor: TileOperand,
        operand: KernelOperand,
        memory: AlignedPointer,
        lines: int,
        lines_left: Value,
    ) -> None:
        """`operand` is at the tile's first line, and `memory` is its part of the first stage."""
        self.builder, self.factor, self._operand = thread.builder, factor, operand
        self._kernel, self._memory = kernel, memory.of(operand.base.dtype)
        self._lines_left = lines_left.minimum(lines).convert(I32)
        rows, columns = self.oriented(lines, kernel.depth)
        self.panels = Panels(rows, kernel.instruction.itemsize)
        index = thread.index.convert(I32)
        self._own = index // _VECTORS, index % _VECTORS * factor.lanes
        self._turns = [
            (row, column)
            for row in range(0, rows, kernel.threads // _VECTORS)
            for column in range(0, columns, self.panels.width)
        ]
        self._fetched: list[tuple[AlignedPointer, Value]] = []

    def oriented(self, line: Number, step: Number) -> tuple[Number, Number]:
        """As a row and a column."""
        return (line, step) if self.factor.along_depth else (step, line)

    def stage(self, number: Value) -> AlignedPointer:
        return self._memory + number * (self._kernel.tile.stage_bytes // self.panels.itemsize)

    def fetch(self, first: Value, depth: Value, stage: Value) -> None:
        """Start to bring the steps from `first` into a stage."""
        steps_left = (depth - first).minimum(self._kernel.depth).convert(I32)
        rows_left, columns_left = self.oriented(self._lines_left, steps_left)
        pitch, _ = self.oriented(*self._operand.strides[-2:])
        row, column = self._own
        start = row.convert(I64) * pitch + column.convert(I64)
        start += first if self.factor.along_depth else first * pitch
        memory, own = self.stage(stage), self.panels.offset(row, column)
        for down, across in self._turns:
            is_inside = (row + down < rows_left) & (column + across < columns_left)
            place = self.panels.find(memory, own, down, across)
            self._copy(place, start + pitch * down + across, is_inside)

    def land(self) -> None:
        """Store what was fetched through registers."""
        for place, codes in self._fetched:
            place.store(codes)
        self._fetched.clear()

    def _copy(self, place: AlignedPointer, offset: Value, is_inside: Value) -> None:
        if self.builder.target.feeds_matrices:
            source = self._operand.pointer + offset
            size = is_inside.select(self.builder.constant(ALIGNMENT, I32), 0)
            name = "llvm.nvvm.cp.async.cg.shared.global.16.s"
            self.builder.perform(name, place.typed, source.typed, size)
        else:
            codes = (self._operand.pointer + is_inside.select(offset, 0)).load(self.factor.lanes)
            self._fetched.append((place, is_inside.select(codes, 0)))
