"""The interpreter, constant folding and every instruction set give the host's bits."""

import numpy as np
import pytest
from bits import all_codes, assert_same_bits, run_on, runnable_targets
from elementary_oracle import BINARY, UNARY, subject

import narrowcast as nc
from narrowcast.trace import lift

NAMES = [*UNARY, *BINARY]


def every_function(x, y):
    return [subject(name)(x) for name in UNARY] + [subject(name)(x, y) for name in BINARY]


def operands(fmt):
    """Any bits at all, NaNs of both signs included, and ordinary numbers."""
    generator, bits = np.random.default_rng(0), nc.finfo(fmt).bits
    anything = nc.from_bits(generator.integers(0, 2**bits, (2, 40), np.uint64), fmt)
    specials = [[0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, -1], [-np.nan, 0, 1, np.inf, 0, 3, 9]]
    ordinary = np.hstack([generator.normal(size=(2, 150)) * 2, specials])
    return tuple(np.concatenate([anything, nc.asarray(ordinary, fmt)], axis=1))


def assert_all_same(results, expected):
    for name, result, wanted in zip(NAMES, results, expected, strict=True):
        assert_same_bits(result, wanted, name)


@pytest.mark.parametrize("fmt", ["bf16", "f32", "f64", "e4m3fnuz"])
def test_the_interpreter(fmt):
    x, y = operands(fmt)
    assert_all_same(nc.jit(every_function, device="reference")(x, y), every_function(x, y))


def test_tables_in_the_interpreter():
    x = all_codes("e5m2")
    assert_all_same(nc.jit(every_function, device="reference")(x, x), every_function(x, x))


@pytest.mark.parametrize("fmt", ["f32", "f64"])
@pytest.mark.thorough
def test_the_oldest_instruction_set(fmt):
    """On x86 it has no fused multiply-add."""
    (x, y), oldest = operands(fmt), runnable_targets()[0]
    assert_all_same(run_on(oldest, every_function, x, y), every_function(x, y))


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["bf16", "e5m2", "f32", "f64"])
@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)
def test_every_instruction_set(target, fmt):
    x, y = operands(fmt) if fmt in ("f32", "f64") else (all_codes(fmt), all_codes(fmt)[::-1])
    assert_all_same(run_on(target, every_function, x, y), every_function(x, y))


@pytest.mark.parametrize("length", [7, 40], ids=["folded", "in the weight store"])
def test_constants(length):
    x, y = (operand[-length:] for operand in operands("bf16"))
    lifted = nc.jit(lambda: every_function(lift(x), lift(y)))
    assert_all_same(lifted(), every_function(x, y))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.int16, np.int64])
def test_integers_get_numpys_float_type(dtype):
    x = np.array([0, 1, 5], dtype)
    expected = np.exp(x).dtype
    assert_same_bits(np.exp(nc.asarray(x)), np.exp(nc.asarray(x, expected)))
    assert np.exp(nc.asarray(x)).dtype == np.hypot(nc.asarray(x), x).dtype == expected


@pytest.mark.parametrize("name", BINARY)
def test_operands_broadcast_and_promote(name):
    x, y = nc.asarray([[0.5], [3]], "bf16"), nc.asarray([0.1, -2, 7], "f16")
    result = subject(name)(x, y)
    assert result.dtype == np.float32
    stretched = (np.broadcast_to(side.astype("f32"), (2, 3)) for side in (x, y))
    assert_same_bits(result, subject(name)(*stretched))
