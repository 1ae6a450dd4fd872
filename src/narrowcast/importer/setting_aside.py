"""Read a model's file without bringing its weights into memory.

The bytes of each large tensor are copied to a temporary file that has no name, and that file is
mapped. So the model owns them, whatever becomes of the user's file, and they take up memory only
while they are read. What is left for the parser is the graph.

A protocol buffer is a series of fields, each a number and a kind, then a value. A message inside
another is a value that starts with its length.
"""

import io
import mmap
import tempfile
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from narrowcast.formats import Data
from narrowcast.limits import require_memory

SMALLEST_SET_ASIDE = 2**14
_PLACE_KEY = "narrowcast.set_aside"
"""The key of the last `external_data` entry of a tensor that was set aside: `offset length`."""

_WAYS_TO_TENSORS = {
    "graph",
    "functions",
    "initializer",
    "node",
    "attribute",
    "attribute_proto",
    "g",
    "t",
}
_INTEGER, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_ALIGNMENT, _COPIED_AT_A_TIME = 64, 2**20


def read_setting_aside(file: IO[bytes], size: int) -> tuple[ModelProto, Data | None]:
    """The model in the next `size` bytes, and the bytes of the tensors that it lacks."""
    with tempfile.TemporaryFile() as aside:
        model = ModelProto.FromString(_message(file, size, ModelProto.DESCRIPTOR, aside))
        return model, mapped(aside)


def set_aside(pieces: Iterable[bytes], aside: IO[bytes]) -> TensorProto:
    """Append a tensor's bytes, and return a tensor that has only the place where they went."""
    aside.write(bytes(-aside.tell() % _ALIGNMENT))
    offset, marker = aside.tell(), TensorProto()
    aside.writelines(pieces)
    marker.external_data.add(key=_PLACE_KEY, value=f"{offset} {aside.tell() - offset}")
    return marker


def mapped(aside: IO[bytes]) -> Data | None:
    """All that was set aside. It outlives the file's handle."""
    if not aside.tell():
        return None
    aside.flush()
    return np.frombuffer(mmap.mmap(aside.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def move_aside(tensors: Iterable[TensorProto]) -> Data | None:
    """Take the bytes out of the large ones among tensors that are in memory. They stay there."""
    aside = io.BytesIO()
    for tensor in tensors:
        if len(contents := tensor.raw_data) >= SMALLEST_SET_ASIDE:
            tensor.ClearField("raw_data")
            tensor.MergeFromString(_set_aside(io.BytesIO(contents), len(contents), aside))
    return np.frombuffer(aside.getvalue(), np.uint8) if aside.tell() else None


def place_aside(tensor: TensorProto) -> slice | None:
    """Where a tensor's bytes are, if they were set aside."""
    if not tensor.external_data or tensor.external_data[-1].key != _PLACE_KEY:
        return None
    offset, length = map(int, tensor.external_data[-1].value.split())
    return slice(offset, offset + length)


def _message(file: IO[bytes], size: int, descriptor: Any, aside: IO[bytes]) -> bytes:
    """The message in the next `size` bytes, less its large tensors' contents."""
    end, kept, place = file.tell() + size, bytearray(), b""
    while file.tell() < end:
        tag = _read_integer(file)
        number, kind = divmod(tag, 8)
        if not number:  # Such as the zeros of an unfinished download, which could go on for long.
            raise DecodeError(f"the field before byte {file.tell()} has no number")
        if kind == _INTEGER:
            kept += _integer(tag) + _integer(_read_integer(file))
        elif kind in _FIXED_BYTES:
            kept += _integer(tag) + file.read(_FIXED_BYTES[kind])
        elif kind != _WITH_LENGTH or (length := _read_integer(file)) > end - file.tell():
            raise DecodeError(f"the field at byte {file.tell()} is not valid")
        else:
            field = descriptor.fields_by_number.get(number)
            name = field.name if field else None
            if name == "raw_data":  # If it is written twice, the last one counts.
                place = _set_aside(file, length, aside) if length >= SMALLEST_SET_ASIDE else b""
                if place:
                    continue
            if name in _WAYS_TO_TENSORS and length >= SMALLEST_SET_ASIDE:
                value = _message(file, length, field.message_type, aside)
            else:
                require_memory(3 * length, "a part of the model")  # Read, kept and parsed.
                value = file.read(length)
            kept += _integer(tag) + _integer(len(value)) + value
    if file.tell() != end:
        raise DecodeError(f"the field before byte {file.tell()} runs past its message")
    return bytes(kept) + place


def _set_aside(file: IO[bytes], length: int, aside: IO[bytes]) -> bytes:
    """Copy a tensor's bytes, and return the field that says where they went."""
    sizes = (min(_COPIED_AT_A_TIME, length - done) for done in range(0, length, _COPIED_AT_A_TIME))
    return bytes(set_aside(map(file.read, sizes), aside).SerializeToString())


def _read_integer(file: IO[bytes]) -> int:
    """Seven bits a byte, lowest first. The top bit of a byte says that another follows."""
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError(f"the number before byte {file.tell()} has no end")


def _integer(value: int) -> bytes:
    written = bytearray()
    while value >= 0x80:
        written.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*written, value])
