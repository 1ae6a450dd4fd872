"""When stages are over the same rows, so that whoever has a row can take it through all of them."""

import math

from narrowcast.ir import Shape
from narrowcast.schedule.access import Access, coalesce, row_major
from narrowcast.schedule.stages import DotStage, MapStage, ReduceStage, Stage


def fills_buffer(stage: Stage) -> bool:
    """Whether the stage writes all of a new buffer, in order."""
    if isinstance(stage, ReduceStage):
        shape = stage.shape[:-1]
    elif isinstance(stage, DotStage) or (isinstance(stage, MapStage) and not stage.overwrites):
        shape = stage.shape
    else:
        return False
    buffer, _, strides, _ = stage.destination
    size = math.prod(shape) if isinstance(stage, DotStage) else stage.items
    return strides[: len(shape)] == row_major(shape) and buffer is not None and buffer.size == size


def rows_read(shape: Shape | None, read: Access) -> int:
    """Into how many equal parts the loop and the buffer divide, each part reading only its own."""
    if shape is None:
        return 1
    (rows, *sizes), [(row_stride, *strides)] = coalesce(shape, [read.strides])
    reaches = [(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)]
    lowest = read.offset + sum(reach for reach in reaches if reach < 0)
    highest = read.offset + sum(reach for reach in reaches if reach > 0)
    covers = read.buffer is not None and rows * row_stride == read.buffer.size
    return rows if covers and lowest >= 0 and highest < row_stride and not read.lookup else 1
