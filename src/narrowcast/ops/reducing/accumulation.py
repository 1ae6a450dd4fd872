"""What sums, products and extremes are built from: their types, their masks and their rows.

Nothing here rounds a total. It stays in its accumulator, for the caller to round once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from narrowcast.errors import ArgumentError, OperandTypeError, ShapeError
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
from narrowcast.formats.units import AccumulatorLike, MatrixUnit, names_unit
from narrowcast.ir.order import is_sequential
from narrowcast.ops.core import (
    Axes,
    common_shape,
    convert,
    full,
    normalize_axes,
    primitive,
    require_kind,
    reshaped,
    size_value,
    stretch,
    unify,
    widen,
)
from narrowcast.ops.elementwise import logic
from narrowcast.ops.moving.shapes import concatenate, transpose
from narrowcast.trace import Tracer, lift


class Accumulation(NamedTuple):
    """The types of a sum or a product: of its operands, of its running total, of its result."""

    operand: DType
    accumulator: DType
    result: DType


def accumulation(
    operand: DType, default: DType, dtype: FormatLike | None, accumulate: AccumulatorLike | None
) -> Accumulation:
    """Resolve `dtype=` and `accumulate=`. Without them, the result has the type `default`."""
    result = default if dtype is None else as_dtype(dtype)
    if isinstance(accumulate, MatrixUnit) or (
        isinstance(accumulate, str) and names_unit(accumulate)
    ):
        raise ArgumentError(
            f"expected a format to add up in; got {accumulate}, which only adds products"
        )
    if accumulate is not None:
        accumulator = as_dtype(accumulate)
    elif isinstance(result, Format):
        accumulator = wide(promote(operand, result))
    else:
        accumulator = wide(result)
    if isinstance(operand, Format) and accumulate is not None and kind(accumulator) != "f":
        raise OperandTypeError(f"expected a float accumulator for {operand}; got {accumulator}")
    if isinstance(operand, Format):
        enters_exactly = isinstance(accumulator, Format)
    else:
        enters_exactly = not isinstance(accumulator, Format) and np.can_cast(operand, accumulator)
    return Accumulation(operand if enters_exactly else wide(accumulator), accumulator, result)


def total_type(dtype: DType) -> DType:
    """NumPy adds up small integers and bools in 64 bits."""
    return {"f": dtype, "u": UINT64}.get(kind(dtype), INT64)


def mean_type(dtype: DType) -> Format:
    """NumPy averages integers and bools in float64."""
    return dtype if isinstance(dtype, Format) else FLOAT64


def as_rows(x: Tracer, axis: Axes) -> Tracer:
    """`x` with the elements along `axis` in one last axis, in row-major order."""
    axes = sorted(normalize_axes(axis, x.ndim))
    kept = [index for index in range(x.ndim) if index not in axes]
    length = math.prod(x.shape[index] for index in axes)
    return reshaped(transpose(x, kept + axes), (*(x.shape[index] for index in kept), length))


def with_axes(total: Tracer, x: Tracer, axis: Axes, keepdims: bool = True) -> Tracer:
    """The reduction of `x`, given back the axes that it lost if `keepdims`."""
    axes = normalize_axes(axis, x.ndim)
    shape = tuple(1 if index in axes else size for index, size in enumerate(x.shape))
    return reshaped(total, shape) if keepdims else total


def reduce(
    x: Tracer,
    combine: str,
    accumulator: DType,
    axis: Axes,
    keepdims: bool,
    initial: Tracer | None = None,
) -> Tracer:
    """Combine `initial` and the elements along `axis`. The result is not rounded."""
    rows = as_rows(x, axis)
    if initial is not None:
        if initial.ndim:
            raise ShapeError(f"expected one number as initial; got shape {initial.shape}")
        in_order = isinstance(accumulator, Format) and is_sequential(accumulator)
        if in_order or accumulator == BOOL or rows.shape[-1] == 0:
            first = stretch(convert(initial, wide(accumulator)), (*rows.shape[:-1], 1))
            rows, initial = concatenate([first, rows], -1), None
    if rows.shape[-1] == 0 and combine in ("minimum", "maximum"):
        raise ShapeError(f"expected elements to compare; got none along {axis} of shape {x.shape}")
    total = combined("reduce", rows, combine, accumulator)
    if initial is not None:
        total = primitive(combine, *unify(initial, total, dtype=accumulator))
    return with_axes(total, x, axis, keepdims)


def combined(op: str, rows: Tracer, combine: str, accumulator: DType) -> Tracer:
    """The primitive `reduce` or `cumulative`, extended to bool accumulators."""
    if accumulator != BOOL:
        return primitive(op, rows, combine=combine, accumulator=accumulator)
    # Any is a count above zero; all is a product, of zeros and ones.
    combine = {"maximum": "add", "minimum": "multiply"}.get(combine, combine)
    return convert(primitive(op, rows, combine=combine, accumulator=INT64), BOOL)


def masked(x: Tracer, where: Tracer | None, filler: Tracer | float) -> Tracer:
    """`x`, with `filler` for the elements that `where` leaves out."""
    if where is None:
        return x
    require_kind(where.dtype, "b")
    if common_shape(x.shape, where.shape) != x.shape:
        raise ShapeError(f"expected a mask that stretches to {x.shape}; got {where.shape}")
    x = widen(x)  # A format may lack 0 or 1.
    return logic.where(where, x, convert(lift(filler), x.dtype))


def count(x: Tracer, axis: Axes, keepdims: bool, where: Tracer | None = None) -> Tracer:
    """How many elements each result of a reduction takes in, as int64."""
    if where is None:
        return size_value(math.prod(x.shape[index] for index in normalize_axes(axis, x.ndim)))
    return reduce(masked(full(x.shape, True, BOOL), where, False), "add", INT64, axis, keepdims)
