import math

import numpy as np
import oracle
import pytest
from bits import assert_same_bits

import narrowcast as nc
from narrowcast.formats import as_format

FORMATS = [*map(as_format, ("bf16", "f16", "e4m3fn", "e8m0fnu", "f64")), nc.Format(11, 40)]
RANGES = [
    (5,),
    (241, 273),
    (9, -9, -4),
    (3, 3),
    (5, 1),
    (0.1, 400, 0.7),
    (1, -1, -0.1),
    (0, 1e-9, 5),
]


def test_element_17_of_a_bfloat16_range(device):
    like = nc.asarray(0, "bf16")
    assert nc.arange(241, 273, dtype="bf16", device=device)[17].item() == 258
    assert np.arange(241, 273, dtype=like.dtype, like=like)[17].item() == 258
    assert nc.jit(lambda: nc.arange(241, 273, dtype="bf16")[17], device=device)().item() == 258
    shifted = nc.jit(lambda x: x + np.arange(241, 273, dtype=x.dtype, like=x), device=device)
    assert shifted(like)[17].item() == 258


@pytest.mark.parametrize("bounds", RANGES, ids=str)
def test_arange_is_numpys_rounded_once(bounds, device):
    expected = np.arange(*bounds)
    assert nc.arange(*bounds).dtype == expected.dtype
    assert_same_bits(nc.arange(*bounds, device=device), expected)
    for fmt in FORMATS:
        result = nc.arange(*bounds, dtype=fmt, device=device)
        assert (result.dtype, result.device) == (fmt, device)
        assert_same_bits(result, oracle.round_array(expected, fmt))


def test_integers_do_not_pass_through_float64():
    tie = 2**60 + 2**52
    assert nc.arange(tie, tie + 2, dtype="bf16").tolist() == [2**60, 2**60 + 2**53]
    assert nc.arange(2**64 - 1, 2**63, -(2**62), "uint64").tolist() == [2**64 - 1, 3 * 2**62 - 1]
    assert nc.arange(-(2**63), 2**63, 2**63).tolist() == [-(2**63), 0]


def test_arange_takes_keywords_and_arrays():
    assert nc.arange(stop=3).tolist() == np.arange(3, like=nc.asarray(0)).tolist() == [0, 1, 2]
    halves = nc.arange(nc.asarray(1.5, "bf16"), step=0.5)
    assert (halves.tolist(), halves.dtype) == ([0, 0.5, 1], as_format("bf16"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nc.arange(0, 5, 0), "step that is not 0"),
        (lambda: nc.arange(math.inf), "finite bounds"),
        (lambda: nc.arange(0, 1e300, 1e-300), "fewer than"),
        (lambda: nc.arange(2**200), "fewer than"),
        (lambda: nc.arange(300, dtype="int8"), "int8 holds; got 299"),
        (lambda: nc.arange(2**70, 2**70 + 2, dtype="f32"), "64 bits"),
        (lambda: nc.arange([1, 2]), "single numbers"),
        (lambda: nc.arange(1j), "complex"),
        (lambda: nc.jit(nc.arange)(3), "static_argnames"),
        (lambda: nc.linspace(0, 1, -1), "0 or more"),
        (lambda: nc.linspace(0, 1, 2.5), "an integer"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(nc.Error, match=message):
        call()


@pytest.mark.parametrize("num", [0, 1, 2, 301])
@pytest.mark.parametrize("endpoint", [True, False])
def test_linspace_is_numpys_rounded_once(num, endpoint, device):
    for start, stop in [(0.1, 417.3), (3, -3), (0.0, 1e-322)]:
        expected, step = np.linspace(start, stop, num, endpoint, retstep=True)
        result = nc.linspace(start, stop, num, endpoint, retstep=True, device=device)
        assert_same_bits(result[0], expected)
        assert_same_bits(result[1], step)
        narrow = nc.linspace(start, stop, num, endpoint, dtype="bf16", device=device)
        assert_same_bits(narrow, oracle.round_array(expected, narrow.dtype))


def test_linspace_of_arrays(device):
    start = nc.asarray([0, -7.5], "bf16", device=device)
    expected = np.linspace([0, -7.5], 300.3, 40, axis=-1)

    def spread(start):
        return np.linspace(start, 300.3, 40, axis=-1)

    for result in (spread(start), nc.jit(spread)(start)):
        assert result.dtype == start.dtype
        assert_same_bits(result, oracle.round_array(expected, start.dtype))
    assert_same_bits(nc.linspace(-3, 4, 9, dtype="int32"), np.linspace(-3, 4, 9, dtype="int32"))
