"""The ufunc methods that combine many elements: `reduce`, `accumulate` and `at`.

Floats are combined in float32, or float64 if they must be, and rounded once at the end. Sums,
products and extremes are primitives. Any other ufunc goes from left to right in a native loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, OperandTypeError, ShapeError, TraceError
from narrowcast.formats import BOOL, DType, Format, FormatLike, as_dtype, kind, promote, wide
from narrowcast.ops.calls import leader_of, perform, type_of
from narrowcast.ops.control import loop
from narrowcast.ops.core import (
    Axes,
    convert,
    exact_format,
    is_integer_array,
    normalize_axes,
    positions,
    require_kind,
    reshaped,
)
from narrowcast.ops.elementwise.logic import where as choose
from narrowcast.ops.moving.indexing import fitted, gather, scatter
from narrowcast.ops.moving.keys import Selection, read_key
from narrowcast.ops.moving.shapes import broadcast_to, concatenate, moveaxis, ravel
from narrowcast.ops.moving.subscripts import getitem, setitem
from narrowcast.ops.numpy.ufuncs import READ_THE_FORMAT, loop_types
from narrowcast.ops.numpy.writes import require_target, store, store_result
from narrowcast.ops.reducing.accumulation import as_rows, combined, with_axes
from narrowcast.ops.reducing.accumulation import reduce as reduce_by
from narrowcast.trace import Indices, Operation, Tracer, lift
from narrowcast.trace.operand import implementation, wraps_calls_of

_PRIMITIVES = {
    np.add: "add",
    np.multiply: "multiply",
    np.minimum: "minimum",
    np.maximum: "maximum",
    np.logical_and: "minimum",
    np.logical_or: "maximum",
}
_IN_ANY_ORDER = (np.minimum, np.maximum, np.fmin, np.fmax)
"""Besides the ufuncs that have an identity, only these may reduce several axes at once."""


@wraps_calls_of(np.ufunc.reduce)
def reduce(ufunc: np.ufunc, array: Any, **options: Any) -> Any:
    if options.get("where") is True:
        del options["where"]
    if options.get("initial", 0) is None:  # NumPy's way to ask for a start at the first element.
        options["from_first"] = True
    return _fold(_reduce, ufunc, array, **options)


@wraps_calls_of(np.ufunc.accumulate)
def accumulate(ufunc: np.ufunc, array: Any, **options: Any) -> Any:
    return _fold(_accumulate, ufunc, array, **options)


@wraps_calls_of(np.ufunc.at)
def at(ufunc: np.ufunc, a: Any, indices: Any, *values: Any) -> None:
    implementation(ufunc)  # Refuses a ufunc that the library lacks.
    require_target(a)
    key = read_key(indices, a.shape)
    if key.has_traced_mask:
        raise TraceError(f"the mask is traced. Write np.{ufunc.__name__}(a, b, out=a, where=mask)")
    require_target(a, *values, *key.arrays)
    leader = leader_of(a, *values, *(indices if isinstance(indices, tuple) else [indices]))
    store(a, perform(leader, _named(_at, ufunc), a, key.arrays, values, ufunc, key.selection))


def _fold(
    method: Callable[..., Tracer],
    ufunc: np.ufunc,
    array: Any,
    out: tuple[Any, ...] = (),
    **options: Any,
) -> Any:
    implementation(ufunc)  # Refuses a ufunc that the library lacks.
    for target in out:
        require_target(target)
        # NumPy works in a type that holds both; a float result is rounded straight to `out`.
        own, stored_as = type_of(array)[0], type_of(target)[0]
        if options.get("dtype") is None and not ufunc.__name__.startswith("logical"):
            options["dtype"] = stored_as if kind(stored_as) == "f" else promote(own, stored_as)
    leader = leader_of(array, *out, *options.values())
    result = perform(leader, _named(method, ufunc), array, ufunc, **options)
    return store_result(out[0], result, "unsafe") if out else result


@cache
def _named(method: Callable[..., Tracer], ufunc: np.ufunc) -> Operation[Tracer]:
    name = method.__name__.lstrip("_")

    def in_numpy(x: Any, ufunc: np.ufunc, **options: Any) -> Any:
        return getattr(ufunc, name)(x, **options)

    return Operation(method, name=f"{ufunc.__name__}.{name}", in_numpy=in_numpy)


def _reduce(
    x: Tracer,
    ufunc: np.ufunc,
    axis: Axes = 0,
    dtype: FormatLike | None = None,
    keepdims: bool = False,
    initial: Tracer | None = None,
    where: Indices | None = None,
    from_first: bool = False,
) -> Tracer:
    axes = () if not x.ndim and axis in (0, -1) else normalize_axes(axis, x.ndim)
    if len(axes) > 1 and ufunc.identity is None and ufunc not in _IN_ANY_ORDER:
        raise ArgumentError(f"expected one axis, since the order matters; got axis={axis}")
    result, work = _types(ufunc, x, dtype)
    start = None if from_first else _identity(ufunc, work)
    if initial is not None:
        start = convert(convert(reshaped(fitted(initial, ()), ()), result), work)
    if start is None and (where is not None or any(not x.shape[at] for at in axes)):
        raise ShapeError("expected initial=, since there may be no elements to start from")
    rows, mask = as_rows(convert(x, work), axes), None
    if where is not None:
        require_kind(where.dtype, "b")
        mask = as_rows(broadcast_to(where, x.shape), axes)

    if ufunc in _PRIMITIVES:
        identity = _identity(ufunc, work)
        if mask is not None:
            rows = choose(mask, rows, start if identity is None else identity)
        first = None if initial is None and rows.shape[-1] else start
        total = reduce_by(rows, _PRIMITIVES[ufunc], work, -1, False, first)
    else:
        total = _left_to_right(ufunc, rows, mask, start)[0]
    return with_axes(convert(total, result), x, axes, keepdims)


def _accumulate(
    x: Tracer, ufunc: np.ufunc, axis: Axes = 0, dtype: FormatLike | None = None
) -> Tracer:
    axes = normalize_axes(axis, x.ndim)
    if len(axes) != 1:
        raise ArgumentError(f"expected one axis of shape {x.shape}; got axis={axis}")
    result, work = _types(ufunc, x, dtype)
    rows = moveaxis(convert(x, work), axes, -1)
    if ufunc in _PRIMITIVES:
        rows = combined("cumulative", rows, _PRIMITIVES[ufunc], work)
    elif rows.shape[-1] > 1:
        later = _left_to_right(ufunc, rows, None, None)[1]
        rows = concatenate([rows[..., :1], moveaxis(later, 0, -1)], -1)
    return moveaxis(convert(rows, result), -1, axes)


def _left_to_right(
    ufunc: np.ufunc, rows: Tracer, mask: Tracer | None, start: Tracer | None
) -> list[Tracer]:
    """The total of the last axis, and the running totals along a new first axis."""
    columns = moveaxis(rows, -1, 0)
    if start is None:
        start, columns = columns[0], columns[1:]

    def step(trip: Tracer, carried: Sequence[Tracer], row: Sequence[Tracer]) -> list[Tracer]:
        total = implementation(ufunc)(carried[0], row[0])
        total = total if mask is None else choose(row[1], total, carried[0])
        return [lift(True), total, total]

    scanned = [columns] if mask is None else [columns, moveaxis(mask, -1, 0)]
    return loop(lift(True), step, [broadcast_to(start, rows.shape[:-1])], scanned, len(columns))


def _at(
    a: Tracer,
    arrays: Sequence[Indices],
    values: Sequence[Tracer],
    ufunc: np.ufunc,
    selection: Selection,
) -> Tracer:
    *types, result = loop_types(ufunc, (a, *values))
    if isinstance(result, Format) and ufunc not in (*READ_THE_FORMAT, np.ldexp):
        result = exact_format(result, a, *values)
        types[1:] = [result if is_integer_array(x) else types[1] for x in values]
    values = [convert(value, dtype) for value, dtype in zip(values, types[1:], strict=True)]
    # An integer array is truncated after every step, as in NumPy. Floats stay wide to the end.
    stays_wide = kind(a.dtype) == kind(result) == "f" and ufunc not in READ_THE_FORMAT
    x = convert(a, wide(result) if stays_wide else a.dtype)
    if (ufunc in _PRIMITIVES or ufunc is np.subtract) and (stays_wide or result == a.dtype):
        combine, x = _as_numbers(_PRIMITIVES.get(ufunc, "add"), x)
        updates = convert(convert(values[0], wide(result)), x.dtype)
        updates = -updates if ufunc is np.subtract else updates
        return convert(setitem(x, arrays, updates, selection, combine), a.dtype)

    def step(trip: Tracer, carried: Sequence[Tracer], row: Sequence[Tracer]) -> list[Tracer]:
        (flat,), (place, *value) = carried, row
        updated = implementation(ufunc)(gather(flat, [place]), *value)
        return [lift(True), scatter(flat, [place], convert(updated, flat.dtype))]

    places = getitem(reshaped(positions(a.size), a.shape), arrays, selection)
    rows = [ravel(fitted(value, places.shape)) for value in (places, *values)]
    (flat,) = loop(lift(True), step, [ravel(x)], rows, places.size)
    return convert(reshaped(flat, a.shape), a.dtype)


def _types(ufunc: np.ufunc, x: Tracer, dtype: FormatLike | None) -> tuple[DType, DType]:
    """The type of a reduction's result, and the one that it works in."""
    own = x.dtype if dtype is None else as_dtype(dtype)
    stand_in = np.dtype(np.float64) if isinstance(own, Format) else own
    try:
        found = ufunc.reduce(np.ones(1, stand_in), dtype=None if dtype is None else stand_in).dtype
    except TypeError:
        raise OperandTypeError(f"NumPy has no loop that combines {own} into {own}") from None
    keeps_format = isinstance(own, Format) and found.kind == "f" and ufunc is not np.float_power
    result = own if keeps_format else as_dtype(found)
    if kind(result) != "f" or ufunc in READ_THE_FORMAT:
        return result, result
    return result, wide(promote(x.dtype, result))


def _identity(ufunc: np.ufunc, dtype: DType) -> Tracer | None:
    return None if ufunc.identity is None else convert(Tracer(lift(ufunc.identity).node), dtype)


def _as_numbers(combine: str, x: Tracer) -> tuple[str, Tracer]:
    """`scatter` does no arithmetic on bools, whose sum is a maximum and product a minimum."""
    if x.dtype != BOOL:
        return combine, x
    combine = {"add": "maximum", "multiply": "minimum"}.get(combine, combine)
    return combine, convert(x, np.dtype(np.uint8))
