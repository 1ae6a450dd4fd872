"""Arrays of every type as tensors of safetensors' types, with a note that says how to undo that.

The note is a JSON object in the file's metadata, and docs/exchange.md is its specification.
Invariant: every file that a release has written opens in every later one. Whatever an older
release would misread needs a higher `VERSION`.
"""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from narrowcast.api.arrays.array import Array
from narrowcast.api.arrays.blocks import BlockArray
from narrowcast.api.arrays.creation import asarray
from narrowcast.api.interop.tensor_files import is_standard, open_tensors, write_tensors
from narrowcast.errors import ArgumentError, Error, OperandTypeError, ShapeError, TraceError
from narrowcast.formats import DType, Format, as_dtype, storage, wide
from narrowcast.formats.blocks import BLOCK_FORMATS, as_block_format
from narrowcast.formats.dtypes import SUB_BYTE, integer_limits
from narrowcast.formats.rounding import decode, encode
from narrowcast.support.files import PathLike
from narrowcast.trace import Stored, Tracer, stored

VERSION = 1

_NOTE = "narrowcast"
_PARTS = ("elements", "scales", "tensor_scale")
_FORMAT_FIELDS = {
    "exponent_bits": int,
    "mantissa_bits": int,
    "bias": int,
    "signed": bool,
    "specials": str,
    "subnormals": bool,
    "zero": bool,
}

Value = TypeVar("Value")
Unpacking = Callable[[], Any]


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    if not isinstance(arrays, Mapping):
        raise OperandTypeError(f"expected a dict of arrays by name; got {type(arrays).__name__}")
    tensors: dict[str, Stored] = {}
    types, blocks = {}, {}
    for name, value in arrays.items():
        if not isinstance(name, str) or name == "__metadata__" or not name.isprintable():
            raise ArgumentError(f"expected a printable name other than __metadata__; got {name!r}")
        try:
            parts = _parts(name, value)
        except Error as error:
            raise type(error)(f"cannot save {name!r}: {error}") from None
        if isinstance(value, BlockArray):
            blocks[name] = {"format": value.format.name, "axis": value.axis}
        for key, array in parts.items():
            if key != name and key in arrays:
                raise ArgumentError(f"expected the name {key!r} to be free for a part of {name!r}")
            if is_standard(array.dtype, array.data.shape):
                tensors[key] = array
            else:
                tensors[key], types[key] = _as_integers(array), _description(array.dtype)
    note = {"version": VERSION, "order": list(arrays), "types": types, "blocks": blocks}
    write_tensors(path, tensors, {_NOTE: json.dumps(note)})


def _parts(name: str, value: Any) -> dict[str, Stored]:
    if not isinstance(value, BlockArray):
        return {name: _concrete(value)}
    if value.format not in BLOCK_FORMATS.values():
        raise OperandTypeError(f"expected one of {', '.join(BLOCK_FORMATS)}; got {value.format}")
    parts = {f"{name}.{part}": getattr(value, part) for part in _PARTS}
    arrays = {key: _concrete(part) for key, part in parts.items() if part is not None}
    _check_blocks(name, value)
    return arrays


def _concrete(value: Any) -> Stored:
    if isinstance(array := asarray(value, device="cpu"), Tracer):
        raise TraceError("expected a concrete array; got a traced one. Save it outside jit")
    return stored(array)


def _description(dtype: DType) -> Any:
    if isinstance(dtype, Format):
        return {field: getattr(dtype, field) for field in _FORMAT_FIELDS}
    return dtype.name


def _as_integers(array: Stored) -> Stored:
    """The codes of floats, and the values of small integers."""
    if isinstance(array.dtype, Format):
        return stored(array.data & (2**array.dtype.bits - 1))
    return stored(decode(array.data, array.dtype))


@contextmanager
def open_arrays(path: PathLike) -> Iterator[dict[str, Unpacking]]:
    """A function that reads each array, in the order in which they were saved."""
    with open_tensors(path) as (tensors, metadata):
        order, types, blocks = _read_note(metadata[_NOTE]) if _NOTE in metadata else ([], {}, {})
        _check_present(tensors, list(types))
        readers: dict[str, Unpacking] = {
            name: partial(_array, name, read, types.get(name)) for name, read in tensors.items()
        }
        assembled = {name: _block_reader(name, each, readers) for name, each in blocks.items()}
        if clashes := sorted(assembled.keys() & readers.keys()):
            raise ValueError(f"{clashes[0]!r} is the name of a tensor, and of a block array too")
        readers |= assembled
        _check_present(readers, order)
        yield {name: readers[name] for name in (*order, *readers)}


