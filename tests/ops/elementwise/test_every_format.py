"""Each operation in formats of every kind, against exact fractions."""

import math
import random
from fractions import Fraction

import numpy as np
import oracle
import pytest
from bits import all_codes, assert_same_bits, values_of
from formats.samples import (
    COMMON,
    NAMED,
    OTHER_TARGETS,
    UNUSUAL,
    array_of,
    check,
    each_format,
    sample_values,
)
from ops.elementwise import exact

import narrowcast as nc
from narrowcast.formats import as_format

every_format = each_format([*COMMON, *UNUSUAL], random_count=6, slow_count=80)


def unary(x):
    return {
        **{f.__name__: f(x) for f in (np.floor, np.ceil, np.trunc, np.rint, np.sign, np.fabs)},
        **{f.__name__: f(x) for f in (np.isnan, np.isinf, np.isfinite, np.isposinf, np.isneginf)},
        **dict(zip(("fraction", "exponent"), np.frexp(x), strict=True)),
        **dict(zip(("part", "whole"), np.modf(x), strict=True)),
    }


def unary_with_limits(x):
    return unary(x) | {"signbit": np.signbit(x), "step": np.spacing(x), "tame": np.nan_to_num(x)}


@np.errstate(all="ignore")
def expected_unary(values, fmt):
    """All of these are exact in float64."""
    limits = nc.finfo(fmt)
    expected = unary(values) | {
        "signbit": np.signbit(values) & (values == values),
        "step": np.array([exact.spacing(value, fmt) for value in values.tolist()]),
        "tame": np.nan_to_num(values, True, max(limits.min, 0), limits.max, limits.min),
    }
    return {
        name: oracle.round_array(result, fmt) if result.dtype.kind == "f" else result
        for name, result in expected.items()
    }


@every_format
def test_one_operand(fmt):
    halves = oracle.round_array(np.arange(-20, 21) / 4, fmt)
    last_fractions = oracle.round_array(2.0**fmt.mantissa_bits + np.arange(-4, 4) / 2, fmt)
    values = np.concatenate([sample_values(fmt), halves, last_fractions])
    check(unary_with_limits, [array_of(values, fmt)], expected_unary(values, fmt))


@pytest.mark.slow
@pytest.mark.parametrize("fmt", [fmt for fmt in NAMED if fmt.bits <= 16], ids=str)
def test_one_operand_on_every_code(fmt):
    check(unary_with_limits, [all_codes(fmt)], expected_unary(oracle.values(fmt), fmt))


def binary(x, y):
    functions = np.floor_divide, np.remainder, np.fmod, np.nextafter
    functions += np.copysign, np.fmin, np.fmax, np.heaviside
    return {function.__name__: function(x, y) for function in functions}


def expected_binary(x, y, fmt):
    def extreme(choose):
        def function(*pair):
            numbers = [number for number in pair if number == number]
            return choose(numbers, key=lambda n: (n, math.copysign(1, n)), default=math.nan)

        return function

    functions = {
        "floor_divide": exact.floor_divide,
        "remainder": exact.remainder,
        "fmod": exact.fmod,
        "nextafter": lambda a, b: exact.nextafter(a, b, fmt),
        "copysign": lambda a, b: math.copysign(a, b if b == b else 1),
        "fmin": extreme(min),
        "fmax": extreme(max),
        "heaviside": lambda a, b: b if a == 0 else a if a != a else float(a > 0),
    }
    expected = {name: exact.rounded(function, fmt, x, y) for name, function in functions.items()}
    # A zero quotient has the sign of the division, which a fraction cannot keep.
    if fmt.has_negative_zero:
        quotient, negative = expected["floor_divide"], np.signbit(x) != np.signbit(y)
        expected["floor_divide"] = np.where((quotient == 0) & negative, -0.0, quotient)
    return expected


def hard_quotients(fmt, count):
    """Pairs whose quotient is within a few units of a tie, or of an integer of any size."""
    choose, precision, pairs = random.Random(1), fmt.precision, []
    for _ in range(count):
        shift = choose.randint(1, precision + 2)
        divisor = choose.getrandbits(precision) | 1 << precision - 1 | 1
        # dividend * 2**shift = tie * divisor + rest, with a small rest.
        modulus = 2 ** min(shift, precision + 1)
        tie = -choose.choice([-3, -1, 1, 3]) * pow(divisor, -1, modulus) % modulus
        tie |= choose.getrandbits(precision + 1) & -modulus
        dividend = Fraction(tie * divisor) * Fraction(2) ** choose.randint(
            -precision, precision + 2
        )
        unit = Fraction(2) ** choose.randint(fmt.quantum_exponent, fmt.quantum_exponent + 20)
        pairs.append([dividend * unit * choose.choice([-1, 1]), divisor * unit])
    return oracle.round_array(np.array(pairs, object), fmt).T


