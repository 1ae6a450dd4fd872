"""Making arrays from users' data, with one rounding."""

import math
from decimal import Decimal
from fractions import Fraction
from functools import partial
from numbers import Rational
from typing import Any

import numpy as np

from narrowcast.api.arrays.array import Array, DeviceArray, as_arrays, device_of, stored_on
from narrowcast.api.surroundings.watched import Watched
from narrowcast.backends.registry import check_device
from narrowcast.errors import ArgumentError, IntegerRangeError, OperandTypeError, ShapeError
from narrowcast.formats import (
    BOOL,
    FLOAT64,
    Data,
    DType,
    Format,
    FormatLike,
    as_dtype,
    as_format,
    storage,
    wide,
)
from narrowcast.formats.dtypes import integer_limits
from narrowcast.formats.rounding import encode, round_numbers
from narrowcast.formats.text import parse_number
from narrowcast.ops.core import bitcast, convert, require_kind
from narrowcast.support.float_mode import in_default_mode
from narrowcast.trace import Operand, Tracer, operation, stored
from narrowcast.trace.dlpack import is_foreign, is_foreign_type
from narrowcast.trace.values import has_own_arithmetic


@in_default_mode
def asarray(x: Any, dtype: FormatLike | None = None, *, device: str | None = None) -> Any:
    """`x` as an `Array`, rounded once to `dtype`. It shares memory if nothing needs converting.

    `x` may be a NumPy or ml_dtypes array, a DLPack tensor, a number, a decimal string, or nested
    lists of those. Without `dtype`, text and integers beyond 64 bits become float64.
    """
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(x, list | tuple) and _holds_arrays(x):
        x = np.stack([asarray(item, dtype) for item in x])
    if isinstance(x, Tracer):
        return x if wanted is None else x.astype(wanted, copy=False)
    if type(x) is Watched:
        return x._viewed(partial(asarray, dtype=dtype, device=device))
    device = check_device(device or device_of([x]))
    if not isinstance(x, Array):
        x = _borrowed(x) if is_foreign(x) else _read(x, wanted)
    x = x.to_device(device)
    return x if wanted is None or wanted == x.dtype else x.astype(wanted)


def _borrowed(tensor: Any) -> Array:
    """Another library's tensor, where it is."""
    device = device_of([tensor])
    (array,) = as_arrays(stored_on(device, [tensor]), device)
    array._scalar = False
    return array


def _holds_arrays(items: list[Any] | tuple[Any, ...], depth: int = 1) -> bool:
    if depth > 64:
        raise ShapeError("expected lists nested at most 64 deep; got deeper ones")
    types = set(map(type, items))
    if any(issubclass(each, Operand) or is_foreign_type(each) for each in types):
        return True
    return any(issubclass(each, list | tuple) for each in types) and any(
        _holds_arrays(item, depth + 1) for item in items if isinstance(item, list | tuple)
    )


def _read(x: Any, wanted: DType | None) -> Array:
    """`x` in a type that holds it exactly, or else rounded to `wanted`."""
    values = _numpy_array(x)
    from_python = isinstance(x, int | list | tuple | range)
    if _needs_exact_reading(values, from_python):
        dtype = FLOAT64 if wanted is None else wanted
        items = np.array(x, object) if from_python else values
        return Array(
            _rounded([_exact(item) for item in items.flat], dtype).reshape(items.shape), dtype
        )
    if from_python and values.size and values.dtype.kind in "iu" and isinstance(wanted, np.dtype):
        _rounded([int(values.min()), int(values.max())], wanted)  # As in NumPy, they must fit.
    return Array(*stored(values)[:2])


def _numpy_array(x: Any) -> Data:
    if isinstance(x, np.ndarray):
        return x
    try:
        return np.asarray(x)
    except ValueError as error:
        raise ShapeError(f"expected lists of equal lengths: {error}") from None
    except (TypeError, RuntimeError, BufferError) as error:
        raise OperandTypeError(f"cannot read a {type(x).__name__} as an array: {error}") from None


