"""Scatters, running totals, sorts and windows, against NumPy and ml_dtypes."""

import numpy as np
import pytest
from bits import assert_same_bits
from ml_dtypes import bfloat16

import narrowcast as nc
from narrowcast.formats import as_dtype
from narrowcast.ops.core import primitive

GENERATOR = np.random.default_rng(0)


def run(op, device, *operands, **attributes):
    return nc.jit(lambda *tracers: primitive(op, *tracers, **attributes), device=device)(*operands)


@pytest.mark.parametrize("rest", [(), (1,), (37,), (2, 3), (0,)])
@pytest.mark.parametrize("combine", ["set", "add", "maximum"])
@pytest.mark.parametrize("count", [0, 1, 3000])
def test_scatter_applies_its_updates_in_order(count, combine, rest, device):
    x, updates = (GENERATOR.normal(size=(rows, *rest)).astype(bfloat16) for rows in (50, count))
    indices, expected = GENERATOR.integers(-2, 52, count), x.copy()
    for index, update in zip(indices.clip(0, 49), updates, strict=True):
        expected[index] = (
            update if combine == "set" else getattr(np, combine)(expected[index], update)
        )
    assert_same_bits(run("scatter", device, x, indices, updates, combine=combine), expected)


def test_scatter_to_one_row_sees_every_update():
    indices, ones = np.broadcast_to(1, 100), np.broadcast_to(1.0, 100)
    assert run("scatter", "cpu", np.zeros(2), indices, ones, combine="add").tolist() == [0, 100]


@pytest.mark.parametrize("shape", [(1,), (700,), (150, 90), (3, 0), (2, 19, 5)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("dtype", "combine"),
    [(bfloat16, "add"), (np.float32, "add"), (np.int8, "multiply"), (np.float64, "minimum")],
)
def test_cumulative(shape, order, dtype, combine, device):
    x = (GENERATOR.normal(size=shape) * 9).astype(dtype, order=order)
    actual = run("cumulative", device, x, combine=combine, accumulator=as_dtype(dtype))
    assert_same_bits(actual, getattr(np, combine).accumulate(x, -1, dtype))


@pytest.mark.parametrize("shape", [(1,), (2,), (0,), (5000,), (300, 33), (2, 3, 64), (4, 1)])
def test_sort_is_stable(shape, device):
    keys = GENERATOR.integers(-20, 20, shape) * 2**58
    assert_same_bits(run("sort", device, keys), np.argsort(keys, kind="stable"))


def test_window(device):
    x = GENERATOR.normal(size=(20, 40))
    expected = np.lib.stride_tricks.sliding_window_view(x, 7, 0)[::2, :, ::3]
    assert_same_bits(run("window", device, x, axis=0, size=3, step=2, dilation=3), expected)
