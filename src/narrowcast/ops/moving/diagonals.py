"""The diagonals and triangles of matrices."""

from __future__ import annotations

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.formats import FormatLike
from narrowcast.ops.core import full, integer, positions, reshaped
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import along, cut, moveaxis, require_rank
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.trace import Tracer, operation


def diagonal_numbers(rows: int, columns: int) -> Tracer:
    """The diagonal on which each element lies: 0 for the main one, and positive above it."""
    return positions(columns) - along(positions(rows), 0, 2)


@operation(np.tril, role="move")
def tril(m: Tracer, k: int = 0) -> Tracer:
    return where(_numbers_of(m) <= integer(k, "a diagonal"), m, full((), 0, m.dtype))


@operation(np.triu, role="move")
def triu(m: Tracer, k: int = 0) -> Tracer:
    return where(_numbers_of(m) >= integer(k, "a diagonal"), m, full((), 0, m.dtype))


def _numbers_of(m: Tracer) -> Tracer:
    """A vector stands for a square matrix with it in every row."""
    require_rank(m, 1)
    return diagonal_numbers(m.shape[-min(m.ndim, 2)], m.shape[-1])


@operation(np.diagonal, role="move")
def diagonal(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    """In a flattened matrix, a diagonal is a slice whose step is one more than a row."""
    require_rank(a, 2)
    a, offset = moveaxis(a, (axis1, axis2), (-2, -1)), integer(offset, "an offset")
    *batch, rows, columns = a.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(rows - row, columns - column), 0)
    start, step = row * columns + column, columns + 1
    flat = reshaped(a, (*batch, rows * columns))
    return cut(flat, len(batch), start, start + length * step, step)


@operation(np.diag, role="move")
def diag(v: Tracer, k: int = 0) -> Tracer:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"expected a vector or a matrix; got shape {v.shape}")
    k = integer(k, "a diagonal")
    row = padded(v, [(max(k, 0), max(-k, 0))])
    return where(_numbers_of(row) == k, row, full((), 0, v.dtype))


@operation(np.trace)
def trace(
    a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: FormatLike | None = None
) -> Tracer:
    return sum_(diagonal(a, offset, axis1, axis2), -1, dtype)
