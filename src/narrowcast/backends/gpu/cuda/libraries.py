"""Calls of NVIDIA's libraries, as steps of a program on a CUDA device.

A library is loaded by the first program that could use it. Its bindings turn every status into an
exception, and here each becomes one of ours: a routine that refuses never leaves a result unwritten
in silence.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from narrowcast.backends.device import Launcher
from narrowcast.backends.gpu.cuda import cublas, cudnn
from narrowcast.backends.gpu.cuda.bias_probe import rounds_once
from narrowcast.backends.gpu.cuda.calls import Request, VendorCall
from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.errors import AllocationError, DeviceError, Error

OLDEST_DRIVER = 13
"""The libraries are for this version of CUDA. On an older driver they load, and then fail."""


class Engine(NamedTuple):
    open: Callable[[CudaDevice], object]
    prepare: Callable[[CudaDevice, VendorCall], Launcher]


ENGINES = {
    "cuBLAS": Engine(cublas.open_cublas, cublas.prepare_cublas),
    "cuBLASLt": Engine(cublas.open_cublas_lt, cublas.prepare_cublas_lt),
    "cuDNN": Engine(cudnn.open_cudnn, cudnn.prepare_cudnn),
}


class Refusal(DeviceError):
    """A library has no routine for a product, which another method can then take."""

    def __init__(self, message: str, request: Request | None = None) -> None:
        super().__init__(message)
        self.request = request


@cache
def absence(device: CudaDevice, engine: str) -> str | None:
    """Why a library cannot be used on this device, if it cannot. That is logged once."""
    major, minor = device.driver_version
    reason = f"it needs a driver for CUDA {OLDEST_DRIVER}, and this one is for {major}.{minor}"
    if major >= OLDEST_DRIVER:
        try:
            with device.active():
                ENGINES[engine].open(device)
            return None
        except Exception as error:  # The libraries' exceptions have no narrower base in common.
            _require_memory(f"{device.name}: {engine} cannot start: {error}", error)
            reason = str(error)
    logging.getLogger("narrowcast").warning(
        "narrowcast is not using %s on %s: %s", engine, device.name, reason
    )
    return reason


def prepare(device: CudaDevice, call: VendorCall) -> Launcher:
    """A function that queues `call`, given its operands' addresses. The device must be active."""
    with _reporting(device, call, is_running=False):
        launcher = ENGINES[call.plan.engine].prepare(device, call)

    def launch(addresses: Sequence[int]) -> None:
        with _reporting(device, call, is_running=True):
            launcher(addresses)

    return launch


def prepare_and_try(device: CudaDevice, call: VendorCall) -> Launcher:
    """The same, once a routine that adds a bias has shown that it does so before it rounds."""
    launch = prepare(device, call)
    if call.has_bias and not rounds_once(device, call, launch):
        raise Refusal(f"{device.name}: cuDNN rounds before it adds a bias", call.request)
    return launch


@contextmanager
def _reporting(device: CudaDevice, call: VendorCall, is_running: bool) -> Iterator[None]:
    """cuBLAS looks at a product only when it is to run. Any other failure then is the card's."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        where = "".join(f" for {source}" for source in call.sources)
        message = f"{device.name}: {call.plan.engine} failed{where}: {error}"
        _require_memory(message, error)
        message += f". The plan was [{call.plan}]"
        if is_running and not any(x in message for x in ("NOT_SUPPORTED", "ARCH_MISMATCH")):
            raise DeviceError(
                f"{message}. In math_mode('pedantic'), products use narrowcast's own kernels"
            ) from error
        raise Refusal(message, call.request) from error


def _require_memory(message: str, error: Exception) -> None:
    if "ALLOC_FAILED" in message or "ALLOCATION_FAILED" in message:
        raise AllocationError(f"{message}. Free some arrays, or use a smaller batch") from error
