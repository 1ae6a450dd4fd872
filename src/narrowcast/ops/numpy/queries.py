"""NumPy's questions about shapes and types. Types follow narrowcast's rules of promotion."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from narrowcast.formats import DType, as_dtype
from narrowcast.ir import Shape, placeholder
from narrowcast.ops.core import Axes, common_type, normalize_axes
from narrowcast.trace import Operand, Tracer, implements, stored
from narrowcast.trace.values import is_number


@implements(np.shape)
def shape_of(a: Operand) -> Shape:
    return a.shape


@implements(np.ndim)
def rank_of(a: Operand) -> int:
    return a.ndim


@implements(np.size)
def size_of(a: Operand, axis: Axes = None) -> int:
    return math.prod(a.shape[index] for index in normalize_axes(axis, a.ndim))


@implements(np.result_type)
def result_type(*arrays_and_dtypes: Any) -> DType:
    return common_type(*map(_stand_in, arrays_and_dtypes))


def _stand_in(value: Any) -> Tracer:
    if isinstance(value, Tracer):
        return value
    if isinstance(value, Operand):
        return Tracer(placeholder(value.dtype, ()))
    if isinstance(value, np.ndarray | np.generic) or is_number(value):
        _, dtype, weak = stored(value)
        return Tracer(placeholder(dtype, ()), weak)
    return Tracer(placeholder(as_dtype(value), ()))


@implements(np.isrealobj)
def isrealobj(x: Operand) -> bool:
    return True


@implements(np.iscomplexobj)
def iscomplexobj(x: Operand) -> bool:
    return False
