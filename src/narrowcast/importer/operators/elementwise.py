"""Elementwise operators."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from narrowcast.formats import Format
from narrowcast.importer.registry import operator
from narrowcast.importer.tensors import element_type
from narrowcast.library import elementary
from narrowcast.library.arithmetic import maximum
from narrowcast.library.casts import cast
from narrowcast.library.core import convert, primitive, unify
from narrowcast.library.logic import where
from narrowcast.trace import Tracer
from narrowcast.trace.operand import dispatch


def _unary(name: str, function: Callable[[Tracer], Tracer]) -> None:
    def apply(x: Tracer) -> Tracer:
        return function(x)

    operator(name)(apply)


def _binary(name: str, function: np.ufunc) -> None:
    def apply(a: Tracer, b: Tracer) -> Tracer:
        result: Tracer = dispatch(function, a, b)
        return result

    operator(name)(apply)


_unary("Abs", abs)
_unary("Erf", lambda x: convert(elementary.erf(x), x.dtype))
_unary("Exp", elementary.exp)
_unary("Log", elementary.log)
_unary("Neg", lambda x: -x)
_unary("Relu", lambda x: maximum(x, 0))
_unary("Sigmoid", elementary.sigmoid)
_unary("Sqrt", lambda x: dispatch(np.sqrt, x))
_unary("Tanh", elementary.tanh)
_binary("Add", np.add)
_binary("Equal", np.equal)
_binary("Greater", np.greater)
_binary("Less", np.less)
_binary("Mul", np.multiply)
_binary("Sub", np.subtract)


@operator("Div")
def divide(a: Tracer, b: Tracer) -> Tracer:
    """Unlike NumPy's, it keeps integers, and rounds them toward zero."""
    return primitive("divide", *unify(a, b))


@operator("Pow")
def power(x: Tracer, y: Tracer | float) -> Tracer:
    return convert(x**y, x.dtype)


@operator("Where")
def select(condition: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return where(condition, x, y)


@operator("Cast", role="cast")
def cast_to(x: Tracer, *, to: int, saturate: int = 1) -> Tracer:
    """`saturate` speaks only of the 8-bit floats."""
    dtype = element_type(to)
    return cast(x, dtype, saturate=bool(saturate) and isinstance(dtype, Format) and dtype.bits == 8)
