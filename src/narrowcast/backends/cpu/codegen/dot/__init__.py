"""The product kernel: pack, register tile, fused tail.

A task is one block of the result. For each block of the written order along the depth, it packs its
rows of `a` into scratch, then one panel of `b` at a time, and multiplies them into the block's
totals. Vectors always run across columns, so each result sees its terms in ascending order on every
target. At the end, the tail reads the totals while they are still in cache.
"""

from narrowcast.backends.cpu.codegen.dot.multiplier import TOTALS_STRIDE, Portion
from narrowcast.backends.cpu.codegen.dot.sweep import Matrix
from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.cpu.schedule.kernels import DotKernel
from narrowcast.backends.llvm.entry import unravel
from narrowcast.backends.llvm.rows import RowEmitter, totals_at


def emit_dot(entry: Worker, kernel: DotKernel) -> None:
    builder = entry.builder
    *batch, rows, columns = entry.shape
    depth, block_rows, block_columns, panel_stride = entry.numbers(4)
    a, b, tail = entry.operand(kernel.a[0]), entry.operand(kernel.b[0]), entry.operands(kernel.body)
    product = kernel.multiplier(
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
        with builder.loop(0, height) as row:
            operands = [operand.at([*matrix, top + row, left]) for operand in tail]
            totals = product.totals + row * TOTALS_STRIDE
            RowEmitter(entry, kernel.body, operands, total=totals_at(totals, entry)).run(breadth)
