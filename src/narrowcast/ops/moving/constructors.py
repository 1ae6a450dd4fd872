"""Arrays that are filled with one value, and the identity matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from narrowcast.formats import FLOAT64, FormatLike, as_dtype
from narrowcast.ops.core import convert, integer
from narrowcast.ops.moving.diagonals import diagonal_numbers
from narrowcast.ops.moving.shapes import broadcast_to, sizes_of
from narrowcast.trace import Tracer, operation


@operation(role="move")
def full(shape: Any, fill_value: Tracer, dtype: FormatLike | None = None) -> Tracer:
    value = convert(fill_value, fill_value.dtype if dtype is None else as_dtype(dtype))
    return broadcast_to(value, shape)


@operation(np.full_like, role="move")
def full_like(
    a: Tracer, fill_value: Tracer, dtype: FormatLike | None = None, *, shape: Any = None
) -> Tracer:
    return full(
        a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype
    )


@operation(np.zeros_like, role="move")
def zeros_like(a: Tracer, dtype: FormatLike | None = None, *, shape: Any = None) -> Tracer:
    return full_like(a, 0, dtype, shape=shape)


@operation(np.ones_like, role="move")
def ones_like(a: Tracer, dtype: FormatLike | None = None, *, shape: Any = None) -> Tracer:
    return full_like(a, 1, dtype, shape=shape)


@operation(np.empty_like, role="move")
def empty_like(prototype: Tracer, dtype: FormatLike | None = None, *, shape: Any = None) -> Tracer:
    """Zeros, so that no result depends on what the memory held."""
    return zeros_like(prototype, dtype, shape=shape)


@operation(role="move")
def eye(N: int, M: int | None = None, k: int = 0, dtype: FormatLike | None = None) -> Tracer:
    numbers = diagonal_numbers(*sizes_of((N, N if M is None else M)))
    return convert(
        numbers == integer(k, "a diagonal"), FLOAT64 if dtype is None else as_dtype(dtype)
    )
