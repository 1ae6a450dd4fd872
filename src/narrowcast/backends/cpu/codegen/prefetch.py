"""Ask for memory before it is needed. The hardware falls behind on several streams."""

from narrowcast.backends.llvm.rows import Row
from narrowcast.backends.llvm.values import BYTE, Value

CACHE_LINE = 64
_BYTES_AHEAD = 4096


def prefetch_streams(row: Row, start: Value) -> None:
    """For each array that `row` reads in order, ask for one vector's worth further on."""
    if len(row.operands) == 1:  # The hardware follows a lone stream better without help.
        return
    for position, operand in row.operands.items():
        op, _, index, _, step = row.body[position]
        if op == "load" and step == "next" and not index:
            here = (operand.pointer + start).of(BYTE)
            for line in range(0, row.lanes * operand.base.dtype.itemsize, CACHE_LINE):
                (here + (_BYTES_AHEAD + line)).prefetch()
