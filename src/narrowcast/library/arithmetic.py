"""Elementwise arithmetic. Each function rounds once."""

from __future__ import annotations

import numpy as np

from narrowcast.formats import BOOL, FLOAT64, DType, Format
from narrowcast.library.core import common_float, common_type, primitive, require_kind, unify
from narrowcast.trace import Tracer, lift, operation


@operation(np.add)
def add(x: Tracer, y: Tracer) -> Tracer:
    return primitive("or" if common_type(x, y) == BOOL else "add", *unify(x, y))


@operation(np.subtract)
def subtract(x: Tracer, y: Tracer) -> Tracer:
    require_kind(common_type(x, y), "fiu")
    return primitive("subtract", *unify(x, y))


@operation(np.multiply)
def multiply(x: Tracer, y: Tracer) -> Tracer:
    return primitive("and" if common_type(x, y) == BOOL else "multiply", *unify(x, y))


@operation(np.divide)
def divide(x: Tracer, y: Tracer) -> Tracer:
    dtype = common_type(x, y)
    return primitive("divide", *unify(x, y, dtype=dtype if isinstance(dtype, Format) else FLOAT64))


@operation()
def fma(x: Tracer, y: Tracer, z: Tracer) -> Tracer:
    """`x * y + z`, exact and then rounded once."""
    return primitive("fma", *unify(x, y, z, dtype=common_float(x, y, z)))


@operation(np.sqrt)
def sqrt(x: Tracer) -> Tracer:
    return primitive("sqrt", *unify(x, dtype=common_float(x)))


@operation(np.square)
def square(x: Tracer) -> Tracer:
    (x,) = unify(x, dtype=at_least_int8(x.dtype))
    return x * x


@operation(np.reciprocal)
def reciprocal(x: Tracer) -> Tracer:
    return primitive("divide", *unify(lift(1), x, dtype=at_least_int8(x.dtype)))


@operation(np.negative)
def negative(x: Tracer) -> Tracer:
    require_kind(x.dtype, "fiu")
    return primitive("negate", x)


@operation(np.positive, role="move")
def positive(x: Tracer) -> Tracer:
    require_kind(x.dtype, "fiu")
    return x


@operation(np.conjugate, role="move")
def conjugate(x: Tracer) -> Tracer:
    return unify(x, dtype=at_least_int8(x.dtype))[0]


@operation(np.absolute)
def absolute(x: Tracer) -> Tracer:
    return x if x.dtype == BOOL else primitive("absolute", x)


@operation(np.minimum)
def minimum(x: Tracer, y: Tracer) -> Tracer:
    """NaN if either is NaN; -0 is below +0."""
    return primitive("minimum", *unify(x, y))


@operation(np.maximum)
def maximum(x: Tracer, y: Tracer) -> Tracer:
    """NaN if either is NaN; -0 is below +0."""
    return primitive("maximum", *unify(x, y))


@operation(np.clip)
def clip(
    a: Tracer,
    a_min: Tracer | None = None,
    a_max: Tracer | None = None,
    *,
    min: Tracer | None = None,
    max: Tracer | None = None,
) -> Tracer:
    for limit, bound in [(maximum, a_min), (maximum, min), (minimum, a_max), (minimum, max)]:
        a = a if bound is None else limit(a, bound)
    return a


def at_least_int8(dtype: DType) -> DType:
    """NumPy has no bool loop for most integer arithmetic, and uses int8."""
    return np.dtype(np.int8) if dtype == BOOL else dtype
