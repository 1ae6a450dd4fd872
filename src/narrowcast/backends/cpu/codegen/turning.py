"""A map of transposed arrays, a square at a time: transpose into scratch, then run along rows."""

from dataclasses import replace

import numpy as np

from narrowcast.backends.cpu.codegen.dot.sweep import Matrix
from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.cpu.schedule.kernels import PADDING, SQUARE, TurningKernel
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.entry import KernelOperand, unravel
from narrowcast.backends.llvm.rows import RowEmitter, vector_lanes
from narrowcast.backends.llvm.values import Value

_STRIDE = SQUARE + 2 * PADDING


def emit_turning(entry: Worker, kernel: TurningKernel) -> None:
    builder, (*batch, rows, columns) = entry.builder, entry.shape
    operands, scratch = entry.operands(kernel.body), builder.at(entry.scratch)
    squares = {
        position: (scratch + number * SQUARE * _STRIDE).of(operands[position].base.dtype)
        for number, position in enumerate(kernel.turned)
    }
    grid = [*batch, (rows - 1) // SQUARE + 1, (columns - 1) // SQUARE + 1]
    with builder.loop(entry.begin, entry.end) as item:
        *matrix, down, across = unravel(item, grid)
        top, left = down * SQUARE, across * SQUARE
        height, breadth = (rows - top).minimum(SQUARE), (columns - left).minimum(SQUARE)
        corners = [operand.at([*matrix, top, left]) for operand in operands]
        for position, square in squares.items():
            _transpose(corners[position], square, height, breadth, vector_lanes(entry))
        with builder.loop(0, height) as row:
            moved = [
                replace(x, base=squares[at], offset=row * _STRIDE)
                if at in squares
                else replace(x, offset=x.offset + row * x.strides[-2])
                for at, x in enumerate(corners)
            ]
            RowEmitter(entry, kernel.body, moved).run(breadth)


def _transpose(
    corner: KernelOperand, square: Pointer, height: Value, breadth: Value, lanes: int
) -> None:
    """Codes are moved as they are, whatever they stand for."""
    code = np.dtype(f"uint{8 * square.dtype.itemsize}")
    width = 2 * lanes * 4 // max(code.itemsize, 4)
    matrix = Matrix(code, "steps", corner.strides[-1], corner.strides[-2], width)
    with square.builder.loop(0, breadth, width) as left:
        matrix.sweep(
            corner.pointer.of(code) + left * matrix.lane_stride,
            breadth - left,
            height,
            lambda row, codes: (square.of(code) + row * _STRIDE + left).store(codes),
        )
