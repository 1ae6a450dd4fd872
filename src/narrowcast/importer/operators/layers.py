"""Matrix products and the layers of neural networks."""

from __future__ import annotations

import math

from narrowcast.importer.registry import operator
from narrowcast.library import layers
from narrowcast.library.core import normalize_axis, reshaped
from narrowcast.trace import Tracer


@operator("MatMul")
def matmul(a: Tracer, b: Tracer) -> Tracer:
    return a @ b


@operator("Softmax", since=13)
def softmax(x: Tracer, *, axis: int = -1) -> Tracer:
    return layers.softmax(x, axis)


@operator("Softmax")
def softmax_of_flattened(x: Tracer, *, axis: int = 1) -> Tracer:
    """Before opset 13, everything from `axis` on is one row."""
    axis = normalize_axis(axis, x.ndim)
    rows = reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return reshaped(layers.softmax(rows), x.shape)
