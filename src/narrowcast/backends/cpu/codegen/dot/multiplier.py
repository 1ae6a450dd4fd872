"""What every way of multiplying shares: its scratch, the rows of `a`, and the written order."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from narrowcast.backends.cpu.codegen.dot.sweep import STREAMS, Matrix, Visit
from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.cpu.schedule.kernels import BLOCK_COLUMNS, BLOCK_ROWS, PADDING, DotKernel
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.legalize import Element, legalize, register_type
from narrowcast.backends.llvm.rows import ANY_NAN
from narrowcast.backends.llvm.values import Value
from narrowcast.ir import order

TOTALS_STRIDE = BLOCK_COLUMNS + PADDING


class Portion(NamedTuple):
    """A task's part of one block of the written order."""

    a: Pointer
    b: Pointer
    height: Value
    breadth: Value
    steps: Value
    is_first: Value
    top: Value
    left: Value
    first: Value
    """The row, the column and the term of the whole product at which it starts."""
    matrix: list[Value]
    """Its indices in the batch."""


class Multiplier(ABC):
    depth = order.PRODUCT_BLOCK
    """How many terms it takes at a time."""

    def __init__(
        self, entry: Worker, kernel: DotKernel, a: Matrix, b: Matrix, panel_stride: Value
    ) -> None:
        self.builder, self.kernel, self.width = entry.builder, kernel, kernel.width
        self.a, self.b, self.panel_stride = a, b, panel_stride
        self.b_type = b.dtype
        self.sequential = order.is_sequential(kernel.accumulator)
        self.work = register_type(kernel.work)
        self.stride = order.PRODUCT_BLOCK + PADDING
        self.zero = self.builder.constant(0, self.work, self.width)
        rows, panel, _ = kernel.scratch_elements
        self.rows = self.builder.at(entry.scratch, self.work)
        self.panel = self.rows + rows
        self.totals = self.panel + panel

    @property
    def nan_bits(self) -> int:
        """How many leading bits of its mantissa a NaN among the totals may use."""
        return ANY_NAN

    @abstractmethod
    def multiply(self, block: Portion) -> None:
        """Add the product of the packed rows and `b` to the totals."""

    def pack_rows(self, block: Portion) -> None:
        builder = self.builder
        group = STREAMS if self.a.layout == "lanes" else BLOCK_ROWS
        with (
            builder.loop(0, block.height, group) as top,
            builder.loop(0, block.steps, self.width) as start,
        ):
            self.a.sweep(
                block.a + top * self.a.step_stride + start * self.a.lane_stride,
                block.steps - start,
                (block.height - top).minimum(group),
                lambda row, values: self.pack_row(top + row, start, values),
            )

    def pack_row(self, row: Value, start: Value, values: Value) -> None:
        (self.rows + row * self.stride + start).store(values.convert(self.work))

    def panel_of(self, block: Portion, left: Value) -> Pointer:
        return block.b + left // self.width * self.panel_stride

    def next_panel(self, block: Portion, left: Value) -> Pointer:
        """It is asked for during the work on this one, so that it need not be waited for."""
        following = (left // self.width + 1) * self.panel_stride
        is_last = left + self.width >= block.breadth
        return block.b + is_last.select(block.steps * self.b.step_stride, following)

    def sweep_panel(self, block: Portion, left: Value, visit: Visit) -> None:
        """Visit the values of `b` in the columns from `left`, for each step of the block."""
        self.b.sweep(self.panel_of(block, left), block.breadth - left, block.steps, visit)

    def fma(self, a: Value, b: Value, partial: Value) -> Value:
        operands = [
            Element(a.spread(self.width), self.a.dtype),
            Element(b, self.b_type),
            Element(partial, self.kernel.accumulator),
        ]
        return legalize("fma", operands, self.kernel.accumulator).convert(self.work)

    def begin_sum(self, total: Pointer, block: Portion) -> Value:
        if self.sequential:
            return block.is_first.select(self.zero, total.load(self.width))
        return self.zero

    def end_sums(self, totals: list[Pointer], sums: list[Value], block: Portion) -> None:
        scalar = register_type(self.kernel.accumulator)

        def store() -> None:
            for total, partial in zip(totals, sums, strict=True):
                total.store(partial)

        def add() -> None:
            for total, partial in zip(totals, sums, strict=True):
                added = total.load(self.width).convert(scalar) + partial.convert(scalar)
                total.store(added.convert(self.work))

        if self.sequential:
            store()
        else:
            self.builder.either(block.is_first, store, add)
