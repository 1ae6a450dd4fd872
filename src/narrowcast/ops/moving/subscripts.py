"""`a[key]` and `a[key] = values` as pure operations, for a key that `keys` has read.

They only move elements. What a subscript does to memory is in `views` and `assignment`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.errors import TraceError
from narrowcast.ir import Shape
from narrowcast.ir.sizes import length_of, span
from narrowcast.ops.core import common_type, convert, primitive, reshaped
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import fitted, gather, index_shape, scatter, with_slice
from narrowcast.ops.moving.keys import Key, Selection, read_key
from narrowcast.ops.moving.shapes import moveaxis, transpose
from narrowcast.trace import Indices, Operand, Operation, Tracer, implements, operation


def selected_shape(selection: Selection, arrays: Sequence[Any]) -> Shape:
    rest = [size for axis, size in enumerate(selection.shape) if axis not in selection.axes]
    return (*rest[: selection.place], *index_shape(arrays), *rest[selection.place :])


def read(a: Operand, key: Key) -> Any:
    if key.has_traced_mask:
        raise TraceError(
            "the size of x[mask] depends on a traced mask. Write np.where(mask, x, 0), or "
            "x[...] = np.where(mask, x + y, x) for x[mask] += y"
        )
    return getitem(a, key.arrays, key.selection)


@implements(operator.getitem)
def subscript(a: Operand, key: Any) -> Any:
    return read(a, read_key(key, a.shape))


def _getitem_in_numpy(a: Any, arrays: list[Any], selection: Selection) -> Any:
    """The key's slices and integers have no bearing on the order of the axes that they leave."""
    picked = a[*(slice(min(len(each), 2)) for each in selection.ranges), ...]
    part: Any = picked.reshape([min(size, 2) for size in selection.shape])
    axes, place = selection.axes, selection.place
    part = np.moveaxis(part, axes, range(place, place + len(axes)))
    return part[*[slice(None)] * place, *arrays]


@partial(Operation, role="move", in_numpy=_getitem_in_numpy, reorders=True)
def getitem(a: Tracer, arrays: Sequence[Indices], selection: Selection) -> Tracer:
    part = _part(a, selection)
    if not arrays:
        return part
    axes, place = selection.axes, selection.place
    return gather(moveaxis(part, axes, range(place, place + len(axes))), arrays, place)


@operation(role="move")
def setitem(
    a: Tracer, arrays: Sequence[Indices], values: Tracer, selection: Selection, combine: str = "set"
) -> Tracer:
    """`a` after `a[key] = values`. Their types differ only under `narrow`, and neither rounds."""
    dtype = common_type(a, values)
    a, values = convert(a, dtype), fitted(convert(values, dtype), selected_shape(selection, arrays))
    if arrays:
        axes, place, rank = selection.axes, selection.place, len(index_shape(arrays))
        rows = moveaxis(_part(a, selection), axes, range(len(axes)))
        updates = moveaxis(values, range(place, place + rank), range(rank))
        values = moveaxis(scatter(rows, arrays, updates, combine), range(len(axes)), axes)
    elif combine != "set":
        values = primitive(combine, _part(a, selection), values)
    return _with_part(a, selection, values)


@partial(Operation, role="move", name="setitem")
def set_where(a: Tracer, mask: Indices, values: Tracer, selection: Selection) -> Tracer:
    """`a` after `a[..., mask] = values`, where every element chosen gets the same values."""
    axes, place = selection.axes, selection.place
    rest = [axis for axis in range(len(selection.shape)) if axis not in axes]
    sizes = [selection.shape[axis] for axis in rest]
    before, after = sizes[:place], sizes[place:]
    if values.ndim > len(after) and values.shape[-len(after) - 1] != 1:
        raise TraceError(
            f"a traced mask chooses an unknown number of elements; got values of shape "
            f"{values.shape}. Write x[...] = np.where(mask, values, x)"
        )
    values = reshaped(fitted(values, (*before, 1, *after)), (*before, *[1] * len(axes), *after))
    order = [*rest[:place], *axes, *rest[place:]]
    values = transpose(values, [order.index(axis) for axis in range(len(order))])
    mask = reshaped(mask, (*mask.shape, *[1] * (len(order) - 1 - axes[-1])))
    chosen = where(mask, values, _part(a, selection))
    return _with_part(convert(a, chosen.dtype), selection, chosen)


def _part(a: Tracer, selection: Selection) -> Tracer:
    is_whole = selection.ranges == tuple(map(span, a.shape))
    return reshaped(
        a if is_whole else primitive("slice", a, ranges=selection.ranges), selection.shape
    )


def _with_part(a: Tracer, selection: Selection, part: Tracer) -> Tracer:
    return with_slice(a, selection.ranges, reshaped(part, tuple(map(length_of, selection.ranges))))