def _needs_exact_reading(values: Data, from_python: bool) -> bool:
    """Whether float64 would be a first rounding: of text, or of large integers among floats."""
    if values.dtype.kind in "OUT" or (values.dtype.kind == "f" and values.itemsize > 8):
        return not has_own_arithmetic(values)
    may_have_rounded = from_python and values.dtype == np.float64
    return may_have_rounded and bool(np.any(np.isfinite(values) & (np.abs(values) >= 2.0**53)))


def _exact(item: Any) -> Fraction | int | float:
    if isinstance(item, float):
        return float(item)
    if isinstance(item, str | Decimal):
        return parse_number(str(item))
    if isinstance(item, Rational):
        return Fraction(int(item.numerator), int(item.denominator))
    if isinstance(item, np.longdouble):
        return Fraction(*item.as_integer_ratio()) if item and np.isfinite(item) else float(item)
    data, dtype, _ = stored(item)
    if data.ndim:
        raise ShapeError(f"expected a number in each place; got a {type(item).__name__}")
    number: int | float = Array(data, dtype).item()
    return number


def _rounded(numbers: list[Fraction | int | float], dtype: DType) -> Data:
    """Exact numbers in stored form."""
    if isinstance(dtype, Format):
        return encode(round_numbers(numbers, dtype), dtype)
    if dtype == BOOL:
        return np.array([number != 0 for number in numbers], BOOL)
    return encode(np.array([_truncated(x, dtype) for x in numbers], storage(wide(dtype))), dtype)


def _truncated(number: Fraction | int | float, dtype: np.dtype[Any]) -> int:
    """A float saturates, as it does in a cast. An integer or a text must fit."""
    lowest, highest = integer_limits(dtype)
    if isinstance(number, float):
        return 0 if math.isnan(number) else int(min(max(number, lowest), highest))
    whole = int(number)
    if not lowest <= whole <= highest:
        shown = whole if whole.bit_length() < 100 else f"one of {whole.bit_length()} bits"
        raise IntegerRangeError(
            f"expected an integer that {dtype} holds; got {shown}. Write a wider dtype"
        )
    return whole


def from_bits(codes: Any, fmt: FormatLike) -> Any:
    """The array of `fmt` whose codes are `codes`. It shares memory if they have the right size."""
    fmt = as_format(fmt)
    if isinstance(codes, Tracer):
        return _from_bits(codes, fmt)
    if is_foreign(codes) and not isinstance(codes, Array):
        codes = _borrowed(codes)
    if isinstance(codes, DeviceArray) and codes.dtype in _whole_words(fmt):
        return codes._viewed_as(fmt)
    values = _integer_codes(codes)
    if values.dtype.kind == "i" and 8 * values.itemsize == fmt.bits:
        values = values.view(fmt.storage)  # PyTorch has only signed views of most widths.
    always_fits = values.dtype.kind == "u" and 8 * values.itemsize <= fmt.bits
    if values.size and not always_fits and not 0 <= values.min() <= values.max() < 2**fmt.bits:
        wrong = int(values.min() if values.min() < 0 else values.max())
        raise ArgumentError(
            f"expected codes of {fmt} from 0 to {2**fmt.bits - 1:#x}; got {wrong:#x}"
        )
    return Array(values.astype(fmt.storage, copy=False), fmt).to_device(device_of([codes]))


def _whole_words(fmt: Format) -> list[np.dtype[Any]]:
    """The integer types of which every value is a code of `fmt`."""
    fills = fmt.bits == 8 * fmt.storage.itemsize
    return [np.dtype(f"{sign}int{fmt.bits}") for sign in ("", "u") if fills]


def _integer_codes(codes: Any) -> Data:
    """Python's integers stay as they are, since NumPy makes floats of some mixtures of them."""
    values = _numpy_array(codes)
    if isinstance(codes, int | list | tuple) or values.dtype == object:
        items = np.array(codes, object)
        if all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in items.flat):
            return items
    if values.dtype.kind not in "iu":
        raise OperandTypeError(
            f"expected integer codes; got {values.dtype}. To convert values, write asarray"
        )
    return stored(values).data


@operation(role="cast")
def _from_bits(codes: Tracer, fmt: Format) -> Tracer:
    require_kind(codes.dtype, "iu")
    return bitcast(convert(codes, fmt.storage), fmt)
