"""A product with the bits of a matrix unit, by emulating it.

Packing finds each element's exponent once. A row then takes one block at a time, across a panel.
Each block waits for the last one's total, so a few rows take turns.
"""

from functools import partial

import numpy as np

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Multiplier, Portion
from narrowcast.backends.cpu.codegen.dot.sweep import Matrix
from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.cpu.schedule.kernels import DotKernel
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.units import Factor, add_block, factor, largest_exponents
from narrowcast.backends.llvm.values import F32, I32, Like, Value

_SHORT = np.dtype("int16")
_TURNS = 8


class EmulatedUnit(Multiplier):
    depth = 128
    """One run between promotions. It leaves half of each packed row for the exponents."""

    def __init__(
        self, entry: Worker, kernel: DotKernel, a: Matrix, b: Matrix, panel_stride: Value
    ) -> None:
        super().__init__(entry, kernel, a, b, panel_stride)
        assert kernel.rule is not None and kernel.rule.promotion in (0, self.depth)
        self.rule = kernel.rule
        self._initial = entry.operand(kernel.initial) if kernel.initial else None
        self._exponents = self.builder.stack(_SHORT, self.depth * self.width)

    def pack_rows(self, block: Portion) -> None:
        super().pack_rows(block)
        builder, whole = self.builder, self._in_whole_blocks(block.steps)
        with builder.loop(0, block.height) as row, builder.loop(block.steps, whole) as step:
            self.pack_row(row, step, builder.constant(0, F32))

    def pack_row(self, row: Value, start: Value, values: Value) -> None:
        """An exponent fills both halves of a word, which one load can spread over a register."""
        value, exponent = factor(values, self.rule, 0)
        place = self.rows + row * self.stride + start
        place.store(value)
        (place + self.depth).of(I32).store((exponent << 16) | (exponent & 0xFFFF))

    def _pack_step(self, step: Value, values: Value) -> None:
        value, exponent = factor(values, self.rule, 1)
        (self.panel + step * self.width).store(value)
        (self._exponents + step * self.width).store(exponent.convert(_SHORT))

    def _in_whole_blocks(self, steps: Value) -> Value:
        return (steps + (self.rule.block - 1)) & -self.rule.block

    def multiply(self, block: Portion) -> None:
        builder, steps = self.builder, self._in_whole_blocks(block.steps)
        with builder.loop(0, block.breadth, self.width) as left:
            with builder.when(block.is_first):
                self.start_totals(block, left)
            self.sweep_panel(block, left, self._pack_step)
            with builder.loop(block.steps, steps) as step:
                self._pack_step(step, self.zero)
            totals, used = self.totals + left, (self.rows, self.panel, self._exponents)
            with (
                builder.subroutine(*used, totals, steps, block.height),
                builder.loop(0, block.height, _TURNS) as top,
            ):
                count = (block.height - top).minimum(_TURNS)
                rows = self.rows + top * self.stride
                self._add_rows(rows, totals + top * TOTALS_STRIDE, count, steps)

    def start_totals(self, block: Portion, left: Value) -> None:
        def store(row: Value, values: Value) -> None:
            (self.totals + row * TOTALS_STRIDE + left).store(values + 0.0)

        if self._initial is None:
            with self.builder.loop(0, block.height) as row:
                store(row, self.zero)
            return
        assert self.kernel.initial is not None
        *_, down, across = self._initial.strides
        corner = self._initial.at([*block.matrix, block.top, block.left + left]).pointer
        initial = Matrix(self.kernel.initial, "strided", across, down, self.width)
        initial.sweep(corner, block.breadth - left, block.height, store)

    def _add_rows(self, rows: Pointer, totals: Pointer, count: Value, steps: Value) -> None:
        builder, width, promotes = self.builder, self.width, bool(self.rule.promotion)
        sums = builder.stack(F32, _TURNS * width)
        with builder.loop(0, count) as row:
            start = self.zero if promotes else (totals + row * TOTALS_STRIDE).load(width)
            (sums + row * width).store(start)
        with builder.loop(0, steps, self.rule.block) as first:
            self._add_block(rows, first, sums, count)
        with builder.loop(0, count) as row:
            total, new = totals + row * TOTALS_STRIDE, (sums + row * width).load(width)
            total.store(total.load(width) + new if promotes else new)

    def _add_block(self, rows: Pointer, first: Value, sums: Pointer, count: Value) -> None:
        """The exponents get a loop of their own, so that the products need not wait for them."""
        builder, width, rule = self.builder, self.width, self.rule
        ahead = builder.stack(_SHORT, len(rule.groups) * _TURNS * width)
        with builder.loop(0, count) as row:
            found = largest_exponents(rule, partial(self._pair, rows + row * self.stride, first))
            for group, exponent in enumerate(found):
                (ahead + (row + group * _TURNS) * width).store(exponent)
        with builder.loop(0, count) as row:
            pairs, total = partial(self._pair, rows + row * self.stride, first), sums + row * width
            largest = [(ahead + (row + x * _TURNS) * width).load(width) for x in range(len(found))]
            total.store(add_block(rule, pairs, largest, total.load(width)))

    def _pair(self, row: Pointer, first: Value, at: Like) -> tuple[Factor, Factor]:
        width, place = self.width, row + first + at
        words = (place + self.depth).of(I32).load().spread(width // 2)
        a = Factor(place.load().spread(width), words.reinterpret(_SHORT))
        b = ((x + first * width + at * width).load(width) for x in (self.panel, self._exponents))
        return a, Factor(*b)
