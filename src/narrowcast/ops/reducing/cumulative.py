"""Running sums and products, and differences. Each result is rounded once."""

from __future__ import annotations

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import BOOL, DType, FormatLike
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, integer, normalize_axis, stretch, widen
from narrowcast.ops.moving.shapes import as_arrays, concatenate, cut, moveaxis, ravel, with_rank
from narrowcast.ops.reducing.accumulation import accumulation, combined, total_type
from narrowcast.trace import Tracer, operation


def running(x: Tracer, combine: str, accumulator: DType, axis: int | None) -> Tracer:
    """Each element combined with all before it, left to right. The results are not rounded."""
    x, axis = (ravel(x), 0) if axis is None else (with_rank(x, 1), axis)
    return moveaxis(combined("cumulative", moveaxis(x, axis, -1), combine, accumulator), -1, axis)


@operation(np.cumsum, traits=Trait.RUNNING_TOTAL)
def cumsum(
    a: Tracer,
    axis: int | None = None,
    dtype: FormatLike | None = None,
    *,
    accumulate: FormatLike | None = None,
) -> Tracer:
    """The running sums along `axis`, added left to right in `accumulate`, each rounded to `dtype`.

    By default they are float32, or float64 if float32 cannot hold `a`, and the type of `a`.
    """
    operand, accumulator, result = accumulation(a.dtype, total_type(a.dtype), dtype, accumulate)
    return convert(running(convert(a, operand), "add", accumulator, axis), result)


@operation(np.cumprod)
def cumprod(a: Tracer, axis: int | None = None, dtype: FormatLike | None = None) -> Tracer:
    operand, accumulator, result = accumulation(a.dtype, total_type(a.dtype), dtype, None)
    return convert(running(convert(a, operand), "multiply", accumulator, axis), result)


@operation(np.diff)
def diff(
    a: Tracer,
    n: int = 1,
    axis: int = -1,
    prepend: Tracer | None = None,
    append: Tracer | None = None,
) -> Tracer:
    if integer(n, "the order") < 0:
        raise ArgumentError(f"expected an order of 0 or more; got {n}")
    if n == 0:
        return a
    axis = normalize_axis(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = as_arrays(*(part for part in (prepend, a, append) if part is not None))
        a = concatenate([part if part.ndim else stretch(part, edge) for part in parts], axis)
    steps = widen(a) if n > 1 else a  # One subtraction already rounds only once.
    for _ in range(n):
        later, earlier = cut(steps, axis, 1, None), cut(steps, axis, None, -1)
        steps = later ^ earlier if a.dtype == BOOL else later - earlier
    return convert(steps, a.dtype)
