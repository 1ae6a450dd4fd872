"""Building blocks for code that works in float32 or float64: polynomials, exponents, exact sums.

Unlike the library's functions of the same names, they are bare primitives, which neither promote
nor broadcast. Error bounds in this package are in ulps of the format that is worked in.
Nothing here converts a float to an integer or takes a minimum, which cost several instructions each
to get NaN right.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from narrowcast.formats import FLOAT64, INT32, Format
from narrowcast.ir import constant
from narrowcast.ops.core import bitcast, bits_of, convert, format_of, full, primitive, stretch
from narrowcast.trace import Tracer

Real = Tracer | float
FloatPair = tuple[Tracer, Tracer]
"""A number as the sum of a high part and a much smaller low part."""


def like(x: Tracer, value: Real) -> Tracer:
    """`value` in the format and shape of `x`."""
    if isinstance(value, Tracer):
        return value
    fmt = format_of(x)
    return stretch(Tracer(constant(np.array(value, fmt.dtype).view(fmt.storage), fmt)), x.shape)


def fma(a: Tracer, b: Real, c: Real) -> Tracer:
    return primitive("fma", a, like(a, b), like(a, c))


def sqrt(x: Tracer) -> Tracer:
    return primitive("sqrt", x)


def choose(condition: Tracer, if_true: Real, if_false: Tracer) -> Tracer:
    """`where` for values of one format and shape, with no promotion or broadcasting."""
    return primitive("select", condition, like(if_false, if_true), if_false)


def below(x: Tracer, limit: float) -> Tracer:
    """`x < limit`, with the limit rounded to the format of `x`."""
    return primitive("less", x, like(x, limit))


def above(x: Tracer, limit: float) -> Tracer:
    return primitive("less", like(x, limit), x)


def equals(x: Tracer, value: float) -> Tracer:
    return primitive("equal", x, like(x, value))


def at_most(x: Tracer, limit: float) -> Tracer:
    """NaN stays NaN."""
    return choose(above(x, limit), limit, x)


def at_least(x: Tracer, limit: float) -> Tracer:
    return choose(below(x, limit), limit, x)


def polynomial(x: Tracer, table: Mapping[int, Sequence[float]]) -> Tracer:
    """Horner's rule, with the coefficients for the precision of `x`."""
    *lower, leading = table[format_of(x).precision]
    total = like(x, leading)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def odd_polynomial(x: Tracer, table: Mapping[int, Sequence[float]]) -> Tracer:
    """`x + x**3 P(x**2)`, which is `x` itself when that is tiny. The sign of a zero is lost."""
    square = x * x
    return fma(square * polynomial(square, table), x, x)


# Signs and exponents.


def sign_bit(x: Tracer) -> Tracer:
    """The sign of `x` where it is stored, as an integer that is negative or zero."""
    return bits_of(x) & -(1 << format_of(x).magnitude_bits)


def times_sign(value: Tracer, x: Tracer) -> Tracer:
    """`value`, negated if the sign of `x` is set. If `x` is NaN, so must `value` be."""
    return bitcast(bits_of(value) ^ sign_bit(x), value.dtype)


def rounder(fmt: Format) -> float:
    """Adding this rounds a small number to an integer, which then fills the sum's lowest bits."""
    return 1.5 * 2.0**fmt.mantissa_bits


def nearest_integer(x: Tracer, factor: float = 1) -> Tracer:
    """The integer nearest to `x * factor`, which must be small, as a float."""
    shift = rounder(format_of(x))
    return fma(x, factor, shift) - shift


def power_of_two(exponent: Tracer) -> Tracer:
    """`2**exponent`, for a whole float that makes it a normal number."""
    fmt = format_of(exponent)
    return bitcast(bits_of(exponent + (rounder(fmt) + fmt.bias)) << fmt.mantissa_bits, fmt)


def scale(value: Tracer, exponent: Tracer) -> Tracer:
    """`value * 2**exponent`, for a value near 1 and an exponent up to twice the format's range."""
    fmt = format_of(value)
    biased = bits_of(exponent + (rounder(fmt) + 2 * fmt.bias))
    half = biased >> 1
    first, second = (bitcast(part << fmt.mantissa_bits, fmt) for part in (half, biased - half))
    return value * first * second


def reaches_subnormals(fmt: Format) -> bool:
    """Whether float64 has no bits to spare at the bottom of `fmt`, which is narrower."""
    return fmt.quantum_exponent < FLOAT64.min_exponent and fmt != FLOAT64


def scale_for(result: Format, value: Tracer, exponent: Tracer) -> Tracer:
    """`scale`, for a product that is rounded to `result` next.

    A product among float64's subnormals would be rounded twice, so it is rounded to the precision
    of `result` while it is still 2**128 times too large.
    """
    product = scale(value, exponent)
    if not reaches_subnormals(result):
        return product
    raised = Format(8, result.mantissa_bits, bias=result.bias - 128, specials="finite")
    rounded = convert(convert(scale(value, exponent + 128), raised), FLOAT64)
    return choose(below(abs(product), FLOAT64.smallest_normal), rounded * 2.0**-128, product)


def split_exponent(x: Tracer) -> tuple[Tracer, Tracer]:
    """A positive finite `x` as a significand from sqrt(1/2) to sqrt(2), and a whole exponent."""
    fmt = format_of(x)
    subnormal = below(x, fmt.smallest_normal)
    bits = bits_of(choose(subnormal, x * 2.0**fmt.precision, x))
    lowest = int(np.array(0.5**0.5, fmt.dtype).view(fmt.storage))
    steps = (bits - lowest) >> fmt.mantissa_bits
    exponent = convert(convert(steps, INT32), fmt)
    significand = bitcast(bits - (steps << fmt.mantissa_bits), fmt)
    return significand, choose(subnormal, exponent - fmt.precision, exponent)


# Results together with their rounding errors.


def exact_sum(a: Tracer, b: Tracer) -> FloatPair:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def ordered_sum(larger: Tracer, smaller: Tracer) -> FloatPair:
    """`exact_sum` in half the steps, where `larger` is zero or has the larger exponent."""
    total = larger + smaller
    return total, smaller - (total - larger)


def integer_as_pair(n: Tracer) -> FloatPair:
    """An integer as two float64s, of which the second is zero below 2**53."""
    if n.itemsize < 8:
        return convert(n, FLOAT64), full(n.shape, 0, FLOAT64)
    low = n & 0xFFFF
    return exact_sum(convert(n - low, FLOAT64), convert(low, FLOAT64))


def exact_product(a: Tracer, b: Real) -> FloatPair:
    product = a * like(a, b)
    return product, fma(a, b, -product)
