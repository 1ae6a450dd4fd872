"""Calls of NVIDIA's libraries, as steps of a program on a CUDA device.

A library is loaded by the first program that needs it. Its bindings turn every status into an
exception, and here each becomes one of ours: a routine that refuses never leaves a result unwritten
in silence.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from narrowcast.backends.device import Launcher
from narrowcast.backends.gpu.cuda.calls import VendorCall
from narrowcast.backends.gpu.cuda.cublas import prepare_cublas, prepare_cublas_lt
from narrowcast.backends.gpu.cuda.cudnn import prepare_cudnn
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.errors import AllocationError, DeviceError, Error

_ENGINES: dict[str, Callable[[CudaDevice, VendorCall], Launcher]] = {
    "cuBLAS": prepare_cublas,
    "cuBLASLt": prepare_cublas_lt,
    "cuDNN": prepare_cudnn,
}


def prepare(device: CudaDevice, call: VendorCall) -> Launcher:
    """A function that queues `call`, given its operands' addresses. The device must be active."""
    with _reporting(device, call):
        launcher = _ENGINES[call.plan.engine](device, call)

    def launch(addresses: Sequence[int]) -> None:
        with _reporting(device, call):
            launcher(addresses)

    return launch


@contextmanager
def _reporting(device: CudaDevice, call: VendorCall) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The libraries' own exceptions have no narrower base in common.
        where = "".join(f" for {source}" for source in call.sources)
        message = f"{device.name}: {call.plan.engine} failed{where}: {error}"
        if "ALLOC_FAILED" in message or "ALLOCATION_FAILED" in message:
            raise AllocationError(f"{message}. Free some arrays, or use a smaller batch") from error
        raise DeviceError(
            f"{message}. The plan was [{call.plan}]. In math_mode('pedantic'), products use "
            "narrowcast's own kernels"
        ) from error
