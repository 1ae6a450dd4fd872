"""The format in which operands of different types meet."""

import itertools

import ml_dtypes
import numpy as np
import oracle
import pytest
from bits import assert_same_bits
from formats.samples import INTEGERS, NAMED, UNUSUAL, array_of, check, sample_values

import narrowcast as nc
from narrowcast import Format
from narrowcast.formats import as_format, promote


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ("bf16", "f16", "f32"),
        ("bf16", "tf32", "tf32"),
        ("f16", "tf32", "tf32"),
        ("e4m3fn", "f16", "f16"),
        ("e4m3fn", "e5m2", "f32"),
        ("e2m1fn", "e4m3fn", "e4m3fn"),
        ("e2m1fn", "e4m3fnuz", "f32"),  # Only the first has -0,
        ("float8_e4m3", "e4m3fn", "f32"),  # and here, Inf.
        ("e8m0fnu", "bf16", "bf16"),
        ("e8m0fnu", "f16", "f32"),
        ("bf16", Format(8, 7, subnormals=False), "bf16"),
        ("f32", Format(9, 2), "f64"),
        ("f32", Format(11, 40), Format(11, 40)),
    ],
    ids=str,
)
def test_two_formats_meet_in_one_that_holds_both(first, second, common):
    first, second, common = map(as_format, (first, second, common))
    a, b = (np.random.default_rng(0).choice(sample_values(fmt), 300) for fmt in (first, second))
    arrays = [array_of(a, first), array_of(b, second)]
    assert (arrays[0] + arrays[1]).dtype == common
    expected = {op: oracle.operate(op, common, a, b) for op in ("add", "multiply")}
    check(lambda a, b: {"add": a + b, "multiply": b * a}, arrays, expected)


def test_the_order_of_the_operands_does_not_matter():
    for a, b in itertools.combinations(NAMED + UNUSUAL, 2):
        assert promote(a, b) == promote(b, a)


@pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(bool)], ids=str)
def test_an_integer_array_keeps_its_partners_format(dtype):
    total = nc.asarray([0.25], "e4m3fn") + np.array([17], dtype)
    assert total.dtype == ml_dtypes.float8_e4m3fn
    assert_same_bits(total, [1.25 if dtype.kind == "b" else 18.0])  # 17 alone would round to 16.


@pytest.mark.parametrize(
    ("number", "rounded"),
    [(257, 256), (1 + 2**-8, 1), (np.float64(1 + 2**-8), 1), (2**60 + 2**52 + 1, 2**60 + 2**53)],
)
def test_a_python_number_is_rounded_to_its_partner(number, rounded, device):
    x = nc.asarray([1, 3], "bf16", device=device)
    traced, written = nc.jit(np.multiply)(x, number), nc.jit(lambda x: x * number)(x)
    for product in (x * number, traced, written):
        assert product.dtype == ml_dtypes.bfloat16
        assert_same_bits(product, oracle.round_array([rounded, 3 * rounded], x.dtype))


def test_other_numpy_scalars_keep_their_type():
    x = nc.asarray([1], "bf16")
    assert (x + np.float32(1)).dtype == np.float32
    assert (x + np.array(1.0)).dtype == np.float64


@pytest.mark.parametrize(
    ("name", "fits", "overflows"), [("f16", 65519, 65520), ("e4m3fn", 464, 465), ("e2m1fn", 6.9, 7)]
)
def test_a_python_number_that_overflows_warns(name, fits, overflows, recwarn):
    x = nc.asarray([1], name)
    assert_same_bits(x * fits, [nc.finfo(name).max])
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="overflows"):
        x * overflows
