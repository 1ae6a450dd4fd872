"""Item assignment, `out=`, and NumPy's functions that work in place.

Each rounds its values once, to the array's type, and keeps the other elements' bits.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from narrowcast.errors import IndexRangeError, ShapeError, TraceError
from narrowcast.formats import Data, Format, kind
from narrowcast.ops.calls import as_type, leader_of, perform, type_of
from narrowcast.ops.core import common_type, convert, normalize_axis, positions, reshaped
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving import shapes
from narrowcast.ops.moving.indexing import (
    along_axis,
    checked,
    fitted,
    fitting_shape,
    index_shape,
    scatter,
    take,
)
from narrowcast.ops.moving.keys import Key, read_key
from narrowcast.ops.moving.shapes import ravel
from narrowcast.ops.moving.subscripts import selected_shape, set_where, setitem
from narrowcast.ops.numpy.views import basic_part, view_at
from narrowcast.ops.numpy.writes import require_cast, require_target, store, store_result
from narrowcast.trace import Indices, Operand, Operation, Tracer, implements, stored
from narrowcast.trace.operand import Remote, dispatch, implementation, operand_hooks, wraps_calls_of
from narrowcast.trace.regions import Region

_ACCUMULATING = (
    np.sum,
    np.prod,
    np.mean,
    np.var,
    np.std,
    np.cumsum,
    np.cumprod,
    np.trace,
    np.einsum,
)
"""These round straight to `dtype=`, which NumPy takes from `out=`."""


@implements(operator.setitem)
def assign(a: Operand, raw_key: Any, values: Any) -> None:
    key = read_key(raw_key, a.shape)
    require_target(a, values, *key.arrays)
    if isinstance(values, Tracer) and key.gives_view and values._view:
        mine, theirs = view_at(a, key), values._view
        if mine.owner is theirs.owner and mine[1:] == theirs[1:] and mine.region.writable:
            return  # The last step of `x[1:] += y`, which has written through the view already.
    values = as_type(a, values, a.dtype)
    if isinstance(a, Remote) and key.arrays:
        a._write(setitem(a, key.arrays, values, key.selection))
    elif isinstance(a, Remote):
        store(a._at(a._region.views_by(lambda data: basic_part(data, key))), values)
    elif not isinstance(a, Tracer):
        _assign_codes(stored(a).data, key, stored(values).data)
    elif not key.has_traced_mask:
        a._write(setitem(a, key.arrays, values, key.selection))
    elif len(key.arrays) == 1:
        a._write(set_where(a, key.arrays[0], values, key.selection))
    else:
        raise TraceError("a traced mask must be the only array in an index. Write np.where")


def _assign_codes(data: Data, key: Key, codes: Data) -> None:
    selection, shape = key.selection, selected_shape(key.selection, key.arrays)
    axes, place = selection.axes, selection.place
    for indices, size in zip(key.arrays, (selection.shape[axis] for axis in axes), strict=True):
        if (wrong := indices[(indices < -size) | (indices >= size)]).size:
            raise IndexRangeError(f"index {wrong[0]} is out of range for an axis of size {size}")
    part = np.moveaxis(basic_part(data, key), axes, range(place, place + len(axes)))
    part[(*[slice(None)] * place, *key.arrays, ...)] = codes.reshape(
        fitting_shape(codes.shape, shape)
    )


def into(function: Any, *args: Any, out: Any, **kwargs: Any) -> Any:
    """`out=` for the functions that are not ufuncs."""
    if isinstance(function, np.ufunc):
        return function(*args, out=out, **kwargs)
    require_target(out)
    dtype = type_of(out)[0]
    gives_type = "dtype" in kwargs or (len(args) > 2 and function is not np.einsum)
    if function in _ACCUMULATING and isinstance(dtype, Format) and not gives_type:
        kwargs["dtype"] = dtype
    casting = kwargs.pop("casting", "unsafe" if function in _ACCUMULATING else "same_kind")
    pure = implementation(function)
    if isinstance(pure, Operation):  # `out` may be the only array of ours.
        return store_result(out, perform(out, pure, *args, **kwargs), casting)
    return store_result(out, _call_for(out, function, list(args), kwargs), casting)


operand_hooks.into = into


def _call_for(out: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function that is no plain operation, making its array ours if only `out` is."""
    if not any(isinstance(value, Operand) for value in (*args, *kwargs.values())):
        if "a" in kwargs:
            kwargs["a"] = perform(out, shapes.copy, kwargs["a"])
        else:  # A condition, or the subscripts of `einsum`, come before the array.
            at = int(function is np.compress or isinstance(args[0], str))
            args[at] = perform(out, shapes.copy, args[at])
    return implementation(function)(*args, **kwargs)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    require_target(dst)
    (source, weak), target = type_of(src), type_of(dst)[0]
    require_cast(
        target if weak and kind(source) + kind(target) == "iu" else source, target, casting
    )
    store(dst, src, where)


