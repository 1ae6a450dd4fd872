"""DLPack capsules, read and written. NumPy's own support stops at the types that it has.

No Python code ever serves as a deleter, since one may be called from any thread, during an
exception, or after the interpreter has gone. A capsule that we read is kept unconsumed, so its own
destructor frees it. A capsule that we write is one of NumPy's, with another description in it.
"""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from narrowcast.errors import DLPackError
from narrowcast.formats import Data, DType, as_dtype, storage
from narrowcast.formats.dtypes import bit_width
from narrowcast.ir import Shape
from narrowcast.trace.regions import Region

VERSION = (1, 1)
CPU, CUDA, CUDA_HOST, OPENCL, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 4, 11, 13
IN_HOST_MEMORY = (CPU, CUDA_HOST, ROCM_HOST)

_PLAIN = (np.ndarray, int, float, np.generic)
_READ_ONLY, _IS_COPIED, _PADDED = 1, 2, 4
_TYPE_CODES = {
    0: "int8 int16 int32 int64 int4 int2",
    1: "uint8 uint16 uint32 uint64 uint4 uint2",
    2: "float16 float32 float64",
    4: "bfloat16",
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    15: "float6_e2m3fn",
    16: "float6_e3m2fn",
    17: "float4_e2m1fn",
}
_CODE_OF = {name: code for code, names in _TYPE_CODES.items() for name in names.split()}


class _TensorStruct(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorStruct),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


class SharedTensor(NamedTuple):
    address: int
    """Of the first element."""
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    """In elements."""
    device: tuple[int, int]
    writable: bool
    owner: object
    """Keeps the memory alive."""


def is_foreign(value: object) -> bool:
    """Whether `value` is read by DLPack, unless it is an `Array`."""
    return is_foreign_type(type(value))


def is_foreign_type(kind: type) -> bool:
    return not issubclass(kind, _PLAIN) and hasattr(kind, "__dlpack__")


def memory_of(producer: Any) -> tuple[int, int]:
    """The kind and number of the device. One that cannot say, as when sharded, counts as host."""
    try:
        kind, ordinal = producer.__dlpack_device__()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return CPU, 0
    return int(kind), int(ordinal)


def read_tensor(producer: Any, **options: Any) -> SharedTensor:
    """Borrow a tensor. `options` go to its `__dlpack__`."""
    try:
        if getattr(producer, "requires_grad", False):
            raise BufferError(
                "it needs a gradient, and PyTorch cannot follow one through narrowcast. Pass "
                "tensor.detach(), and differentiate with nc.grad"
            )
        if hasattr(producer, "resolve_neg"):  # PyTorch exports a lazy negation without its sign.
            producer = producer.resolve_neg()
        try:
            capsule = producer.__dlpack__(max_version=VERSION, **options)
        except TypeError:  # It is older than DLPack 1.0.
            capsule = producer.__dlpack__(**options)
        return _described(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise DLPackError(f"cannot read a {type(producer).__name__} by DLPack: {error}") from None


def _described(capsule: object) -> SharedTensor:
    if _is_named(capsule, b"dltensor_versioned"):
        header = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if header.version[0] != VERSION[0]:
            raise BufferError(f"expected version {VERSION[0]}; got {header.version[0]}")
        tensor, flags = header.tensor, header.flags
    else:  # A legacy capsule cannot say that writing is allowed.
        tensor, flags = _TensorStruct.from_address(_contents(capsule, b"dltensor")), _READ_ONLY
    if tensor.bits < 8 and not (flags & _PADDED and tensor.lanes == 1):
        raise BufferError(
            f"its {tensor.bits}-bit values are packed, and narrowcast keeps one in each byte. "
            "Unpack the codes, and pass them to from_bits"
        )
    dtypes = map(as_dtype, _TYPE_CODES.get(tensor.code, "").split())
    dtype = next((dtype for dtype in dtypes if bit_width(dtype) == tensor.bits), None)
    if dtype is None or tensor.lanes != 1:
        got = "complex numbers" if tensor.code == 5 else f"type code {tensor.code}"
        size = f"{tensor.lanes} x {tensor.bits} bits"
        raise BufferError(f"expected real floats, integers or bools; got {got} of {size}")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(
        tensor.strides[: tensor.ndim] if tensor.strides else Region.whole(shape).strides
    )
    if not tensor.data and 0 not in shape:
        raise BufferError("it has elements, but no memory")
    address, (kind, ordinal) = (tensor.data or 0) + tensor.byte_offset, tensor.device
    return SharedTensor(
        address, dtype, shape, strides, (kind, ordinal), not flags & _READ_ONLY, capsule
    )


def read_on_host(producer: Any) -> tuple[Data, DType]:
    """A view of a tensor's codes, or its library's own copy of them if it is on a device."""
    on_host = memory_of(producer)[0] in IN_HOST_MEMORY
    tensor = read_tensor(producer) if on_host else read_tensor(producer, dl_device=(CPU, 0))
    if tensor.device[0] not in IN_HOST_MEMORY:
        raise DLPackError(f"expected host memory; got DLPack's device {tensor.device}")
    codes = storage(tensor.dtype)
    if 0 in tensor.shape:
        return np.empty(tensor.shape, codes), tensor.dtype
    interface = {
        "version": 3,
        "data": (tensor.address, not tensor.writable),
        "typestr": codes.str,
        "shape": tensor.shape,
        "strides": tuple(stride * codes.itemsize for stride in tensor.strides),
    }
    view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor.owner))
    return view if view.flags.aligned else view.copy(), tensor.dtype


class _Keeper(np.ndarray[Any, Any]):
    """An array that is exported only so that NumPy's deleter will release what it keeps."""

    kept: object


def capsule_of(tensor: SharedTensor, max_version: tuple[int, int] | None, is_copy: bool) -> Any:
    versioned = max_version is not None and max_version[0] >= 1
    if tensor.dtype.name not in _CODE_OF:
        raise DLPackError(f"DLPack has no type for {tensor.dtype}. Export x.astype('f32') instead")
    bits = bit_width(tensor.dtype)
    if bits < 8 and not (max_version and tuple(max_version) >= VERSION):
        raise DLPackError(
            f"{tensor.dtype} is stored one value to a byte, which only DLPack 1.1 can describe, "
            "and the consumer is older. Export np.asarray(x), or x.astype(...) of a wider type"
        )
    keeper, words = _Keeper((), np.uint8), ctypes.c_int64 * len(tensor.shape)
    shape, strides = words(*tensor.shape), words(*tensor.strides)
    keeper.kept = tensor.owner, shape, strides
    capsule = keeper.__dlpack__(max_version=(1, 0) if versioned else None)
    if versioned:
        header = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        header.version[:] = VERSION
        header.flags = _READ_ONLY * (not tensor.writable) | _IS_COPIED * is_copy
        header.flags |= _PADDED * (bits < 8)
        place = header.tensor
    else:
        place = _TensorStruct.from_address(_contents(capsule, b"dltensor"))
    place.data, place.byte_offset, place.device[:] = tensor.address, 0, tensor.device
    place.code, place.bits, place.lanes = _CODE_OF[tensor.dtype.name], bits, 1
    place.ndim, place.shape, place.strides = len(tensor.shape), shape, strides
    return capsule
