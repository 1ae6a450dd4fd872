"""Element types and their promotion.

An element type is a `Format` for floats, and a NumPy dtype for integers and bools. In memory, a
float is its code in an unsigned integer.

A 2- or 4-bit integer is a code too, in the low bits of its own byte, as in ml_dtypes. It is
computed with in int8 or uint8 and then wrapped, and it meets any other type as one of those.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.errors import OperandTypeError
from narrowcast.formats.format import FLOAT16, FLOAT32, FLOAT64, FORMAT_OF_DTYPE, Format
from narrowcast.formats.names import as_format, numpy_dtype
from narrowcast.formats.numpy_types import ByDType, dtype_named

DType = Format | np.dtype[Any]
Data = NDArray[Any]

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)
UINT32 = np.dtype(np.uint32)
UINT64 = np.dtype(np.uint64)

SUB_BYTE = ByDType({"int2": INT8, "int4": INT8, "uint2": UINT8, "uint4": UINT8})
"""The integers narrower than a byte, and the type that holds the values of each."""

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (2, 4, 8, 16, 32, 64)} | {"bool"}
_COMPLEX = {"complex", "complex64", "complex128"}


def as_dtype(like: object) -> DType:
    """The element type that a format, a dtype or a name stands for."""
    if isinstance(like, str) and like.lower() in _INTEGERS | _COMPLEX:
        like = dtype_named(like.lower())
    if not isinstance(like, np.dtype | type):
        return as_format(like)
    return _of_numpy(numpy_dtype(like))


@lru_cache(maxsize=256)
def _of_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype in FORMAT_OF_DTYPE:
        return FORMAT_OF_DTYPE[dtype]
    if dtype.name in _INTEGERS:
        return dtype_named(dtype.name)
    raise OperandTypeError(f"expected real floats, 2- to 64-bit integers or bools; got {dtype}")


def is_same_type(a: DType, b: DType) -> bool:
    """`a == b`. NumPy would ask a format for its dtype to compare it, and so import ml_dtypes."""
    return isinstance(a, Format) == isinstance(b, Format) and a == b


def kind(dtype: DType) -> str:
    """NumPy's letter for the type: `f`, `i`, `u` or `b`."""
    return "f" if isinstance(dtype, Format) else SUB_BYTE.get(dtype, dtype).kind


def bit_width(dtype: DType) -> int:
    """How many bits of a stored element count. For a bool, that is the whole byte."""
    if isinstance(dtype, Format):
        return dtype.bits
    return int(dtype.name[-1]) if dtype in SUB_BYTE else 8 * dtype.itemsize


def integer_limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The lowest and the highest value of an integer type. `np.iinfo` lacks the sub-byte ones."""
    count = 1 << bit_width(dtype)
    return (-count // 2, count // 2 - 1) if kind(dtype) == "i" else (0, count - 1)


def storage(dtype: DType) -> np.dtype[Any]:
    """The NumPy type of an element in memory."""
    if isinstance(dtype, Format):
        return dtype.storage
    return UINT8 if dtype in SUB_BYTE else dtype


def wide(dtype: DType) -> DType:
    """The type in which reductions, products and layers work on `dtype`."""
    return dtype.wide if isinstance(dtype, Format) else SUB_BYTE.get(dtype, dtype)


def widens(source: DType, result: DType) -> bool:
    """Whether both are floats and a cast from `source` to `result` changes no value."""
    return isinstance(source, Format) and isinstance(result, Format) and result.holds(source)


def holds_integers(fmt: Format, dtype: np.dtype[Any]) -> bool:
    """Whether every value of an integer or bool type is a value of `fmt`."""
    lowest, highest = (0, 1) if dtype == BOOL else integer_limits(dtype)
    reaches = fmt.zero and fmt.smallest_normal <= 1 and max(-lowest, highest) <= fmt.max
    return reaches and fmt.precision >= highest.bit_length() and (fmt.signed or lowest == 0)


def promote(*dtypes: DType) -> DType:
    """The type in which operands of these types meet."""
    formats = list(dict.fromkeys(dtype for dtype in dtypes if isinstance(dtype, Format)))
    if not formats:
        if dtypes[0] in SUB_BYTE and len(set(dtypes)) == 1:
            return dtypes[0]
        return as_dtype(np.result_type(*(storage(wide(dtype)) for dtype in dtypes)))
    if len(formats) == 1:
        return formats[0]
    # Two formats can hold each other, and the order of the operands must not choose between them.
    candidates = (*sorted(formats, key=str, reverse=True), FLOAT32, FLOAT64)
    return next(fmt for fmt in candidates if all(map(fmt.holds, formats)))


def as_float(dtype: DType) -> Format:
    """The format in which NumPy evaluates a function such as `sqrt` on `dtype`."""
    if isinstance(dtype, Format):
        return dtype
    return {1: FLOAT16, 2: FLOAT32}.get(dtype.itemsize, FLOAT64)
