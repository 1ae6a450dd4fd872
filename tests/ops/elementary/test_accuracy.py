"""Error bounds in wide formats and for two arguments, special values included, against MPFR."""

import itertools
import math

import numpy as np
import pytest
from bits import assert_same_bits, values_of
from elementary_oracle import BINARY, UNARY, by_mpfr, subject, ulp_errors

import narrowcast as nc
from narrowcast import Format
from narrowcast.formats.names import as_format

WIDE = [*map(as_format, ["f32", "f64", "tf32"]), Format(8, 15), Format(11, 40)]
NARROW = [*map(as_format, ["bf16", "f16", "e4m3fn", "e5m2fnuz", "float8_e8m0fnu"])]


def promised(fmt):
    return 2 if fmt.mantissa_bits < 24 else 4


def special_values(fmt):
    limits = nc.finfo(fmt)
    sizes = [0, 0.5, 1, 2, 3, math.inf, limits.max, limits.smallest_normal]
    sizes += [limits.smallest_subnormal, 1 + limits.eps, 1 - limits.eps / 2]
    return np.array([math.nan, *(sign * float(size) for size in sizes for sign in (1, -1))])


def sample(fmt, count, generator):
    """Every size of number, and more of those where functions change method or leave the range."""
    top, bottom = math.log(fmt.max), math.log(fmt.smallest_positive)
    parts = [
        np.exp(generator.uniform(bottom, top, count)),
        np.exp2(generator.uniform(-30, 8, count)),
        generator.uniform(0, 1, count),
        generator.uniform(0, 7, count),
        1 + generator.normal(size=count) * np.exp2(generator.uniform(-fmt.precision, 0, count)),
        generator.uniform(0, 2 - bottom, count) / generator.choice([1, math.log(2)], count),
        generator.choice([top, bottom], count) + generator.normal(size=count),
        generator.integers(1, 10**4, count) * (np.pi / 2),
    ]
    return np.concatenate(parts) * generator.choice([1, -1], count * len(parts))


def unary_operands(fmt, count):
    return [np.concatenate([special_values(fmt), sample(fmt, count, np.random.default_rng(1))])]


@np.errstate(all="ignore")
def binary_operands(name, fmt, count):
    generator = np.random.default_rng(2)
    x = sample(fmt, count, generator)
    pairs = [np.transpose(list(itertools.product(special_values(fmt), repeat=2)))]
    pairs += [(x, generator.permutation(x)), (x, x * generator.uniform(-3, 3, x.size))]
    if name == "power":  # Results all over the range, and whole exponents.
        logarithms = generator.uniform(-1.05, 1.05, x.size) * math.log(fmt.max)
        pairs += [(np.abs(x), logarithms / np.log(np.abs(x))), (x, np.rint(logarithms / 8))]
    elif name.startswith("logaddexp"):  # Probabilities whose sum is near 1.
        unit = math.log(2) if name == "logaddexp2" else 1
        share = np.exp2(generator.uniform(-20, -1, x.size))
        gap = np.exp2(generator.uniform(-45, 0, x.size)) * generator.choice([1, -1], x.size)
        pairs += [(np.log(share * (1 + gap)) / unit, np.log1p(-share) / unit)]
    return np.concatenate(pairs, axis=1)


def worst_error(name, fmt, operands):
    arrays = [nc.asarray(operand, fmt) for operand in operands]
    result = subject(name)(*arrays)
    assert result.dtype == fmt
    values = list(map(values_of, arrays))
    errors = ulp_errors(name, fmt, values_of(result), *values)
    return errors.max(), [operand[errors.argmax()].hex() for operand in values]


