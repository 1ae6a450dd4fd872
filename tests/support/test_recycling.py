"""Large results reuse the memory of dead ones, and never that of live ones."""

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.support import memory

SIZE = memory.RECYCLED_FROM
filled = nc.jit(lambda value: np.broadcast_to(value, SIZE) + value)


def result_of(value):
    return np.asarray(filled(np.uint8(value)))


def test_a_dead_result_is_reused():
    first = result_of(1).ctypes.data
    taken = np.ones(SIZE + memory.ALIGNMENT, np.uint8)  # This gets that place if it was freed.
    assert result_of(2).ctypes.data == first != taken.ctypes.data


@pytest.mark.parametrize(
    "view", [lambda x: x[::2][5:], memoryview, np.from_dlpack, lambda x: nc.asarray(x)[7:]]
)
def test_any_view_keeps_a_result_alive(view):
    kept = view(result_of(1))
    assert result_of(5)[-1] == 10
    assert np.all(np.asarray(kept) == 2)


def test_spare_blocks_are_bounded():
    blocks = [memory.allocate((SIZE + extra,), np.dtype("uint8")) for extra in range(12)]
    del blocks
    assert memory.SPARE_KEPT / 2 < sum(memory._spare) <= memory.SPARE_KEPT
