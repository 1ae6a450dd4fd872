"""Read a strip of a matrix as one decoded vector for each step, whatever its layout in memory.

This is all the packing that a product needs: `a` is swept into rows, `b` into panels, and with a
single row, `b` is swept straight into the accumulators.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from narrowcast.backends.cpu.schedule.kernels import Layout
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.legalize import Element, from_memory, legalize
from narrowcast.backends.llvm.values import Like, Value
from narrowcast.formats import DType, storage
from narrowcast.ir import order

Visit = Callable[[Value, Value], None]
STREAMS = 8
"""How many rows of a row-major matrix are read side by side. Prefetchers follow only a few."""


@dataclass(frozen=True)
class Matrix:
    dtype: DType
    layout: Layout
    lane_stride: Value
    step_stride: Value
    lanes: int
    axes: Sequence[tuple[Value, Value]] = ()
    """For patches: the size and the stride of each axis of its rows, and then of its terms."""
    rounding: DType | None = None

    @property
    def code_bytes(self) -> int:
        return storage(self.dtype).itemsize

    def sweep(self, corner: Pointer, valid: Value, steps: Value, visit: Visit) -> None:
        """Emit `visit(step, vector)` for each step in order. Only `valid` lanes are meaningful."""
        builder = corner.builder

        def decoded(step: Value, codes: Value) -> None:
            values = from_memory(codes, self.dtype)
            if self.rounding:
                wide = Element(values, self.dtype)
                values = legalize("cast", [wide], self.rounding, dtype=self.rounding)
            visit(step, values)

        def by_rows(count: Value | None) -> None:
            with builder.loop(0, steps) as step:
                decoded(step, (corner + step * self.step_stride).load(self.lanes, count))

        if self.layout == "panels":
            by_rows(None)
            return
        if self.layout == "lanes":
            builder.either(valid >= self.lanes, lambda: by_rows(None), lambda: by_rows(valid))
            return
        done: Like = self._by_tiles(corner, valid, steps, decoded) if self.layout == "steps" else 0
        offsets = builder.lane_numbers(self.lanes).minimum(valid - 1) * self.lane_stride
        with builder.loop(done, steps) as step:
            decoded(step, (corner + step * self.step_stride).gather(offsets))

    def _by_tiles(self, corner: Pointer, valid: Value, steps: Value, visit: Visit) -> Value:
        """Transpose whole tiles in registers, and return how many steps that covered.

        The tiles are of 32-bit words, so that narrow codes are transposed two or four at a time.
        Taking a word apart in ascending order assumes that the target is little-endian.
        """
        builder, code = corner.builder, corner.dtype
        word = np.dtype(f"uint{8 * max(code.itemsize, 4)}")
        per_word, side = word.itemsize // code.itemsize, self.lanes // 2
        lines = [
            corner + (valid - 1).minimum(lane) * self.lane_stride for lane in range(self.lanes)
        ]
        tile = builder.stack(word, side * self.lanes)
        covered = steps & -(side * per_word)
        with builder.loop(0, covered, side * per_word) as first:
            for half in (0, side):
                words = [(line + first).of(word) for line in lines[half : half + side]]
                for line in lines[half : half + side]:
                    (line + first + order.PRODUCT_BLOCK).prefetch()
                for index, column in enumerate(_transposed(words)):
                    (tile + (index * self.lanes + half)).store(column)
            with builder.loop(0, side) as index_in_tile:
                column = (tile + index_in_tile * self.lanes).load(self.lanes)
                for part in range(per_word):
                    codes = (column >> (8 * code.itemsize * part)).convert(code)
                    visit(first + index_in_tile * per_word + part, codes)
        return covered


def _transposed(lines: list[Pointer]) -> list[Value]:
    """The columns of a square of words, with a row at each of `lines`.

    Shuffles across a register's 16-byte groups are slow, so loads put each group in its place.
    Then log2(group) rounds of interleaving transpose the small squares, side by side.
    """
    side = len(lines)
    group = min(side, 16 // lines[0].dtype.itemsize)
    half = group // 2
    low = [
        start + lane + offset
        for start in range(0, side, group)
        for lane in range(half)
        for offset in (0, side)
    ]
    high = [pick + half for pick in low]
    columns: list[Value] = []
    for first in range(0, side, group):
        rows = (lines[row::group] for row in range(group))
        vectors = [_joined([(line + first).load(group) for line in each]) for each in rows]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [a.shuffle(picks, b) for a, b in pairs for picks in (low, high)]
        columns += vectors
    return columns


def _joined(vectors: list[Value]) -> Value:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return vectors[0]
