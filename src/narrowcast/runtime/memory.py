"""Aligned memory: results, and the workspace that a thread's runs share."""

import math
import threading
from typing import Any

import numpy as np

from narrowcast.errors import AllocationError
from narrowcast.formats import Data
from narrowcast.ir import Shape

ALIGNMENT = 64
WORKSPACE_KEPT = 256 * 2**20
"""A thread keeps a workspace of up to this many bytes between runs, to save the page faults."""

_threads = threading.local()


def address_of(array: Data) -> int:
    return int(array.ctypes.data)


def allocate(shape: Shape, dtype: np.dtype[Any]) -> tuple[Data, int]:
    """An uninitialised array that starts on a cache line, and its address."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        block = np.empty(nbytes + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise AllocationError(f"cannot allocate {nbytes:,} bytes for an array of {shape}") from None
    address = address_of(block)
    skip = -address % ALIGNMENT
    return np.ndarray(shape, dtype, block, skip), address + skip


def workspace(nbytes: int) -> tuple[Data, int]:
    """Memory for one run, and its address. A signal handler's run, meanwhile, gets its own."""
    kept: tuple[Data, int] | None = vars(_threads).pop("workspace", None)
    if kept is not None and kept[0].size >= nbytes:
        return kept
    return allocate((nbytes,), np.dtype(np.uint8))


def keep_workspace(memory: Data, address: int) -> None:
    if memory.size <= WORKSPACE_KEPT:
        _threads.workspace = memory, address
