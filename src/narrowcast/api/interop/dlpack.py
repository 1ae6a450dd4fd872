"""Lending arrays to other libraries by DLPack, and borrowing their CUDA tensors."""

from dataclasses import replace
from typing import Any

from narrowcast.backends.device import DeviceData, Memory
from narrowcast.backends.registry import device_name, open_device
from narrowcast.errors import DLPackError
from narrowcast.formats import Data, DType, storage
from narrowcast.support.memory import address_of, allocate
from narrowcast.trace import dlpack
from narrowcast.trace.regions import Region

_HOST = (dlpack.CPU, 0)
_KIND_NUMBERS = {"cuda": dlpack.CUDA, "opencl": dlpack.OPENCL}
_NO_WAIT = -1


def dlpack_device(device: str) -> tuple[int, int]:
    kind, _, ordinal = device.partition(":")
    return _KIND_NUMBERS.get(kind, dlpack.CPU), int(ordinal or 0)


def foreign_device(value: Any) -> str:
    """Where another library's tensor can be used in place. Anything else is read on the host."""
    if not dlpack.is_foreign(value):
        return "cpu"
    kind, ordinal = dlpack.memory_of(value)
    return device_name("cuda", ordinal) if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else "cpu"


def borrow(producer: Any) -> tuple[DeviceData, DType]:
    """A view of a CUDA tensor. Its library makes our stream wait until the tensor is ready."""
    device = open_device(foreign_device(producer))
    tensor = dlpack.read_tensor(producer, stream=device.stream)
    codes = storage(tensor.dtype)
    if tensor.address % codes.itemsize:
        raise DLPackError(
            f"expected {tensor.dtype} at a multiple of {codes.itemsize} bytes; "
            f"got the address {tensor.address:#x}. Copy the tensor first"
        )
    region = Region(tensor.shape, tensor.strides, 0, tensor.writable)
    span = region.span
    start, nbytes = tensor.address + span.start * codes.itemsize, len(span) * codes.itemsize
    memory = Memory(device, start, nbytes, lender=tensor.owner)
    return DeviceData(memory, codes, replace(region, offset=-span.start)), tensor.dtype


def lend(
    array: Any,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """`Array.__dlpack__`."""
    own = dlpack_device(array.device)
    wanted = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if wanted not in (own, _HOST):
        raise DLPackError(
            f"expected DLPack's device {own} or the host; got {wanted}. Write x.to_device(...)"
        )
    if wanted[0] == dlpack.OPENCL:
        raise DLPackError(
            "an OpenCL buffer is of no use outside its context. Export x.to_device('cpu')"
        )
    reason = _reason_to_copy(array._data, max_version) if wanted == own else "is on a GPU"
    if reason and copy is False:
        raise DLPackError(f"cannot export this array without a copy, since it {reason}")
    is_copy = bool(copy or reason)
    if wanted == _HOST:
        if own == _HOST and stream not in (None, _NO_WAIT):
            raise DLPackError(f"expected no stream for an array on the host; got {stream!r}")
        tensor = _host_tensor(array._stored()[0], array.dtype, is_copy)
    else:
        data = array._bitwise_copy()._data if is_copy else array._data
        tensor = _cuda_tensor(data, array.dtype, stream)
    return dlpack.capsule_of(tensor, max_version, is_copy)


def _reason_to_copy(data: Data | DeviceData, max_version: tuple[int, int] | None) -> str:
    if any(size > 1 and step < 0 for size, step in zip(data.shape, data.strides, strict=True)):
        return "has a negative stride, on which some consumers crash"
    writable = data.region.writable if isinstance(data, DeviceData) else data.flags.writeable
    if not writable and (max_version is None or max_version[0] < 1):
        return "is read-only, which DLPack before 1.0 cannot say"
    return ""


def _host_tensor(data: Data, dtype: DType, is_copy: bool) -> dlpack.SharedTensor:
    if is_copy:  # JAX would copy it again if it were not aligned.
        original, (data, _) = data, allocate(data.shape, data.dtype)
        data[...] = original
    strides = tuple(abs(stride) // data.itemsize for stride in data.strides)
    writable = data.flags.writeable
    return dlpack.SharedTensor(address_of(data), dtype, data.shape, strides, _HOST, writable, data)


def _cuda_tensor(data: DeviceData, dtype: DType, stream: Any) -> dlpack.SharedTensor:
    memory, region = data.memory, data.region
    if stream is not None and (not isinstance(stream, int) or stream < _NO_WAIT):
        raise DLPackError(f"expected a CUDA stream's handle, or -1; got {stream!r}")
    with memory.device.active():
        if stream not in (None, _NO_WAIT, 0, memory.device.stream):
            memory.device.precede(stream)
    memory.shared = True
    address, strides = memory.address + data.offset, tuple(map(abs, region.strides))
    device = dlpack_device(memory.device.name)
    return dlpack.SharedTensor(address, dtype, data.shape, strides, device, region.writable, memory)
