"""NVIDIA cards, through the driver API in cuda-bindings.

It works in the primary context, so that PyTorch's and CuPy's addresses are valid here, and on the
legacy default stream, which is their default too. It leaves each thread's current device alone.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from narrowcast.support.memory import address_of
from narrowcast.targets import GPUS, Target

LEGACY_STREAM = 1
"""Its handle in CUDA, and its number in DLPack."""

_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "No NVIDIA card is visible; see nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "Install a newer NVIDIA driver",
    "CUDA_ERROR_STUB_LIBRARY": "The toolkit's stub of libcuda was found in place of the driver",
}


class _Function:
    def __init__(self, handle: Any, shared_bytes: int) -> None:
        self.handle, self.shared_bytes = handle, shared_bytes


class CudaDevice(Device):
    stream = LEGACY_STREAM

    def __init__(self, name: str, ordinal: int) -> None:
        self.name, self.ordinal = name, ordinal
        self._driver = driver = import_extra("cuda.bindings.driver", "cuda")
        try:
            (status,) = driver.cuInit(0)
        except (RuntimeError, OSError) as error:  # This first call loads libcuda.
            raise DeviceError(f"{name} needs NVIDIA's driver, which is missing: {error}") from None
        if status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise forked_error(name)
        self._check("cuInit", status)
        major, rest = divmod(self.call("cuDriverGetVersion"), 1000)
        self.driver_version: tuple[int, int] = major, rest // 10
        """The newest CUDA that the driver serves."""
        if ordinal >= (count := self.call("cuDeviceGetCount")):
            raise DeviceError(f"expected a CUDA device numbered below {count}; got {name!r}")
        card = self.call("cuDeviceGet", ordinal)
        model = self.call("cuDeviceGetName", 256, card).split(b"\0")[0].decode(errors="replace")
        attributes = driver.CUdevice_attribute
        major, minor = (
            self.call("cuDeviceGetAttribute", attribute, card)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: int = 10 * major + minor
        target = target_for(self.capability, model)
        super().__init__(name, model, target, self.call("cuDeviceTotalMem", card))
        self._context = self.call("cuDevicePrimaryCtxRetain", card)
        self._stream = driver.CUstream(self.stream)
        self._unused_modules: deque[Any] = deque()

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the driver, check its status, and give its result if it has one."""
        status, *results = getattr(self._driver, function)(*arguments)
        self._check(function, status)
        return results[0] if results else None

    def _check(self, function: str, status: Any, detail: str = "") -> None:
        if status == self._driver.CUresult.CUDA_SUCCESS:
            return
        detail = detail or _REMEDIES.get(status.name, "")
        message = f"{self.name}: {function} failed with {status.name}. {detail}".rstrip(". ")
        out_of_memory = status.name == "CUDA_ERROR_OUT_OF_MEMORY"
        raise AllocationError(message) if out_of_memory else DeviceError(message)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        except BaseException:
            self._driver.cuCtxPopCurrent()  # Its status could only hide the first failure.
            raise
        self.call("cuCtxPopCurrent")

    def _allocate(self, nbytes: int) -> int:
        return int(self.call("cuMemAlloc", nbytes))

    def _free(self, handle: int) -> None:
        self.call("cuMemFree", handle)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self._stream)

    def synchronize_all(self) -> None:
        self.call("cuCtxSynchronize")

    def precede(self, stream: int) -> None:
        """Make another stream wait for the work queued so far, without holding up the host."""
        event = self.call("cuEventCreate", self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            self.call("cuEventRecord", event, self._stream)
            self.call("cuStreamWaitEvent", self._driver.CUstream(stream), event, 0)
        finally:
            self.call("cuEventDestroy", event)

    def upload(self, memory: Memory, source: Data) -> None:
        self.call("cuMemcpyHtoD", memory.handle, address_of(source), source.nbytes)

    def download(self, destination: Data, memory: Memory, offset: int) -> None:
        source = memory.handle + offset
        self.call("cuMemcpyDtoH", address_of(destination), source, destination.nbytes)

    def copy(self, destination: Memory, to: int, source: Memory, start: int, nbytes: int) -> None:
        addresses = destination.handle + to, source.handle + start
        self.call("cuMemcpyDtoDAsync", *addresses, nbytes, self._stream)

    def locate(self, memory: Memory, offset: int) -> tuple[int, int]:
        address = memory.handle + offset
        return address - address % 16, address % 16

    def load(self, code: bytes, shared_bytes: int = 0) -> _Function:
        while self._unused_modules:
            self.synchronize()
            self.call("cuModuleUnload", self._unused_modules.popleft())
        log, option = bytearray(4096), self._driver.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        status, module = self._driver.cuModuleLoadDataEx(code + b"\0", 2, options, [log, len(log)])
        self._check("cuModuleLoadDataEx", status, log.split(b"\0")[0].decode(errors="replace"))
        function = _Function(self.call("cuModuleGetFunction", module, b"kernel"), shared_bytes)
        weakref.finalize(function, self._unused_modules.append, module)
        if shared_bytes:
            attributes = self._driver.CUfunction_attribute
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.call("cuFuncSetAttribute", function.handle, limit, shared_bytes)
        return function

    def launcher(
        self, function: _Function, grid: int, block: int, pointers: int, numbers: Sequence[int]
    ) -> Launcher:
        count = pointers + len(numbers)
        words: Any = (ctypes.c_int64 * count)(*[0] * pointers, *numbers)
        places = (ctypes.c_void_p * count)(*(ctypes.addressof(words) + 8 * n for n in range(count)))
        shape = (grid, 1, 1, block, 1, 1, function.shared_bytes)

        def launch(addresses: Sequence[int]) -> None:
            words[:pointers] = addresses  # The driver copies them before it returns.
            parameters = ctypes.addressof(places)
            self.call("cuLaunchKernel", function.handle, *shape, self._stream, parameters, 0)

        return launch


def target_for(capability: int, model: str) -> Target:
    """The newest target that a card can run. The driver compiles PTX for any later card too."""
    targets = [target for target in GPUS if target.dialect == "ptx"]
    if fitting := [target for target in targets if target.capability <= capability]:
        return max(fitting, key=lambda target: target.capability)
    oldest = min(target.capability for target in targets)
    raise DeviceError(
        f"expected a card of compute capability {oldest / 10} or more; "
        f"{model} has {capability / 10}"
    )
