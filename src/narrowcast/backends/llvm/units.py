"""A matrix unit's arithmetic, in ordinary instructions: one block of terms into a total.

Every device emulates a unit with this. A lane is one result. Values are in float32, which holds
every product of two operands exactly, unless it is out of range.

Aligning a term is scaling it by a power of two and converting it to an integer. That is done in
float32 and int32. Only if some lane's exponent is extreme, or has Inf or NaN behind it, or its sum
might overflow, is the block done again in float64.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.codes import bits_of, format_of, with_sign
from narrowcast.backends.llvm.legalize import Element, legalize
from narrowcast.backends.llvm.rounding import RoundingRule, round_float
from narrowcast.backends.llvm.values import F32, F64, I32, I64, Like, Scalar, Value
from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.cards import UnitRule

_OF_ZERO, _OF_SPECIAL = -1000, 4000
"""Exponents, such that a zero factor hides any finite one, and nothing hides Inf or NaN."""
_LOWEST, _HIGHEST = -100, 119
"""Between these exponents a block's grid is above float32's subnormals, and its sum is finite."""
_ABOVE_ALL = 256
"""No finite product has this exponent."""
_OVERFLOW = 2.0**128


class Factor(NamedTuple):
    value: Value
    exponent: Value
    """In any signed integer of 16 bits or more."""


Pairs = Callable[[Like], tuple[Factor, Factor]]
"""The two factors at a position in the block. Each has as many lanes as the total."""


def factor(value: Value, rule: UnitRule, side: int) -> Factor:
    """An element of the first operand or the second, as the unit reads it."""
    fmt = rule.counted_in[side]
    exponent = (abs(value) < math.inf).select(_exponent(value, fmt), _OF_SPECIAL)
    return Factor(_flushed(value, fmt) if rule.style == "tree" else value, exponent)


def largest_exponents(rule: UnitRule, pairs: Pairs) -> list[Value]:
    """Of each group's products. They need no total, and so can be found ahead."""
    groups = [] if rule.style == "tree" else rule.groups
    exponents = ((a.exponent + b.exponent for a, b in map(pairs, group)) for group in groups)
    return [reduce(Value.maximum, each) for each in exponents]


def add_block(rule: UnitRule, pairs: Pairs, largest: list[Value], total: Value) -> Value:
    """The float32 `total` after the next block of terms, which have these `largest_exponents`."""
    if rule.style == "tree":
        return _tree(rule, pairs, total)
    groups = [
        _Group(rule, pairs, x, y.convert(I32)) for x, y in zip(rule.groups, largest, strict=True)
    ]
    if rule.style == "staged":
        return _staged(rule, groups, total)
    if rule.style == "aligned":
        return _aligned(rule, groups[0], total)
    chain = reduce(lambda partial, group: _aligned(rule, group, partial), groups, total.like(0))
    operands = [Element(x, rule.accumulator) for x in (total, chain)]
    return legalize("add", operands, rule.accumulator)


