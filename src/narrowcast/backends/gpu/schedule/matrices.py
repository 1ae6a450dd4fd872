"""A product as a launch of matrix instructions. No choice here changes a bit.

The kernel reads whole, aligned vectors of its instruction's codes, along either axis. Any other
operand is copied first, which costs far less than the product would lose by narrow reads.
"""

import math

from narrowcast.backends.gpu.schedule import tiles
from narrowcast.backends.gpu.schedule.copies import Copies, type_of, with_weight_in
from narrowcast.backends.gpu.schedule.kernels import (
    ALIGNMENT,
    THREADS,
    GpuMatrixKernel,
    MatrixTile,
    TileOperand,
)
from narrowcast.backends.gpu.schedule.launches import GpuLaunch, in_grids, lower_stage
from narrowcast.backends.gpu.schedule.vectors import dividing, widest_vector
from narrowcast.formats import DType, storage
from narrowcast.ir import Shape
from narrowcast.schedule.access import Access
from narrowcast.schedule.bodies import body_of, simplify_axes, sources_of
from narrowcast.schedule.stages import DotStage
from narrowcast.schedule.work import work_of
from narrowcast.targets import Target
from narrowcast.targets.matrices import MatrixInstruction

TILES = ((128, 256, (2, 4)), (128, 128, (2, 2)), (64, 64, (2, 2)))
"""Rows, columns and warps. A warp needs 64 by 64 results for shared memory to keep up with it."""

_TAIL_LANES = 4
"""The totals in one read of shared memory."""


def lower_matrix(
    stage: DotStage, target: Target, instruction: MatrixInstruction, tile: MatrixTile | None = None
) -> list[GpuLaunch]:
    """The copies that must come first, and the product, by default in the tile that suits it."""
    *batch, rows, columns = stage.shape
    copies, (a_type, b_type) = Copies(stage.source), stage.plan.inputs
    depth_last = stage.b.transposed([*range(len(batch)), -1, -2])
    a, a_factor = _in_vectors(copies, stage.a, (*batch, rows, stage.depth), a_type)
    b, b_factor = _in_vectors(copies, depth_last, (*batch, columns, stage.depth), b_type)
    shape, operands = simplify_axes(stage.shape, [a, b, *stage.accesses()[2:]], kept_last=2)
    tail = operands[2 : len(operands) - len(stage.parameters)]
    body = body_of(stage.term, tail, axis=-1)
    lanes = widest_vector(target, tail, -1, dividing(columns, _TAIL_LANES), len(body))
    initial = type_of(stage.parameters[0]) if stage.parameters else None
    tile = tile or _tile(shape, tiles_of(target, instruction))
    kernel = GpuMatrixKernel(
        len(shape), body, lanes, a_factor, b_factor, instruction, tile, initial
    )
    grid, sources = _count_tiles(shape, tile), sources_of(stage.term, stage.source)
    launch = GpuLaunch(kernel, grid, (*shape, stage.depth), operands, sources)
    before = [x for copy in copies.stages for x in lower_stage(copy, target)]
    return [*before, *in_grids([launch], work_of([stage]))]


def tiles_of(target: Target, instruction: MatrixInstruction) -> list[MatrixTile]:
    """Those that fit. Without asynchronous copies, registers hold the stage that is on its way."""
    every = (MatrixTile(*tile, stages=3 if target.feeds_matrices else 2) for tile in TILES)
    return [
        tile
        for tile in every
        if math.prod(tile.warps) * instruction.lanes <= THREADS
        and tile.shared_bytes <= target.shared_bytes
    ]


def _tile(shape: Shape, choices: list[MatrixTile]) -> MatrixTile:
    """The largest that is more than half full, and that gives the whole card work."""
    for tile in choices:
        is_filled = 2 * shape[-2] > tile.rows and 2 * shape[-1] > tile.columns
        if is_filled and _count_tiles(shape, tile) >= tiles.ENOUGH_BLOCKS:
            return tile
    return choices[-1]


def _count_tiles(shape: Shape, tile: MatrixTile) -> int:
    *batch, rows, columns = shape
    return math.prod(batch) * -(-rows // tile.rows) * -(-columns // tile.columns)


def _in_vectors(
    copies: Copies, access: Access, shape: Shape, dtype: DType
) -> tuple[Access, TileOperand]:
    """`shape` ends with the lines and the depth. A copy keeps the axis that is contiguous."""
    access, lanes = with_weight_in(access, dtype), ALIGNMENT // storage(dtype).itemsize
    along_depth = abs(access.strides[-2]) != 1 or abs(access.strides[-1]) == 1
    axes = [*range(len(shape) - 2), *((-2, -1) if along_depth else (-1, -2))]
    access, shape = access.transposed(axes), tuple(shape[axis] for axis in axes)
    *pitches, step = access.strides
    is_aligned = all(x % lanes == 0 for x in (access.offset, *pitches, shape[-1]))
    if not (type_of(access) == dtype and step == 1 and is_aligned):
        access = copies.of_matrices(access, shape, dtype, lanes)
    return access.transposed(axes), TileOperand(dtype, along_depth, lanes)
