"""Evenly spaced values. Each is found as an integer or as NumPy's float64, and rounded once."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT64, DType, Format, FormatLike, as_dtype
from narrowcast.ops.core import (
    common_type,
    convert,
    full,
    integer,
    positions,
    reshaped,
    size_value,
    unify,
)
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import floor
from narrowcast.ops.moving.shapes import moveaxis
from narrowcast.trace import Tracer, operation


@operation()
def arange(start: Tracer, step: Tracer, length: int, dtype: DType) -> Tracer:
    """`length` values from `start`, which is a 64-bit integer or a float64, as is `step`."""
    index = convert(positions(length), start.dtype)
    if not isinstance(start.dtype, Format):
        return convert(start + index * step, dtype)
    second = start + step
    later = where(index == 1, second, start + index * (second - start))
    return convert(where(index == 0, start, later), dtype)


@operation(np.linspace)
def linspace(
    start: Tracer,
    stop: Tracer,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: FormatLike | None = None,
    axis: int = 0,
) -> Tracer | tuple[Tracer, Tracer]:
    """`num` evenly spaced values from `start` to `stop`, each rounded once from float64.

    The arguments are NumPy's. By default the result has the format of the end points.
    """
    num = integer(num, "the number of samples")
    if num < 0:
        raise ArgumentError(f"expected a number of samples of 0 or more; got {num}")
    natural = common_type(start, stop)
    natural = natural if isinstance(natural, Format) else FLOAT64
    result = natural if dtype is None else as_dtype(dtype)
    start, stop = unify(start, stop, dtype=FLOAT64)
    index = reshaped(positions(num), (num,) + (1,) * start.ndim)
    intervals = num - 1 if endpoint else num
    if intervals > 0:
        count, span = size_value(intervals), stop - start
        step = span / count
        offsets = where(step == 0, index / count * span, index * step)  # The step may underflow.
        values = where(index == count, stop, start + offsets)
    else:
        step, values = full(start.shape, math.nan, FLOAT64), where(index == 0, start, stop)
    is_float = isinstance(result, Format)
    samples = moveaxis(convert(values if is_float else floor(values), result), 0, axis)
    return (samples, convert(step, result if is_float else natural)) if retstep else samples
