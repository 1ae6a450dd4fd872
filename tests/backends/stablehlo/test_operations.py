"""Each elementwise primitive as StableHLO, in every kind of element type."""

import ml_dtypes
import numpy as np
import pytest
from bits import all_codes, values_of
from stablehlo_runners import check, on_reference, on_xla, without_tiny_values

import narrowcast as nc
from narrowcast.formats.rounding import ROUNDINGS

TYPES = {
    "bf16": "bf16",
    "f16": "f16",
    "f32": "f32",
    "f64": "f64",
    "e3m4": "f8E3M4",
    "float8_e4m3": "f8E4M3",
    "e4m3fn": "f8E4M3FN",
    "e5m2": "f8E5M2",
    "e4m3fnuz": "f8E4M3FNUZ",
    "e4m3b11fnuz": "f8E4M3B11FNUZ",
    "e5m2fnuz": "f8E5M2FNUZ",
    "e8m0fnu": "f8E8M0FNU",
    "e2m3fn": "f6E2M3FN",
    "e3m2fn": "f6E3M2FN",
    "e2m1fn": "f4E2M1FN",
    "tf32": "f32",
    "e5m3fnu": "f32",
    "binary8p3se": "f32",
    "e11m20": "f64",
}
INTEGERS = {"int2": "i2", "uint4": "ui4", "int8": "i8", "uint32": "ui32", "int64": "i64"}
QUICK = ("bf16", "f16", "f32", "e4m3fn", "e8m0fnu", "e2m3fn", "e2m1fn", "tf32")

each_format = pytest.mark.parametrize(
    "fmt", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in TYPES]
)