class _Group(NamedTuple):
    """Products that are aligned together."""

    rule: UnitRule
    pairs: Pairs
    positions: list[int]
    exponent: Value

    def quick_sums(self, scale: Value) -> list[Value]:
        """The aligned products, as sums too short to overflow: a product is under 4 * 2**E."""
        pairs, most = map(self.pairs, self.positions), 2 ** (29 - self.rule.grid_bits)
        terms = [(a.value * b.value * scale).convert(I32) for a, b in pairs]
        return [reduce(operator.add, terms[at : at + most]) for at in range(0, len(terms), most)]

    def careful_sum(self, scale: Value, limit: float) -> tuple[Value, Value]:
        """The same in one float64, and in float32 the sum of the products from `limit` up."""
        builder, run = _builder_of(scale), self.rule.run or self.rule.block
        total, special = (builder.variable(scale.like(0).convert(x)) for x in (F64, F32))
        with builder.loop(0, len(self.positions)) as index:
            a, b = self.pairs(index + index // run * run + self.positions[0])
            term, beyond = _cut(a.value.convert(F64) * b.value.convert(F64), scale, limit)
            total.set(total.get() + term)
            special.set(special.get() + beyond)
        return total.get(), special.get()


def _aligned(rule: UnitRule, group: _Group, total: Value) -> Value:
    builder, bits = _builder_of(total), rule.grid_bits
    largest = group.exponent.maximum(_exponent(total, rule.accumulator))
    exponent = largest.maximum(max(rule.lowest_exponent, _LOWEST))
    scale = _power_of_two(bits - exponent, F32)
    sums, is_unusual = group.quick_sums(scale), _is_extreme(largest)
    steps = reduce(operator.add, sums, (total * scale).convert(I32))
    if 4 * len(rule.groups[0]) + 2 >= 2 ** (31 - bits):
        room = (2**31 - 2 ** (bits + 1)) // len(sums)
        # A choice and not an `or`, since LLVM gives the sums of an extreme lane no value.
        is_unusual = is_unusual.select(True, reduce(Value.maximum, map(abs, sums)) > room)
    result = builder.variable(_round_steps(rule, steps, _power_of_two(exponent - bits, F32)))

    with builder.when(is_unusual.any()):
        exponent = largest.maximum(rule.lowest_exponent).minimum(_ABOVE_ALL)
        scale = _power_of_two(bits - exponent, F64)
        terms, special = group.careful_sum(scale, math.inf)
        own, beyond = _cut(total.convert(F64), scale, math.inf)
        exact = (terms + own) * _power_of_two(exponent - bits, F64)
        fmt = Format(8, rule.result_bits) if rule.accumulator == FLOAT32 else rule.accumulator
        exact = (abs(exact) < _OVERFLOW).select(exact, exact * math.inf)
        result.set(_unless(special + beyond, round_float(exact, RoundingRule(fmt, rule.rounding))))
    return result.get()


def _round_steps(rule: UnitRule, steps: Value, step: Value) -> Value:
    """`steps * step` as a block's result. It is zero, or within float32's normal range."""
    magnitude = abs(steps)
    # With the bit after its leading 24 cleared, rounding to nearest truncates.
    truncated = (magnitude & ~(magnitude >> FLOAT32.precision)).convert(F32)
    if rule.accumulator == FLOAT32:
        kept = bits_of(truncated) & -(2 ** (FLOAT32.mantissa_bits - rule.result_bits))
        return with_sign(kept.bitcast(F32) * step, steps)
    odd = bits_of(truncated) | truncated.convert(I32).differs(magnitude).convert(I32)
    how = RoundingRule(rule.accumulator, plain_nans=True)
    return round_float(with_sign(odd.bitcast(F32) * step, steps), how) + 0.0


def _staged(rule: UnitRule, groups: list[_Group], total: Value) -> Value:
    bits, is_finite = rule.grid_bits, abs(total) < math.inf
    sums, specials = zip(*(_sum_alone(rule, group) for group in groups), strict=True)
    exponent = reduce(Value.maximum, (group.exponent for group in groups))
    shifted = (_floor(x, exponent - group.exponent) for x, group in zip(sums, groups, strict=True))
    joined = reduce(operator.add, shifted)

    before = is_finite.select(total, 0)
    own = _exponent(before, FLOAT32)
    largest = exponent.maximum(own)
    kept = _floor(_steps_of(before) << (bits - FLOAT32.mantissa_bits), largest - own)
    if len(groups) > 1:
        kept = (largest - own > bits + 1).select(0, kept)
    lost = (largest - exponent - (31 - bits)).maximum(0)
    exact = _scaled(_floor(joined, lost), exponent + lost - bits) + _scaled(kept, largest - bits)
    return _unless(reduce(operator.add, specials, is_finite.select(0, total)), exact.convert(F32))


def _sum_alone(rule: UnitRule, group: _Group) -> tuple[Value, Value]:
    """In steps of the group's own grid, and the sum of the products that overflow."""
    builder, bits, exponent = _builder_of(group.exponent), rule.grid_bits, group.exponent
    (quick,) = group.quick_sums(_power_of_two(bits - exponent.maximum(_LOWEST), F32))
    steps, special = builder.variable(quick), builder.variable(quick.like(0).convert(F32))
    with builder.when(_is_extreme(exponent).any()):
        scale = _power_of_two(bits - exponent.maximum(-_ABOVE_ALL).minimum(_ABOVE_ALL), F64)
        terms, beyond = group.careful_sum(scale, _OVERFLOW)
        steps.set(terms.convert(I32))
        special.set(beyond)
    return steps.get(), special.get()


def _tree(rule: UnitRule, pairs: Pairs, total: Value) -> Value:
    add = _add_to_odd if rule.rounding == "odd" else operator.add
    finest = sum(fmt.quantum_exponent for fmt in rule.counted_in)
    flushed = _flushed if finest < FLOAT32.min_exponent else lambda x: x
    terms = [flushed(a.value * b.value) for a, b in map(pairs, range(rule.block))]
    while len(terms) > 1:
        terms = [flushed(add(x, y)) for x, y in zip(terms[::2], terms[1::2], strict=True)]
    return _flushed(add(_flushed(total), terms[0]))


def _add_to_odd(a: Value, b: Value) -> Value:
    """A sum that reaches 2**128 is Inf. Below that, an overflow steps back like any other error."""
    is_larger = abs(a) >= abs(b)
    larger, smaller, nearest = is_larger.select(a, b), is_larger.select(b, a), a + b
    error = smaller - (nearest - larger)
    is_inexact = (abs(error) > 0) & (abs(a.convert(F64) + b.convert(F64)) < _OVERFLOW)
    toward_zero = bits_of(nearest) + ((bits_of(nearest) ^ bits_of(error)) >> 31)
    return is_inexact.select((toward_zero | 1).bitcast(F32), nearest)


def _flushed(x: Value, fmt: Format = FLOAT32) -> Value:
    return (abs(x) < fmt.smallest_normal).select(0, x)


def _exponent(x: Value, fmt: Format) -> Value:
    """That of Inf and NaN is 128, which is extreme."""
    exponent = (bits_of(abs(x)) >> FLOAT32.mantissa_bits) - FLOAT32.bias
    return x.equals(0).select(_OF_ZERO, exponent.maximum(fmt.min_exponent))


def _steps_of(x: Value) -> Value:
    """The signed significand of a float32."""
    magnitude, places = bits_of(abs(x)), FLOAT32.mantissa_bits
    significand = magnitude - (((magnitude >> places).maximum(1) - 1) << places)
    return (x < 0).select(-significand, significand)


def _is_extreme(exponent: Value) -> Value:
    """Where every term is zero, any exponent will do."""
    return (exponent > _HIGHEST) | ((exponent < _LOWEST) & (exponent > -_ABOVE_ALL))


def _power_of_two(exponent: Value, dtype: Scalar) -> Value:
    fmt = format_of(exponent.builder.constant(0, dtype))
    field = (exponent + fmt.bias).convert(I32 if dtype == F32 else I64)
    return (field << fmt.mantissa_bits).bitcast(dtype)


def _scaled(steps: Value, exponent: Value) -> Value:
    """Beyond these limits, the steps are zero or the result is not used."""
    return steps.convert(F64) * _power_of_two(exponent.maximum(-1000).minimum(_ABOVE_ALL), F64)


def _floor(steps: Value, places: Value) -> Value:
    return steps >> places.minimum(31)


def _cut(x: Value, scale: Value, limit: float) -> tuple[Value, Value]:
    """The whole steps in a float64 below `limit`, and as a float32 one that is not."""
    is_within = abs(x) < limit
    steps = (is_within.select(x, 0) * scale).convert(I32).convert(F64)
    return steps, is_within.select(0, x).convert(F32)


def _unless(special: Value, result: Value) -> Value:
    return special.equals(0).select(result + 0.0, special)


def _builder_of(value: Value) -> Builder:
    assert isinstance(value.builder, Builder)
    return value.builder
