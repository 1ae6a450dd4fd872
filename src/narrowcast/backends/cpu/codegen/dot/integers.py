"""A product of int8 codes and packed unsigned ones, each with a scale for every block.

A run of up to 32 terms is added exactly, in integers. Its sum, less the zero point times the sum of
the row's codes, is below 2**24 and so exact in float32. One fused multiply-add by the product of
the two scales then adds it to the total. The runs go from first to last, so the bits are the same
for any target, number of rows and number of threads.

Weights enter four bits at a time, so that sixteen products fit in 16 bits: 16 * 15 * 128 < 2**15.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.backends.cpu.codegen.dot.decoded import WORD, Decoder
from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Portion
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.values import BYTE, F32, I32, Scalar, Value
from narrowcast.formats.dtypes import INT8

_I16, _U16 = np.dtype("int16"), np.dtype("uint16")
_LONGEST_RUN, _TILE_ROWS = 32, 4
SHORTEST_RUN = 16
"""It is whole words of any codes, and leaves a packed row room for the factors of its runs."""

Quads = Callable[[int], Sequence[Value]]
"""For the n-th four terms of a run, a word of four bytes for each column: for codes of 8 bits,
those of their low halves and then those of their high halves."""


class _Integers(Decoder):
    """A packed row has `depth` codes, then for each run its scale and the negated sum of it."""

    @property
    def run(self) -> int:
        return math.gcd(self.codes.size, _LONGEST_RUN)

    def row_at(self, row: Value | int) -> Pointer:
        return (self.rows + row * self.stride).of(INT8)

    def factors_at(self, row: Pointer, start: Value) -> Pointer:
        return (row + self.depth).of(F32) + start // self.run * 2

    def pack_row(self, row: Value, start: Value, values: Value) -> None:
        (self.row_at(row) + start).store(values)

    def pack_rows(self, block: Portion) -> None:
        super().pack_rows(block)
        builder, scales = self.builder, self.row_scales
        assert scales is not None
        with builder.loop(0, block.height) as row, builder.loop(0, block.steps, self.run) as start:
            codes = (self.row_at(row) + start).load(self.run).convert(_I16)
            total = builder.call(f"llvm.vector.reduce.add.{codes.suffix}", [codes], _I16)
            place = [row.like(0), block.top + row, (block.first + start) // self.codes.size]
            factors = self.factors_at(self.row_at(row), start)
            factors[0], factors[1] = scales.at(place).pointer.load(), (-total).convert(F32)

    def quads(self, panel: Pointer, start: Value) -> Quads:
        """Straight from the packed words."""
        bits, per_word = self.codes.bits, self.codes.per_word // 4
        mask = (2 ** min(bits, 4) - 1) * 0x01010101
        first = panel.of(WORD) + start // self.codes.per_word * self.width

        def quad(index: int) -> list[Value]:
            words = (first + index // per_word * self.width).load(self.width)
            lowest = index % per_word * bits
            return [(words >> shift) & mask for shift in range(lowest, lowest + bits, 4)]

        return quad

    def scaled_sums(
        self, rows: list[Pointer], start: Value, quads: Quads, parameters: list[Pointer]
    ) -> list[tuple[Value, Value]]:
        """For each row, the exact sums of one run, and what to multiply them by."""
        sums: dict[tuple[int, int], Value] = {}
        for index in range(self.run // 4):
            halves = quads(index)
            for number, row in enumerate(rows):
                four = (row + start).of(WORD)[index].spread(self.width)
                for half, weights in enumerate(halves):
                    products, key = _multiply_bytes(weights, four), (number, half)
                    sums[key] = sums[key] + products if index else products
        assert self.codes.affine is not None
        shared, results = self.shared_values(parameters), []
        zero, scale = (shared[at] for at in self.codes.affine)
        for number, row in enumerate(rows):
            total = _add_neighbours(sums[number, 0], 1)
            if (number, 1) in sums:
                total += _add_neighbours(sums[number, 1], 16)
            factors = self.factors_at(row, start)
            centred = zero.intrinsic("fma", factors[1], total.convert(F32))
            results.append((centred, scale * factors[0]))
        return results


class IntegerRow(_Integers):
    depth = 4096

    def row_at(self, row: Value | int) -> Pointer:
        return self.panel.of(INT8)  # A single row has no other use for it, and it is larger.

    def multiply(self, block: Portion) -> None:
        builder, run_bytes = self.builder, self.run * self.width * self.codes.bits // 8
        with builder.loop(0, block.breadth, self.width) as left:
            panel, upcoming = self.panel_of(block, left), self.next_panel(block, left)
            earlier = (self.totals + left).load(self.width)
            total = builder.variable(block.is_first.select(self.zero, earlier))
            with builder.loop(0, block.steps, self.run) as start:
                for line in range(0, run_bytes, 64):
                    (upcoming + start * self.b.step_stride + line).prefetch()
                parameters = self.parameters_at(block, left, start)
                quads = self.quads(panel, start)
                ((sums, scale),) = self.scaled_sums([self.row_at(0)], start, quads, parameters)
                total.set(sums.intrinsic("fma", scale, total.get()))
            (self.totals + left).store(total.get())


class IntegerTiles(_Integers):
    depth = 512

    def pack_rows(self, block: Portion) -> None:
        super().pack_rows(block)
        builder = self.builder
        whole_tiles = (block.height + (_TILE_ROWS - 1)) & -_TILE_ROWS
        with (  # The spare rows are never read back, but stale subnormals would slow their tile.
            builder.loop(block.height, whole_tiles) as row,
            builder.loop(0, block.steps, self.run) as start,
        ):
            self.factors_at(self.row_at(row), start).store(builder.constant(0, F32, 2))
        with (
            builder.when(block.is_first),
            builder.loop(0, whole_tiles) as row,
            builder.loop(0, block.breadth, self.width) as left,
        ):
            (self.totals + row * TOTALS_STRIDE + left).store(self.zero)

    def multiply(self, block: Portion) -> None:
        builder, width = self.builder, self.width
        halves = -(-self.codes.bits // 4)

        def unpacked(start: Value, index: int, half: int) -> Pointer:
            return self.panel.of(WORD) + ((start // 4 + index) * halves + half) * width

        with builder.loop(0, block.breadth, width) as left:
            with builder.loop(0, block.steps, self.run) as start:
                quads = self.quads(self.panel_of(block, left), start)
                for index in range(self.run // 4):
                    for half, words in enumerate(quads(index)):
                        unpacked(start, index, half).store(words)
            with (
                builder.loop(0, block.height, _TILE_ROWS) as top,
                builder.loop(0, block.steps, self.run) as start,
            ):
                results = self.scaled_sums(
                    [self.row_at(top + row) for row in range(_TILE_ROWS)],
                    start,
                    lambda index: [unpacked(start, index, x).load(width) for x in range(halves)],
                    self.parameters_at(block, left, start),
                )
                for row, (sums, scale) in enumerate(results):
                    total = self.totals + (top + row) * TOTALS_STRIDE + left
                    total.store(sums.intrinsic("fma", scale, total.load(width)))


def _multiply_bytes(unsigned: Value, signed: Value) -> Value:
    """From two vectors of words, the 16-bit sum of the products of each two neighbouring bytes."""
    if unsigned.builder.target.multiplies_bytes:
        return _x86(
            "pmadd.ub.sw", "pmaddubs.w", unsigned.reinterpret(BYTE), signed.reinterpret(BYTE), _I16
        )
    a, b = unsigned.reinterpret(_U16), signed.reinterpret(_I16)
    return (a & 255).bitcast(_I16) * ((b << 8) >> 8) + (a >> 8).bitcast(_I16) * (b >> 8)


def _add_neighbours(sums: Value, factor: int) -> Value:
    """`factor` times the 32-bit sum of each two 16-bit lanes."""
    if sums.builder.target.multiplies_bytes:
        return _x86("pmadd.wd", "pmaddw.d", sums, sums.like(factor), I32)
    words = sums.reinterpret(I32)
    return (((words << 16) >> 16) + (words >> 16)) * factor


def _x86(avx2: str, avx512: str, a: Value, b: Value, result: Scalar) -> Value:
    """An instruction that halves the number of lanes, on vectors of two registers."""
    builder, lanes = a.builder, a.lanes // 2
    is_wide = builder.target.vector_bytes == 64
    name = f"llvm.x86.avx512.{avx512}.512" if is_wide else f"llvm.x86.avx2.{avx2}"
    pairs = zip(a.split(lanes), b.split(lanes), strict=True)
    low, high = (builder.call(name, pair, result, lanes // 2) for pair in pairs)
    return low.shuffle(range(lanes), high)
