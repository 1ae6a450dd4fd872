"""Aligned memory: results, and the workspace that a thread's runs share."""

import ctypes
import math
import mmap
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.errors import AllocationError
from narrowcast.support.limits import require_memory

ALIGNMENT = 64
WORKSPACE_KEPT = 256 * 2**20
"""A thread keeps a workspace of up to this many bytes between runs, to save the page faults."""
RECYCLED_FROM, SPARE_KEPT = 2**25, 128 * 2**20
"""The C library reuses smaller blocks itself. Of larger ones, this many bytes are kept."""

_spare: dict[int, NDArray[Any]] = {}
_threads = threading.local()
_BYTE = np.dtype(np.uint8)
_after_header = memoryview((ctypes.c_char * 2**62).from_address(object.__basicsize__))
_after_header = _after_header.cast("B").cast("q")
"""At `id(x) // 8`, the word that follows the header of the object `x`."""
_empty, _view = np.empty, np.ndarray  # Python cannot cache look-ups in a module with `__getattr__`.


def address_of(array: NDArray[Any]) -> int:
    """`PyArray_DATA`, which follows the object's header. `array.ctypes` takes far longer."""
    return _after_header[id(array) >> 3]


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[NDArray[Any], int]:
    """An uninitialised array that starts on a cache line, and its address."""
    nbytes = math.prod(shape) * dtype.itemsize
    require_memory(nbytes, f"an array of {shape}")
    return allocate_bytes(nbytes, shape, dtype)


def require_room(result_bytes: int, workspace_bytes: int) -> None:
    """Check all of a run at once: the system counts no block as taken until it is written to."""
    kept = vars(_threads).get("workspace")
    if kept is not None and kept[0].size >= workspace_bytes:
        workspace_bytes = 0
    fresh = result_bytes + workspace_bytes - sum(tuple(_spare))
    require_memory(max(fresh, 0), "a program's results and workspace")


def allocate_bytes(
    nbytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[NDArray[Any], int]:
    """`allocate`, for a caller that knows the size already, and that there is room."""
    try:
        size = nbytes + ALIGNMENT
        block = _empty(size, _BYTE) if size < RECYCLED_FROM else _recycled(size)
    except (MemoryError, ValueError):
        raise AllocationError(f"cannot allocate {nbytes:,} bytes for an array of {shape}") from None
    address = address_of(block)
    skip = -address % ALIGNMENT
    return _view(shape, dtype, block, skip), address + skip


def _recycled(size: int) -> NDArray[Any]:
    """A block that comes back for reuse once the last view of it is gone.

    The system clears every page of a fresh one, which takes longer than most kernels that fill it.
    Finalizers run at any moment, so the spare blocks take no lock: each dict operation is atomic.
    """
    block = _spare.pop(size, None)
    if block is None:
        drop_spares()  # The sizes have changed, and the old blocks would only add to the peak.
        block = _empty(size, _BYTE)
    lent = np.frombuffer(block.data, _BYTE)  # NumPy makes this the base of every view.
    weakref.finalize(lent, _keep_spare, block).atexit = False
    return lent


def drop_spares() -> None:
    _spare.clear()


def _keep_spare(block: NDArray[Any]) -> None:
    if block.size + sum(tuple(_spare)) <= SPARE_KEPT:
        _spare[block.size] = block


def release_pages(constant: NDArray[Any]) -> None:
    """If a constant is part of a mapped file, give back the memory that reading the file took."""
    owner: Any = constant
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    # A private mapping that has been written to would lose its contents.
    if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and hasattr(owner, "madvise"):
        owner.madvise(mmap.MADV_DONTNEED)


def workspace(nbytes: int) -> tuple[NDArray[Any], int]:
    """Memory for one run, and its address. A signal handler's run, meanwhile, gets its own."""
    kept: tuple[NDArray[Any], int] | None = vars(_threads).pop("workspace", None)
    if kept is not None and kept[0].size >= nbytes:
        return kept
    if kept is not None:  # Lengths often creep up, and each new block's pages must be cleared.
        nbytes = max(nbytes, min(3 * kept[0].size // 2, WORKSPACE_KEPT))
    return allocate_bytes(nbytes, (nbytes,), _BYTE)


def keep_workspace(memory: NDArray[Any], address: int) -> None:
    if memory.size <= WORKSPACE_KEPT:
        _threads.workspace = memory, address
