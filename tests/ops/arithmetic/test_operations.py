"""Arithmetic against exact fractions, on operands chosen to land on or beside a tie."""

import math
import operator
import random
from fractions import Fraction

import gmpy2
import numpy as np
import oracle
import pytest
from bits import assert_same_bits
from formats.samples import (
    COMMON,
    DEVICES,
    FEW,
    OTHER_TARGETS,
    UNUSUAL,
    array_of,
    boundaries,
    check,
    each_format,
    mpfr_context,
    sample_values,
)

import narrowcast as nc
from narrowcast.formats import as_format
from narrowcast.ops.core import primitive

OPERATIONS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "fma": nc.fma,
}
ARITY = dict.fromkeys(OPERATIONS, 2) | {"sqrt": 1, "fma": 3}
# On both sides of the precisions that float32 and float64 can round twice.
BORDERLINE = [*map(as_format, ("e7m10", "e7m11", "e7m12", "e9m24", "e9m25", "e9m26"))]


def hard_triples(fmt, count=40):
    """Three operands for which some operation's result is a tie, or as close to one as can be."""
    choose, precision = random.Random(0), fmt.mantissa_bits + 1
    lowest, highest = 1 - fmt.bias, math.frexp(oracle.largest(fmt))[1] - 1

    def number(significand, exponent):
        """The significand, scaled into the binade of `exponent`, with either sign."""
        sign = choose.choice([1, -1]) if fmt.signed else 1
        return sign * significand * Fraction(2) ** (exponent + 1 - significand.bit_length())

    def odd(bits):
        return choose.getrandbits(bits) | 1 | 1 << bits - 1

    def pattern():
        """A run of ones, or a few bits: sums and products of these carry far, and tie often."""
        bits = [1 << choose.randrange(precision) for _ in range(2)]
        return choose.choice([abs(bits[0] - bits[1]), sum(set(bits))]) | 1 << precision - 1

    for _ in range(count):
        subnormal = choose.randint(lowest - precision - 1, lowest)
        result = choose.choice([subnormal, highest, choose.randint(lowest, max(lowest, highest))])
        half_step = max(result, lowest) - precision
        left = result // 2 + choose.randint(-2, 2)
        right = result - left
        tiny = number(1, choose.randint(lowest - precision + 1, max(half_step, lowest)))
        nudge, bits = choose.choice([1, -1]), precision - choose.randint(0, 1)

        # A sum whose smaller term is about half a step.
        for addend in (1, 2**precision - 1, 2 ** (precision - 1) + 1):
            yield (
                number(odd(precision), result),
                number(addend, half_step - choose.randint(0, 1)),
                tiny,
            )
        # A product whose low half is one unit from a tie.
        a = odd(precision)
        b = (2**bits // 2 + nudge) * pow(a, -1, 2**bits) % 2**bits | 1 << precision - 1
        a, b = number(a, left), number(b, right)
        yield a, b, tiny
        yield a, b, -a * b  # Once this is rounded, the fma is the product's error.
        # A quotient as close to a tie as a quotient gets.
        b = odd(precision)
        tie = nudge * pow(b, -1, 2 ** (bits + 1)) % 2 ** (bits + 1) | 1 << precision
        divisor = choose.randint(-2, 2) - result // 2
        yield number((tie * b - nudge) >> bits + 1, result + divisor), number(b, divisor), tiny
        # A square root just under a tie, and an exact tie in a product for an addend to break.
        yield number(2 ** (precision - 1) + choose.choice([1, 3]), left), number(3, right), tiny
        yield number(2**precision - 1, result), number(pattern(), half_step), tiny
        # A product that is about half a step of the addend.
        below, above = number(2**precision - 1, left - precision), 2 ** (precision - 1) + 1
        yield below, number(above, right - 1), number(odd(precision), result)
        for _ in range(3):
            addend = number(pattern(), result - choose.randint(-precision, 2 * precision))
            yield number(pattern(), left), number(pattern(), right), addend


def operands_for(fmt):
    """Hard operands, every triple of special ones, and random ones."""
    hard = oracle.round_array(np.array(list(hard_triples(fmt)), object), fmt).T
    limits = nc.finfo(fmt)
    special = [0, -0.0, limits.smallest_subnormal, -1, limits.max, math.inf, -math.inf, math.nan]
    special = np.reshape(np.meshgrid(*3 * [oracle.round_array(special, fmt)]), (3, -1))
    anywhere = np.random.default_rng(0).choice(sample_values(fmt), (3, 200))
    return np.concatenate([hard, special, anywhere], axis=1)


def check_operations(fmt, back_ends):
    operands = operands_for(fmt)
    check(
        lambda *arrays: {op: call(*arrays[: ARITY[op]]) for op, call in OPERATIONS.items()},
        [array_of(operand, fmt) for operand in operands],
        {op: oracle.operate(op, fmt, *operands[: ARITY[op]]) for op in OPERATIONS},
        back_ends,
    )


@each_format(FEW, slow_count=20)
def test_operations_round_once_on_every_target(fmt):
    check_operations(fmt, DEVICES | OTHER_TARGETS)


@each_format(COMMON + UNUSUAL + BORDERLINE, random_count=15, slow_count=235)
def test_operations_round_once_in_any_format(fmt):
    check_operations(fmt, DEVICES)


@pytest.mark.parametrize("name", ["bf16", "f16", "tf32", "e5m4", "e8m15", "e9m52", "e11m51", "f64"])
def test_the_oracle_of_these_tests_equals_mpfr(name):
    fmt = as_format(name)
    context, operands = mpfr_context(fmt), operands_for(fmt)
    for op, theirs in zip(OPERATIONS, ["add", "sub", "mul", "div", "sqrt", "fma"], strict=True):
        rows = operands[: ARITY[op]].T.tolist()
        expected = [float(getattr(context, theirs)(*map(gmpy2.mpfr, row))) for row in rows]
        assert_same_bits(oracle.operate(op, fmt, *operands[: ARITY[op]]), expected, op)


@each_format(FEW, slow_count=10)
def test_saturating_operations_stop_at_the_largest_value(fmt):
    """These are the primitives that `narrow(saturate=True)` asks for."""
    operands = operands_for(fmt)
    check(
        lambda *arrays: {op: primitive(op, *arrays[: ARITY[op]], saturate=True) for op in ARITY},
        [array_of(operand, fmt) for operand in operands],
        {op: oracle.operate(op, fmt, *operands[: ARITY[op]], saturate=True) for op in ARITY},
    )


def test_a_tf32_product_near_zero_does_not_go_through_float32(device):
    a, b = (
        nc.asarray([float.fromhex(x)], "tf32", device=device) for x in ("1.05p-60", "1.f64p-78")
    )
    assert np.asarray(a * b)[0] == 2.0**-136


@each_format(COMMON + UNUSUAL, slow_count=50)
def test_operations_that_need_no_rounding(fmt):
    a, b, _ = operands_for(fmt)
    with np.errstate(invalid="ignore"):
        either_nan = np.isnan(a) | np.isnan(b)
        a_is_lower = (a < b) | ((a == b) & np.signbit(a))
        exact = {
            "negative": -a,
            "absolute": np.abs(a),
            "minimum": np.where(either_nan, np.nan, np.where(a_is_lower, a, b)),
            "maximum": np.where(either_nan, np.nan, np.where(a_is_lower, b, a)),
            "fmod": np.fmod(a, b),
        }
    expected = {name: oracle.round_array(values, fmt) for name, values in exact.items()}
    expected |= {name: getattr(np, name)(a, b) for name in ("less", "less_equal", "equal")}
    functions = {name: getattr(np, name) for name in expected}
    check(
        lambda *arrays: {name: call(*arrays[: call.nin]) for name, call in functions.items()},
        [array_of(a, fmt), array_of(b, fmt)],
        expected,
        DEVICES | OTHER_TARGETS if fmt.name in ("bfloat16", "float64") else DEVICES,
    )


@each_format([*map(as_format, ["bf16", "f32", "f64", "e4m3fn", "e8m0fnu"]), nc.Format(11, 40)])
def test_comparisons_round_a_python_number_that_the_format_reaches(fmt, device):
    comparisons = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
    compare = nc.jit(lambda x, number: [each(x, number) for each in comparisons], device=device)
    integers = [0, -1, 257, 2**24 + 1, 2**53 + 1, -(2**60) - 1, 2**63 + 1]
    numbers = integers + random.Random(0).sample(boundaries(fmt, np.float64).tolist(), 60)
    numbers += [math.nan, math.inf, 1e-320, -1e300]
    values = np.concatenate(
        [oracle.round_array(np.array(numbers, object), fmt), sample_values(fmt)]
    )
    array = array_of(values, fmt)
    for number in numbers:
        half = Fraction(number) / 2 if math.isfinite(number) else number
        fits = abs(oracle.round_exact(half, fmt)) <= fmt.max / 2
        seen = oracle.round_exact(number, fmt) if fits else number
        expected = [[each(value, seen) for value in values.tolist()] for each in comparisons]
        assert [np.asarray(x).tolist() for x in compare(array, number)] == expected, number
