"""Small inputs that other tools get wrong, as run-time values and as constants that may fold."""

import math

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits

import narrowcast as nc


def to(fmt, **options):
    return lambda x: nc.cast(x, fmt, **options)


def bf16(values):
    return np.array(values, ml_dtypes.bfloat16)


def f32(values):
    return np.array(values, np.float32)


NANS = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(np.float32)
CASES = {
    "float64 rounds once": (to("bf16"), [np.array(1 + 2**-8 + 2**-40)], 1.0078125),
    "int32 rounds once": (to("bf16"), [np.array(16842753, np.int32)], 16908288.0),
    "int64 rounds once": (to("bf16"), [np.array(2**60 + 2**52 + 1)], 2.0**60 + 2**53),
    "fma rounds once": (nc.fma, [bf16(1.5), bf16(1.0234375), bf16(2**-100)], 1.5390625),
    "NaN stays NaN": (to("bf16"), [NANS], [math.nan, math.nan]),
    "NaN survives arithmetic": (lambda x: x.astype("bf16") + 1, [NANS], [math.nan, math.nan]),
    "a subnormal is kept": (lambda x: x.astype("bf16").to_bits(), [f32(2**-127)], 0x0040),
    "underflow": (to("f16"), [f32(1e-38)], 0.0),
    "overflow after rounding": (to("e4m3fn"), [f32([464, 465])], [448, math.nan]),
    "saturation": (to("e4m3fn", saturate=True), [f32([464, 465])], [448.0, 448.0]),
    "no negative zero": (to("e4m3fnuz"), [f32(-1e-7)], 0.0),
    "ties": (to("e2m1fn"), [f32([0.25, 1.25, 2.5, 5])], [0.0, 1.0, 2.0, 4.0]),
    "equality": (np.equal, [bf16([math.inf, 0.0]), bf16([math.inf, -0.0])], [True, True]),
    "no excess precision": (lambda a, b: (a + b) - a, [bf16(256), bf16(1)], 0.0),
    "a written cast happens": (lambda x: x.astype("bf16").astype("f32"), [f32(257)], 256.0),
    "a long sum": (np.sum, [bf16(np.ones(70_000))], 70144.0),
    "a long mean": (np.mean, [bf16(np.ones(70_000))], 1.0),
    "column sums": (lambda x: x.sum(0), [np.ones((3000, 115), np.float16)], [3000.0] * 115),
    "a mean past the range": (np.mean, [np.full(3, 40000, np.float16)], 40000.0),
}


@pytest.mark.parametrize("name", CASES)
def test_with_run_time_values(name, device):
    function, operands, expected = CASES[name]
    assert_same_bits(nc.jit(function, device=device)(*operands), expected)


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize("name", CASES)
def test_with_constants(name, copies, device):
    """The interpreter folds small constants, and compiled code computes larger ones."""
    function, operands, expected = CASES[name]
    if operands[0].size <= 4 and function is not np.mean:
        operands, expected = [np.tile(x, copies) for x in operands], np.tile(expected, copies)
    constants = [nc.asarray(x) for x in operands]
    assert_same_bits(nc.jit(lambda: function(*constants), device=device)(), expected)


def test_text_rounds_once():
    texts = ["1025.49995", "1025.49999999999999999"]
    assert_same_bits(nc.asarray(texts, "f16"), [1025.0, 1025.0])
    assert_same_bits(nc.jit(lambda: nc.asarray(texts, "f16"))(), [1025.0, 1025.0])
