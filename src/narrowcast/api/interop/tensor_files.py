"""safetensors files as every library sees them: named tensors of standard types, and some text.

The library writes a file and checks its header. Its NumPy reader lacks the narrow types, so the
bytes are fetched here, which is safe because it accepts only tensors that fill the file in order.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from narrowcast.formats import BOOL, Data, DType, as_dtype, storage
from narrowcast.formats.dtypes import UINT8, bit_width
from narrowcast.ir import Shape
from narrowcast.support.files import PathLike, reading, replacing_path
from narrowcast.support.memory import allocate
from narrowcast.trace import Stored

_FP4 = as_dtype("e2m1fn")
_TYPES: dict[str, DType] = {
    "BOOL": BOOL,
    **{f"I{bits}": as_dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": as_dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{name: as_dtype(name) for name in ("F64", "F32", "F16", "BF16")},
    "F8_E4M3": as_dtype("e4m3fn"),
    "F8_E4M3FNUZ": as_dtype("e4m3fnuz"),
    "F8_E5M2": as_dtype("e5m2"),
    "F8_E5M2FNUZ": as_dtype("e5m2fnuz"),
    "F8_E8M0": as_dtype("e8m0fnu"),
    "F4": _FP4,
}
_BITS_OF_OTHER_TYPES = {"C64": 64, "F6_E2M3": 6, "F6_E3M2": 6}
"""These are stepped over. The format does not say in which order 6-bit values are packed."""


def is_standard(dtype: DType, shape: Shape) -> bool:
    """Whether safetensors has a type for such an array. Its fp4 comes in pairs along a row."""
    if dtype == _FP4:
        return bool(shape) and shape[-1] % 2 == 0
    return dtype in _TYPES.values()


def write_tensors(path: PathLike, tensors: Mapping[str, Stored], metadata: dict[str, str]) -> None:
    laid_out = {name: _laid_out(tensor) for name, tensor in tensors.items()}  # Kept alive.
    specs = {
        name: TensorSpec(
            dtype=tensors[name].dtype.name + ("_x2" if tensors[name].dtype == _FP4 else ""),
            shape=data.shape,
            data_ptr=data.ctypes.data,
            data_len=data.nbytes,
        )
        for name, data in laid_out.items()
    }
    with replacing_path(path) as unfinished:
        try:
            serialize_file(specs, unfinished, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None


def _laid_out(tensor: Stored) -> Data:
    data = tensor.data
    if tensor.dtype == _FP4:
        data = data[..., 0::2] & 0xF | data[..., 1::2] << 4
    return np.asarray(data, data.dtype.newbyteorder("<"), order="C")


@contextmanager
def open_tensors(
    path: PathLike,
) -> Iterator[tuple[dict[str, Callable[[], Stored]], dict[str, str]]]:
    """A function that reads each tensor, and the metadata."""
    with reading(path, SafetensorError) as file, safe_open(path, "numpy") as header:
        status = os.fstat(file.fileno())
        if not os.path.samestat(status, os.stat(path)):
            raise ValueError("it was replaced while it was being opened")
        readers, start = {}, status.st_size
        for name in reversed(header.offset_keys()):
            entry = header.get_slice(name)
            code, shape = entry.get_dtype(), tuple(entry.get_shape())
            bits = bit_width(_TYPES[code]) if code in _TYPES else _BITS_OF_OTHER_TYPES.get(code)
            if bits is None:
                raise _unknown(name, code)
            start -= math.prod(shape) * bits // 8
            readers[name] = partial(_read, file, start, name, code, shape)
        yield dict(sorted(readers.items())), header.metadata() or {}


def _unknown(name: str, code: str) -> ValueError:
    return ValueError(f"expected {name!r} to be one of {', '.join(_TYPES)}; got {code}")


def _read(file: BinaryIO, start: int, name: str, code: str, shape: Shape) -> Stored:
    if (dtype := _TYPES.get(code)) is None:
        raise _unknown(name, code)
    data, _ = allocate(shape, storage(dtype).newbyteorder("<"))
    flat = data.reshape(-1).view(UINT8)
    contents = np.empty(flat.size // 2, UINT8) if dtype == _FP4 else flat
    file.seek(start)
    if file.readinto(contents) != contents.size:  # type: ignore[attr-defined]
        raise ValueError(f"it ends within {name!r}")
    if dtype == _FP4:
        flat[0::2], flat[1::2] = contents & 0xF, contents >> 4
    elif dtype == BOOL:
        np.minimum(flat, 1, out=flat)
    return Stored(data.astype(storage(dtype), copy=False), dtype)
