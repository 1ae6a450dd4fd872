"""Reductions. They work in float32, or float64 if they must, and round once at the end."""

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
from narrowcast.ir.order import is_sequential
from narrowcast.library import logic
from narrowcast.library.core import (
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
from narrowcast.library.shapes import concatenate, transpose
from narrowcast.trace import Tracer, lift, operation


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


@operation(np.sum)
def sum_(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    accumulate: FormatLike | None = None,
    initial: Tracer | None = None,
    where: Tracer | None = None,
) -> Tracer:
    """The sum along `axis`, added up in `accumulate` and rounded once to `dtype`.

    By default they are float32, or float64 if float32 cannot hold `a`, and the type of `a`. An
    accumulator narrower than float32 adds left to right, and rounds at every step.
    """
    operand, accumulator, result = accumulation(a.dtype, total_type(a.dtype), dtype, accumulate)
    terms = masked(convert(a, operand), where, 0)
    start = None if initial is None else convert(initial, result)
    return convert(reduce(terms, "add", accumulator, axis, keepdims, start), result)


@operation(np.prod)
def prod(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    initial: Tracer | None = None,
    where: Tracer | None = None,
) -> Tracer:
    operand, accumulator, result = accumulation(a.dtype, total_type(a.dtype), dtype, None)
    factors = masked(convert(a, operand), where, 1)
    start = None if initial is None else convert(initial, result)
    return convert(reduce(factors, "multiply", accumulator, axis, keepdims, start), result)


@operation(np.mean)
def mean(
    a: Tracer,
    axis: Axes = None,
    dtype: FormatLike | None = None,
    *,
    keepdims: bool = False,
    accumulate: FormatLike | None = None,
    where: Tracer | None = None,
) -> Tracer:
    """The mean along `axis`: `sum`, divided before its one rounding."""
    operand, accumulator, result = accumulation(a.dtype, mean_type(a.dtype), dtype, accumulate)
    terms = masked(convert(a, operand), where, 0)
    total = widen(reduce(terms, "add", accumulator, axis, keepdims))
    return convert(total / count(a, axis, keepdims, where), result)


@operation(np.max, np.amax)
def max_(
    a: Tracer,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Tracer | None = None,
    where: Tracer | None = None,
) -> Tracer:
    return _extreme("maximum", a, axis, keepdims, initial, where)


@operation(np.min, np.amin)
def min_(
    a: Tracer,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Tracer | None = None,
    where: Tracer | None = None,
) -> Tracer:
    return _extreme("minimum", a, axis, keepdims, initial, where)


def _extreme(
    combine: str,
    a: Tracer,
    axis: Axes,
    keepdims: bool,
    initial: Tracer | None,
    where: Tracer | None,
) -> Tracer:
    candidates = a
    if initial is not None:
        initial = convert(initial, a.dtype)
        candidates = masked(a, where, initial)
    elif where is not None:
        raise ArgumentError(f"expected initial= with where=, since {combine} has no identity")
    return convert(reduce(candidates, combine, wide(a.dtype), axis, keepdims, initial), a.dtype)


@operation(np.any)
def any_(
    a: Tracer, axis: Axes = None, *, keepdims: bool = False, where: Tracer | None = None
) -> Tracer:
    return reduce(masked(convert(a, BOOL), where, False), "add", BOOL, axis, keepdims)


@operation(np.all)
def all_(
    a: Tracer, axis: Axes = None, *, keepdims: bool = False, where: Tracer | None = None
) -> Tracer:
    return reduce(masked(convert(a, BOOL), where, True), "multiply", BOOL, axis, keepdims)


@operation(np.count_nonzero)
def count_nonzero(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return reduce(convert(a, BOOL), "add", INT64, axis, keepdims)
