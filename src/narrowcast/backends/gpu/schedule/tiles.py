"""The tile of a product, and how its operands are read. No choice here changes a bit."""

import math

from narrowcast.backends.gpu.schedule.kernels import Side, Tile, TileOperand
from narrowcast.backends.gpu.schedule.vectors import dividing, widest_vector
from narrowcast.formats import DType, storage, wide
from narrowcast.ir import Shape, order
from narrowcast.schedule.access import Access
from narrowcast.targets import Target

LARGE = Tile(Side(16, 8), Side(16, 8), 16)
"""Four reads of shared memory feed 64 multiply-adds, so that arithmetic sets the pace."""
SHALLOW = LARGE._replace(depth=8)
"""For operands of which one access cannot fetch a thread's share. Registers would spill."""
MEDIUM = Tile(Side(16, 4), Side(16, 4), 16)
SMALL = Tile(Side(16, 1), Side(16, 1), 32)
ROW = Tile(Side(1, 1), Side(64, 1), 32)

ENOUGH_BLOCKS = 128
"""About one for each multiprocessor of a large card. With fewer, a smaller tile is faster."""


def choose(
    target: Target,
    shape: Shape,
    depth: int,
    a: Access,
    b: Access,
    accumulator: DType,
    emulates: bool,
) -> tuple[Tile, list[TileOperand]]:
    """Each operand is [..., lines, depth], so `b` is transposed."""

    def factors(tile: Tile) -> list[TileOperand]:
        sides = zip((a, b), shape[-2:], (tile.rows, tile.columns), strict=True)
        return [_factor(target, x, lines, depth, side, tile) for x, lines, side in sides]

    assert a.buffer is not None and b.buffer is not None
    tile = _tile(shape, a.buffer.dtype, b.buffer.dtype, accumulator, emulates)
    if tile is LARGE and any(x.lanes < 8 for x in factors(tile)):
        tile = SHALLOW
    return tile, factors(tile)


def _tile(shape: Shape, a: DType, b: DType, accumulator: DType, emulates: bool) -> Tile:
    *_, rows, columns = shape
    if rows == 1:
        return ROW
    if emulates or order.is_sequential(accumulator):
        return SMALL  # Each step rounds, in many instructions, so reading is not the cost.
    widest = max(storage(wide(dtype)).itemsize for dtype in (a, b, accumulator))
    for tile in (LARGE, MEDIUM) if widest <= 4 else (MEDIUM,):  # The sums must fit the registers.
        fills = 2 * rows > tile.rows.size and 2 * columns > tile.columns.size
        if fills and count_tiles(shape, tile) >= ENOUGH_BLOCKS // (1 if tile is LARGE else 4):
            return tile
    return SMALL


def count_tiles(shape: Shape, tile: Tile) -> int:
    *batch, rows, columns = shape
    return math.prod(batch) * -(-rows // tile.rows.size) * -(-columns // tile.columns.size)


def _factor(
    target: Target, operand: Access, lines: int, depth: int, side: Side, tile: Tile
) -> TileOperand:
    assert operand.buffer is not None
    *_, line_stride, step_stride = operand.strides
    along_depth = not line_stride or 0 < abs(step_stride) <= abs(line_stride)
    share = max(side.size * tile.depth // tile.threads, 1)
    most = dividing(depth, share) if along_depth else dividing(lines, min(share, side.size))
    lanes = widest_vector(target, [operand], -1 if along_depth else -2, most)
    return TileOperand(operand.buffer.dtype, along_depth, lanes)
