"""A matrix times a matrix, one register tile at a time, by fused multiply-add."""

from collections.abc import Callable

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Multiplier, Portion
from narrowcast.backends.llvm.values import Value

Update = Callable[[Value, Value, Value], Value]
"""From a packed element of `a`, a packed vector of `b` and a vector of sums, the new sums."""


class Tiles(Multiplier):
    terms_per_step = 1
    """How many terms of a sum one packed element holds."""

    def pack_rows(self, block: Portion) -> None:
        super().pack_rows(block)
        # The last tile's spare rows are never read back, but stale subnormals would slow it.
        builder, tile_rows = self.builder, self.builder.target.tile_rows
        whole_tiles = (block.height + (tile_rows - 1)) // tile_rows * tile_rows
        with (
            builder.loop(block.height, whole_tiles) as row,
            builder.loop(0, block.steps, self.width) as start,
        ):
            self.pack_row(row, start, self.zero)

    def multiply(self, block: Portion) -> None:
        with self.builder.loop(0, block.breadth, self.width) as left:
            self.sweep_panel(block, left, self.pack_step)
            self.multiply_panel(block, left)

    def pack_step(self, step: Value, values: Value) -> None:
        (self.panel + step * self.width).store(values.convert(self.work))

    def multiply_panel(self, block: Portion, left: Value) -> None:
        self.run_tiles(block, left, self.builder.target.tile_rows, self.fma)

    def run_tiles(self, block: Portion, left: Value, tile_rows: int, update: Update) -> None:
        builder, width = self.builder, self.width
        steps = (block.steps + (self.terms_per_step - 1)) // self.terms_per_step
        upcoming = self.next_panel(block, left)
        used = self.rows, self.panel, self.totals, upcoming, self.b.step_stride, left, steps
        # In the midst of the whole kernel, LLVM sometimes spills the sums.
        with (
            builder.subroutine(*used, block.height, block.is_first),
            builder.loop(0, block.height, tile_rows) as top,
        ):
            rows, corner = self.rows + top * self.stride, self.totals + top * TOTALS_STRIDE + left
            totals = [corner + row * TOTALS_STRIDE for row in range(tile_rows)]
            sums = [builder.variable(self.begin_sum(total, block)) for total in totals]
            ahead = upcoming + (top // tile_rows % self.terms_per_step) * steps * self.b.step_stride
            with builder.loop(0, steps) as step:
                b_values, a_column = (self.panel + step * width).load(width), rows + step
                for row, partial in enumerate(sums):
                    partial.set(update(a_column[row * self.stride], b_values, partial.get()))
                if self.b.layout in ("lanes", "panels"):
                    (ahead + step * self.b.step_stride).prefetch()
            self.end_sums(totals, [partial.get() for partial in sums], block)