def on_what_can_run_it(fmt, function, *arguments):
    if fmt in ("e8m0fnu", "e2m3fn", "e3m2fn"):  # The smallest e8m0 is a float32 subnormal.
        check(on_reference, function, *(x[:: len(x) // 100 | 1] for x in arguments))
    else:
        check(on_xla, function, *(without_tiny_values(nc.asarray(x)) for x in arguments))


def samples(fmt, count, seed=0, with_largest=True):
    """Values of every size that a product still holds, with the special ones among them."""
    generator, limits = np.random.default_rng(seed), nc.finfo(fmt)
    reach = min(2**limits.nexp // 2 + 2, 30)
    values = generator.normal(size=count) * 2.0 ** generator.integers(-reach, reach, count)
    largest = limits.max if with_largest else 1
    specials = generator.choice([np.nan, np.inf, -np.inf, 0, -0.0, 1, largest], count)
    return nc.asarray(np.where(generator.random(count) < 0.15, specials, values), fmt)


@pytest.mark.parametrize(("name", "spelling"), [*TYPES.items(), *INTEGERS.items(), ("bool", "i1")])
def test_element_types_and_constants(name, spelling):
    values = nc.asarray(np.array([0, 1, -1, 0.5, 6, np.inf, np.nan] * 3)).astype(name)

    def function(x):
        return x, np.where(x == x, values, x), *(values[i] for i in range(7))

    text = nc.jit(function).lower(values).stablehlo
    assert f"@main(%0: tensor<21x{spelling}>) -> (tensor<21x{spelling}>, " in text
    check(on_reference, function, values)


def test_half_precision_arithmetic_is_written_in_its_own_type():
    x = nc.asarray(np.ones(3), "bf16")
    text = nc.jit(lambda a, b: a * b + a).lower(x, x).stablehlo
    assert "stablehlo.multiply" in text and "stablehlo.add" in text and "f32" not in text


@each_format
def test_arithmetic(fmt):
    def function(a, b, c):
        return (
            *(a + b, a - b, a * b, a / b, np.sqrt(a), nc.fma(a, b, c), np.fmod(a, b), -a, abs(a)),
            *(np.minimum(a, b), np.maximum(a, b), a < b, a <= b, a == b, np.signbit(a)),
        )

    on_what_can_run_it(fmt, function, *(samples(fmt, 3000, seed) for seed in range(3)))


@pytest.mark.parametrize("fmt", ["bf16", "f16", "f32", "f64"])
def test_xla_finds_nothing_to_rewrite(fmt):
    def function(a, b, c):
        return (
            *(a * b + c, c - a * b, a / 3, a / 0.25 - c, a / b / c, a / (b / c), a / np.sqrt(b)),
            *(a + 0.0, 0.0 - a, a * 0, (a + 0.1) + 0.7, (a * 0.1) * 0.7, (a + 256) - 256),
            *(np.sqrt(a * a), np.sqrt(a) * np.sqrt(a), (a + b).astype("f64"), a + b < c),
            *(a.astype(through).astype(fmt) for through in ("bf16", "f16", "f32", "e5m2", "int32")),
        )

    # A quotient by the largest value would be subnormal on the way.
    operands = [samples(fmt, 3000, seed, with_largest=False) for seed in range(3)]
    on_what_can_run_it(fmt, function, *operands)


@each_format
def test_casts(fmt):
    modes = ROUNDINGS if fmt in ("bf16", "e4m3fn") else ["nearest_even"]

    def function(x, singles, doubles, integers):
        rounded = [
            nc.cast(singles, fmt, rounding=mode, saturate=saturate, seed=seed)
            for mode in modes
            for saturate in (False, True)
            for seed in [7 if mode == "stochastic" else None]
        ]
        leaving = [x.astype(each) for each in ("f64", "bool", "int8", "uint64")]
        return *rounded, *leaving, doubles.astype(fmt), integers.astype(fmt)

    x = all_codes(fmt) if nc.finfo(fmt).bits <= 16 else samples(fmt, 3000)
    with np.errstate(all="ignore"):
        values = values_of(x)
        ties = np.append(values[:-1] / 2 + values[1:] / 2, values_of(samples("f64", 300)))
        singles = np.concatenate(
            [np.nextafter(ties.astype("f4"), x) for x in (0, ties.astype("f4"), np.inf)]
        )
        doubles = np.concatenate([ties * (1 + each * 2.0**-40) for each in (-1, 0, 1)])
    integers = np.array([0, 1, -3, 465, 2049, 16842753, 2**60 + 2**52 + 1, 2**62 + 2**38 + 1])
    on_what_can_run_it(fmt, function, x, singles, doubles, integers)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(name):
    limits = ml_dtypes.iinfo(name)
    edges = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, limits.max]
    a, b = np.meshgrid(*[np.array(edges).astype(name)] * 2)

    def function(a, b):
        return (
            *(a + b, a - b, a * b, a // b, a % b, np.fmod(a, b), -a, abs(a), ~a, a & b, a ^ b),
            *(a << b, a >> b, np.minimum(a, b), a < b, a.astype("uint8"), a.astype("int4")),
            *(a.astype("f32"), (a.astype("f32") * 1.5).astype(name), a @ b, a.sum(0), a.max(1)),
            *(np.cumsum(a, 0), np.any(a > b, 0), np.all(a >= b, 1), (a < b) | (a == 1)),
        )

    check(on_xla, function, a, b)


@pytest.mark.parametrize("fmt", ["bf16", "f32", "f64"])
def test_extremes_keep_nan_and_the_sign_of_zero(fmt):
    x = np.zeros((5, 5000))
    x[0, 17], x[1, 1:], x[2, 4000], x[3], x[4, 9] = -0.0, -0.0, np.nan, -np.arange(5000), -np.nan
    check(on_xla, lambda x: (x.max(1), x.min(1)), nc.asarray(x, fmt))


def fma_operands(count, reach):
    """Short significands, so that there are ties, and addends that cancel or lie far away."""
    generator = np.random.default_rng(0)

    def draw():
        digits = generator.integers(1, 2**53, count) >> generator.choice([0, 0, 26, 27, 50], count)
        significands = np.frexp(digits * generator.choice([-1.0, 1.0], count))[0]
        return np.ldexp(significands, generator.integers(-reach, reach, count))

    with np.errstate(all="ignore"):
        a, b = draw(), draw()
        near = np.ldexp(
            np.frexp(draw())[0], np.frexp(a * b)[1] + generator.integers(-130, 70, count)
        )
        return a, b, np.choose(generator.integers(4, size=count), [draw(), -a * b, near, near])


def test_float64_fma():
    check(on_xla, lambda *operands: (nc.fma(*operands),), *fma_operands(200_000, 300))


def test_float64_fma_at_the_ends_of_the_range():
    limits = np.finfo("f8")
    edges = [0.0, -0.0, np.nan, -np.inf, -limits.max, 1.5, 3 * limits.smallest_subnormal]
    a, b, c = fma_operands(600, 2)
    with np.errstate(all="ignore"):
        scales = np.resize([*range(-1085, -1015), *range(1019, 1026)], a.size)
        scaled = np.ldexp(a, scales // 2), np.ldexp(b, scales - scales // 2), np.ldexp(c, scales)
    operands = map(np.append, scaled, np.meshgrid(edges, edges, edges))
    check(on_reference, lambda *operands: (nc.fma(*operands),), *operands)
