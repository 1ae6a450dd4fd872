"""sin, cos and tan. Each writes |x| as n pi / 2 + r, with |r| <= pi / 4, however large x is.

The reduction is Payne and Hanek's. With x = m 2**e, the leading bits of 2**e 2 / pi only add whole
turns, so a table holds the bits that matter for each e, and every x costs the same.
"""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from narrowcast.formats import FLOAT32, FLOAT64, Format
from narrowcast.ir import Node, Trait, constant
from narrowcast.ops.core import bitcast, bits_of, common_float, primitive
from narrowcast.ops.elementary.coefficients import COS, HALF_PI, SIN, TWO_OVER_PI
from narrowcast.ops.elementary.evaluation import evaluate
from narrowcast.ops.elementary.floats import (
    below,
    choose,
    exact_product,
    exact_sum,
    fma,
    like,
    odd_polynomial,
    polynomial,
    rounder,
    times_sign,
)
from narrowcast.trace import Tracer, operation


@operation(np.sin, own_derivative=True, traits=Trait.PERIODIC | Trait.CONTINUOUS)
def sin(x: Tracer) -> Tracer:
    return evaluate(partial(_sin, source=common_float(x)), x)


@operation(np.cos, own_derivative=True, traits=Trait.PERIODIC | Trait.CONTINUOUS)
def cos(x: Tracer) -> Tracer:
    return evaluate(partial(_cos, source=common_float(x)), x)


@operation(np.tan, own_derivative=True, traits=Trait.PERIODIC)
def tan(x: Tracer) -> Tracer:
    return evaluate(partial(_tan, source=common_float(x)), x)


def _sin(x: Tracer, source: Format) -> Tracer:
    return times_sign(_sine_in_quadrant(*_reduce(abs(x), source)), x)


def _cos(x: Tracer, source: Format) -> Tracer:
    quadrant, r = _reduce(abs(x), source)
    return _sine_in_quadrant(quadrant + 1, r)


def _tan(x: Tracer, source: Format) -> Tracer:
    quadrant, r = _reduce(abs(x), source)
    sine, cosine = _sine_and_cosine(r)
    even = (quadrant & 1) == 0
    return times_sign(choose(even, sine, -cosine) / choose(even, cosine, sine), x)


def _sine_and_cosine(r: Tracer) -> tuple[Tracer, Tracer]:
    square = r * r
    return odd_polynomial(r, SIN), fma(square, polynomial(square, COS), 1)


def _sine_in_quadrant(quadrant: Tracer, r: Tracer) -> Tracer:
    value = choose((quadrant & 1) == 0, *_sine_and_cosine(r))
    return choose((quadrant & 2) == 0, value, -value)


def _reduce(size: Tracer, source: Format) -> tuple[Tracer, Tracer]:
    """An integer whose two lowest bits are those of n, and r. Inf gives NaN."""
    precision = max(source.precision, FLOAT32.precision)
    bits = bits_of(size)
    m = bitcast((bits & (1 << 52) - 1) | (FLOAT64.bias << 52), FLOAT64)
    row = (bits >> 52) - (FLOAT64.bias - 1)  # `take` clamps it, for tiny values and for NaN.
    first, second, *rest = (
        primitive("take", Tracer(column), row, axis=0) for column in _table(precision)
    )

    # Adding 2**54 rounds to a multiple of 4: whole turns. What is left of the product is a
    # multiple of 2**-50 below 8, and so is exact, as is `start`.
    quarters = fma(m, first, 2.0**54 - fma(m, first, 2.0**54))
    shifted = fma(m, second, quarters) + rounder(FLOAT64)
    start = quarters - (shifted - rounder(FLOAT64))
    high, low = HALF_PI[53]
    if rest:
        fraction, fraction_low = _fraction_as_pair(start, m, second, *rest)
        r = fma(fraction, high, fma(fraction, low, fraction_low * high))
    else:
        r = fma(m, second, start) * high

    small = below(size, math.pi / 4)
    r = choose(small, size, choose(below(size, math.inf), r, like(r, math.nan)))
    return bits_of(choose(small, 0, shifted)), r


def _fraction_as_pair(
    start: Tracer, m: Tracer, second: Tracer, third: Tracer, fourth: Tracer
) -> tuple[Tracer, Tracer]:
    """`start + m * (second + third + fourth)`, of which up to 62 leading bits may cancel.

    A sum that cancels is exact, so each error is small beside the final result.
    """
    last, last_error = exact_product(m, third)
    high, low = start, fma(m, fourth, last_error)
    for term in (*exact_product(m, second), last):
        high, error = exact_sum(high, term)
        low += error
    return high, low


@cache
def _table(precision: int) -> list[Node]:
    """2**e 2 / pi modulo 2**(precision + 1), for e from -1 up, in columns of 52 bits each.

    What is dropped, times a significand of `precision` bits, is a multiple of 4. Two columns leave
    79 bits after the point for float32's precision, and four leave 154 for float64's.
    """
    count = 2 if precision == FLOAT32.precision else 4
    digits, point = int(TWO_OVER_PI, 16), 4 * len(TWO_OVER_PI)
    rows = []
    for exponent in range(-1, FLOAT64.max_exponent + 1):
        left = digits % (1 << point - exponent + precision + 1)
        row = []
        for column in range(1, count + 1):
            weight = precision + 1 - 52 * column
            shift = point - exponent + weight
            part = (left + (1 << shift - 1)) >> shift
            left -= part << shift
            row.append(math.ldexp(part, weight))
        rows.append(row)
    return [constant(np.array(column).view(np.uint64), FLOAT64) for column in np.transpose(rows)]
