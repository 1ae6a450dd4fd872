"""The product kernel: pack, register tile, fused tail.

A task is one block of the result. For each block of the written order along the depth, it decodes
its rows of `a` into scratch, then one panel of `b` at a time, and multiplies them tile by tile into
the block's totals. Vectors always run across columns, so each result sees its terms in ascending
order on every target. At the end, the tail reads the totals while they are still in cache.
"""

from narrowcast.codegen.builder import Pointer
from narrowcast.codegen.entry import Entry, unravel
from narrowcast.codegen.legalize import Element, legalize, register_type
from narrowcast.codegen.rows import Row, totals_at
from narrowcast.codegen.sweep import Matrix
from narrowcast.codegen.values import Value
from narrowcast.ir import order
from narrowcast.schedule.kernels import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    PADDING,
    VECTOR_COLUMNS,
    DotKernel,
)

_TOTALS_STRIDE = BLOCK_COLUMNS + PADDING
_STREAMS = 8
"""How many rows of a row-major matrix are read side by side. Prefetchers follow only a few."""


def emit_dot(entry: Entry, kernel: DotKernel) -> None:
    builder = entry.builder
    *batch, rows, columns = entry.shape
    depth, block_rows, block_columns, panel_stride = entry.numbers(4)
    a, b, tail = entry.operand(kernel.a[0]), entry.operand(kernel.b[0]), entry.operands(kernel.body)
    product = _Product(
        entry,
        kernel,
        Matrix(*kernel.a, a.strides[-1], a.strides[-2], kernel.width),
        Matrix(*kernel.b, b.strides[-1], b.strides[-2], kernel.width),
        panel_stride,
    )
    grid = [*batch, (rows - 1) // block_rows + 1, (columns - 1) // block_columns + 1]
    with builder.loop(entry.begin, entry.end) as task:
        *matrix, down, across = unravel(task, grid)
        top, left = down * block_rows, across * block_columns
        height, breadth = (rows - top).minimum(block_rows), (columns - left).minimum(block_columns)
        with builder.loop(0, depth, order.PRODUCT_BLOCK) as first:
            steps = (depth - first).minimum(order.PRODUCT_BLOCK)
            product.pack_rows(a.at([*matrix, top, first]).pointer, height, steps)
            panels = b.at([*matrix, first]).pointer + left // kernel.width * panel_stride
            if kernel.single_row:
                product.multiply_row(panels, breadth, steps, first.equals(0))
            else:
                product.multiply_tiles(panels, height, breadth, steps, first.equals(0))
        with builder.loop(0, height) as row:
            operands = [operand.at([*matrix, top + row, left]) for operand in tail]
            totals = product.totals + row * _TOTALS_STRIDE
            Row(entry, kernel.body, operands, total=totals_at(totals, entry)).run(breadth)


class _Product:
    def __init__(
        self, entry: Entry, kernel: DotKernel, a: Matrix, b: Matrix, panel_stride: Value
    ) -> None:
        self.builder, self.kernel, self.width = entry.builder, kernel, kernel.width
        self.a, self.b, self.panel_stride = a, b, panel_stride
        self.sequential = order.is_sequential(kernel.accumulator)
        self.tile_rows = 1 if kernel.single_row else self.builder.target.tile_rows
        self.work = register_type(kernel.work)
        self.stride = order.PRODUCT_BLOCK + PADDING
        self.zero = self.builder.constant(0, self.work, self.width)
        # Scratch holds the rows of `a`, then a panel of `b` or a row of partial sums, then totals.
        self.rows = self.builder.at(entry.scratch, self.work)
        self.panel = self.rows + self.stride * (1 if kernel.single_row else BLOCK_ROWS)
        self.totals = self.panel + (
            VECTOR_COLUMNS if kernel.single_row else self.width * self.stride
        )

    def pack_rows(self, corner: Pointer, height: Value, steps: Value) -> None:
        builder = self.builder
        group = _STREAMS if self.a.layout == "lanes" else BLOCK_ROWS
        with builder.loop(0, height, group) as top, builder.loop(0, steps, self.width) as start:
            into = self.rows + top * self.stride + start
            self.a.sweep(
                corner + top * self.a.step_stride + start * self.a.lane_stride,
                steps - start,
                (height - top).minimum(group),
                lambda row, values: (into + row * self.stride).store(values.convert(self.work)),
            )
        # The last tile's spare rows are never read back, but stale subnormals would slow it.
        whole_tiles = (height + (self.tile_rows - 1)) // self.tile_rows * self.tile_rows
        with builder.loop(height, whole_tiles) as row, builder.loop(0, steps, self.width) as start:
            (self.rows + row * self.stride + start).store(self.zero)

    def multiply_tiles(
        self, panels: Pointer, height: Value, breadth: Value, steps: Value, is_first: Value
    ) -> None:
        builder, width = self.builder, self.width
        with builder.loop(0, breadth, width) as left:
            self.b.sweep(
                panels + left // width * self.panel_stride,
                breadth - left,
                steps,
                lambda step, values: (self.panel + step * width).store(values.convert(self.work)),
            )
            with builder.loop(0, height, self.tile_rows) as top:
                rows, corner = (
                    self.rows + top * self.stride,
                    self.totals + top * _TOTALS_STRIDE + left,
                )
                totals = [corner + row * _TOTALS_STRIDE for row in range(self.tile_rows)]
                sums = [builder.variable(self._begin_block(total, is_first)) for total in totals]
                with builder.loop(0, steps) as step:
                    b_values, a_column = (self.panel + step * width).load(width), rows + step
                    for row, partial in enumerate(sums):
                        partial.set(self._fma(a_column[row * self.stride], b_values, partial.get()))
                for total, partial in zip(totals, sums, strict=True):
                    self._end_block(total, partial.get(), is_first)

    def multiply_row(self, panels: Pointer, breadth: Value, steps: Value, is_first: Value) -> None:
        """Each element of `b` is used once, so it goes from memory straight into the sums."""
        builder, width, sums = self.builder, self.width, self.panel
        with builder.loop(0, breadth, width) as left:
            (sums + left).store(self._begin_block(self.totals + left, is_first))
        group = _STREAMS if self.b.layout == "lanes" else order.PRODUCT_BLOCK
        with builder.loop(0, steps, group) as first, builder.loop(0, breadth, width) as left:
            partial, a_values = builder.variable((sums + left).load(width)), self.rows + first
            self.b.sweep(
                panels + first * self.b.step_stride + left // width * self.panel_stride,
                breadth - left,
                (steps - first).minimum(group),
                lambda step, values: partial.set(self._fma(a_values[step], values, partial.get())),
            )
            (sums + left).store(partial.get())
        with builder.loop(0, breadth, width) as left:
            self._end_block(self.totals + left, (sums + left).load(width), is_first)

    def _fma(self, a: Value, b: Value, partial: Value) -> Value:
        operands = [
            Element(a.spread(self.width), self.a.dtype),
            Element(b, self.b.dtype),
            Element(partial, self.kernel.accumulator),
        ]
        return legalize("fma", operands, self.kernel.accumulator).convert(self.work)

    def _begin_block(self, total: Pointer, is_first: Value) -> Value:
        return is_first.select(self.zero, total.load(self.width)) if self.sequential else self.zero

    def _end_block(self, total: Pointer, partial: Value, is_first: Value) -> None:
        if not self.sequential:
            scalar = register_type(self.kernel.accumulator)
            added = total.load(self.width).convert(scalar) + partial.convert(scalar)
            partial = is_first.select(partial, added.convert(self.work))
        total.store(partial)
