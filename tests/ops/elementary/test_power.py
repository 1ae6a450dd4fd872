"""The kinds of exponent: static, traced, whole, fractional and integer."""

import numpy as np
import pytest
from bits import all_codes, assert_same_bits, values_of
from elementary_oracle import correctly_rounded, ulp_errors

import narrowcast as nc
from narrowcast import Format
from narrowcast.formats.names import as_format

traced_power = nc.jit(lambda x, y: x**y)


def samples(fmt, count=300):
    generator = np.random.default_rng(0)
    specials = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, nc.finfo(fmt).max, 1e-40, -1e-200]
    return nc.asarray(np.append(generator.normal(size=count) * 3, specials), fmt)


@pytest.mark.parametrize("two", [2, 2.0, np.float64(2)])
def test_a_square_is_one_multiplication(two):
    traced, _ = nc.jit(lambda x: x**two).trace(nc.asarray([3], "bf16"))
    (call,) = (node for node in traced.graph.nodes if node.op == "call")
    assert call.source.op == "power"
    assert [node.op for node in call["composite"].body.nodes] == ["input", "multiply"]


@pytest.mark.parametrize("fmt", ["bf16", "f16", "e4m3fn", "float8_e8m0fnu"])
def test_static_and_traced_exponents_give_the_same_bits(fmt):
    x, exponents = all_codes(fmt), [-3, -2, -1, 0, 1, 2, 3, 4, 7, 0.5]
    results = nc.jit(lambda x: [x**exponent for exponent in exponents])(x)
    for exponent, static in zip(exponents, results, strict=True):
        assert_same_bits(static, traced_power(x, exponent), exponent)


@pytest.mark.parametrize("fmt", [*map(as_format, ["f32", "f64"]), Format(11, 50)], ids=str)
def test_whole_exponents_in_wide_formats(fmt):
    x, exponents = samples(fmt), [-64, -3, -2, -1, 0, 3, 4, 5, 13, 64, 65]
    results = nc.jit(lambda x: [x**exponent for exponent in exponents])(x)
    for exponent, result in zip(exponents, results, strict=True):
        errors = ulp_errors(
            "power", fmt, values_of(result), values_of(x), np.full(x.size, exponent)
        )
        assert errors.max() <= (2 if fmt.mantissa_bits < 24 else 4), exponent
        assert_same_bits(traced_power(x, exponent), result, exponent)
    assert_same_bits(traced_power(x, 2), x * x)


@pytest.mark.parametrize(("base", "exponent"), [("0x1.eb5f46p0", -47), ("0x1.0b602ep0", -64)])
def test_a_float32_power_near_a_tie_does_not_depend_on_tracing(base, exponent):
    x = nc.asarray([float.fromhex(base)], "f32")
    assert_same_bits(traced_power(x, exponent), x**exponent)


@pytest.mark.parametrize(
    "fmt", [Format(8, 3), Format(8, 5), Format(8, 7, bias=142), Format(8, 3, bias=146)], ids=str
)
def test_powers_among_the_subnormals_of_float32_round_once(fmt):
    x, exponents = all_codes(fmt), [3, 4, 5, 6]
    results = nc.jit(lambda x: [x**exponent for exponent in exponents])(x)
    for exponent, static in zip(exponents, results, strict=True):
        assert_same_bits(static, traced_power(x, exponent), exponent)


@pytest.mark.parametrize("exponent", [257, 257.0, np.int16(257), np.array([257], np.uint64)])
def test_a_whole_exponent_is_not_rounded(exponent, device):
    """bf16 would round 257 to 256, which is even."""
    x = nc.asarray([-1.0078125], "bf16")
    expected = correctly_rounded("power", x.dtype, values_of(x), np.array([257]))
    assert expected[0] < -7
    assert_same_bits(nc.jit(lambda x, y: x**y, device=device)(x, exponent), expected)
    assert_same_bits(nc.jit(lambda x: x**exponent, device=device)(x), expected)


def test_exponents_that_float64_does_not_hold():
    x = np.array([-1, -1, 1 + 2.0**-52, 2.0**-53 - 1])
    y = np.array([2**63 - 1, -(2**63), 2**60 + 127, -(2**61) - 255])
    assert ulp_errors("power", as_format("f64"), values_of(traced_power(x, y)), x, y).max() <= 1


def test_a_fractional_number_is_rounded_to_the_format():
    x = abs(samples("bf16")) * 1000
    assert_same_bits(x**0.3, x ** nc.asarray(0.3, "bf16"))
    assert_same_bits(traced_power(x, 0.3), x**0.3)
    assert_same_bits(0.3 ** samples("bf16"), nc.asarray(0.3, "bf16") ** samples("bf16"))


def test_a_result_that_float64_holds_is_exact():
    base, exponent = (grid.ravel() for grid in np.mgrid[2:200, 0:54])
    exact = np.array([int(b) ** int(e) for b, e in zip(base, exponent, strict=True)], object)
    fits = exact < 2**53
    results = traced_power(base[fits].astype(float), exponent[fits].astype(float))
    assert_same_bits(results, exact[fits].astype(float))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_wrap_as_in_numpy(dtype, device):
    generator, limits = np.random.default_rng(1), np.iinfo(dtype)
    x = np.append(generator.integers(limits.min, limits.max, 50, dtype), dtype([0, 0, 1, 2, 3]))
    y = np.append(generator.integers(0, limits.max, 50, dtype), dtype([0, 1, limits.max, 5, 4]))
    results = nc.jit(lambda x, y: (x**y, x**5, x**0, 3**y, x**100), device=device)(x, y)
    for result, expected in zip(results, (x**y, x**5, x**0, 3**y, x**100), strict=True):
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


@pytest.mark.parametrize("function", [np.power, np.float_power])
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16])
@pytest.mark.parametrize("exponent", [2, 3, 2.0, True, np.int32(2), np.True_])
def test_result_types(function, dtype, exponent):
    x = np.array([0, 1, 3], dtype)
    expected = function(x, exponent)
    if dtype == np.float16 and function is np.power:
        expected = expected.astype(dtype)  # An integer takes its float partner's format.
    np.testing.assert_array_equal(
        np.asarray(function(nc.asarray(x), exponent)), expected, strict=True
    )


@pytest.mark.parametrize("exponent", [-1, -100, np.int8(-1), np.array([1, -2])])
def test_a_known_negative_exponent_of_an_integer_is_refused(exponent):
    with pytest.raises(nc.Error, match="exponent of 0 or more") as caught:
        nc.asarray([2, 3]) ** exponent
    assert isinstance(caught.value, ValueError)


def test_a_traced_negative_exponent_of_an_integer_is_refused():
    for power in (traced_power, lambda x, y: nc.asarray(x) ** nc.asarray(y)):
        with pytest.raises(ValueError, match="exponent of 0 or more"):
            power(np.array([1, 2]), np.array([3, -1]))


def test_narrow_retraces_a_power():
    x = values_of(samples("f32")).astype(np.float32)
    narrowed = nc.narrow(lambda x: x**3 + abs(x) ** 1.5, "bf16")(x)
    rounded = nc.asarray(x, "bf16")
    assert_same_bits(narrowed, rounded**3 + abs(rounded) ** 1.5)
