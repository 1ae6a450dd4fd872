"""How a product on the CPU is turned, cut into tasks, and packed. No choice here changes a bit."""

import math

from narrowcast.backends.cpu.schedule import kernels
from narrowcast.backends.cpu.schedule.kernels import DotKernel, Layout
from narrowcast.formats.dtypes import UINT8
from narrowcast.ir import Shape
from narrowcast.ir.sizes import derived, typical
from narrowcast.schedule.access import Access, Buffer, Panels
from narrowcast.schedule.bodies import count_gathers

_TERMS_PER_GATHER, _TERMS_PER_TURN = 64, 6
"""How many terms of a product take as long as gathering one element, or as transposing one."""
_WEIGHTS_SHARED = 6
"""A task of weights is this much wider than tall. Threads that divide the rows keep their own
from one layer to the next, and share only what nobody writes."""


def is_better_transposed(
    rows: int,
    columns: int,
    depth: int,
    tile: tuple[int, int],
    a: Access,
    b: Access,
    tail: list[Access],
) -> bool:
    """The transposed product has the same terms. It may fill its tiles better, but it scatters."""
    if 1 in (rows, columns):
        return rows > 1
    straight = count_gathers(tail, -1), _turns(a, -1), _turns(b, -1, is_second=True)
    turned = count_gathers(tail, -2), _turns(b, -2), _turns(a, -2, is_second=True)
    # Only a short side fills its tiles so unevenly that it is worth a program for each answer.
    sides = (x if typical(x) <= tile[1] else typical(x) for x in (rows, columns))
    return bool(derived(_is_cheaper_transposed, *sides, typical(depth), tile[1], turned, straight))


def _turns(matrix: Access, axis: int, is_second: bool = False) -> bool:
    """Whether packing it, with vectors along `axis`, takes a transposition on every run."""
    is_packed = is_second and matrix.buffer is not None and matrix.buffer.kind == "weight"
    return not is_packed and typical(matrix.strides[axis]) != 1


def _is_cheaper_transposed(
    rows: int, columns: int, depth: int, width: int, turned: Shape, straight: Shape
) -> bool:
    def cost(height: int, breadth: int, gathers: int, turns_a: int, turns_b: int) -> int:
        terms = max(height + height % 2, kernels.SHORT_TILE) * -(-breadth // width) * width
        terms += (height * turns_a + breadth * turns_b) * _TERMS_PER_TURN
        return terms * depth + rows * columns * gathers * _TERMS_PER_GATHER

    return cost(columns, rows, *turned) < 0.95 * cost(rows, columns, *straight)


def task_size(kernel: DotKernel, rows: int, columns: int, tile_rows: int, parts: int) -> Shape:
    """The rows and columns of a task: as many as fit, in blocks that `parts` threads can share."""
    if kernel.single_row and kernel.b[1] not in ("lanes", "panels"):
        return 1, kernel.width  # Each column is then read from its start to its end.
    most_columns = kernels.VECTOR_COLUMNS if kernel.single_row else kernels.BLOCK_COLUMNS
    fixed = (
        most_columns,
        tile_rows,
        kernel.width,
        _WEIGHTS_SHARED if kernel.b[1] == "panels" else 1,
    )
    return tuple(derived(_task_side, axis, rows, columns, parts, *fixed) for axis in (0, 1))


def _task_side(
    axis: int,
    rows: int,
    columns: int,
    parts: int,
    most_columns: int,
    tile_rows: int,
    width: int,
    aspect: int,
) -> int:
    down, across = -(-rows // kernels.BLOCK_ROWS), -(-columns // most_columns)

    multiple = math.gcd(tile_rows, kernels.SHORT_TILE)

    def split(size: int, blocks: int, unit: int) -> int:
        return -(-size // (blocks * unit)) * unit

    while down * across < 16 * parts and down * across % parts:
        height, breadth = split(rows, down, multiple), split(columns, across, width)
        if breadth > width and (breadth >= aspect * height or height <= 2 * tile_rows):
            across += 1
        elif height > 2 * tile_rows:
            down += 1
        else:
            break
    return split(columns, across, width) if axis else split(rows, down, multiple)


def as_panels(b: Access, depth: int, columns: int, width: int, bits: int = 0) -> Access:
    """A weight matrix as panels, which the weight store makes once. Packed codes are bytes."""
    assert b.buffer is not None and b.buffer.weight is not None
    panels = Panels(b.offset, (depth, columns), b.strides[-2:], width, bits)
    dtype, step = (UINT8, width * bits // 8) if bits else (b.buffer.dtype, width)
    size = -(-columns // width) * depth * step
    buffer = Buffer(dtype, size, "weight", weight=b.buffer.weight, panels=panels)
    return Access(buffer, 0, (*b.strides[:-2], step, 1))


def parameter_panels(parameter: Access, blocks: int, columns: int, width: int) -> Access:
    """Panels of a parameter of codes, to be read at a block and at a panel's first column."""
    varies = parameter.strides[-2] != 0
    blocks = blocks if varies else 1
    panels = as_panels(parameter, blocks, columns, width)
    return panels._replace(strides=(*panels.strides[:-2], width * varies, blocks))


def layout_of(lane_stride: int, step_stride: int) -> Layout:
    return "lanes" if lane_stride == 1 else "steps" if step_stride == 1 else "strided"
