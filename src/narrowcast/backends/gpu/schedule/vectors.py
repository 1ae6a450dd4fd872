"""How many elements a thread reads or writes at once. A GPU faults on a vector out of alignment."""

from collections.abc import Sequence

from narrowcast.backends.gpu.schedule.kernels import ALIGNMENT
from narrowcast.formats import storage
from narrowcast.schedule.access import Access
from narrowcast.targets import Target

_MOST_OPERATIONS = 1024
"""A GPU has no vector arithmetic, so a body's code grows with its lanes."""


def widest_vector(
    target: Target, operands: Sequence[Access], axis: int, most: int, operations: int = 1
) -> int:
    """The most lanes along `axis`, a power of two up to `most`, that every operand allows.

    The narrowest operand gets a whole access, unless the widest would then need more than two.
    """
    if target.dialect == "spirv":  # LLVM 22 fails there on some selects between vectors.
        return 1
    moving = [x for x in operands if x.buffer and x.strides[axis]]
    if not moving or any(x.strides[axis] != 1 for x in moving):
        return 1
    counts = [_in_one_access(x) for x in moving]
    lanes = min(max(counts), 2 * min(counts))
    while lanes > 1 and not (
        lanes <= min(most, _MOST_OPERATIONS // operations)
        and all(_is_aligned(x, axis, lanes) for x in moving)
    ):
        lanes //= 2
    return lanes


def dividing(size: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides `size`."""
    return min(size & -size, most)


def _in_one_access(operand: Access) -> int:
    assert operand.buffer is not None
    return ALIGNMENT // storage(operand.buffer.dtype).itemsize


def _is_aligned(operand: Access, axis: int, lanes: int) -> bool:
    moves = list(operand.strides)
    moves[axis] = operand.lookup[0] if operand.lookup else 0
    unit = min(lanes, _in_one_access(operand))
    return all(move % unit == 0 for move in (operand.offset, *moves))
