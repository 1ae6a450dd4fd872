"""A product by Arm's `bfmmla`, which adds a 2x4 times a 4x2 matrix of bfloat16 to 2x2 totals.

Its arithmetic is that of the matrix unit "arm". No Arm processor has run this code, so every call
of a kernel first tries the instruction against the emulation, and does without it if they differ.
"""

import math
import operator
from functools import reduce

import numpy as np

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Multiplier, Portion
from narrowcast.backends.cpu.codegen.dot.pairs import bfloat16_codes
from narrowcast.backends.cpu.codegen.dot.sweep import Matrix
from narrowcast.backends.cpu.codegen.dot.tiles import FloatTiles
from narrowcast.backends.cpu.codegen.dot.units import EmulatedUnit
from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.cpu.schedule.kernels import DotKernel
from narrowcast.backends.llvm.builder import Builder, Pointer, first_lanes
from narrowcast.backends.llvm.units import Factor, add_block, factor
from narrowcast.backends.llvm.values import F32, Like, Value
from narrowcast.formats import BFLOAT16
from narrowcast.formats.units import MatrixUnit

RULE = MatrixUnit("arm").rule(BFLOAT16, BFLOAT16)

_CODE = np.dtype("uint16")
_TERMS, _SIDE = 4, 8
"""Of one instruction; and the rows and columns of a tile, whose totals fill 16 registers."""


def multiply_add(totals: Value, a: Value, b: Value) -> Value:
    """The codes of two rows, and of two columns. The totals are row by row."""
    builder, floats = totals.builder, "<8 x bfloat>"
    factors = (f"{floats} {builder.named(f'bitcast {x.typed} to {floats}')}" for x in (a, b))
    return builder.call("llvm.aarch64.neon.bfmmla", [totals, *factors], F32, 4)


class MatrixTiles(Multiplier):
    """Rows are packed in pairs, four terms of each in turn, and so are a panel's columns."""

    def __init__(
        self, entry: Worker, kernel: DotKernel, a: Matrix, b: Matrix, panel_stride: Value
    ) -> None:
        super().__init__(entry, kernel, a, b, panel_stride)
        assert self.width == _SIDE and not kernel.single_row and not kernel.initial
        self._plain = (EmulatedUnit if kernel.rule else FloatTiles)(
            entry, kernel, a, b, panel_stride
        )
        self.depth, self.sequential = self._plain.depth, bool(kernel.rule)
        self._is_sound = passes_probe(self.builder)

    def pack_rows(self, block: Portion) -> None:
        self._steps, own = block.steps, super().pack_rows
        self.builder.either(
            self._is_sound, lambda: own(block), lambda: self._plain.pack_rows(block)
        )

    def pack_row(self, row: Value, start: Value, values: Value) -> None:
        codes = first_lanes(self._steps - start, _SIDE).select(bfloat16_codes(values), 0)
        place = self._pair_of_rows(row & -2) + start * 2 + (row & 1) * _TERMS
        for number, terms in enumerate(codes.split(_TERMS)):
            (place + number * 2 * _TERMS).store(terms)

    def _pair_of_rows(self, row: Value) -> Pointer:
        return (self.rows + row * self.stride).of(_CODE)

    def multiply(self, block: Portion) -> None:
        own, plain = self._multiply, self._plain.multiply
        self.builder.either(self._is_sound, lambda: own(block), lambda: plain(block))

    def _multiply(self, block: Portion) -> None:
        builder = self.builder
        with builder.loop(0, block.breadth, _SIDE) as left:
            self._pack_panel(block, left)
            used = self.rows, self.panel, self.totals, left, block.steps, block.height
            with (
                builder.subroutine(*used, block.is_first),
                builder.loop(0, block.height, _SIDE) as top,
            ):
                self._tile(block, top, left)

    def _pack_panel(self, block: Portion, left: Value) -> None:
        builder, panel = self.builder, self.panel.of(_CODE)

        def pack_step(step: Value, values: Value) -> None:
            (panel + step * _SIDE).store(bfloat16_codes(values))

        self.sweep_panel(block, left, pack_step)
        for beyond in range(_TERMS - 1):
            pack_step(block.steps + beyond, self.zero)
        by_column = [term * _SIDE + column for column in range(_SIDE) for term in range(_TERMS)]
        with builder.loop(0, block.steps, _TERMS) as step:
            place = panel + step * _SIDE
            place.store(place.load(_TERMS * _SIDE).shuffle(by_column))

    def _tile(self, block: Portion, top: Value, left: Value) -> None:
        """Rows past the block's last hold anything, and nothing reads their totals."""
        builder, pairs = self.builder, range(0, _SIDE, 2)
        totals = [self.totals + (top + row) * TOTALS_STRIDE + left for row in range(_SIDE)]
        before = [self.begin_sum(total, block) for total in totals]
        sums = {
            (row, x): builder.variable(
                before[row].shuffle([x, x + 1, _SIDE + x, _SIDE + x + 1], before[row + 1])
            )
            for row in pairs
            for x in pairs
        }
        with builder.loop(0, block.steps, _TERMS) as step:
            panel = self.panel.of(_CODE) + step * _SIDE
            a = {x: (self._pair_of_rows(top + x) + step * 2).load(2 * _TERMS) for x in pairs}
            b = {x: (panel + x * _TERMS).load(2 * _TERMS) for x in pairs}
            for (row, column), square in sums.items():
                square.set(multiply_add(square.get(), a[row], b[column]))
        squares = {place: square.get().split() for place, square in sums.items()}
        after = (
            Value.joined([squares[row & -2, x & -2][row % 2 * 2 + x % 2] for x in range(_SIDE)])
            for row in range(_SIDE)
        )
        self.end_sums(totals, [row + 0.0 for row in after], block)


