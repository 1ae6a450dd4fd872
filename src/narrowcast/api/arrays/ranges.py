"""`arange` and `linspace`, which make arrays from numbers."""

import math
from typing import Any

import numpy as np

from narrowcast.api.arrays.array import Array
from narrowcast.api.arrays.creation import asarray
from narrowcast.errors import ArgumentError, IntegerRangeError, OperandTypeError, TraceError
from narrowcast.formats import FLOAT64, INT64, DType, Format, FormatLike, as_dtype, promote
from narrowcast.ops.moving import ranges
from narrowcast.support.float_mode import in_default_mode
from narrowcast.trace import Operation, Tracer, active_trace, implements, stored
from narrowcast.trace.values import check_fits, is_number


@implements(np.arange)
@in_default_mode
def arange(
    start: Any = 0,
    stop: Any = None,
    step: Any = None,
    dtype: FormatLike | None = None,
    *,
    device: str | None = None,
) -> Any:
    """The values from `start` up to but not including `stop`, `step` apart, as in NumPy.

    Each is rounded once to `dtype`, from its exact value if the arguments are integers and else
    from its float64 value. No error builds up along the array.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    given = (start, stop, 1 if step is None else step)
    start, stop, step = numbers = [_number(value) for value in given]
    if step == 0 or not all(map(math.isfinite, numbers)):
        raise ArgumentError(f"expected finite bounds and a step that is not 0; got {numbers}")
    whole = all(isinstance(number, int) for number in numbers)
    count = -((start - stop) // step) if whole else (stop - start) / step
    if count >= 2**63:
        raise ArgumentError(f"expected fewer than 2**63 elements; got {count:.3g}")
    length = max(math.ceil(max(count, 0)), (stop > start) if step > 0 else (stop < start))
    result = _default_type(given, whole) if dtype is None else as_dtype(dtype)
    ends = [start, start + (length - 1) * step] if length else [0]
    if whole and not isinstance(result, Format):
        for end in ends:
            check_fits(end, result, "arange")
    first, stride = _as_integers(ends, step) if whole else np.array([start, step], np.float64)
    return _run(ranges.arange, device, np.asarray(first), np.asarray(stride), length, result)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: FormatLike | None = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, as in NumPy.

    Each is rounded once to `dtype` from its float64 value. By default, `dtype` is the format of the
    end points.
    """
    return _run(ranges.linspace, device, start, stop, num, endpoint, retstep, dtype, axis)


def _run(operation: Operation[Any], device: str | None, *args: Any) -> Any:
    """Inside `jit` the values are computed where they are used, rather than kept as a constant."""
    form, operands = operation.bind(args, {})
    if active_trace() or any(isinstance(operand, Tracer) for operand in operands):
        return form.apply(None, operands)
    if device:
        operands = [x if is_number(x) else asarray(x, device=device) for x in operands]
    result = Array._apply(form, operands)
    if device and isinstance(result, tuple):
        return tuple(part.to_device(device) for part in result)
    return result.to_device(device) if device else result


def _number(value: Any) -> Any:
    if isinstance(value, Tracer):
        raise TraceError(
            "arange needs concrete bounds, since they set its length; got a traced value. "
            "Name the argument in static_argnames, or write start + step * nc.arange(length)"
        )
    data, dtype, _ = stored(value)
    if data.ndim:
        raise OperandTypeError(f"expected single numbers in arange; got shape {data.shape}")
    return value if isinstance(value, int) else Array(data, dtype).item()


def _default_type(arguments: tuple[Any, ...], whole: bool) -> DType:
    dtypes = [stored(value).dtype for value in arguments if not is_number(value)]
    formats = [dtype for dtype in dtypes if isinstance(dtype, Format)]
    return promote(*formats) if formats else INT64 if whole else FLOAT64


def _as_integers(ends: list[int], step: int) -> Any:
    """The first value and the step, in a type that holds both ends. The step may wrap."""
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= min(ends) and max(ends) <= np.iinfo(dtype).max:
            return np.array([ends[0] % 2**64, step % 2**64], np.uint64).view(dtype)
    raise IntegerRangeError(
        f"expected integers that fit in 64 bits; got {ends[0]} to {ends[1]}. Write them as floats"
    )
