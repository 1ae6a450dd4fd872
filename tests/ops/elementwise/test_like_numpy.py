"""The same operations against NumPy and ml_dtypes, and their treatment of Python numbers."""

import math

import ml_dtypes
import numpy as np
import pytest
from bits import all_codes, assert_same_bits
from formats.samples import INTEGERS, check

import narrowcast as nc


def check_like_numpy(function, *arguments):
    with np.errstate(all="ignore"):
        expected = function(*arguments)
    check(function, arguments, expected)
    for name, result in nc.jit(function)(*arguments).items():
        assert result.dtype == expected[name].dtype, name


def applied(*functions):
    return lambda *arguments: {function.__name__: function(*arguments) for function in functions}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value(dtype):
    x = np.asarray(all_codes(dtype))
    functions = np.floor, np.ceil, np.trunc, np.rint, np.fabs, np.isnan, np.isinf, np.isfinite
    check_like_numpy(applied(*functions), x)
    check_like_numpy(lambda x: {"fraction": np.frexp(x)[0], "part": np.modf(x)[0]}, x)
    for end in (np.inf, -np.inf):
        check_like_numpy(applied(np.nextafter), x, np.full_like(x, end))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hardware_formats(dtype):
    draw = np.random.default_rng(0)
    size = np.dtype(dtype).itemsize
    x, y = np.frombuffer(draw.bytes(size * 20_000), dtype).reshape(2, -1)
    x, y = (np.where(z == z, z, np.nan) for z in (x, y))
    check_like_numpy(applied(np.spacing, np.sign, np.signbit, np.nan_to_num, np.fix), x)
    check_like_numpy(applied(np.nextafter, np.fmod, np.remainder, np.copysign, np.fmax), x, y)
    check_like_numpy(applied(np.ldexp), x, draw.integers(-300, 300, x.size, np.int32))
    ordinary = (draw.normal(size=2000) * 1000).astype(dtype)
    check_like_numpy(lambda x: {d: np.round(x, d) for d in (-3, -1, 0, 1, 2, 6)}, ordinary)


@pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(bool)], ids=str)
def test_integers(dtype):
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    numbers = [n for n in range(-8, 9) if lowest <= n <= highest]
    numbers = np.array([*numbers, lowest, lowest + 1, highest - 1, highest], dtype)
    check_like_numpy(
        applied(np.floor_divide, np.remainder, np.fmod, np.fmin), numbers[:, None], numbers
    )
    functions = np.floor, np.ceil, np.trunc, np.rint, np.round, np.fabs, np.signbit, np.nan_to_num
    functions += np.isnan, np.isinf, np.isfinite, np.isposinf, np.isneginf
    check_like_numpy(applied(*functions, *[np.sign] * (dtype.kind != "b")), numbers)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_integers_round_exactly(dtype):
    limits = np.iinfo(dtype)
    numbers = [-125, -115, -15, -5, 0, 5, 15, 25, 26, 104, 2**60 + 5, -(2**62) + 9, 5 * 10**18]
    numbers = [number for number in numbers if limits.min <= number <= limits.max]
    x = nc.asarray(numbers, dtype)
    assert np.round(x, -1).tolist() == [round(number, -1) for number in numbers]
    assert np.round(x, -19).tolist() == np.round(x, -400).tolist() == [0] * len(numbers)
    assert np.round(x, 2).tolist() == numbers


def test_round_does_not_overflow_on_the_way():
    assert np.round(nc.asarray(60000, "f16"), 2).item() == 60000
    x = nc.asarray([1e300, -0.0, 1.5])
    assert_same_bits(np.round(x, 20), x)
    assert_same_bits(np.round(x, 400), x)
    assert_same_bits(np.round(x, -400), [0.0, -0.0, 0.0])


def test_operators_and_methods():
    x = nc.asarray([7.5, -7.5], "bf16")
    assert [part.tolist() for part in divmod(x, 2)] == [[3, -4], [1.5, 0.5]]
    assert [part.tolist() for part in divmod(16, x)] == [[2, -3], [1, -6.5]]
    assert x.round().tolist() == [8, -8]
    assert (x // 2).dtype == (x % 2).dtype == x.dtype


def test_nextafter_in_bfloat16(device):
    one, two = (nc.asarray(number, "bf16", device=device) for number in (1, 2))
    assert np.nextafter(one, two).item() == np.nextafter(one, 2).item() == 1.0078125
    assert nc.jit(np.nextafter)(one, two).item() == 1.0078125
    folded = nc.jit(lambda x: np.nextafter(nc.cast(x, "bf16"), 2))
    assert nc.jit(lambda: folded(1.0), device=device)().item() == 1.0078125


@pytest.mark.parametrize(
    ("fmt", "x", "toward", "expected"),
    [
        ("e4m3fn", 1, math.inf, 1.125),
        ("e4m3fn", 448, math.inf, 448),
        ("e4m3fn", 1, -1e9, 0.9375),
        ("f16", 65504, math.inf, math.inf),
        ("f16", 0.1, 0.1, 0.0999755859375),
        ("e8m0fnu", 1, 0, 0.5),
        ("e5m3fnu", 1, -math.inf, 0.9375),
        ("e5m3fnu", 0, -1, 0),
    ],
)
def test_a_python_number_outside_the_format_still_gives_a_direction(fmt, x, toward, expected):
    assert np.nextafter(nc.asarray(x, fmt), toward).item() == expected


def test_copysign_reads_a_python_number_before_rounding():
    assert np.copysign(nc.asarray(2, "e4m3fnuz"), -0.0).item() == -2
    assert np.copysign(nc.asarray(2, "e4m3fn"), -math.inf).item() == -2


def test_a_negative_nan_reads_as_positive(device):
    nan = nc.from_bits([0xFFC0], "bf16").to_device(device)
    assert np.signbit(nan).tolist() == [False]
    assert np.copysign(1, nan).tolist() == [1]


def test_ldexp_takes_exponents_of_any_integer_type():
    x = nc.asarray(1.5, "f16")
    assert np.ldexp(x, np.uint64(2**64 - 1)).item() == math.inf
    assert np.ldexp(x, np.int8(-24)).item() == 2.0**-23
    assert np.ldexp(x, 3).dtype == x.dtype
    with pytest.raises(nc.Error, match="expected integers"):
        np.ldexp(x, 1.5)


def test_nan_to_num_takes_replacements():
    x = nc.asarray([math.nan, math.inf, -math.inf, 1], "e5m2")
    assert np.nan_to_num(x).tolist() == [0, 57344, -57344, 1]
    assert np.nan_to_num(x, nan=2, posinf=3, neginf=-4.1).tolist() == [2, 3, -4, 1]
    assert np.nan_to_num(x, copy=False) is x
    assert np.isfinite(x).all()


def test_narrow_gives_the_neighbour_in_the_narrow_format():
    narrowed = nc.narrow(lambda x: np.nextafter(x, np.inf) + np.spacing(x), "bf16")
    assert narrowed(np.float32([1])).tolist() == [1.015625]
