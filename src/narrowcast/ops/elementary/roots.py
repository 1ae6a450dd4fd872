"""The reciprocal square root, the cube root, and the length of a vector in the plane."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.formats import FLOAT32, FLOAT64
from narrowcast.ir import Trait
from narrowcast.ops.core import common_float, convert, unify
from narrowcast.ops.elementary.coefficients import CBRT
from narrowcast.ops.elementary.evaluation import SINGLE, evaluate
from narrowcast.ops.elementary.floats import (
    above,
    below,
    choose,
    equals,
    exact_product,
    fma,
    like,
    nearest_integer,
    polynomial,
    power_of_two,
    split_exponent,
    sqrt,
    times_sign,
)
from narrowcast.trace import Tracer, operation


@operation(own_derivative=True, traits=Trait.CONTINUOUS)
def rsqrt(x: Tracer) -> Tracer:
    """`1 / sqrt(x)`, as one operation."""
    return evaluate(lambda x: 1 / sqrt(x), x, SINGLE)


@operation(np.cbrt, own_derivative=True)
def cbrt(x: Tracer) -> Tracer:
    return evaluate(_cbrt, x)


@operation(np.hypot, own_derivative=True)
def hypot(x: Tracer, y: Tracer) -> Tracer:
    fmt = common_float(x, y)
    x, y = (abs(convert(side, FLOAT64)) for side in unify(x, y, dtype=fmt))
    if fmt.wide == FLOAT32:
        length = sqrt(fma(x, x, y * y))
    else:  # The squares could leave float64's range.
        rough = x + y
        factor = choose(below(rough, 2.0**-400), 2.0**600, like(x, 1))
        factor = choose(above(rough, 2.0**400), 2.0**-600, factor)
        a, b = x * factor, y * factor
        length = sqrt(fma(a, a, b * b)) / factor
    return convert(choose(equals(x, math.inf) | equals(y, math.inf), math.inf, length), fmt)


def _cbrt(x: Tracer) -> Tracer:
    """A guess of 10 bits, Halley's step to 30, then Newton's. A cube's root is exact."""
    size = abs(x)
    significand, exponent = split_exponent(size)
    third = nearest_integer(exponent, 1 / 3)
    reduced = significand * power_of_two(fma(third, -3, exponent))
    root = polynomial(reduced, CBRT)
    cube = root * root * root
    root = root * fma(reduced, 2, cube) / fma(cube, 2, reduced)
    square, error = exact_product(root, root)
    root = root - fma(error, root, fma(square, root, -reduced)) / (3 * square)
    ordinary = above(size, 0) & below(size, math.inf)
    return choose(ordinary, times_sign(root * power_of_two(third), x), x)
