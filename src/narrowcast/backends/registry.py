"""The one table from a device or a target to its back end, and the devices that are open.

A back end is imported when it is first needed. A device has one name, and one `Device`.
"""

import importlib
import re
from functools import cache
from typing import NamedTuple

from narrowcast.backends.device import Device
from narrowcast.backends.protocol import CompilerBackend
from narrowcast.errors import ArgumentError
from narrowcast.formats import Data
from narrowcast.ir import Graph
from narrowcast.support import forking
from narrowcast.support.float_mode import in_default_mode
from narrowcast.targets import Target


class Listing(NamedTuple):
    module: str
    """Under `backends`. Its `BACKEND` is the back end."""
    devices: tuple[str, ...]
    """The kinds of device that it runs programs on."""
    dialects: tuple[str | None, ...] = ()
    """Those of the targets that it lowers programs for."""
    own_memory: bool = False
    """Whether its devices have numbers, and arrays must be copied to them."""


BACKENDS = (
    Listing("cpu.backend", devices=("cpu",), dialects=(None,)),
    Listing("interpreter", devices=("reference",)),
    Listing("gpu.backend", ("cuda", "opencl"), ("ptx", "amdgpu", "spirv"), own_memory=True),
)

_BY_KIND = {kind: listing for listing in BACKENDS for kind in listing.devices}
HOST_DEVICES = tuple(kind for kind, listing in _BY_KIND.items() if not listing.own_memory)

_opened: dict[str, Device] = {}
_opening = forking.lock()


def backend_of(device: str) -> CompilerBackend:
    return _imported(_BY_KIND[device.partition(":")[0]].module)


def backend_for(target: Target) -> CompilerBackend:
    return _imported(next(x.module for x in BACKENDS if target.dialect in x.dialects))


@cache
@in_default_mode
def _imported(module: str) -> CompilerBackend:
    backend: CompilerBackend = importlib.import_module(f"narrowcast.backends.{module}").BACKEND
    return backend


def evaluate_on_host(expression: Graph) -> Data:
    """The one result of a graph that has no inputs."""
    return _HOST.compile(expression, [], "cpu", None)([])[0]


def check_device(device: str) -> str:
    """The device's usual name. A GPU is not opened until it is used."""
    if device in HOST_DEVICES:
        return device
    match = re.fullmatch(r"(\w+)(?::([0-9]{1,4}))?", device) if isinstance(device, str) else None
    if not match or match[1] not in _BY_KIND or match[1] in HOST_DEVICES:
        raise ArgumentError(
            f"device must be one of {', '.join(_BY_KIND)}, or a GPU with its "
            f"number, such as cuda:1; got {device!r}"
        )
    return device_name(match[1], int(match[2] or 0))


def device_name(kind: str, ordinal: int) -> str:
    """The first of its kind goes without its number."""
    return f"{kind}:{ordinal}" if ordinal else kind


def open_device(name: str) -> Device:
    """The one `Device` with a name such as `"cuda"` or `"cuda:1"`."""
    if name not in _opened:
        backend = backend_of(name)
        with _opening:
            if name not in _opened:
                _opened[name] = backend.open(name)
    return _opened[name]


def finish_queued_work() -> None:
    """Wait until every open device is idle, as whoever times a call must."""
    for device in list(_opened.values()):
        device.finish()


# These cannot wait: a process that forks while another thread imports one could never compile.
_HOST, *_ = map(backend_of, HOST_DEVICES)