def pairs_of(fmt):
    values = sample_values(fmt)
    specials = oracle.round_array([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan], fmt)
    ends = oracle.round_array([fmt.max, -fmt.max, fmt.smallest_positive, -fmt.smallest_normal], fmt)
    grid = np.reshape(np.meshgrid(*[np.concatenate([specials, ends])] * 2), (2, -1))
    drawn = np.random.default_rng(0).choice(values, (2, 300))
    close = np.stack([values[1:], -values[:-1] if fmt.has_negative_zero else values[:-1]])[:, :60]
    return np.concatenate([grid, drawn, close, close[::-1], hard_quotients(fmt, 400)], axis=1)


@every_format
def test_two_operands(fmt):
    x, y = pairs_of(fmt)
    check(binary, [array_of(x, fmt), array_of(y, fmt)], expected_binary(x, y, fmt))


@pytest.mark.parametrize("name", ["bf16", "f64"])
def test_two_operands_on_other_targets(name):
    fmt = as_format(name)
    x, y = pairs_of(fmt)
    check(binary, [array_of(x, fmt), array_of(y, fmt)], expected_binary(x, y, fmt), OTHER_TARGETS)


@pytest.mark.parametrize(
    "fmt",
    [
        pytest.param(fmt, marks=[pytest.mark.slow] * (fmt.bits > 6))
        for fmt in NAMED
        if fmt.bits <= 8
    ],
    ids=str,
)
def test_two_operands_on_every_pair(fmt):
    x, y = np.reshape(np.meshgrid(oracle.values(fmt), oracle.values(fmt)), (2, -1))
    check(binary, [array_of(x, fmt), array_of(y, fmt)], expected_binary(x, y, fmt))


def test_bfloat16_floor_divide_on_every_pair_of_significands():
    """Its quotients are taken in float32, which has just the precision that they need."""
    steps, shifts = np.arange(128, 256), np.arange(22)
    x, y = (np.concatenate([steps, -steps])[:, None] << shifts).reshape(-1, 1), steps
    assert_same_bits(nc.asarray(x, "bf16") // nc.asarray(y, "bf16"), nc.asarray(x // y, "bf16"))


@every_format
def test_ldexp_rounds_once(fmt):
    draw = np.random.default_rng(0)
    x = draw.choice(sample_values(fmt), 600)
    # Most results land among the subnormals or next to overflow.
    near_bottom = draw.integers(fmt.quantum_exponent - 3, fmt.min_exponent + 3, 400)
    targets = np.concatenate([near_bottom, fmt.max_exponent + draw.integers(-2, 4, 200)])
    exponents = targets - np.frexp(x)[1]
    exponents[::50] = draw.choice([-(2**63), -(2**32), -3000, 0, 3000, 2**32, 2**63 - 1], 12)
    expected = {"ldexp": exact.rounded(exact.ldexp, fmt, x, exponents)}
    check(lambda x, n: {"ldexp": np.ldexp(x, n)}, [array_of(x, fmt), exponents], expected)


@pytest.mark.parametrize("name", ["bf16", "e4m3fnuz", "e2m1fn", "f64"])
def test_constants_fold_to_the_same_bits(name):
    fmt = as_format(name)
    x, y = pairs_of(fmt)[:, ::61][:, :16]
    a, b = array_of(x, fmt), array_of(y, fmt)

    def folded():
        first, second = nc.jit(lambda *both: both)(a, b)  # Here they become constants of the graph.
        return unary_with_limits(first) | binary(first, second)

    check(folded, [], expected_unary(x, fmt) | expected_binary(x, y, fmt))


@pytest.mark.parametrize("name", ["bf16", "f16"])
@pytest.mark.parametrize("decimals", [-2, 0, 1, 3])
def test_round_is_the_exact_decimal_rounded_once(name, decimals):
    x = all_codes(name)[::37]

    def to_decimals(value):
        if not math.isfinite(value):
            return value
        return round(Fraction(value), decimals) or math.copysign(0, value)

    assert_same_bits(np.round(x, decimals), exact.rounded(to_decimals, x.dtype, values_of(x)))
