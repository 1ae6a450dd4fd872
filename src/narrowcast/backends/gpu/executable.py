"""A GPU program linked to its kernels and weights. The host steps through it and queues launches.

A run returns once its work is queued. It waits for the device only to read a flag or the status
word, or if another library may touch one of its arguments afterwards.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from narrowcast.backends.device import Device, DeviceData, Launcher, Memory
from narrowcast.backends.gpu.cuda import libraries
from narrowcast.backends.gpu.cuda.calls import Request, VendorCall
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.backends.gpu.schedule.launches import GpuLaunch
from narrowcast.backends.gpu.schedule.program import GpuProgram
from narrowcast.formats import Data, storage
from narrowcast.ir import index_error
from narrowcast.schedule.access import Access, Buffer
from narrowcast.schedule.stages import BranchStep, LoopStep, walk

STARTS_KEPT = 32
"""How many placings of its arguments an executable keeps a program for."""

T = TypeVar("T")
_CLEAR = np.zeros(2, np.int64)


class Linked:
    """A program with all that it needs on one device."""

    def __init__(
        self,
        device: Device,
        program: GpuProgram,
        functions: Mapping[Any, Any],
        weights: Mapping[Buffer, DeviceData],
    ) -> None:
        self.device, self.program, self.weights = device, program, weights
        self.clear = DeviceData.upload(device, _CLEAR).memory
        """The status of every run, if nothing can set it. Kernels read it all the same."""
        self.launchers: dict[Any, Launcher] = {}
        with device.active():
            for step in walk(program.steps):
                if isinstance(step, GpuLaunch):
                    buffers, numbers = program.arguments[step]
                    self.launchers[step] = device.launcher(
                        functions[step.kernel], step.grid, step.block, len(buffers), numbers
                    )
                elif isinstance(step, VendorCall):
                    assert isinstance(device, CudaDevice)
                    self.launchers[step] = libraries.prepare_and_try(device, step)


class GpuExecutable:
    """Takes data on its device or on the host. Any thread may call it.

    Launches are planned for where the arguments start, which decides how wide an access may be. If
    a library refuses a product, they are planned again without it. No run changes its arguments,
    so one that had begun can start afresh.
    """

    def __init__(
        self,
        device: Device,
        link: Callable[[tuple[int, ...], frozenset[Request]], Linked],
        input_count: int,
    ) -> None:
        self.device, self._refused = device, frozenset[Request]()
        self._link, self._aligned = lru_cache(maxsize=STARTS_KEPT)(link), (0,) * input_count
        self._linked(self._aligned)

    @property
    def program(self) -> GpuProgram:
        return self._linked(self._aligned).program

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        def attempt() -> list[Any]:
            run = self._prepare(arguments)
            with self.device.active():
                run.perform(run.program.steps)
            return run.outputs

        return self._despite_refusals(attempt)

    def profile(self, arguments: Sequence[Any]) -> list[tuple[Any, float]]:
        """Run the steps one at a time, and give the seconds until each was done."""
        run, timings = self._prepare(arguments), []
        with self.device.active():
            self.device.synchronize()
            for step in run.program.steps:
                start = time.perf_counter()
                run.perform([step])
                self.device.synchronize()
                timings.append((step, time.perf_counter() - start))
        return timings

    def _linked(self, starts: tuple[int, ...]) -> Linked:
        return self._despite_refusals(lambda: self._link(starts, self._refused))

    def _despite_refusals(self, attempt: Callable[[], T]) -> T:
        while True:
            known = self._refused
            try:
                return attempt()
            except libraries.Refusal as refusal:
                if refusal.request is None or refusal.request in known:
                    raise
                self._refused |= {refusal.request}

    def _prepare(self, arguments: Sequence[Data | DeviceData]) -> _Run:
        device = self.device
        inputs = [
            x if isinstance(x, DeviceData) else DeviceData.upload(device, x) for x in arguments
        ]
        places = [device.locate(x.memory, x.offset) for x in inputs]
        starts = tuple(rest // x.itemsize for x, (_, rest) in zip(inputs, places, strict=True))
        return _Run(self._linked(starts), inputs, [pointer for pointer, _ in places])


class _Run:
    """The memory of one call."""

    def __init__(self, linked: Linked, inputs: list[DeviceData], pointers: list[Any]) -> None:
        self._linked, self._inputs, self._pointers = linked, inputs, pointers
        self._device = device = linked.device
        self.program = program = linked.program
        self.outputs = [
            DeviceData.empty(device, x.shape, storage(x.dtype)) for x in program.outputs
        ]
        self._arena = device.allocate(program.arena.nbytes)
        self._status = DeviceData.upload(device, _CLEAR).memory if program.checks else linked.clear

    def perform(self, steps: Sequence[Any]) -> None:
        try:
            self._queue(steps)
            self._check_status()
        finally:
            if any(x.memory.shared for x in self._inputs):
                self._device.synchronize()

    def _queue(self, steps: Sequence[Any]) -> None:
        for step in steps:
            if isinstance(step, LoopStep):
                while self._is_set(step.flag):
                    self._queue(step.body)
            elif isinstance(step, BranchStep):
                self._queue(step.if_true if self._is_set(step.flag) else step.if_false)
            elif isinstance(step, VendorCall):
                self._linked.launchers[step]([self._address(x) for x in step.operands])
            else:
                buffers, _ = self.program.arguments[step]
                self._linked.launchers[step]([self._pointer(buffer) for buffer in buffers])

    def _address(self, operand: Access) -> int:
        buffer = operand.buffer
        assert buffer is not None
        if buffer.kind == "temporary":
            start = self._arena.address + self.program.offsets[buffer]
        else:
            start = int(self._pointer(buffer))
        return start + operand.offset * storage(buffer.dtype).itemsize

    def _pointer(self, buffer: Buffer) -> Any:
        if buffer is self.program.arena:
            return self._arena.handle
        if buffer is self.program.status:
            return self._status.handle
        if buffer.kind == "input":
            return self._pointers[buffer.position]
        if buffer.kind == "output":
            return self.outputs[buffer.position].memory.handle
        return self._linked.weights[buffer].memory.handle

    def _is_set(self, flag: Buffer) -> bool:
        self._check_status()
        return bool(self._read(self._arena, self.program.offsets[flag], np.uint8, 1)[0])

    def _check_status(self) -> None:
        if self.program.checks:
            check, index = self._read(self._status, 0, np.int64, 2)
            if check:
                raise index_error(self.program.checks[check - 1], index)

    def _read(self, memory: Memory, offset: int, dtype: type[Any], count: int) -> list[int]:
        words: Data = np.empty(count, dtype)
        self._device.download(words, memory, offset)
        return list(map(int, words))
