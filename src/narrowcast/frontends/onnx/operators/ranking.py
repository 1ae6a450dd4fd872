"""Operators that find the largest or smallest elements. Ties go to the lower index by default."""

from __future__ import annotations

from collections.abc import Callable

from narrowcast.errors import ShapeError
from narrowcast.frontends.onnx.operators.arguments import single
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import (
    primitive,
    size_value,
)
from narrowcast.ops.moving.rearranging import flip
from narrowcast.ops.moving.shapes import cut, moveaxis
from narrowcast.ops.reducing.sorting import argmax, argmin, picked, sort_keys
from narrowcast.trace import Tracer


def _position_of(find: Callable[..., Tracer]) -> Callable[..., Tracer]:
    def apply(x: Tracer, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tracer:
        if not select_last_index:
            return find(x, axis, keepdims=bool(keepdims))
        from_end = find(flip(x, axis), axis, keepdims=bool(keepdims))
        return size_value(x.shape[axis] - 1) - from_end

    return apply


operator("ArgMax")(_position_of(argmax))
operator("ArgMin")(_position_of(argmin))


@operator("TopK", role="move")
def top_k(
    x: Tracer, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tracer, Tracer]:
    """The result is always sorted, and NaN counts as the largest value."""
    rows, k = moveaxis(x, axis, -1), single(k, "k")
    if not 0 <= k <= rows.shape[-1]:
        raise ShapeError(f"expected k from 0 to the {rows.shape[-1]} of axis {axis}; got {k}")
    keys = sort_keys(rows)
    indices = cut(primitive("sort", ~keys if largest else keys), -1, 0, k)
    return moveaxis(picked(rows, indices), -1, axis), moveaxis(indices, -1, axis)