@pytest.mark.parametrize("fmt", WIDE, ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_one_argument(name, fmt):
    error, where = worst_error(name, fmt, unary_operands(fmt, 150))
    assert error <= promised(fmt), where


@pytest.mark.parametrize("fmt", WIDE + NARROW, ids=str)
@pytest.mark.parametrize("name", BINARY)
def test_two_arguments(name, fmt):
    error, where = worst_error(name, fmt, binary_operands(name, fmt, 60))
    assert error <= promised(fmt), where


@pytest.mark.slow
@pytest.mark.parametrize("name", [*UNARY, *BINARY])
def test_large_samples(name):
    """With `-s`, prints the largest errors."""
    for fmt in WIDE[:2]:
        unary = name in UNARY
        operands = unary_operands(fmt, 12_500) if unary else binary_operands(name, fmt, 4000)
        error, where = worst_error(name, fmt, operands)
        print(f"\n{name} in {fmt}: {error:.2f} ulp", end=" ")
        assert error <= promised(fmt), where


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["exp", "exp2", "log", "log2", "log10", "log1p", "tanh", "erf", "sigmoid", "rsqrt"]
)
def test_every_input_of_the_float32_paths(name):
    """Against our own float64, which the other tests hold to 2**-27 of a float32 ulp."""

    @nc.jit
    def errors(x):
        result, truth = subject(name)(x), subject(name)(x.astype("f64"))
        rounded = truth.astype("f32")
        binade = nc.cast(
            np.maximum(abs(truth), 2.0**-126),
            Format(11, 0, specials="fn", bias=1024),
            rounding="down",
        )
        error = abs(result.astype("f64") - truth) / binade.astype("f64") * 2.0**23
        same = result.to_bits() == rounded.to_bits()
        return np.max(np.where(same, 0, error))

    block = np.arange(2**24, dtype=np.uint32)
    worst = np.max(
        [values_of(errors((block + (top << 24)).view(np.float32))) for top in range(256)]
    )
    print(f"\n{name} in float32, all inputs: {worst:.2f} ulp", end=" ")
    assert worst <= 2


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@pytest.mark.parametrize(
    ("fmt", "closest"), [("f64", 6381956970095103 * 2.0**797), ("f32", 16367173 * 2.0**72)]
)
def test_huge_angles(name, fmt, closest):
    """Every exponent, and the value of the format that is closest to a multiple of pi / 2."""
    fmt = as_format(fmt)
    exponents = np.arange(-2, fmt.max_exponent + 1)
    spread = np.ldexp(np.random.default_rng(3).uniform(1, 1.99, exponents.size), exponents)
    error, where = worst_error(name, fmt, [np.append(spread, [closest, 2 * closest, np.pi])])
    assert error <= promised(fmt), where


@pytest.mark.parametrize("fmt", ["f32", "f64"])
def test_exact_results(fmt):
    def check(name, x, expected):
        assert_same_bits(subject(name)(nc.asarray(x, fmt)), expected, name)

    whole = np.arange(-149.0, 128)
    check("exp2", whole, np.exp2(whole))
    check("log2", np.exp2(whole), whole)
    check("log10", [10**n for n in range(11)], np.arange(11.0))
    check("cbrt", whole**3, whole)
    check("rsqrt", 4.0 ** np.arange(-9, 9), 0.5 ** np.arange(-9, 9))


def test_logaddexp_of_complementary_probabilities_in_float32():
    share = np.random.default_rng(4).uniform(0, 1, 3000)
    error, where = worst_error("logaddexp", as_format("f32"), [np.log(share), np.log1p(-share)])
    assert error <= 2, where


def test_logaddexp_of_complementary_probabilities_in_float64():
    """More than 50 bits cancel here, and the bound is on the absolute error."""
    share = np.random.default_rng(4).uniform(0, 1, 1000)
    x, y = np.log(share), np.log1p(-share)
    results = values_of(np.logaddexp(nc.asarray(x), nc.asarray(y)))
    truth = [
        float(by_mpfr("logaddexp")(*pair)) for pair in zip(x.tolist(), y.tolist(), strict=True)
    ]
    assert np.max(np.abs((results - truth) / np.maximum(x, y))) <= 2.0**-98
