"""Views: results that share memory with their operand, wherever NumPy's do.

A concrete array's view is NumPy's own view of its codes, or on a GPU the region that NumPy would
view. A tracer's view is the pure operation's result, which also remembers the region of its
owner that it stands for.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import Data, as_dtype
from narrowcast.ir.sizes import examples, fix_all, unguarded
from narrowcast.ops.core import common_shape, full, integer
from narrowcast.ops.moving.keys import Key, read_key
from narrowcast.ops.moving.subscripts import read
from narrowcast.trace import Operand, Tracer, implements, lift, operation, stored
from narrowcast.trace.operand import Remote, implementation, wraps_calls_of
from narrowcast.trace.regions import Region
from narrowcast.trace.tracer import View

ALWAYS_VIEWS = (
    *(np.transpose, np.swapaxes, np.moveaxis, np.expand_dims, np.squeeze),
    *(np.matrix_transpose, np.linalg.matrix_transpose, np.flip, np.fliplr, np.flipud, np.rot90),
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit, np.unstack),
    *(np.broadcast_to, np.diagonal, np.lib.stride_tricks.sliding_window_view),
)

_FIRST_PARAMETERS = ("a", "m", "x", "ary", "array", "v")
"""What these functions call their array, which a user may pass by name."""


@wraps_calls_of(*ALWAYS_VIEWS, np.reshape, np.ravel, np.diag)
def rearranged(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    a, *rest = args or [kwargs.pop(name) for name in _FIRST_PARAMETERS if name in kwargs]

    def view(data: Data) -> Any:
        return function(data, *_plain(rest), **kwargs)

    is_view = isinstance(a, Operand) and (function is not np.diag or a.ndim == 2)
    is_plain_ravel = function is np.ravel and not (rest or kwargs)
    if is_plain_ravel and isinstance(a, Remote) and a._region.contiguous:
        return a.reshape(-1)  # NumPy cannot tell that a region's phantom is contiguous.
    if is_view and not isinstance(a, Tracer):
        with suppress(ValueError, TypeError, IndexError):  # The library has the better message.
            return _concrete_views(a, view)
    copy = kwargs.pop("copy", None) if function is np.reshape else None
    result = implementation(function)(a, *rest, **kwargs)
    if copy is False:
        fix_all()
    if is_view and isinstance(a, Tracer) and not copy:
        if function not in (np.reshape, np.ravel):
            return _traced_views(a, result, view)
        a._memory().owner._may_share = result._may_share = True  # At other sizes, if not at these.
        if function is np.reshape or a._strides is None:
            with suppress(ValueError):  # NumPy has to copy.
                return _traced_views(a, result, lambda x: np.reshape(x, result.shape, copy=False))
    if copy is False:
        raise ArgumentError(f"this view cannot take the shape {result.shape} without a copy")
    return result


@wraps_calls_of(np.atleast_1d, np.atleast_2d, np.atleast_3d)
def each_rearranged(function: Callable[..., Any], *arrays: Any) -> Any:
    views = [rearranged(function, x) if isinstance(x, Operand) else function(x) for x in arrays]
    return views[0] if len(views) == 1 else tuple(views)


@wraps_calls_of(np.broadcast_arrays)
def broadcast_views(function: Callable[..., Any], *arrays: Any, subok: bool = False) -> Any:
    shape = common_shape(*map(np.shape, arrays))
    return tuple(
        x if np.shape(x) == shape and isinstance(x, Operand) else np.broadcast_to(x, shape)
        for x in arrays
    )


@wraps_calls_of(np.einsum)
def contracted(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With one operand and nothing to sum, as in `"ii->i"`, the result is a view."""
    result = implementation(function)(*args, **kwargs)
    is_text = isinstance(args[0], str)
    if len(args) > (2 if is_text else 3) or not result.ndim:
        return result
    if is_text:
        a, labels = args[1], [letter for letter in args[0].split("->")[0] if letter.isalpha()]
    else:
        a, labels = args[0], [label for label in args[1] if label is not ...]
    if result.ndim != a.ndim - len(labels) + len(set(labels)) or result.dtype != a.dtype:
        return result

    def view(data: Data) -> Any:
        return function(*(data if x is a else x for x in args))

    return _traced_views(a, result, view) if isinstance(a, Tracer) else _concrete_views(a, view)


@wraps_calls_of(np.diff)
def differenced(function: object, a: Any, n: Any = 1, *args: Any, **kwargs: Any) -> Any:
    """Of order 0, it is the array itself."""
    return a if integer(n, "the order") == 0 else implementation(function)(a, n, *args, **kwargs)


@wraps_calls_of(np.meshgrid)
def gridded(function: object, *vectors: Any, copy: bool = True, **options: Any) -> Any:
    if copy:
        return implementation(function)(*vectors, **options)
    lines = implementation(function)(*vectors, **options | {"sparse": True})
    views = tuple(np.reshape(x, line.shape) for x, line in zip(vectors, lines, strict=True))
    return views if options.get("sparse") else np.broadcast_arrays(*views)


