"""A convolution that reads its windows where they are, in an image of the accumulator's type.

Nothing of `a` is packed. An element is at the offset of its row plus that of its term, and the
scratch that would hold packed rows has a table of each.
"""

from collections.abc import Iterator, Sequence

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Portion
from narrowcast.backends.cpu.codegen.dot.tiles import Factors, FloatTiles
from narrowcast.backends.cpu.codegen.worker import runs
from narrowcast.backends.cpu.schedule.kernels import SHORT_TILE
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.values import I64, Value
from narrowcast.ir import order


class PatchTiles(FloatTiles):
    def pack_rows(self, block: Portion) -> None:
        self._image, self._terms = block.a.of(self.work), self.rows.of(I64)
        self._places = self._terms + order.PRODUCT_BLOCK
        count = self.kernel.patch_axes[0]
        _list_offsets(self._terms, self.a.axes[count:], block.first, block.steps)
        with self.builder.when(block.is_first):
            _list_offsets(self._places, self.a.axes[:count], block.top, block.height)
            with self.builder.loop(
                block.height, block.height + self.builder.target.tile_rows + SHORT_TILE
            ) as row:
                self._places[row] = 0  # The last tile's spare rows must read something.

    @property
    def rows_read(self) -> tuple[Value | Pointer, ...]:
        return self._image, self._terms, self._places

    def factors(self, top: Value, height: int) -> Factors:
        windows = self._windows(top, height)

        def elements(step: Value) -> Iterator[Value]:
            offset = self._terms[step]
            return (window[offset] for window in windows)

        return elements

    def _windows(self, top: Value, height: int) -> list[Pointer]:
        return [self._image + self._places[top + row] for row in range(height)]


class Depthwise(PatchTiles):
    """Each column is a channel, with a filter of its own."""

    def multiply(self, block: Portion) -> None:
        builder = self.builder
        with builder.loop(0, block.height, SHORT_TILE) as top:
            windows = [window + block.left for window in self._windows(top, SHORT_TILE)]
            builder.vector_loop(
                block.breadth,
                self.width,
                lambda left, count: self._tile(block, windows, top, left, count),
            )

    def _tile(
        self, block: Portion, windows: list[Pointer], top: Value, left: Value, count: Value | None
    ) -> None:
        totals = [self.totals + (top + row) * TOTALS_STRIDE + left for row in range(SHORT_TILE)]
        sums = [self.builder.variable(self.zero) for _ in totals]

        def add_terms(step: Value, weights: Value) -> None:
            offset = self._terms[step] + left
            for window, partial in zip(windows, sums, strict=True):
                elements = (window + offset).load(self.width, count)
                partial.set(self.fma(elements, weights, partial.get()))

        self.sweep_panel(block, left, add_terms)
        self.end_sums(totals, [partial.get() for partial in sums], block)


def _list_offsets(
    table: Pointer, axes: Sequence[tuple[Value, Value]], first: Value, count: Value
) -> None:
    """The offsets of `count` elements from the `first`, along axes with these sizes and strides."""
    builder, (sizes, strides) = table.builder, zip(*axes, strict=True)
    filled = builder.variable(0)
    with runs(builder, sizes, first, count) as (indices, length):
        start = builder.constant(0)
        for index, stride in zip(indices, strides, strict=True):
            start += index * stride
        with builder.loop(0, length) as index:
            table[filled.get() + index] = start + index * strides[-1]
        filled.set(filled.get() + length)
