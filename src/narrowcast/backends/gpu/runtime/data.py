"""Stored data in a device's memory: the counterpart of a NumPy array of codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from narrowcast.backends.gpu.runtime.device import Device, Memory
from narrowcast.formats import Data
from narrowcast.ir import Shape
from narrowcast.support.memory import allocate
from narrowcast.trace.regions import Region


@dataclass(frozen=True, eq=False)
class DeviceData:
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
