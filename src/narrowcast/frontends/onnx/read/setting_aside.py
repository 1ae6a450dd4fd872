"""Read a model's file without bringing its weights into memory.

The bytes of each large tensor are copied to a temporary file that has no name, and that file is
mapped. So the model owns them, whatever becomes of the user's file, and they take up memory only
while they are read. What is left for the parser is the graph.
"""

import io
import mmap
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

import numpy as np
from onnx import ModelProto, TensorProto

from narrowcast.formats import Data
from narrowcast.frontends.onnx.read.wire import fields
from narrowcast.support.limits import require_memory

SMALLEST_SET_ASIDE = 2**14
_SMALLEST_MAPPED_ALONE = 2**22
"""Each mapping holds a file open, and a process may have only so many."""
_PLACE_KEY = "narrowcast.set_aside"
"""The key of the last `external_data` entry of a tensor that was set aside: `offset length`."""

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


def mapped_alone(codes: Data) -> Data:
    """Unpacked codes, which take up memory only until a program has packed them again."""
    if codes.nbytes >= _SMALLEST_MAPPED_ALONE:
        with suppress(OSError), tempfile.TemporaryFile() as aside:
            aside.write(codes.view(np.uint8).data)
            if (contents := mapped(aside)) is not None:
                return contents.view(codes.dtype).reshape(codes.shape)
    return codes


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
    kept, place = bytearray(), b""
    for field in fields(file, size, descriptor):
        is_large = field.length >= SMALLEST_SET_ASIDE
        if field.is_raw_data:  # If it is written twice, the last one counts.
            place = _set_aside(file, field.length, aside) if is_large else b""
            if place:
                continue
        if field.holder and is_large:
            value = _message(file, field.length, field.holder, aside)
        else:
            require_memory(3 * field.length, "a part of the model")  # Read, kept and parsed.
            value = file.read(field.length)
        kept += field.header(len(value)) + value
    return bytes(kept) + place


def _set_aside(file: IO[bytes], length: int, aside: IO[bytes]) -> bytes:
    """Copy a tensor's bytes, and return the field that says where they went."""
    sizes = (min(_COPIED_AT_A_TIME, length - done) for done in range(0, length, _COPIED_AT_A_TIME))
    return bytes(set_aside(map(file.read, sizes), aside).SerializeToString())