_NORMAL, _LARGEST = 2.0**-126, 2.0**128 - 2.0**104
_TRIALS: list[tuple[list[float], ...]] = [
    # The totals, two rows, and two columns. First the layout, with every product another number.
    ([0.5, 0.25, 0.125, 0], [1, 2, 3, 5, 7, 11, 13, 17], [19, 23, 29, 31, 37, 41, 43, 47]),
    # Which sums round, and how.
    ([-1, 1, 3, -1.5], [1, 2**-30, 0, 0, 2**-24, 0, 2**-24, 2**-40], [1, -1, 1, 1, 0, 1, -1, 3]),
    # Subnormal totals, operands, products and sums.
    (
        [_NORMAL / 2, 0, -_NORMAL, 0],
        [_NORMAL / 2, 2**-64, 0, 0, 0, 0, 1.5 * _NORMAL, -_NORMAL],
        [2**100, 0, 1, 0, 0, 2**-63, 1, 1],
    ),
    # Overflow, and Inf times zero.
    (
        [_LARGEST, _LARGEST, 0, 0],
        [2**103, 0, 0, 0, 0, 0, -math.inf, 0],
        [1.5, 0, 0, 0, 2, 0, 1, 0],
    ),
]


def passes_probe(builder: Builder) -> Value:
    """Whether the instruction gives the emulation's results, which LLVM works out ahead."""
    return reduce(operator.and_, (_agrees(builder, *trial) for trial in _TRIALS))


def _agrees(builder: Builder, *trial: list[float]) -> Value:
    totals, a, b = (Value.joined([builder.constant(x, F32) for x in each]) for each in trial)
    actual = multiply_add(totals, bfloat16_codes(a), bfloat16_codes(b))
    for first in range(0, _TERMS, RULE.block):

        def pairs(at: Like, first: int = first) -> tuple[Factor, Factor]:
            assert isinstance(at, int)
            x, y = first + at, _TERMS + first + at
            return factor(a.shuffle([x, x, y, y]), RULE, 0), factor(b.shuffle([x, y] * 2), RULE, 1)

        totals = add_block(RULE, pairs, [], totals)
    return ~(actual.differs(totals) & ~(actual.is_nan() & totals.is_nan())).any()