@wraps_calls_of(operator.getitem)
def indexed(function: object, a: Operand, raw_key: Any) -> Any:
    key = read_key(raw_key, a.shape)
    if not isinstance(a, Tracer) and not key.arrays:
        view = _concrete_views(a, lambda data: basic_part(data, key))
        if isinstance(view, Remote) and not key.gives_view:
            scalar = view._bitwise_copy()
            scalar._scalar = True
            return scalar
        return view if key.gives_view else _concrete_views(view, lambda data: data[()])
    result = read(a, key)
    if key.gives_view and not a._scalar:
        result._share(view_at(a, key), _part_at(_layout_of(a), key))
    return result


@wraps_calls_of(np.astype)
def converted(function: object, x: Any, dtype: Any, **kwargs: Any) -> Any:
    is_same = not kwargs.get("copy", True) and as_dtype(dtype) == x.dtype
    if is_same and not x._scalar:
        return x
    result = implementation(function)(x, dtype, **kwargs)
    result._scalar = x._scalar
    return result


@wraps_calls_of(np.copy, np.zeros_like, np.ones_like, np.empty_like, np.full_like)
@wraps_calls_of(np.zeros, np.ones, np.empty, np.full)
def made(function: object, *args: Any, **kwargs: Any) -> Any:
    """These give an array even at rank 0, where the rest give a scalar."""
    result = implementation(function)(*args, **kwargs)
    result._scalar = False
    return result


@implements(np.real)
def real(val: Operand) -> Operand:
    return val


@operation(role="move")
def _imag(val: Tracer) -> Tracer:
    return full(val.shape, 0, val.dtype)


@implements(np.imag)
def imag(val: Operand) -> Any:
    """Zeros, which are read-only as in NumPy."""
    return np.broadcast_to(_imag(val), val.shape) if val.ndim else _imag(val)


def basic_part(data: Data, key: Key) -> Data:
    """The view of `data` that the slices and integers of `key` leave."""
    slices = [
        slice(picked.start, None if picked.stop < 0 else picked.stop, picked.step)
        if picked
        else slice(0)
        for picked in key.selection.ranges
    ]
    return data[(*slices, ...)].reshape(key.selection.shape)


def view_at(a: Operand, key: Key) -> View:
    """The memory of `a[key]`, for a key that gives a view."""
    if isinstance(a, Tracer):
        owner, region, indices = a._memory()
    else:  # A traced index into a concrete array: a write could never reach that array.
        owner, region, indices = lift(0), replace(_layout_of(a), writable=False), ()
    return View(owner, _part_at(region, key), (*indices, *(index.node for index in key.arrays)))


def _layout_of(a: Operand) -> Region:
    return a._layout() if isinstance(a, Tracer) else Region.whole(a.shape)


def _part_at(region: Region, key: Key) -> Region:
    with unguarded():
        (part,) = region.seen_by(lambda data: basic_part(data, key))
    axes = key.selection.axes
    kept = [axis for axis in range(len(part.shape)) if axis not in axes]
    return replace(
        part,
        shape=tuple(part.shape[axis] for axis in kept),
        strides=tuple(part.strides[axis] for axis in kept),
        traced_axes=(*part.traced_axes, *((part.shape[at], part.strides[at]) for at in axes)),
    )


def _concrete_views(a: Operand, view: Callable[[Data], Any]) -> Any:
    if isinstance(a, Remote):
        return _remote_views(a, view)

    def wrapped(part: Any) -> Operand:
        is_scalar = isinstance(part, np.generic) or (a._scalar and not part.ndim)
        array = a._holding(np.array(part) if is_scalar or a._scalar else part, a.dtype)
        array._scalar = is_scalar
        return array

    seen = view(stored(a).data)
    return type(seen)(map(wrapped, seen)) if isinstance(seen, list | tuple) else wrapped(seen)


def _remote_views(a: Remote, view: Callable[[Data], Any]) -> Any:
    source = a._bitwise_copy() if a._scalar else a

    def wrapped(region: Region) -> Operand:
        array = source._at(region)
        array._scalar = a._scalar and not region.shape
        return array

    seen = source._region.views_by(view)
    return type(seen)(map(wrapped, seen)) if isinstance(seen, list | tuple) else wrapped(seen)


def _traced_views(a: Tracer, result: Any, view: Callable[[Data], Any]) -> Any:
    if a._scalar:
        return result

    def arrays_only(data: Data) -> Any:
        with unguarded():
            seen = view(data)  # Unstacking a vector, or flipping rank 0, gives scalars.
        return [
            x
            for x in (seen if isinstance(seen, list | tuple) else [seen])
            if isinstance(x, np.ndarray)
        ]

    layouts, (owner, region, indices) = a._layout().seen_by(arrays_only), a._memory()
    try:
        regions = region.seen_by(arrays_only)
    except ValueError:  # NumPy's layout allows this reshape, but no strides in the owner do.
        owner, indices, regions = a, (), Region.whole(examples(a.shape)).seen_by(arrays_only)
    parts = result if isinstance(result, list | tuple) else [result]
    for part, seen, layout in zip(parts, regions, layouts, strict=False):
        part._share(View(owner, seen, indices), layout)
    return result


def _plain(arguments: Sequence[Any]) -> list[Any]:
    """Sizes and split points as NumPy's own arrays, so that its function does not come back."""
    return [np.asarray(x) if isinstance(x, Operand) else x for x in arguments]
