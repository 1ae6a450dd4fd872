"""The product kernel: pack, register tile, fused tail.

A task is one block of the result. For each block of the written order along the depth, it packs its
rows of `a` into scratch, then one panel of `b` at a time, and multiplies them into the block's
totals. Vectors always run across columns, so each result sees its terms in ascending order on every
target. At the end, the tail reads the totals while they are still in cache.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Portion
from narrowcast.backends.cpu.codegen.dot.sweep import Matrix
from narrowcast.backends.cpu.codegen.worker import Worker, run_repeatably, runs
from narrowcast.backends.cpu.schedule.kernels import DotKernel
from narrowcast.backends.llvm.entry import unravel
from narrowcast.backends.llvm.rows import RowEmitter, totals_at, vector_lanes
from narrowcast.backends.llvm.values import Value


def emit_dot(entry: Worker, kernel: DotKernel) -> None:
    builder = entry.builder
    columns = entry.shape[-1]
    depth, block_rows, block_columns, panel_stride = entry.numbers(4)
    axes = [(size, stride) for size, stride in map(entry.numbers, [2] * sum(kernel.patch_axes))]
    a, b, tail = entry.operand(kernel.a[0]), entry.operand(kernel.b[0]), entry.operands(kernel.body)
    product = kernel.multiplier(
        entry,
        kernel,
        Matrix(*kernel.a, a.strides[-1], a.strides[-2], kernel.width, axes, kernel.roundings[0]),
        Matrix(*kernel.b, b.strides[-1], b.strides[-2], kernel.width, (), kernel.roundings[1]),
        panel_stride,
    )
    with _tasks(entry, kernel, block_rows, block_columns) as (matrix, top, height, left):
        breadth = (columns - left).minimum(block_columns)
        with builder.loop(0, depth, product.depth) as first, builder.when(entry.is_healthy()):
            block = Portion(
                a=a.at([*matrix, top, first]).pointer,
                b=b.at([*matrix, first]).pointer + left // kernel.width * panel_stride,
                height=height,
                breadth=breadth,
                steps=(depth - first).minimum(product.depth),
                is_first=first.equals(0),
                top=top,
                left=left,
                first=first,
                matrix=matrix,
            )
            product.pack_rows(block)
            product.multiply(block)
        with _tail_rows(entry, kernel, matrix, top, height) as (row, place):
            operands = [operand.at([*place, left]) for operand in tail]
            totals = product.totals + row * TOTALS_STRIDE

            def tail_of(lanes: int) -> RowEmitter:
                total, nan_bits = totals_at(totals, lanes), product.nan_bits
                return RowEmitter(
                    entry, kernel.body, operands, lanes=lanes, total=total, total_nan_bits=nan_bits
                )

            run_repeatably(tail_of, breadth, vector_lanes(entry))


@contextmanager
def _tasks(
    entry: Worker, kernel: DotKernel, block_rows: Value, block_columns: Value
) -> Iterator[tuple[list[Value], Value, Value, Value]]:
    """Loop over this call's blocks. Gives the matrix, the top row, the height, the left column."""
    builder, (*batch, rows, columns) = entry.builder, entry.shape
    if kernel.by_rows:
        with (
            entry.rows([*batch, rows]) as ((*matrix, first), run),
            builder.loop(0, run, block_rows) as done,
            builder.loop(0, columns, block_columns) as left,
        ):
            yield matrix, first + done, (run - done).minimum(block_rows), left
        return
    if kernel.splits_rows:
        batch, rows = [rows.like(1)] * len(batch), math.prod(batch, start=rows)
    grid = [*batch, (rows - 1) // block_rows + 1, (columns - 1) // block_columns + 1]
    with builder.loop(entry.begin, entry.end) as task:
        *matrix, down, across = unravel(task, grid)
        top = down * block_rows
        yield matrix, top, (rows - top).minimum(block_rows), across * block_columns


@contextmanager
def _tail_rows(
    entry: Worker, kernel: DotKernel, matrix: list[Value], top: Value, height: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """Loop over a block's rows. Gives each one's number in the block, and its indices."""
    builder = entry.builder
    if not kernel.splits_rows:
        with builder.loop(0, height) as row:
            yield row, [*matrix, top + row]
        return
    done = builder.variable(0)
    with runs(builder, entry.shape[:-1], top, height) as ((*outer, first), length):
        with builder.loop(0, length) as row:
            yield done.get() + row, [*outer, first + row]
        done.set(done.get() + length)
