"""One file of inputs, of each kind that people save.

Invariant: no pickle is loaded, and no array is allocated before the file is known to hold it.
Arrays are read on request, since those that a model does not want may be anything.
"""

import io
import json
import math
import os
import reprlib
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from narrowcast.api.arrays.array import Array
from narrowcast.api.arrays.blocks import BlockArray
from narrowcast.errors import ArgumentError, UnsupportedError
from narrowcast.formats import DType, Format
from narrowcast.formats.text import parse_number
from narrowcast.support.files import reading

MOST_EXPANDED = 2**30
"""How many bytes the compressed arrays of one file may expand to."""

InputReader = Callable[[DType], Any]
"""Is told the type of the input, which only text needs to know."""


class Lone(NamedTuple):
    """The only array in a file, which may say nothing of the input that it is for."""

    read: InputReader
    name: str = ""


FileContents = Lone | list[dict[str, InputReader]]
"""One array, or whole samples."""


def open_inputs(path: Path) -> AbstractContextManager[FileContents]:
    if path.suffix.lower() not in _OPENERS:
        raise ArgumentError(f"expected a folder, or one of {', '.join(_OPENERS)}; got {path}")
    return _OPENERS[path.suffix.lower()](path)


def holds_inputs(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def holds_data(path: Path) -> bool:
    """Whether it is of a kind in which people keep samples, even one that cannot be read."""
    return holds_inputs(path) or path.suffix.lower() in _UNREAD.split()


_UNREAD = ".arrow .csv .gz .h5 .hdf5 .mat .parquet .pickle .pkl .pt .pth .tsv .xz .zip .zst"


# NumPy reads a header as a Python literal, and lets these escape.
_NPY_DAMAGE = (SyntaxError, tokenize.TokenError, TypeError, IndexError, OverflowError, MemoryError)
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


@contextmanager
def _open_npy(path: Path) -> Iterator[FileContents]:
    with reading(path, *_NPY_DAMAGE) as file:
        yield Lone(lambda _: _read_npy(file, os.fstat(file.fileno()).st_size, "the array"))


def _read_npy(file: IO[bytes], size: int, what: str) -> Any:
    npy = np.lib.format
    is_short = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError(f"{what} is a pickle, and those are never loaded; save plain arrays")
    if dtype.kind == "V" and not dtype.names:
        raise ValueError(
            f"{what} is bytes of no known type, which is how NumPy saves bfloat16 and its like; "
            "save it as float32, or with narrowcast.save"
        )
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"expected {what} to be floats, integers or bools; got {dtype}")
    declared, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if declared != present or min(shape, default=0) < 0:
        raise ValueError(
            f"{what} is declared as {dtype}{list(shape)}, of {declared:,} bytes; got {present:,}"
        )
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    return array.view(np.uint8) != 0 if dtype.kind == "b" else array


@contextmanager
def _open_npz(path: Path) -> Iterator[FileContents]:
    with reading(path, *_NPY_DAMAGE, *_ZIP_DAMAGE) as file, zipfile.ZipFile(file) as archive:
        room = {
            zipfile.ZIP_STORED: os.fstat(file.fileno()).st_size,
            zipfile.ZIP_DEFLATED: MOST_EXPANDED,
        }

        def read(member: zipfile.ZipInfo, _: DType) -> Any:
            if member.compress_type not in room:  # Python expands the others without a bound.
                raise ValueError(f"{member.filename} is compressed in a way that NumPy never uses")
            room[member.compress_type] -= member.file_size
            if room[member.compress_type] < 0:
                raise ValueError(
                    f"{member.filename} claims {member.file_size:,} bytes. Arrays must be in the "
                    f"file, or expand to at most {MOST_EXPANDED:,}; save larger ones with np.savez"
                )
            with archive.open(member) as contents:
                return _read_npy(contents, member.file_size, member.filename)

        members = archive.infolist()
        readers = _unique((x.filename.removesuffix(".npy"), partial(read, x)) for x in members)
        # This is what np.savez calls an array that it is given without a name.
        yield Lone(readers["arr_0"]) if list(readers) == ["arr_0"] else [readers]


@contextmanager
def _open_safetensors(path: Path) -> Iterator[FileContents]:
    from narrowcast.api.interop.checkpoints import (
        open_arrays,  # Only such a file needs the library.
    )

    with open_arrays(path) as readers:

        def read(name: str, _: DType) -> Any:
            array = readers[name]()
            return array.dequantize() if isinstance(array, BlockArray) else array

        yield [{name: partial(read, name) for name in readers}]


