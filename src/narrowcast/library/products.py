"""Matrix products. They work in float32, or float64 if they must, and round once at the end."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, INT64, FormatLike
from narrowcast.library.core import common_shape, common_type, convert, primitive, reshaped, stretch
from narrowcast.library.reductions import accumulation
from narrowcast.library.shapes import moveaxis
from narrowcast.trace import Tracer, operation


@operation(np.matmul)
def matmul(
    a: Tracer, b: Tracer, *, dtype: FormatLike | None = None, accumulate: FormatLike | None = None
) -> Tracer:
    """The matrix product, added up in `accumulate` and rounded once to `dtype`.

    By default they are float32, or float64 if float32 cannot hold the operands, and the operands'
    type. An accumulator narrower than float32 adds left to right, and rounds at every step.
    """
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(
            f"expected shapes (..., m, k) and (..., k, n); got {a.shape} and {b.shape}"
        )
    common = common_type(a, b)
    operand, accumulator, result = accumulation(common, common, dtype, accumulate)
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1])
    a, b = (convert(convert(x, common), operand) for x in (a, b))

    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    if math.prod(b.shape[:-2]) == 1:  # One matrix on the right: all the rows on the left share it.
        a, b = reshaped(a, (math.prod(a.shape[:-1]), depth)), reshaped(b, (depth, columns))
    else:
        a = stretch(a, (*batch, *(a.shape[-2:-1] or (1,)), depth))
        b = stretch(b, (*batch, depth, columns))
    product = primitive("dot", a, b, accumulator=INT64 if accumulator == BOOL else accumulator)
    return reshaped(convert(product, result), shape)


@operation(np.dot)
def dot(a: Tracer, b: Tracer) -> Tracer:
    if not a.ndim or not b.ndim:
        return a * b
    if b.ndim <= 2:
        return matmul(a, b)
    b = moveaxis(b, -2, 0)
    product = matmul(a, reshaped(b, (b.shape[0], math.prod(b.shape[1:]))))
    return reshaped(product, (*a.shape[:-1], *b.shape[1:]))