def _in_place(*numpy_functions: object) -> Callable[[Callable[..., Tracer]], None]:
    """Implement `f(a, places, values, ...)`, which writes to `a`, by a pure function."""

    def register(function: Callable[..., Tracer]) -> None:
        pure = Operation(function, "move")
        names = list(pure.parameters)

        @implements(*numpy_functions)
        def write(*args: Any, **kwargs: Any) -> None:
            arguments = dict(zip(names, args, strict=False)) | kwargs
            target, places, values = (arguments[name] for name in names[:3])
            require_target(target, places, values)
            leader = leader_of(target, places, values)
            arguments[names[2]] = as_type(leader, values, type_of(target)[0])
            store(target, perform(leader, pure, **arguments))

    return register


@_in_place(np.put)
def _put(a: Tracer, ind: Indices, v: Tracer, mode: str = "raise") -> Tracer:
    if not v.size:
        return a
    a, v = _in_one_type(a, v)
    flat = scatter(ravel(a), [checked(ravel(ind), a.size, mode)], _cycled(v, ind.size))
    return reshaped(flat, a.shape)


@_in_place(np.put_along_axis)
def _put_along_axis(arr: Tracer, indices: Indices, values: Tracer, axis: int | None) -> Tracer:
    x, values = _in_one_type(ravel(arr) if axis is None else arr, values)
    arrays = along_axis(indices, normalize_axis(axis or 0, x.ndim), x.shape)
    return reshaped(scatter(x, arrays, fitted(values, index_shape(arrays))), arr.shape)


@_in_place(np.putmask)
def _putmask(a: Tracer, mask: Indices, values: Tracer) -> Tracer:
    if mask.size != a.size:
        raise ShapeError(f"expected a mask of {a.size} elements; got shape {mask.shape}")
    if not values.size:
        return a
    return reshaped(where(ravel(mask), _cycled(values, a.size), ravel(a)), a.shape)


@implements(np.fill_diagonal)
def fill_diagonal(a: Operand, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ShapeError(f"expected a matrix, or axes of one size; got shape {a.shape}")
    step = sum(Region.whole(a.shape).strides)
    end = a.size if wrap or a.ndim > 2 else min(a.size, a.shape[1] ** 2)
    dispatch(np.put, a, np.arange(0, end, step or 1), val)


@wraps_calls_of(np.nan_to_num)
def replaced_specials(function: Any, x: Any, copy: bool = True, *args: Any, **kwargs: Any) -> Any:
    result = implementation(function)(x, True, *args, **kwargs)
    return result if copy or x._scalar else store_result(x, result, "same_kind")


def _in_one_type(a: Tracer, values: Tracer) -> tuple[Tracer, Tracer]:
    """Their types differ only under `narrow`, where neither may round."""
    dtype = common_type(a, values)
    return convert(a, dtype), convert(values, dtype)


def _cycled(values: Tracer, length: int) -> Tracer:
    return take(values, positions(length), mode="wrap")
