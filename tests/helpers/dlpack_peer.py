"""A DLPack producer and consumer that work on the bytes of dlpack.h's structures."""

import ctypes
import struct
from types import SimpleNamespace

_HEADER = struct.Struct("IIQQQ")  # Major, minor, context, deleter, flags.
_TENSOR = struct.Struct("QiiiBBHQQQ")
_FIELDS = ["data", "kind", "ordinal", "ndim", "code", "bits", "lanes", "shape", "strides", "offset"]
_USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}
_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _api(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((f"PyCapsule_{name}", ctypes.pythonapi))


_new = _api("New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, _Deleter)
_name = _api("GetName", ctypes.c_char_p, ctypes.c_void_p)
_rename = _api("SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_pointer = _api("GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_producers = []  # Their callbacks must outlive their capsules.


def consume(capsule):
    """Take a capsule's tensor, as a namespace of its fields with a `delete` method."""
    name = _name(id(capsule))
    address = _pointer(capsule, name)
    _rename(capsule, _USED[name])
    if name == b"dltensor":
        tensor, flags = address, None
        (deleter,) = struct.unpack("Q", ctypes.string_at(address + _TENSOR.size + 8, 8))
    else:
        tensor = address + _HEADER.size
        *_, deleter, flags = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
    values = _TENSOR.unpack(ctypes.string_at(tensor, _TENSOR.size))
    seen = SimpleNamespace(**dict(zip(_FIELDS, values, strict=True)))
    words = ctypes.c_int64 * seen.ndim
    seen.shape, seen.strides = (tuple(words.from_address(x)) for x in (seen.shape, seen.strides))
    seen.flags, seen.address, seen.deleter = flags, address, deleter
    seen.delete = lambda: _Deleter(deleter)(address)
    return seen


class Producer:
    """Lends a NumPy array's memory, or an address, under any description."""

    def __init__(
        self,
        memory,
        code,
        bits,
        *,
        shape=None,
        strides=None,
        byte_offset=0,
        flags=0,
        version=(1, 1),
        device=(1, 0),
    ):
        self.memory, self.version, self.device = memory, version, device
        self.deletions, self.streams = 0, []
        shape = memory.shape if shape is None else shape
        self._words = (ctypes.c_int64 * (2 * len(shape)))(*shape, *(strides or ()))
        start = ctypes.addressof(self._words)
        data = memory if isinstance(memory, int) else memory.ctypes.data
        layout = (start, start + 8 * len(shape) if strides else 0, byte_offset)
        tensor = _TENSOR.pack(data, *device, len(shape), code, bits, 1, *layout)
        self._deleter, self._destructor = _Deleter(self._delete), _Deleter(self._destroy)
        deleter = ctypes.cast(self._deleter, ctypes.c_void_p).value
        if version:
            contents = _HEADER.pack(*version, 0, deleter, flags) + tensor
        else:
            contents = tensor + struct.pack("QQ", 0, deleter)
        self._contents = ctypes.create_string_buffer(contents)
        _producers.append(self)

    def _delete(self, _):
        self.deletions += 1

    def _destroy(self, capsule):
        self.deletions += _name(capsule) in _USED

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None, **newer):
        if newer and not self.version:
            raise TypeError("unexpected keyword argument")
        self.streams.append(stream)
        name = b"dltensor_versioned" if self.version else b"dltensor"
        return _new(ctypes.addressof(self._contents), name, self._destructor)
