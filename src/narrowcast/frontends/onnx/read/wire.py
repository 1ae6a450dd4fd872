"""Protocol buffers one field at a time, for a model too large to hold or to parse whole.

A message is a series of fields, each a number and a kind, then a value. A message inside another
is a value that starts with its length.
"""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from google.protobuf.message import DecodeError

LARGEST_FILE = 2**31 - 2**26
"""Protocol buffers end at 2 GiB. This much is for tensors, and the rest for the graph."""

_WAYS_TO_TENSORS = {"graph", "initializer", "node", "attribute", "t", "g"}
_WAYS_TO_TENSORS |= {"functions", "attribute_proto"}
_INTEGER, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    tag: int
    length: int
    """Of its value, in bytes."""
    is_raw_data: bool = False
    holder: Any = None
    """The descriptor of its value, if that is a message in which there may be tensors."""

    def header(self, length: int) -> bytes:
        """What comes before a value of this length."""
        return _integer(self.tag) + (_integer(length) if self.tag % 8 == _WITH_LENGTH else b"")


def fields(file: IO[bytes], size: int, descriptor: Any) -> Iterator[Field]:
    """Those of the message in the next `size` bytes. The caller reads the value of each."""
    end = file.tell() + size
    while file.tell() < end:
        tag = _read_integer(file)
        number, kind = divmod(tag, 8)
        if not number:  # Such as the zeros of an unfinished download, which could go on for long.
            raise DecodeError(f"the field before byte {file.tell()} has no number")
        if kind == _INTEGER:
            start = file.tell()
            _read_integer(file)
            yield Field(tag, file.tell() - file.seek(start))
        elif kind in _FIXED_BYTES:
            yield Field(tag, _FIXED_BYTES[kind])
        elif kind != _WITH_LENGTH or (length := _read_integer(file)) > end - file.tell():
            raise DecodeError(f"the field at byte {file.tell()} is not valid")
        elif known := descriptor.fields_by_number.get(number):
            holder = known.message_type if known.name in _WAYS_TO_TENSORS else None
            yield Field(tag, length, known.name == "raw_data", holder)
        else:
            yield Field(tag, length)
    if file.tell() != end:
        raise DecodeError(f"the field before byte {file.tell()} runs past its message")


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
