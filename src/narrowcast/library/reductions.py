"""Reductions. They work in float32, or float64 if they must, and round once at the end."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from narrowcast.errors import OperandTypeError, ShapeError
from narrowcast.formats import (
    BOOL,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    Format,
    FormatLike,
    as_dtype,
    kind,
    promote,
    wide,
)
from narrowcast.library.core import (
    Axes,
    convert,
    normalize_axes,
    primitive,
    reshaped,
    size_value,
    widen,
)
from narrowcast.library.shapes import transpose
from narrowcast.trace import Tracer, operation


class Accumulation(NamedTuple):
    """The types of a sum or a product: of its operands, of its running total, of its result."""

    operand: DType
    accumulator: DType
    result: DType


def accumulation(
    operand: DType, default: DType, dtype: FormatLike | None, accumulate: FormatLike | None
) -> Accumulation:
    """Resolve `dtype=` and `accumulate=`. Without them, the result has the type `default`."""
    result = default if dtype is None else as_dtype(dtype)
    if accumulate is not None:
        accumulator = as_dtype(accumulate)
    elif isinstance(result, Format):
        accumulator = wide(promote(operand, result))
    else:
        accumulator = result
    if isinstance(operand, Format) and accumulate is not None and kind(accumulator) != "f":
        raise OperandTypeError(f"expected a float accumulator for {operand}; got {accumulator}")
    if isinstance(operand, Format):
        enters_exactly = isinstance(accumulator, Format)
    else:
        enters_exactly = not isinstance(accumulator, Format) and np.can_cast(operand, accumulator)
    return Accumulation(operand if enters_exactly else wide(accumulator), accumulator, result)


def reduce(x: Tracer, combine: str, accumulator: DType, axis: Axes, keepdims: bool) -> Tracer:
    """Combine the elements along `axis`, taken in row-major order. The result is not rounded."""
    axes = sorted(normalize_axes(axis, x.ndim))
    kept = [index for index in range(x.ndim) if index not in axes]
    length = math.prod(x.shape[index] for index in axes)
    if length == 0 and combine in ("minimum", "maximum"):
        raise ShapeError(f"expected elements to compare; got none along {axis} of shape {x.shape}")
    rows = reshaped(transpose(x, kept + axes), (*(x.shape[index] for index in kept), length))
    if accumulator == BOOL:  # Any is a count above zero; all is a product, of zeros and ones.
        combine = {"maximum": "add", "minimum": "multiply"}.get(combine, combine)
        total = convert(primitive("reduce", rows, combine=combine, accumulator=INT64), BOOL)
    else:
        total = primitive("reduce", rows, combine=combine, accumulator=accumulator)
    keeping = tuple(1 if index in axes else size for index, size in enumerate(x.shape))
    return reshaped(total, keeping) if keepdims else total


def _total_type(dtype: DType) -> DType:
    """NumPy adds up small integers and bools in 64 bits."""
    return {"f": dtype, "u": UINT64}.get(kind(dtype), INT64)


@operation(np.sum)
def sum_(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    accumulate: FormatLike | None = None,
) -> Tracer:
    """The sum along `axis`, added up in `accumulate` and rounded once to `dtype`.

    By default they are float32, or float64 if float32 cannot hold `a`, and the type of `a`. An
    accumulator narrower than float32 adds left to right, and rounds at every step.
    """
    operand, accumulator, result = accumulation(a.dtype, _total_type(a.dtype), dtype, accumulate)
    return convert(reduce(convert(a, operand), "add", accumulator, axis, keepdims), result)


@operation(np.prod)
def prod(
    a: Tracer, axis: Axes = None, dtype: FormatLike | None = None, *, keepdims: bool = False
) -> Tracer:
    operand, accumulator, result = accumulation(a.dtype, _total_type(a.dtype), dtype, None)
    return convert(reduce(convert(a, operand), "multiply", accumulator, axis, keepdims), result)


@operation(np.mean)
def mean(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    accumulate: FormatLike | None = None,
) -> Tracer:
    """The mean along `axis`: `sum`, divided before its one rounding."""
    default = a.dtype if isinstance(a.dtype, Format) else FLOAT64
    operand, accumulator, result = accumulation(a.dtype, default, dtype, accumulate)
    total = widen(reduce(convert(a, operand), "add", accumulator, axis, keepdims))
    count = math.prod(a.shape[index] for index in normalize_axes(axis, a.ndim))
    return convert(total / size_value(count), result)


@operation(np.max, np.amax)
def max_(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return convert(reduce(a, "maximum", wide(a.dtype), axis, keepdims), a.dtype)


@operation(np.min, np.amin)
def min_(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return convert(reduce(a, "minimum", wide(a.dtype), axis, keepdims), a.dtype)


@operation(np.any)
def any_(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return reduce(convert(a, BOOL), "add", BOOL, axis, keepdims)


@operation(np.all)
def all_(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return reduce(convert(a, BOOL), "multiply", BOOL, axis, keepdims)