def _read_note(text: str) -> tuple[list[str], dict[str, DType], dict[str, Any]]:
    try:
        note = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its metadata is not JSON: {error}") from None
    version = _field(note, "version", int)
    if version > VERSION:
        raise ValueError(
            f"it has version {version} of narrowcast's metadata, and this release reads up to "
            f"version {VERSION}. Upgrade narrowcast"
        )
    order = _field(note, "order", list)
    if version < 1 or not all(isinstance(name, str) for name in order):
        raise ValueError("expected a version of 1 or more, and an order of names, in its metadata")
    types = {name: _described(each) for name, each in _field(note, "types", dict).items()}
    return order, types, _field(note, "blocks", dict)


def _field(record: Any, key: str, kind: type[Value]) -> Value:
    if not isinstance(record, dict) or type(value := record.get(key)) is not kind:
        raise ValueError(
            f"expected metadata with the {kind.__name__} {key!r}; got {reprlib.repr(record)}"
        )
    return value


def _check_present(present: Mapping[str, Any], names: list[str]) -> None:
    if missing := [name for name in names if name not in present]:
        raise ValueError(f"its metadata describes {missing[0]!r}, which it does not have")


def _described(description: Any) -> DType:
    if description in map(str, SUB_BYTE):
        return as_dtype(description)
    fields: Any = {key: _field(description, key, kind) for key, kind in _FORMAT_FIELDS.items()}
    return Format(**fields)


def _array(name: str, read: Callable[[], Stored], dtype: DType | None) -> Array:
    data, found, _ = read()
    if dtype is None:
        return Array(data, found)
    is_float = isinstance(dtype, Format)
    carrier = storage(dtype) if is_float else wide(dtype)
    if found != carrier:
        raise ValueError(f"expected {name!r}, which is {dtype}, stored as {carrier}; got {found}")
    lowest, highest = (0, 2**dtype.bits - 1) if isinstance(dtype, Format) else integer_limits(dtype)
    if not lowest <= data.min(initial=0) <= data.max(initial=0) <= highest:
        raise ValueError(
            f"expected {name!r}, which is {dtype}, to hold {lowest} to {highest}; "
            f"got {data.min()} to {data.max()}"
        )
    return Array(data if is_float else encode(data, dtype), dtype)


def _block_reader(name: str, description: Any, readers: dict[str, Unpacking]) -> Unpacking:
    """Takes the block array's parts out of `readers`."""
    fmt, axis = (
        as_block_format(_field(description, "format", str)),
        _field(description, "axis", int),
    )
    keys = [f"{name}.{part}" for part in _PARTS[: 3 if fmt.tensor_scale else 2]]
    _check_present(readers, keys)
    parts = [readers.pop(key) for key in keys]

    def read() -> BlockArray:
        elements, scales, *outer = (part() for part in parts)
        array = BlockArray(elements, scales, outer[0] if outer else None, fmt, axis)
        _check_blocks(name, array)
        return array

    return read


def _check_blocks(name: str, array: BlockArray) -> None:
    fmt, shape = array.format, array.shape
    if not 0 <= array.axis < len(shape):
        raise ShapeError(f"expected {name!r}, of shape {shape}, to have the axis {array.axis}")
    counts = tuple(-(-n // fmt.size) if at == array.axis else n for at, n in enumerate(shape))
    expected = (fmt.element, shape), (fmt.scale, counts), (fmt.tensor_scale, ())
    for part, (dtype, size) in zip(_PARTS, expected, strict=True):
        value = getattr(array, part)
        found = (None, ()) if value is None else (value.dtype, value.shape)
        if found != (dtype, size):
            raise ShapeError(
                f"expected the {part} of {name!r}, in {fmt}, to be {dtype}{list(size)}; "
                f"got {found[0]}{list(found[1])}"
            )
