"""The inverse trigonometric functions. Each is the angle of a point in the plane."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.formats import FLOAT64
from narrowcast.ops.core import bits_of, common_float, convert, unify
from narrowcast.ops.elementary.coefficients import ARCTAN, HALF_PI
from narrowcast.ops.elementary.evaluation import evaluate
from narrowcast.ops.elementary.floats import (
    above,
    below,
    choose,
    equals,
    fma,
    like,
    odd_polynomial,
    sqrt,
    times_sign,
)
from narrowcast.trace import Tracer, operation


@operation(np.arcsin, own_derivative=True)
def arcsin(x: Tracer) -> Tracer:
    return evaluate(lambda x: times_sign(_angle(abs(x), _other_leg(x)), x), x)


@operation(np.arccos, own_derivative=True)
def arccos(x: Tracer) -> Tracer:
    return evaluate(lambda x: _angle(_other_leg(x), abs(x), leftward=below(x, 0)), x)


@operation(np.arctan, own_derivative=True)
def arctan(x: Tracer) -> Tracer:
    return evaluate(lambda x: times_sign(_angle(abs(x), like(x, 1)), x), x)


@operation(np.arctan2, own_derivative=True)
def arctan2(y: Tracer, x: Tracer) -> Tracer:
    fmt = common_float(y, x)
    y, x = (convert(side, FLOAT64) for side in unify(y, x, dtype=fmt))
    rise, run = abs(y), abs(x)
    # C gives two zeros the angle of the x axis, and two Infs that of a diagonal.
    run = choose(equals(rise, 0) & equals(run, 0), 1, run)
    diagonal = equals(rise, math.inf) & equals(run, math.inf)
    huge = above(rise, 2.0**1000) & above(run, 2.0**1000)  # Their sum could overflow.
    rise, run = (choose(huge, choose(diagonal, 1, side * 0.25), side) for side in (rise, run))
    return convert(times_sign(_angle(rise, run, leftward=bits_of(x) < 0), y), fmt)


def _other_leg(x: Tracer) -> Tracer:
    return sqrt(fma(-x, x, 1))


def _angle(rise: Tracer, run: Tracer, leftward: Tracer | None = None) -> Tracer:
    """The angle of (run, rise), or of (-run, rise) where `leftward`. Neither may be negative.

    It is measured from the nearest axis or diagonal, where the tangent is at most 1/2. Near the
    diagonal, the difference of the sides is exact.
    """
    flat, steep = rise + rise < run, run + run < rise
    numerator = choose(flat, rise, choose(steep, -run, rise - run))
    denominator = choose(flat, run, choose(steep, rise, rise + run))
    right_angles = choose(flat, 0, choose(steep, 1, like(rise, 0.5)))
    rest = odd_polynomial(numerator / denominator, ARCTAN)
    if leftward is not None:
        right_angles = choose(leftward, 2 - right_angles, right_angles)
        rest = choose(leftward, -rest, rest)
    high, low = HALF_PI[53]
    return fma(right_angles, high, fma(right_angles, low, rest))
