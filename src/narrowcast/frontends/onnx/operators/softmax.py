"""Softmax, LogSoftmax and Hardmax.

From opset 13 they work along one axis. Before, they take all the axes from that one on as a row.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, normalize_axis, positions, reshaped
from narrowcast.ops.moving.shapes import along
from narrowcast.ops.nn import layers
from narrowcast.ops.reducing.sorting import argmax
from narrowcast.trace import Tracer


def _along_rows(name: str, function: Callable[[Tracer, int], Tracer]) -> None:
    @operator(name, since=13)
    def along_one_axis(x: Tracer, *, axis: int = -1) -> Tracer:
        return function(x, normalize_axis(axis, x.ndim))

    @operator(name)
    def along_all_from_axis(x: Tracer, *, axis: int = 1) -> Tracer:
        return on_rows(function, x, normalize_axis(axis, x.ndim))


def on_rows(function: Callable[[Tracer, int], Tracer], x: Tracer, axis: int) -> Tracer:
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
