"""A float64 fused multiply-add in 64-bit integers, since StableHLO has no such operation.

The exact product and the addend are lined up in 128 bits. What is shifted out only sets the last
bit, which is all that rounding reads of it: wherever the sum can cancel, nothing is shifted out.
"""

import math
from typing import NamedTuple

from narrowcast.backends.llvm.values import F64, I64, U64, Value

_HALF = 2**32 - 1
_INFINITY = 2047 << 52


class _Wide(NamedTuple):
    """A 128-bit integer. StableHLO defines a shift by 64 or more, and this relies on its 0."""

    high: Value
    low: Value

    def plus(self, other: "_Wide") -> "_Wide":
        low = self.low + other.low
        return _Wide(self.high + other.high + (low < self.low).convert(U64), low)

    def negated_if(self, condition: Value) -> "_Wide":
        high = ~self.high + self.low.equals(0).convert(U64)
        return _choose(condition, _Wide(high, 0 - self.low), self)

    def shifted_right(self, count: Value) -> "_Wide":
        count = count.minimum(127).bitcast(U64)
        far, part = count >= 64, count & 63
        high, low = far.select(0, self.high), far.select(self.high, self.low)
        lost = far.select(self.low, 0) | (low << (64 - part))
        return _Wide(high >> part, (high << (64 - part)) | (low >> part) | _sticky(lost))


def fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    (a_digits, a_exponent), (b_digits, b_exponent), (c_digits, c_exponent) = map(_unpack, (a, b, c))
    product_is_negative = (a.bitcast(I64) ^ b.bitcast(I64)) < 0
    addend_is_negative = c.bitcast(I64) < 0

    # Both terms are below 2**126, in units of 2**exponent.
    product, product_exponent = (
        _product(a_digits << 10, b_digits << 10),
        a_exponent + b_exponent - 20,
    )
    addend, addend_exponent = _Wide(c_digits << 9, c_digits.like(0)), c_exponent - 73
    product_leads, gap = product_exponent > addend_exponent, product_exponent - addend_exponent
    follower = _choose(product_leads, addend, product).shifted_right(abs(gap))
    total = _choose(product_leads, product, addend).plus(
        follower.negated_if(product_is_negative ^ addend_is_negative)
    )
    flipped = total.high.bitcast(I64) < 0
    negative = product_leads.select(product_is_negative, addend_is_negative) ^ flipped
    cancelled = (total.high | total.low).equals(0)
    magnitude = _rounded(total.negated_if(flipped), product_exponent.maximum(addend_exponent))
    fused = cancelled.select(0, magnitude | (negative.convert(U64) << 63)).bitcast(F64)

    # With a zero, an Inf or a NaN among the factors, their product is exact.
    ordinary = a_digits.differs(0) & b_digits.differs(0) & (abs(a) < math.inf) & (abs(b) < math.inf)
    return ordinary.select((abs(c) < math.inf).select(fused, c), a * b + c)


def _unpack(x: Value) -> tuple[Value, Value]:
    """The magnitude as 53 digits, the first of them 1, times a power of two. Zero is far below."""
    magnitude = x.bitcast(U64) & (2**63 - 1)
    field = (magnitude >> 52).maximum(1)
    digits = magnitude - ((field - 1) << 52)
    spare = digits.leading_zeros() - 11
    return digits << spare, digits.equals(0).select(-9999, (field - spare).bitcast(I64) - 1075)


def _product(a: Value, b: Value) -> _Wide:
    """Of two numbers below 2**63, so that the middle terms add without a carry."""
    middle = (a >> 32) * (b & _HALF) + (a & _HALF) * (b >> 32)
    outer = _Wide((a >> 32) * (b >> 32), (a & _HALF) * (b & _HALF))
    return outer.plus(_Wide(middle >> 32, middle << 32))


def _rounded(x: _Wide, exponent: Value) -> Value:
    """The code of the float64 nearest to `x * 2**exponent`, where x is in (0, 2**127)."""
    short = x.high.equals(0)
    high, low = short.select(x.low, x.high), short.select(0, x.low)
    spare = high.leading_zeros()
    digits = (high << spare) | (low >> (64 - spare)) | _sticky(low << spare)
    field = exponent + (1023 + 127) - (spare + (short.convert(U64) << 6)).bitcast(I64)

    # Keep 53 digits, or fewer of a subnormal, and two more that decide the rounding.
    drop = ((1 - field).maximum(0).minimum(55) + 9).bitcast(U64)
    kept = (digits >> drop) | _sticky(digits << (64 - drop))
    steps = (kept + 1 + ((kept >> 2) & 1)) >> 2
    return (((field.maximum(1).minimum(2047) - 1).bitcast(U64) << 52) + steps).minimum(_INFINITY)


def _sticky(lost: Value) -> Value:
    return lost.differs(0).convert(U64)


def _choose(condition: Value, if_true: _Wide, if_false: _Wide) -> _Wide:
    return _Wide(*map(condition.select, if_true, if_false))
