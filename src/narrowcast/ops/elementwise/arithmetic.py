"""Elementwise arithmetic. Each function rounds once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import BOOL, FLOAT64, DType, Format, kind
from narrowcast.formats.dtypes import integer_limits
from narrowcast.ir import Trait
from narrowcast.ops.core import common_float, common_type, convert, primitive, require_kind, unify
from narrowcast.trace import Tracer, implements, lift, operation


@operation(np.add, traits=Trait.SUM | Trait.EXACT_INTEGERS | Trait.CONTINUOUS)
def add(x: Tracer, y: Tracer) -> Tracer:
    return primitive("or" if common_type(x, y) == BOOL else "add", *unify(x, y))


@operation(np.subtract, traits=Trait.DIFFERENCE | Trait.EXACT_INTEGERS | Trait.CONTINUOUS)
def subtract(x: Tracer, y: Tracer) -> Tracer:
    require_kind(common_type(x, y), "fiu")
    return primitive("subtract", *unify(x, y))


@operation(np.multiply, traits=Trait.PRODUCT | Trait.EXACT_INTEGERS | Trait.CONTINUOUS)
def multiply(x: Tracer, y: Tracer) -> Tracer:
    return primitive("and" if common_type(x, y) == BOOL else "multiply", *unify(x, y))


@operation(np.divide, traits=Trait.QUOTIENT | Trait.EXACT_INTEGERS | Trait.CONTINUOUS)
def divide(x: Tracer, y: Tracer) -> Tracer:
    dtype = common_type(x, y)
    return primitive("divide", *unify(x, y, dtype=dtype if isinstance(dtype, Format) else FLOAT64))


@operation(traits=Trait.PRODUCT | Trait.CONTINUOUS)
def fma(x: Tracer, y: Tracer, z: Tracer) -> Tracer:
    """`x * y + z`, exact and then rounded once."""
    return primitive("fma", *unify(x, y, z, dtype=common_float(x, y, z)))


@operation(np.sqrt, traits=Trait.ROOT | Trait.CONTINUOUS)
def sqrt(x: Tracer) -> Tracer:
    return primitive("sqrt", *unify(x, dtype=common_float(x)))


@operation(np.square, traits=Trait.CONTINUOUS)
def square(x: Tracer) -> Tracer:
    (x,) = unify(x, dtype=at_least_int8(x.dtype))
    return x * x


@operation(np.reciprocal, traits=Trait.CONTINUOUS)
def reciprocal(x: Tracer) -> Tracer:
    return primitive("divide", *unify(lift(1), x, dtype=at_least_int8(x.dtype)))


@operation(np.negative, traits=Trait.SCALING | Trait.CONTINUOUS)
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


@operation(np.absolute, traits=Trait.SCALING | Trait.CONTINUOUS)
def absolute(x: Tracer) -> Tracer:
    return x if x.dtype == BOOL else primitive("absolute", x)


@operation(np.minimum, traits=Trait.CHOICE | Trait.CONTINUOUS)
def minimum(x: Tracer, y: Tracer) -> Tracer:
    """NaN if either is NaN; -0 is below +0."""
    return primitive("minimum", *unify(x, y))


@operation(np.maximum, traits=Trait.CHOICE | Trait.ABSORBS_MASKS | Trait.CONTINUOUS)
def maximum(x: Tracer, y: Tracer) -> Tracer:
    """NaN if either is NaN; -0 is below +0."""
    return primitive("maximum", *unify(x, y))


@operation(traits=Trait.CHOICE | Trait.ABSORBS_MASKS)
def clip(a: Tracer, lower: Tracer | None = None, upper: Tracer | None = None) -> Tracer:
    a = a if lower is None else maximum(a, lower)
    return a if upper is None else minimum(a, upper)


@implements(np.clip)
def numpy_clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, **others: Any
) -> Tracer:
    """As in NumPy, a Python integer beyond the reach of an integer array is no bound at all."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ArgumentError("expected each bound once; got a_min and min, or a_max and max")
    lower, upper = a_min if min is None else min, a_max if max is None else max
    dtype = getattr(a, "dtype", None)
    if isinstance(dtype, np.dtype) and kind(dtype) in "iu":
        lowest, highest = integer_limits(dtype)
        lower = None if isinstance(lower, int) and lower < lowest else lower
        upper = None if isinstance(upper, int) and upper > highest else upper
    return clip(a, lower, upper, **others)


def at_least_int8(dtype: DType) -> DType:
    """NumPy has no bool loop for most integer arithmetic, and uses int8."""
    return np.dtype(np.int8) if dtype == BOOL else dtype


@operation(np.deg2rad, np.radians, traits=Trait.SCALING)
def deg2rad(x: Tracer) -> Tracer:
    return convert(convert(x, FLOAT64) * (math.pi / 180), common_float(x))


@operation(np.rad2deg, np.degrees)
def rad2deg(x: Tracer) -> Tracer:
    return convert(convert(x, FLOAT64) * (180 / math.pi), common_float(x))
