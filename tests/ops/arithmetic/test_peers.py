"""Arithmetic on every pair of codes, and against ml_dtypes and the hardware."""

import numpy as np
import oracle
import pytest
from bits import all_codes, values_of
from formats.samples import DEVICES, NAMED, NARROW_DTYPES, OTHER_TARGETS, check

import narrowcast as nc
from narrowcast.formats import as_format

BINARY = ["add", "subtract", "multiply", "divide"]


def four_operations(a, b):
    return {op: getattr(np, op)(a, b) for op in BINARY}


def chain(a, b, c):
    return {"chain": ((a * b + c) * (a - b) + a) * b}


def random_codes(fmt, shape):
    return np.random.default_rng(0).integers(0, 2**fmt.bits, shape, fmt.storage).view(fmt.dtype)


@pytest.mark.parametrize("fmt", [fmt for fmt in NAMED if fmt.bits <= 8], ids=str)
@np.errstate(all="ignore")
def test_every_pair_of_codes(fmt):
    """Float64 has over twice the precision and range of these formats, so it may round first."""
    codes, values = all_codes(fmt), oracle.values(fmt)
    expected = {}
    for op, wide in four_operations(values[:, None], values).items():
        distinct, places = np.unique(wide.view(np.int64), return_inverse=True)
        expected[op] = oracle.round_array(distinct.view(np.float64), fmt)[places]
    check(lambda x: four_operations(x[:, None], x), [codes], expected)


@pytest.mark.parametrize("dtype", [x for x in NARROW_DTYPES if x.itemsize == 1], ids=str)
@np.errstate(all="ignore")
def test_every_pair_of_codes_equals_ml_dtypes(dtype):
    fmt = as_format(dtype)
    a, b = np.meshgrid(*2 * [np.asarray(all_codes(fmt))])
    # ml_dtypes turns 0 / 0 into a zero where there is no NaN, and has float32's underflow in e8m0.
    wide = np.array(list(four_operations(values_of(a), values_of(b)).values()))
    differs = (np.isnan(wide) & (not fmt.has_nan)) | ((wide > 0) & (wide < 2.0**-149))
    a, b = a[~differs.any(axis=0)], b[~differs.any(axis=0)]
    check(four_operations, [a, b], four_operations(a, b))


@pytest.mark.parametrize("name", ["bf16", "f16", "e4m3fn", "e5m2", "e4m3fnuz", "float8_e3m4"])
@np.errstate(all="ignore")
def test_a_fused_chain_equals_the_unfused_one_of_ml_dtypes(name):
    fmt = as_format(name)
    ordinary = np.random.default_rng(0).standard_normal((3, 20_001)).astype(fmt.dtype)
    operands = np.concatenate([ordinary, random_codes(fmt, (3, 20_000))], axis=1)
    check(chain, operands, chain(*operands), DEVICES | OTHER_TARGETS)


@pytest.mark.parametrize("fmt", [nc.Format(5, 10), nc.Format(8, 23)], ids=str)
@np.errstate(all="ignore")
def test_the_general_path_gives_the_bits_of_the_hardware(fmt):
    random = np.random.default_rng(0)
    a, b = random_codes(fmt, (2, 300_000))
    b[::2] = a[::2] * random.standard_normal(150_000)  # Sums of like magnitudes.
    floats = a * random.uniform(0.5, 2, a.size)
    integers = random.integers(-(2**31), 2**31, a.size, np.int32) >> (
        np.arange(a.size) % 32
    ).astype("i4")

    def operations(a, b, *sources):
        casts = {str(x.dtype): x.astype(fmt.dtype) for x in sources}
        return four_operations(a, b) | casts | {"sqrt": np.sqrt(a)}

    arguments = [a, b, floats, floats.astype(np.float32), integers]
    back_ends = {"cpu": DEVICES["cpu"], "no overrides": OTHER_TARGETS["no overrides"]}
    check(operations, arguments, operations(*arguments), back_ends)
