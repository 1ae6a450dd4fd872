"""Making arrays from users' data, with one rounding."""

from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from typing import Any

import numpy as np

from narrowcast.api.array import Array, device_of
from narrowcast.driver.pipeline import check_device
from narrowcast.errors import ArgumentError, OperandTypeError, ShapeError
from narrowcast.formats import FLOAT64, Data, Format, FormatLike, as_dtype, as_format
from narrowcast.formats.rounding import encode, round_numbers
from narrowcast.formats.text import parse_number
from narrowcast.library.core import bitcast, convert, require_kind
from narrowcast.trace import Operand, Tracer, operation, stored
from narrowcast.trace.tree import flatten


def asarray(x: Any, dtype: FormatLike | None = None, *, device: str | None = None) -> Any:
    """`x` as an `Array`, rounded once to `dtype`. It shares memory if nothing needs converting.

    `x` may be a NumPy or ml_dtypes array, a DLPack tensor, a number, a decimal string, or nested
    lists of those.
    """
    wanted = None if dtype is None else as_dtype(dtype)
    device = check_device(device or device_of([x]))
    if isinstance(x, list | tuple) and any(isinstance(leaf, Operand) for leaf in flatten(x)[0]):
        x = np.stack([asarray(item, dtype) for item in x])
    if isinstance(x, Tracer):
        return x if wanted is None else x.astype(wanted)
    if not isinstance(x, Array):
        values = _numpy_array(x)
        if _needs_exact_reading(x, values):
            fmt = wanted if isinstance(wanted, Format) else FLOAT64
            x = Array(_read_exactly(np.array(x, object), fmt), fmt)
        else:
            x = Array(*stored(values)[:2])
    x = x.to_device(device)
    return x if wanted is None or wanted == x.dtype else x.astype(wanted)


def _numpy_array(x: Any) -> Data:
    if isinstance(x, np.ndarray):
        return x
    try:
        only_dlpack = hasattr(x, "__dlpack__") and not hasattr(x, "__array__")
        return np.from_dlpack(x) if only_dlpack else np.asarray(x)
    except ValueError as error:
        raise ShapeError(f"expected lists of equal lengths: {error}") from None
    except (TypeError, RuntimeError, BufferError) as error:
        raise OperandTypeError(f"cannot read a {type(x).__name__} as an array: {error}") from None


def _needs_exact_reading(x: Any, values: Data) -> bool:
    """Whether float64 would be a first rounding: of text, or of large integers among floats."""
    if values.dtype.kind in "OUT":
        return True
    from_python = isinstance(x, list | tuple) and values.dtype == np.float64
    return from_python and bool(np.any(np.isfinite(values) & (np.abs(values) >= 2.0**53)))


def _read_exactly(items: Data, fmt: Format) -> Data:
    def exact(item: Any) -> Fraction | float:
        if isinstance(item, str | Decimal):
            return parse_number(str(item))
        if isinstance(item, Rational):
            return Fraction(int(item.numerator), int(item.denominator))
        return float(Array(*stored(item)[:2]))

    return encode(round_numbers(map(exact, items.flat), fmt), fmt).reshape(items.shape)


def from_bits(codes: Any, fmt: FormatLike) -> Any:
    """The array of `fmt` whose codes are `codes`. It shares memory if their type is the storage."""
    fmt = as_format(fmt)
    if isinstance(codes, Tracer):
        return _from_bits(codes, fmt)
    values = np.array(codes, object) if isinstance(codes, int | list | tuple) else np.asarray(codes)
    if values.dtype.kind not in "iu" and not all(hasattr(x, "__index__") for x in values.flat):
        raise OperandTypeError(f"expected integer codes; got {np.asarray(codes).dtype}")
    if values.dtype.kind == "i" and 8 * values.itemsize == fmt.bits:
        values = values.astype(fmt.storage)  # The same bits: PyTorch has only signed 16-bit views.
    always_fits = values.dtype.kind == "u" and 8 * values.itemsize <= fmt.bits
    if values.size and not always_fits and not 0 <= values.min() <= values.max() < 2**fmt.bits:
        raise ArgumentError(
            f"expected codes of {fmt} from 0 to {2**fmt.bits - 1}; "
            f"got codes from {values.min()} to {values.max()}"
        )
    return Array(stored(values.astype(fmt.storage, copy=False)).data, fmt, device_of([codes]))


@operation(role="cast")
def _from_bits(codes: Tracer, fmt: Format) -> Tracer:
    require_kind(codes.dtype, "iu")
    return bitcast(convert(codes, fmt.storage), fmt)
