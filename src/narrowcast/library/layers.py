"""Layers. Each works in float32, or float64 if it must, and rounds once at the end."""

from __future__ import annotations

from narrowcast.library.core import Axes, common_float, convert
from narrowcast.library.elementary import exp
from narrowcast.library.reductions import max_, sum_
from narrowcast.trace import Tracer, operation


@operation()
def softmax(x: Tracer, axis: Axes = -1) -> Tracer:
    """`exp(x)`, divided by its sum along `axis`. A row that is all -Inf, or has +Inf, is NaN."""
    fmt = common_float(x)
    if x.size == 0:
        return convert(x, fmt)
    wide = convert(x, fmt.wide)
    weights = exp(wide - max_(wide, axis, keepdims=True))
    return convert(weights * (1 / sum_(weights, axis, keepdims=True)), fmt)
