"""A costly function of one narrow value is looked up, and no bit changes."""

import numpy as np
import pytest
from bits import assert_same_bits

import narrowcast as nc
from narrowcast.driver.pipeline import prepare
from narrowcast.formats.rounding import decode
from narrowcast.transforms.tabulate import LEAST_SIZE, tabulate


def written_gelu(x):
    return x * (nc.erf(x / 2**0.5) + 1) * 0.5


def with_two_results(x):
    gate = nc.sigmoid(x * 1.702)
    return [gate * x, np.tanh(gate).astype(np.float32) * x[::-1]]


def lookups(function, x):
    traced, _ = nc.jit(function).trace(x)
    return [node for node in prepare(traced.graph, [tabulate]).nodes if node.op == "take"]


@pytest.mark.parametrize(
    "function", [lambda x: [written_gelu(x)], with_two_results, lambda x: [np.exp(x) > x * 3]]
)
@pytest.mark.parametrize(
    "fmt", [nc.Format(8, 7), nc.Format(5, 10), nc.Format(5, 4), nc.Format(4, 3)]
)
def test_every_code(function, fmt):
    codes = np.resize(np.arange(2**fmt.bits, dtype=fmt.storage), 2**16 + 3)
    x = nc.asarray(decode(codes, fmt), fmt)
    expected = nc.jit(function, device="reference")(x)
    for actual, wanted in zip(nc.jit(function)(x), expected, strict=True):
        assert_same_bits(actual, wanted)


def test_only_what_repays_a_table_gets_one():
    large, small = (nc.asarray(np.ones(size), "bf16") for size in (LEAST_SIZE, 100))
    assert len(lookups(written_gelu, large)) == 1
    assert not lookups(written_gelu, small)
    assert not lookups(lambda x: x * x + 1, large)
    assert not lookups(written_gelu, large.astype(np.float32))


def test_fast_mode_keeps_the_roundings_that_it_skips():
    x = nc.asarray(np.full(LEAST_SIZE, 256), "bf16")
    with nc.math_mode("fast"):
        y = nc.jit(lambda x: np.tanh(np.tanh((x + 1) - x)))(x)
    assert float(y[0]) == pytest.approx(np.tanh(np.tanh(1)), rel=0.01)
