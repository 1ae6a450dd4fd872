"""OpenCL devices that load SPIR-V, through pyopencl.

OpenCL lets a device flush subnormals and approximate division. Such a device is refused.
"""

from __future__ import annotations

import atexit
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from narrowcast.backends.device import (
    Device,
    Launcher,
    Memory,
    forked_error,
    import_extra,
)
from narrowcast.errors import AllocationError, DeviceError
from narrowcast.formats import Data
from narrowcast.targets import find_target


class OpenCLDevice(Device):
    def __init__(self, name: str, ordinal: int) -> None:
        self.name = name
        self._cl = cl = import_extra("pyopencl", "opencl")
        if _first_process() != os.getpid():
            raise forked_error(name)
        with self._entered():
            chosen = _choose(cl, name, ordinal)
            self._context = cl.Context([chosen])
            self._queue = cl.CommandQueue(self._context)
            self._largest_buffer = chosen.max_mem_alloc_size
            super().__init__(name, chosen.name, find_target("spirv"), chosen.global_mem_size)
        atexit.register(self.finish)  # The driver's threads must not outlast their code.

    @contextmanager
    def _entered(self) -> Iterator[None]:
        try:
            yield
        except self._cl.MemoryError as error:  # A driver may put off allocating until first use.
            raise AllocationError(f"{self.name} has no memory left: {error}") from None
        except self._cl.Error as error:
            raise DeviceError(f"{self.name}: {error}") from None

    def _allocate(self, nbytes: int) -> Any:
        if nbytes > self._largest_buffer:
            raise AllocationError(f"{self.name} has buffers of {self._largest_buffer:,} bytes")
        with self._entered():
            return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, nbytes)

    def _free(self, handle: Any) -> None:
        handle.release()

    def synchronize(self) -> None:
        self._queue.finish()

    def upload(self, memory: Memory, source: Data) -> None:
        self._cl.enqueue_copy(self._queue, memory.handle, source, is_blocking=True)

    def download(self, destination: Data, memory: Memory, offset: int) -> None:
        self._cl.enqueue_copy(
            self._queue, destination, memory.handle, src_offset=offset, is_blocking=True
        )

    def copy(self, destination: Memory, to: int, source: Memory, start: int, nbytes: int) -> None:
        places = {"dst_offset": to, "src_offset": start, "byte_count": nbytes}
        self._cl.enqueue_copy(self._queue, destination.handle, source.handle, **places)

    def locate(self, memory: Memory, offset: int) -> tuple[Any, int]:
        return memory.handle, offset

    def load(self, code: bytes, shared_bytes: int = 0) -> Any:
        assert not shared_bytes
        program = self._cl.Program(self._context, code)
        return self._cl.Kernel(program.build(["-cl-fp32-correctly-rounded-divide-sqrt"]), "kernel")

    def launcher(
        self, function: Any, grid: int, block: int, pointers: int, numbers: Sequence[int]
    ) -> Launcher:
        words = [struct.pack("q", number) for number in numbers]

        def launch(buffers: Sequence[Any]) -> None:
            for position, argument in enumerate((*buffers, *words)):
                function.set_arg(position, argument)
            self._cl.enqueue_nd_range_kernel(self._queue, function, (grid * block,), (block,))

        return launch


@cache
def _first_process() -> int:
    return os.getpid()


def _choose(cl: Any, name: str, ordinal: int) -> Any:
    """Devices are numbered over all platforms: first those that can be used, GPUs leading."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"{name} needs an OpenCL driver, and none was found: {error}") from None
    devices = [device for platform in platforms for device in platform.get_devices()]
    devices.sort(key=lambda x: (bool(shortcomings(cl, x)), not x.type & cl.device_type.GPU))
    if ordinal >= len(devices):
        raise DeviceError(f"expected an OpenCL device numbered below {len(devices)}; got {name!r}")
    if lacking := shortcomings(cl, devices[ordinal]):
        raise DeviceError(
            f"{name} ({devices[ordinal].name}) cannot give the same bits as the CPU: "
            f"it lacks {', '.join(lacking)}"
        )
    return devices[ordinal]


def shortcomings(cl: Any, device: Any) -> list[str]:
    """What our kernels need and the device does not claim."""

    def ask(question: str, otherwise: Any) -> Any:
        try:
            return getattr(device, question)
        except cl.Error:  # It is older than the question.
            return otherwise

    flags, single = cl.device_fp_config, device.single_fp_config
    claims = {
        "SPIR-V 1.4": "SPIR-V_1.4" in ask("il_version", "").split(),
        "float32 subnormals": single & flags.DENORM,
        "Inf and NaN": single & flags.INF_NAN,
        "rounding to nearest": single & flags.ROUND_TO_NEAREST,
        "fused multiply-add": single & flags.FMA,
        "correctly rounded division and sqrt": single & flags.CORRECTLY_ROUNDED_DIVIDE_SQRT,
        "float64": ask("double_fp_config", 0),
        "64-bit addresses": device.address_bits == 64,
        "little-endian memory": device.endian_little,
        "work groups of 256": device.max_work_group_size >= 256,
        "32 KiB of local memory": device.local_mem_size >= 2**15,
    }
    return [need for need, claimed in claims.items() if not claimed]
