import math
import re
import time
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction

import numpy as np
import oracle
import pytest
from bits import assert_same_bits
from formats.samples import COMMON, UNUSUAL, array_of, each_format, sample_values

import narrowcast as nc
from narrowcast.formats import as_format
from narrowcast.formats.text import number_text


@each_format([*COMMON, *UNUSUAL], random_count=20, slow_count=80)
def test_text_reads_back_and_nothing_shorter_does(fmt):
    values = sample_values(fmt)
    texts = [number_text(value, fmt) for value in values.tolist()]
    assert_same_bits(nc.asarray(texts, fmt), values)
    listed = re.findall(r"[^\s\[\]]+", str(array_of(values[:1000], fmt)))
    assert_same_bits(nc.asarray(listed, fmt), values[:1000])
    for value, text in zip(values.tolist(), texts, strict=True):
        digits = len(Decimal(text).normalize().as_tuple().digits)
        clamped_into = abs(value) == fmt.overflow
        if math.isfinite(value) and digits > 1 and not clamped_into:
            for way in (ROUND_FLOOR, ROUND_CEILING):
                shorter = Context(digits - 1, way).create_decimal(value)
                assert oracle.round_exact(Fraction(shorter), fmt) != value, (text, shorter)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_scalars_print_as_numpys(dtype):
    if dtype == np.float16:
        values = np.arange(2**15 + 100, dtype=np.uint16).view(dtype)
    else:
        limits = np.finfo(dtype)
        drawn = np.frombuffer(np.random.default_rng(0).bytes(16_000), dtype)
        powers = np.ldexp(dtype(1), np.arange(limits.minexp - limits.nmant, limits.maxexp))
        values = np.concatenate([drawn, powers, (10.0 ** np.arange(-8, 24)).astype(dtype)])
    fmt = as_format(dtype)
    assert [number_text(float(value), fmt) for value in values] == list(map(str, values))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, bool])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (7,), (60,), (2, 3, 4), (2000,), (40, 3, 50)])
def test_arrays_have_numpys_layout(dtype, shape):
    draw = np.random.default_rng(0)
    values = np.asarray(draw.uniform(1, 90, shape) * draw.choice([-1, 1], shape)).astype(dtype)
    with np.printoptions(floatmode="unique"):
        expected = str(values)
    assert str(nc.asarray(values)) == expected


@pytest.mark.parametrize(
    "values",
    [
        [1.5, math.nan, -math.inf, -0.0],
        [math.nan, math.inf],
        [1, 2, 3],
        [0.0, 0.0],
        [1e-5, -1.25, 0],
        [1e100, 1.5, math.inf],
        [1, 1001],
        [1e8, 2e8],
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "options", [{}, {"suppress": True}, {"precision": 1}, {"sign": "+"}, {"linewidth": 12}], ids=str
)
def test_notation_and_print_options_are_numpys(values, options):
    with np.printoptions(**options):
        assert str(nc.asarray(values, "f64")) == str(np.array(values, np.float64))


def test_repr():
    assert repr(nc.asarray([0.1, 3.14159], "bf16")) == "Array([0.1 , 3.14], dtype=bfloat16)"
    assert repr(nc.asarray(0.3, nc.Format(5, 4))) == "Array(0.3, dtype=Format(5, 4))"
    assert repr(nc.asarray([[1], [2]])) == "Array([[1],\n       [2]], dtype=int64)"
    assert repr(nc.asarray(np.zeros((2, 0)))) == "Array([], shape=(2, 0), dtype=float64)"
    assert (
        repr(nc.asarray(True, device="reference")) == "Array(True, dtype=bool, device='reference')"
    )


def test_the_largest_value_does_not_lean_on_clamping():
    assert str(nc.asarray(7.5, "e2m3fn")) == "7.5"


def test_a_huge_array_prints_at_once():
    huge = nc.from_bits(np.broadcast_to(np.uint16(0x3DCD), (10**6, 10**6)), "bf16")
    start = time.process_time()
    assert repr(huge).endswith(
        "[0.1, 0.1, 0.1, ..., 0.1, 0.1, 0.1]], shape=(1000000, 1000000), dtype=bfloat16)"
    )
    assert time.process_time() - start < 1


def test_format_specs():
    x = nc.asarray(0.1, "bf16")
    assert (f"{x}", f"{x:>6}", f"{x:+}") == ("0.1", "   0.1", "+0.1")
    assert (f"{x:.3f}", f"{x:.11f}", f"{x:.3e}") == ("0.100", "0.10009765625", "1.001e-01")
    assert f"{nc.asarray(70144, 'bf16'):,.0f}" == "70,144"
    assert f"{nc.asarray(255):#x}" == "0xff"
    row = nc.asarray([0.1, -20], "bf16")
    assert (f"{row}", f"{row:.4f}") == (str(row), "[  0.1001 -20.0000]")
    with pytest.raises(nc.Error, match="format spec for bfloat16; got 'd'"):
        format(x, "d")
