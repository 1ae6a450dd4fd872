"""A float beside an integer array, and beside a Python number in a comparison or a division."""

import operator
from fractions import Fraction

import numpy as np
import oracle
import pytest
from bits import assert_same_bits, values_of
from formats.samples import array_of, sample_values

import narrowcast as nc
from narrowcast.formats import as_format

COMPARISONS = [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
HALVES = np.full(70_000, 0.5, np.float16)


def pairs_of(fmt, dtype):
    """Finite floats and integers, with those that cancel and those whose sum is next to a tie."""
    generator, limits = np.random.default_rng(0), np.iinfo(dtype)
    powers = [2**k + 2 ** max(k - fmt.precision, 0) * tie for k in range(64) for tie in (0, 1)]
    near = [sign * (n + step) for n in powers for step in (-1, 0, 1) for sign in (1, -1)]
    integers = np.array([n for n in near if n and limits.min <= n <= limits.max], dtype)
    floats = sample_values(fmt)
    floats = floats[np.isfinite(floats) & (floats != 0)]
    alike = oracle.round_array(integers, fmt, saturate=True)
    return np.concatenate([generator.choice(floats, len(integers)), alike]), np.tile(integers, 2)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("name", ["bf16", "f16", "e4m3fn", "f32"])
def test_arithmetic_and_comparisons_against_fractions(name, dtype):
    def everything(x, n):
        return [f(*pair) for f in ARITHMETIC + COMPARISONS for pair in [(x, n), (n, x)]]

    fmt = as_format(name)
    x, n = pairs_of(fmt, dtype)
    exact = everything(np.array(list(map(Fraction, x))), n.astype(object))
    results = nc.jit(everything)(array_of(x, fmt), n)
    for at, (actual, expected) in enumerate(zip(results, exact, strict=True)):
        if at < 2 * len(ARITHMETIC):
            assert actual.dtype == fmt
            expected = oracle.round_array(expected, fmt)
        assert_same_bits(actual, expected, at)


@pytest.mark.parametrize(
    "expression",
    [
        *("x // n", "n // x", "n % x", "np.fmod(n, x)", "np.minimum(x, n)", "np.clip(x, -n, n)"),
        *("np.hypot(x, n // 4)", "np.arctan2(x, n)", "np.logaddexp(x, -n)", "n ** (x / 64)"),
        *("(x / 64) @ n", "np.dot(n, x / 64)", "np.einsum('i,i', x / 64, n)"),
        *("np.convolve(x / 64, n)", "np.average(x, weights=n)", "np.isclose(x * 0 + 2048, n)"),
        *("np.searchsorted(x * 0 + 2048, n, 'left')", "np.add.at(x, [0, 0], n[:2] * [1, -1]) or x"),
        *("np.divide(x, n, out=x)", "np.outer(x / 64, n)"),
    ],
)
def test_other_functions_are_numpys_in_float64_rounded_once(expression, device):
    function = eval(f"lambda x, n: {expression}")
    x, n = np.float16([3, 5, 7]), np.array([70_001, 70_000, 2049])
    expected = function(x.astype(float), n)
    expected = expected.astype(np.float16) if expected.dtype.kind == "f" else expected
    eager = function(nc.asarray(x.copy(), device=device), nc.asarray(n))
    for actual in (eager, nc.jit(function, device=device)(x, n)):
        assert actual.dtype == expected.dtype
        assert_same_bits(actual, expected)
    assert_same_bits(nc.narrow(function, "f16")(x.astype(np.float32), n), expected)


def test_a_count_does_not_become_inf(device):
    for mean in (lambda v: v.sum() / (v > 0).sum(), lambda v: v.sum() / v.size):
        for result in (mean(nc.asarray(HALVES, device=device)), nc.jit(mean)(HALVES)):
            assert (result.dtype, result.item()) == (np.float16, 0.5)
        assert nc.grad(mean)(HALVES)[0].item() == np.float16(1 / 70_000)
    assert nc.verify(lambda v: v.sum() / (v > 0).sum(), HALVES.astype("f4"), "f16").passed


@pytest.mark.parametrize("name", ["f16", "e5m2", "e5m14"])
def test_a_python_integer_that_would_overflow_enters_exactly(name):
    def arithmetic(x, n):
        return x[0] * n, x[1] + n, n / x[2], x[2] - n

    x = nc.asarray([0.5, -32768, 32768], name)
    with pytest.warns(RuntimeWarning, match="81920 overflows"):
        results = arithmetic(x, 81920), nc.jit(arithmetic)(x, 81920)
    assert [[y.item() for y in each] for each in results] == [[40960, 49152, 2.5, -49152]] * 2


def test_a_python_integer_that_fits_divides_as_in_numpy():
    x = np.arange(1, 2000, dtype=np.float16)
    assert_same_bits(nc.jit(operator.truediv)(x, 2049), x / 2049)
    coarse = nc.asarray([3], nc.Format(6, 3))
    assert [(coarse / n).item() for n in (17, 2**33)] == [3 / 16, 3 / 2**33]


def test_a_derivative_reads_the_exact_integer():
    slope = nc.grad(lambda x: np.arctan2(x, np.array(70_000)))(np.float16(1))
    assert slope.item() == np.float16(1 / 70_000)


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_literal_in_a_comparison_is_rounded_as_in_numpy(dtype, compare, device):
    literals = [0.1, 0.7, -1e4, 2049, 2**24 + 1, 2**53 + 1, 1e-10, 65510.0, True, np.inf, np.nan]
    literals = [n for n in literals if not np.finfo(dtype).max.item() * 1.001 < n < np.inf]
    x = np.array([*literals, 0], dtype)
    traced, ours = nc.jit(compare, device=device), nc.asarray(x, device=device)
    for literal in literals:
        assert_same_bits(traced(x, literal), compare(x, literal), literal)
        assert_same_bits(compare(literal, ours), compare(literal, x), literal)


def test_a_value_equals_the_literal_that_made_it():
    def tests(x):
        return np.maximum(x, 0.7) >= 0.7, np.where(x < 1, -1e4, x) == -1e4, x == 0.1

    for run in (nc.jit(tests), nc.narrow(tests, "bf16"), nc.narrow(tests, "f16")):
        assert [flags.item() for flags in run(np.float32([0.1]))] == [True] * 3


@pytest.mark.parametrize("name", ["f16", "e4m3fn", "e2m1fn", "e5m2fnuz", "e8m0fnu"])
def test_a_literal_outside_the_format_is_compared_exactly(name):
    x = array_of(sample_values(as_format(name)), as_format(name))
    outside = [1e300, -1e300, np.inf, -np.inf, np.nan] + [0, -1] * (name == "e8m0fnu")
    for compare in COMPARISONS:
        for literal in outside:
            assert_same_bits(compare(x, literal), compare(values_of(x), literal), literal)
