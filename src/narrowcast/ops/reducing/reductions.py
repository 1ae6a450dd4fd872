"""NumPy's reductions. They work in float32, or float64 if they must, and round once at the end."""

from __future__ import annotations

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import BOOL, INT64, FormatLike, wide
from narrowcast.ir import Trait
from narrowcast.ops.core import Axes, convert, widen
from narrowcast.ops.reducing.accumulation import (
    Accumulation,
    accumulation,
    count,
    masked,
    mean_type,
    reduce,
    total_type,
)
from narrowcast.trace import Tracer, operation


@operation(np.sum, traits=Trait.TOTAL | Trait.CONTINUOUS)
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
    types = accumulation(a.dtype, total_type(a.dtype), dtype, accumulate)
    return _total("add", types, a, axis, keepdims, initial, where)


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
    types = accumulation(a.dtype, total_type(a.dtype), dtype, None)
    return _total("multiply", types, a, axis, keepdims, initial, where)


def _total(
    combine: str,
    types: Accumulation,
    a: Tracer,
    axis: Axes,
    keepdims: bool,
    initial: Tracer | None,
    where: Tracer | None,
) -> Tracer:
    terms = masked(convert(a, types.operand), where, 0 if combine == "add" else 1)
    start = None if initial is None else convert(initial, types.result)
    return convert(reduce(terms, combine, types.accumulator, axis, keepdims, start), types.result)


@operation(np.mean, traits=Trait.CONTINUOUS)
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


@operation(np.max, np.amax, traits=Trait.CHOICE | Trait.ABSORBS_MASKS | Trait.CONTINUOUS)
def max_(
    a: Tracer,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Tracer | None = None,
    where: Tracer | None = None,
) -> Tracer:
    return _extreme("maximum", a, axis, keepdims, initial, where)


@operation(np.min, np.amin, traits=Trait.CHOICE | Trait.CONTINUOUS)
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


@operation(np.count_nonzero, traits=Trait.TOTAL)
def count_nonzero(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return reduce(convert(a, BOOL), "add", INT64, axis, keepdims)
