"""A device with memory of its own: what it has to offer, its pool of memory, and data in that.

A device has one queue, which runs its work in order. So memory may return to the pool as soon as
the last work on it is queued: whatever uses it next comes later in the same queue.
"""

from __future__ import annotations

import gc
import importlib
import math
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from narrowcast.errors import AllocationError, DeviceError
from narrowcast.formats import Data
from narrowcast.ir import Shape
from narrowcast.support.memory import allocate
from narrowcast.targets import Target
from narrowcast.trace.regions import Region

IDLE_SHARE = 8
"""The pool keeps at most one part in this many of a device's memory for later."""

Launcher = Callable[[Sequence[Any]], None]
"""Queues one step, given its pointers."""


class Memory:
    """Bytes on a device. `handle` is an address in CUDA, and a buffer in OpenCL."""

    __slots__ = ("__weakref__", "device", "handle", "lender", "nbytes", "shared")

    def __init__(self, device: Device, handle: Any, nbytes: int, lender: object = None) -> None:
        self.device, self.handle, self.nbytes = device, handle, nbytes
        self.lender = lender
        """What keeps another library's memory alive. Without one, the memory is the pool's."""
        self.shared = lender is not None
        """Whether another library has seen it, and so may use it outside the device's queue."""

    @property
    def address(self) -> int:
        return int(self.handle)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.lender is None and not is_finalizing():
            self.device._take_back(self.handle, self.nbytes, self.shared)


