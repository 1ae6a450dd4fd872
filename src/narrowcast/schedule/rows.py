"""When stages are over the same rows, so that whoever has a row can take it through all of them."""

from narrowcast.ir import Shape
from narrowcast.schedule.access import Access, coalesce, row_major
from narrowcast.schedule.stages import MapStage, ReduceStage, Stage


def fills_buffer(stage: Stage) -> bool:
    """Whether the stage writes all of a new buffer, in order."""
    if not (
        isinstance(stage, ReduceStage) or (isinstance(stage, MapStage) and not stage.overwrites)
    ):
        return False
    shape = stage.shape if isinstance(stage, MapStage) else stage.shape[:-1]
    buffer, _, strides, _ = stage.destination
    in_order = strides[: len(shape)] == row_major(shape)
    return in_order and buffer is not None and buffer.size == stage.items


def rows_read(shape: Shape, read: Access) -> int:
    """Into how many equal parts the loop and the buffer divide, each part reading only its own."""
    (rows, *sizes), [(row_stride, *strides)] = coalesce(shape, [read.strides])
    reaches = [(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)]
    lowest = read.offset + sum(reach for reach in reaches if reach < 0)
    highest = read.offset + sum(reach for reach in reaches if reach > 0)
    covers = read.buffer is not None and rows * row_stride == read.buffer.size
    return rows if covers and lowest >= 0 and highest < row_stride and not read.lookup else 1