@contextmanager
def _open_pb(path: Path) -> Iterator[FileContents]:
    import onnx  # Slow to import, and `narrowcast formats` has no need of it.
    from google.protobuf.message import DecodeError

    from narrowcast.frontends.onnx.read.external import is_external
    from narrowcast.frontends.onnx.read.tensors import element_count, tensor_constant

    with reading(path, DecodeError, UnsupportedError) as file:
        contents = file.read()
        tensor = onnx.TensorProto.FromString(contents)

        def read(_: DType) -> Array:
            if is_external(tensor) or element_count(tensor) > 8 * len(contents):
                raise ValueError(f"it does not hold the tensor of {list(tensor.dims)} it declares")
            constant = tensor_constant(tensor)
            return Array(constant["value"].data, constant.dtype)

        yield Lone(read, str(tensor.name))


@contextmanager
def _open_json(path: Path) -> Iterator[FileContents]:
    with reading(path) as file:
        try:
            content = _parsed(file.read())
        except json.JSONDecodeError as error:
            line = reprlib.repr(error.doc.split("\n")[error.lineno - 1].strip())
            raise ValueError(f"it is not strict JSON, at {line}: {error}") from None
        samples = content if isinstance(content, list) else [content]
        if not samples:
            raise ValueError("expected at least one sample; got an empty list")
        if all(isinstance(sample, dict) for sample in samples):
            yield list(map(_json_sample, samples))
        else:
            yield Lone(partial(_json_array, f"input {path.stem!r}", content))


@contextmanager
def _open_json_lines(path: Path) -> Iterator[FileContents]:
    with reading(path) as file, io.TextIOWrapper(file, "utf-8-sig") as lines:
        try:
            samples = [_json_line(*each) for each in enumerate(lines, start=1) if each[1].strip()]
        except UnicodeDecodeError as error:
            raise ValueError(f"expected JSON Lines in UTF-8: {error}") from None
        if not samples:
            raise ValueError("expected at least one sample; got no lines")
        yield samples


def _json_line(number: int, line: str) -> dict[str, InputReader]:
    try:
        if not isinstance(sample := _parsed(line.rstrip("\n")), dict):
            raise ValueError(f"expected an object of inputs; got {reprlib.repr(sample)}")
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {number} is not strict JSON, at {reprlib.repr(line.strip())}: "
            f"{error.msg}: column {error.colno}"
        ) from None
    except ValueError as error:
        raise ValueError(f"line {number}: {error}") from None
    return _json_sample(sample, f"line {number}: ")


def _parsed(text: str | bytes) -> Any:
    return json.loads(text, object_pairs_hook=_unique, parse_float=_finite)


def _json_sample(sample: dict[str, Any], where: str = "") -> dict[str, InputReader]:
    return {name: partial(_json_array, f"{where}input {name!r}", x) for name, x in sample.items()}


def _json_array(what: str, values: Any, dtype: DType) -> Any:
    try:
        return _numbers(values, dtype)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{what}: {error}") from None


def _numbers(values: Any, dtype: DType) -> Any:
    """JSON has one kind of number: 3.0 may stand for an integer, and 3 for a float."""
    if isinstance(values, list):
        return [_numbers(each, dtype) for each in values]
    if isinstance(values, str):  # Protocol buffers and JavaScript write large integers so.
        number = parse_number(values)
        values = int(number) if isinstance(number, Fraction) and number % 1 == 0 else float(number)
    if not isinstance(values, int | float):
        raise ValueError(f"expected numbers, in lists; got {reprlib.repr(values)}")
    if isinstance(dtype, Format):
        return float(values)
    is_whole = isinstance(values, float) and values.is_integer() and abs(values) < 2**53
    return int(values) if is_whole else values


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text} is beyond float64; write Infinity if that is meant")
    return number


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    listed = list(pairs)
    if len(named := dict(listed)) < len(listed):
        ((name, count),) = Counter(name for name, _ in listed).most_common(1)
        raise ValueError(f"expected each name once; got {name!r} {count} times")
    return named


_OPENERS = {
    ".npz": _open_npz,
    ".npy": _open_npy,
    ".safetensors": _open_safetensors,
    ".json": _open_json,
    ".jsonl": _open_json_lines,
    ".ndjson": _open_json_lines,
    ".pb": _open_pb,
}