class Device(ABC):
    """The abstract methods may be called only inside `with device.active()`."""

    stream: int | None = None
    """Its queue's number in DLPack, if it has one."""

    def __init__(self, name: str, model: str, target: Target, memory_bytes: int) -> None:
        self.name, self.model, self.target, self.memory_bytes = name, model, target, memory_bytes
        self.lock = threading.RLock()
        self._process = os.getpid()
        self._returned: deque[tuple[Any, int, bool]] = deque()
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._idle_bytes = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have the device to this thread."""
        if os.getpid() != self._process:
            raise forked_error(self.name)
        with self.lock, self._entered():
            yield

    def finish(self) -> None:
        """Wait for the work that this process has queued."""
        if os.getpid() == self._process:
            with self.active():
                self.synchronize()

    def allocate(self, nbytes: int) -> Memory:
        """At least `nbytes`, uninitialised, and aligned for any access."""
        step = min(max(1 << nbytes.bit_length() >> 4, 512), 2**21)  # Near sizes share blocks.
        size = max(-(-nbytes // step), 1) * step
        with self.active():
            self._sort_returned()
            if (handle := self._take_idle(size)) is not None:
                return Memory(self, handle, size)
            if size <= self.memory_bytes:
                with suppress(AllocationError):
                    return Memory(self, self._allocate(size), size)
                gc.collect()  # Python does not know what a cycle of small objects holds here.
                self.trim()
                with suppress(AllocationError):
                    return Memory(self, self._allocate(size), size)
        raise AllocationError(
            f"cannot allocate {nbytes:,} bytes on {self.name}, which has {self.memory_bytes:,} "
            "in all. Free some arrays, or use a smaller batch"
        )

    def trim(self) -> None:
        """Give the idle memory back to the driver."""
        with self.active():
            self._sort_returned()
            self.synchronize()
            for size in list(self._idle):
                while (handle := self._take_idle(size)) is not None:
                    self._free(handle)

    def _take_idle(self, size: int) -> Any:
        """In one step, since the garbage collector may trim the pool between any two."""
        try:
            handle = self._idle[size].pop()
        except IndexError:
            return None
        self._idle_bytes -= size
        return handle

    def _take_back(self, handle: Any, size: int, shared: bool) -> None:
        """The garbage collector calls this, at any moment, so it never waits for the lock."""
        self._returned.append((handle, size, shared))
        self._idle_bytes += size
        if self._idle_bytes > self.memory_bytes // IDLE_SHARE and self.lock.acquire(blocking=False):
            try:
                with suppress(DeviceError):  # A failed device fails again, when someone can listen.
                    self.trim()
            finally:
                self.lock.release()

    def _sort_returned(self) -> None:
        with suppress(IndexError):
            while True:
                handle, size, shared = self._returned.popleft()
                try:
                    if shared:
                        self.synchronize_all()
                finally:
                    self._idle[size].append(handle)

    def synchronize_all(self) -> None:
        """Wait for other libraries' work too."""
        self.synchronize()

    def precede(self, stream: int) -> None:
        """Make another library's stream wait for the work queued so far."""
        self.synchronize()

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the queue to empty."""

    @abstractmethod
    def upload(self, memory: Memory, source: Data) -> None:
        """Copy a contiguous array to the start of `memory`. It may be changed straight after."""

    @abstractmethod
    def download(self, destination: Data, memory: Memory, offset: int) -> None:
        """Fill a contiguous array, once the work queued so far is done. Offsets are in bytes."""

    @abstractmethod
    def copy(self, destination: Memory, to: int, source: Memory, start: int, nbytes: int) -> None:
        """Queue a copy between ranges that do not overlap."""

    @abstractmethod
    def locate(self, memory: Memory, offset: int) -> tuple[Any, int]:
        """A kernel's pointer to a place, aligned to 16 bytes, and the bytes from it to there."""

    @abstractmethod
    def load(self, code: bytes, shared_bytes: int = 0) -> Any:
        """The function named `kernel` in a module. It is unloaded when the last reference goes.

        Each launch gives it `shared_bytes` of shared memory, besides what it declares.
        """

    @abstractmethod
    def launcher(
        self, function: Any, grid: int, block: int, pointers: int, numbers: Sequence[int]
    ) -> Launcher:
        """A launch whose parameters are so many pointers, and then these 64-bit numbers."""

    @abstractmethod
    def _entered(self) -> AbstractContextManager[None]:
        """What the driver needs around its calls."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> Any: ...

    @abstractmethod
    def _free(self, handle: Any) -> None: ...


@dataclass(frozen=True, eq=False)
class DeviceData:
    """Stored data in a device's memory: the counterpart of a NumPy array of codes."""

    memory: Memory
    dtype: np.dtype[Any]
    region: Region
    """Counts elements from the start of `memory`."""

    @classmethod
    def empty(cls, device: Device, shape: Shape, dtype: np.dtype[Any]) -> DeviceData:
        return cls(device.allocate(math.prod(shape) * dtype.itemsize), dtype, Region.whole(shape))

    @classmethod
    def upload(cls, device: Device, array: Data) -> DeviceData:
        """A copy with the same strides. Whatever lies between the elements comes along."""
        region = Region(array.shape, tuple(stride // array.itemsize for stride in array.strides))
        span = region.span
        memory = device.allocate(len(span) * array.itemsize)
        if span:
            backward = tuple(axis for axis, stride in enumerate(array.strides, 1) if stride < 0)
            lowest = np.flip(array[None], backward)  # The new axis keeps rank 0 an array.
            with device.active():
                device.upload(memory, as_strided(lowest, (len(span),), (array.itemsize,)))
        return cls(memory, array.dtype, replace(region, offset=-span.start))

    @property
    def shape(self) -> Shape:
        return self.region.shape

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.region.strides)

    @property
    def offset(self) -> int:
        """The bytes before the first element."""
        return self.region.offset * self.itemsize

    def transpose(self, axes: Sequence[int]) -> DeviceData:
        return replace(self, region=self.region.seen_by(lambda data: data.transpose(axes))[0])

    def download(self) -> Data:
        """A copy that holds nothing but the elements."""
        span, device = self.region.span, self.memory.device
        block, _ = allocate((len(span),), self.dtype)
        if not span:
            return block.reshape(self.shape)
        with device.active():
            device.download(block, self.memory, span.start * self.itemsize)
        first = self.offset - span.start * self.itemsize
        view: Data = np.ndarray(self.shape, self.dtype, block, first, self.strides)
        return view if self.region.contiguous else view.copy()

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Data:
        return self.download()

    def overwrite(self, source: DeviceData) -> None:
        """Both must be contiguous and of one size, and must not overlap."""
        device, nbytes = self.memory.device, math.prod(self.shape) * self.itemsize
        if nbytes:
            with device.active():
                device.copy(self.memory, self.offset, source.memory, source.offset, nbytes)
                if self.memory.shared or source.memory.shared:
                    device.synchronize()


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeviceError(
            f"device {extra!r} needs narrowcast's extra of that name ({error}). "
            f"In a checkout: pip install '.[{extra}]'"
        ) from None


def forked_error(name: str) -> DeviceError:
    return DeviceError(
        f"{name} cannot be used in a process that was forked after its driver had started. "
        "Start workers with multiprocessing.get_context('spawn')"
    )
