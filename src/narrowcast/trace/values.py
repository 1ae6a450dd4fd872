"""How a user's values enter a program: as stored data, with a type."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from narrowcast.errors import DLPackError, IntegerRangeError, OperandTypeError
from narrowcast.formats import Data, DType, Format, as_dtype, kind, storage
from narrowcast.formats.dtypes import integer_limits
from narrowcast.formats.rounding import round_numbers
from narrowcast.support.float_mode import in_default_mode
from narrowcast.trace.context import warn
from narrowcast.trace.dlpack import is_foreign, read_on_host


class Stored(NamedTuple):
    """A concrete value. Floats are their codes."""

    data: Data
    dtype: DType
    weak: bool = False
    """Whether it is a Python number, which takes the type of the array that it meets."""


def is_number(value: object) -> bool:
    """Python numbers are weak, and so is `np.float64`, which is a Python float."""
    return isinstance(value, int | float)


def is_long_integer(value: object) -> bool:
    return isinstance(value, int) and not -(2**63) <= value < 2**64


def is_scalar(value: Any) -> bool:
    """Unlike an array of rank 0, a scalar cannot be written to."""
    return isinstance(value, int | float | np.generic) or getattr(value, "_scalar", False)


def has_own_arithmetic(value: object) -> bool:
    """Whether it is a NumPy array with its own operators, such as a masked one or a matrix."""
    if type(value) is np.ndarray or not isinstance(value, np.ndarray):
        return False
    hooks = ("__add__", "__mul__", "__pow__", "__array_ufunc__")
    return any(getattr(type(value), name) is not getattr(np.ndarray, name) for name in hooks)


@in_default_mode
def stored(value: Any) -> Stored:
    """`value` in stored form on the host, sharing its memory if it can."""
    if hasattr(value, "_stored"):
        return Stored(*value._stored())
    if is_foreign(value):
        return _borrowed(value)
    if has_own_arithmetic(value):
        raise OperandTypeError(
            f"expected a plain array; got a {type(value).__name__}, whose own arithmetic would be "
            "lost. Pass np.asarray(x), with @ for a matrix's *, or a masked array's x.filled(...)"
        )
    if is_long_integer(value):
        if value.bit_length() > 1023 or float(value) != value:
            raise IntegerRangeError(
                "expected an integer of up to 64 bits, or one that float64 holds; got one of "
                f"{value.bit_length()} bits. Write it as a float, or round it once with asarray"
            )
        value = float(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise OperandTypeError(f"expected an array or a number: {error}") from None
    if array.dtype.kind in "OSU":
        raise OperandTypeError(f"expected an array or a number; got {type(value).__name__}")
    dtype = as_dtype(array.dtype)
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    return Stored(array.view(storage(dtype)), dtype, is_number(value))


def _borrowed(tensor: Any) -> Stored:
    try:
        return Stored(*read_on_host(tensor))
    except DLPackError:
        if hasattr(tensor, "__array__"):  # JAX unpacks its 4-bit types and gathers its shards.
            with suppress(TypeError, RuntimeError, ValueError):
                return stored(np.asarray(tensor))
        raise


def overflows(number: int | float, fmt: Format) -> bool:
    """Whether `number` is past the largest value of `fmt`, even after rounding."""
    if math.isnan(number) or abs(number) <= fmt.max:
        return False
    if math.isinf(number):
        return not fmt.has_inf
    # Where overflow clamps, rounding hides it. Half the number, against half the limit, shows it.
    return not round_numbers([abs(number) / 2], fmt)[0] <= fmt.max / 2


def check_fits(number: int | float, dtype: DType, where: object) -> None:
    """Complain as NumPy does if a Python number is too large for the type that it is given."""
    if isinstance(dtype, Format):
        if overflows(number, dtype):
            warn(f"{where}: {number} overflows {dtype}, whose largest value is {dtype.max}")
    elif kind(dtype) in "iu" and not integer_limits(dtype)[0] <= number <= integer_limits(dtype)[1]:
        raise IntegerRangeError(f"{where}: expected an integer that {dtype} holds; got {number}")
