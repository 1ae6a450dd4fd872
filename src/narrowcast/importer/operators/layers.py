"""Matrix products, and softmax with its relatives."""

from __future__ import annotations

import math
from collections.abc import Callable

from narrowcast.errors import ShapeError
from narrowcast.formats import wide
from narrowcast.importer.registry import operator
from narrowcast.library import layers, products
from narrowcast.library.core import convert, normalize_axis, positions, reshaped, widen
from narrowcast.library.shapes import along, broadcast_to, swapaxes
from narrowcast.library.sorting import argmax
from narrowcast.trace import Tracer


@operator("MatMul")
def matmul(a: Tracer, b: Tracer) -> Tracer:
    return a @ b


@operator("Gemm")
def gemm(
    a: Tracer,
    b: Tracer,
    c: Tracer | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tracer:
    if b.ndim != 2:
        raise ShapeError(f"expected a matrix on the right; got shape {b.shape}")
    left = swapaxes(a, -1, -2) if transA and a.ndim > 1 else a
    total = _times(products.matmul(left, b.T if transB else b, dtype=wide(a.dtype)), alpha)
    if c is not None and beta != 0:
        total = total + broadcast_to(_times(widen(c), beta), total.shape)
    return convert(total, a.dtype)


def _times(x: Tracer, factor: float) -> Tracer:
    """A factor of 1 leaves integers as integers."""
    return x if factor == 1 else x * factor


def _along_rows(name: str, function: Callable[[Tracer, int], Tracer]) -> None:
    @operator(name, since=13)
    def along_one_axis(x: Tracer, *, axis: int = -1) -> Tracer:
        return function(x, normalize_axis(axis, x.ndim))

    @operator(name)
    def along_all_from_axis(x: Tracer, *, axis: int = 1) -> Tracer:
        axis = normalize_axis(axis, x.ndim)
        rows = reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return reshaped(function(rows, axis), x.shape)


def _hardmax(x: Tracer, axis: int) -> Tracer:
    if not x.size:
        return x
    places = along(positions(x.shape[axis]), axis, x.ndim)
    return convert(places == argmax(x, axis, keepdims=True), x.dtype)


_along_rows("Softmax", layers.softmax)
_along_rows("LogSoftmax", layers.log_softmax)
_along_rows("Hardmax", _hardmax)
