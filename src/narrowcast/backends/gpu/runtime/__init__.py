"""Running on GPUs: one device interface, one executable over it, and CUDA and OpenCL behind it."""

from narrowcast.backends.gpu.cuda.device import CudaDevice
from narrowcast.backends.gpu.opencl import OpenCLDevice
from narrowcast.backends.gpu.runtime.device import Device
from narrowcast.support import forking

KINDS: dict[str, type[CudaDevice | OpenCLDevice]] = {"cuda": CudaDevice, "opencl": OpenCLDevice}

_opened: dict[str, Device] = {}
_opening = forking.lock()


def open_device(name: str) -> Device:
    """The one `Device` with a name such as `"cuda"` or `"cuda:1"`."""
    if name not in _opened:
        with _opening:
            if name not in _opened:
                kind, _, ordinal = name.partition(":")
                _opened[name] = KINDS[kind](name, int(ordinal or 0))
    return _opened[name]


def finish_queued_work() -> None:
    """Wait until every open device is idle, as whoever times a call must."""
    for device in list(_opened.values()):
        device.finish()


def device_name(kind: str, ordinal: int) -> str:
    """A device has one name, so the first of its kind goes without its number."""
    return f"{kind}:{ordinal}" if ordinal else kind
