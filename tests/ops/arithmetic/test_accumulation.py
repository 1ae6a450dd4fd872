"""Sums and products in every kind of format, against the documented order in exact fractions."""

import functools

import numpy as np
import oracle
import pytest
from formats.samples import COMMON, UNUSUAL, array_of, check, each_format

import narrowcast as nc
from narrowcast.formats import FLOAT32, FLOAT64, as_format


def matrix(fmt, shape, seed):
    """Values around 1, or as near to 1 as the format has room for."""
    limits = nc.finfo(fmt)
    scale = min(max(1.0, limits.smallest_normal), limits.max / 4)
    values = np.random.default_rng(seed).uniform(-1 if fmt.signed else 0, 1, shape) * scale
    return oracle.round_array(values, fmt)


def working_format(*formats):
    ends = [value for fmt in formats for value in (oracle.largest(fmt), finest_value(fmt))]
    fits = (oracle.round_array(ends, FLOAT32) == ends).all()
    return FLOAT32 if fits and all(fmt.mantissa_bits <= 23 for fmt in formats) else FLOAT64


def finest_value(fmt):
    return 2.0 ** (fmt.zero - fmt.bias - fmt.mantissa_bits)


def product(a, b, accumulator):
    """Fused multiply-adds in ascending order: a whole product, if it fits in one block."""
    total = np.zeros((len(a), b.shape[1]))
    for column, row in zip(a.T, b, strict=True):
        total = oracle.operate("fma", accumulator, column[:, None], row, total)
    return total


def row_sums(x, accumulator):
    """Left to right if the accumulator is narrow; else pairwise, for rows of 2, 4, ... 32."""
    add = functools.partial(oracle.operate, "add", accumulator)
    if accumulator not in (FLOAT32, FLOAT64):
        return functools.reduce(add, x.T, np.zeros(len(x)))
    x = add(x, 0.0)
    while x.shape[1] > 1:
        x = add(*np.split(x, 2, axis=1))
    return x[:, 0]


@each_format(COMMON + UNUSUAL, slow_count=40)
def test_sums_and_products_work_wide_and_round_once(fmt):
    a, b, work = matrix(fmt, (3, 16), 0), matrix(fmt, (16, 5), 1), working_format(fmt)
    peaks = [max(row, key=lambda value: (value, not np.signbit(value))) for row in a]
    wide = {"matmul": product(a, b, work), "sum": row_sums(a, work), "max": peaks}
    wide |= {"mean": oracle.operate("divide", work, wide["sum"], 16.0)}

    def accumulations(a, b):
        results = {name: getattr(np, name)(a, axis=1) for name in ("sum", "max", "mean")}
        results["matmul"] = a @ b
        assert all(result.dtype == fmt for result in results.values())
        return results

    expected = {name: oracle.round_array(values, fmt) for name, values in wide.items()}
    check(accumulations, [array_of(a, fmt), array_of(b, fmt)], expected)


@pytest.mark.parametrize(
    ("operand", "accumulator", "result"),
    [
        ("bf16", "bf16", "bf16"),
        ("bf16", "f32", "f32"),
        ("bf16", "f64", "f16"),
        ("f16", "f16", "f32"),
        ("f32", "bf16", "f32"),
        ("f64", "f32", "f64"),
        ("f64", "e11m51", "f64"),
        ("e4m3fn", "e5m4", "bf16"),
        ("e4m3fnuz", "e4m3fnuz", "e4m3fnuz"),
        ("e2m1fn", "e3m2fn", "f32"),
        ("e8m0fnu", "e8m0fnu", "e8m0fnu"),
        ("e11m40", "tf32", "e8m15"),
        ("binary8p3ue", "binary8p4uf", "f16"),
    ],
)
def test_the_accumulator_and_the_result_have_the_formats_asked_for(operand, accumulator, result):
    operand, accumulator, result = map(as_format, (operand, accumulator, result))
    a, b = matrix(operand, (3, 32), 0), matrix(operand, (32, 5), 1)
    options = {"accumulate": accumulator, "dtype": result}

    def accumulations(a, b):
        results = {"matmul": nc.matmul(a, b, **options), "sum": nc.sum(a, axis=1, **options)}
        results["vector"] = nc.matmul(a[0], b, **options)
        assert all(x.dtype == result for x in results.values())
        return results

    totals = {"matmul": product(a, b, accumulator), "sum": row_sums(a, accumulator)}
    totals["vector"] = totals["matmul"][0]
    expected = {name: oracle.round_array(values, result) for name, values in totals.items()}
    check(accumulations, [array_of(a, operand), array_of(b, operand)], expected)


@pytest.mark.parametrize("accumulator", [None, "bf16", "e8m0fnu"])
@pytest.mark.parametrize("name", ["bf16", "e8m0fnu"])
def test_an_empty_sum_is_zero_rounded_to_each_format(name, accumulator):
    zeros = oracle.round_array(np.zeros((3, 3)), as_format(accumulator or "f32"))
    expected = oracle.round_array(zeros, as_format(name))
    check(
        lambda x: {
            "sum": nc.sum(x, axis=1, accumulate=accumulator),
            "matmul": nc.matmul(x, x.T, accumulate=accumulator),
        },
        [nc.asarray(np.ones((3, 0)), name)],
        {"sum": expected[0], "matmul": expected},
    )


def test_a_narrow_accumulator_has_no_blocks():
    """From 256 on, adding 1 in bf16 changes nothing. Any split into blocks would get further."""
    ones = nc.asarray(np.ones((2, 4400)), "bf16")
    check(
        lambda x: {
            "sum": nc.sum(x, axis=1, accumulate="bf16"),
            "matmul": nc.matmul(x, x.T, accumulate="bf16"),
        },
        [ones],
        {"sum": np.full(2, 256.0), "matmul": np.full((2, 2), 256.0)},
    )
