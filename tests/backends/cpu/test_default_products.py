"""The products that only `default` mode may choose: bf16 pairs, and terms added as a reduction."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits, run_on

import narrowcast as nc
from narrowcast.targets import host

has_pairs = pytest.mark.skipif(not host().multiplies_pairs, reason="needs AMD's AVX512-BF16")


def product(a, b):
    return nc.matmul(a, b, dtype="f32")


def written(a, b):
    with nc.math_mode("pedantic"):
        return nc.jit(product, device="reference")(a, b)


def scattered(shape, exponents, seed, dtype=ml_dtypes.bfloat16):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=shape) * 2.0 ** generator.integers(*exponents, size=shape)
    return (values * (generator.random(shape) > 0.1)).astype(dtype)


@has_pairs
def test_only_default_mode_multiplies_pairs():
    a = scattered((4, 4), (0, 1), 0)
    assert "vdpbf16ps" in nc.jit(product).lower(a, a).asm
    assert "vdpbf16ps" not in nc.jit(product).lower(a.astype(np.float16), a).asm
    with nc.math_mode("pedantic"):
        assert "vdpbf16ps" not in nc.jit(product).lower(a, a).asm


@has_pairs
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("depth", [1, 2, 31, 256, 257, 515])
def test_pairs_follow_the_written_order_in_every_layout(depth, dtype):
    a, b = scattered((11, depth), (-6, 6), 1, dtype), scattered((depth, 35), (-6, 6), 2, dtype)
    expected = written(a, b)
    assert_same_bits(product(a, b), expected)
    assert_same_bits(product(np.asfortranarray(a), np.asfortranarray(b)), expected)
    assert_same_bits(product(np.repeat(a, 2, 1)[:, ::2], b[:, ::-1]), expected[:, ::-1])
    assert_same_bits(nc.jit(lambda a: product(a, b))(a), expected)


@has_pairs
@pytest.mark.parametrize(
    ("left", "right"),
    [(-133, 100), (100, -133), (-130, -130), (60, 62), *((-64, x) for x in range(-70, -40, 3))],
)
def test_pairs_keep_subnormals_and_overflow_alike(left, right):
    for depth in (2, 3, 40):
        a = scattered((9, depth), (left, left + 3), 3)
        b = scattered((depth, 40), (right, right + 3), 4)
        assert_same_bits(product(a, b), written(a, b))


@has_pairs
def test_pairs_keep_a_subnormal_difference_of_normal_products():
    for scale in range(50, 64):
        a = np.array([[1 + 2**-7, 1 + 2**-6]] * 2) * 2.0**-scale
        b = np.array([[1 + 2**-7] * 2, [-1] * 2]) * 2.0**-56
        a, b = a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)
        assert_same_bits(product(a, b), np.full((2, 2), 2.0 ** (-14 - 56 - scale)))


@has_pairs
def test_an_odd_depth_meets_nothing_left_in_scratch():
    infinite = np.full((9, 8), np.inf, ml_dtypes.bfloat16)
    product(infinite, infinite.T)
    a, b = scattered((9, 7), (0, 1), 5), scattered((7, 9), (0, 1), 6)
    a[0, 6], b[6, 1] = np.inf, np.nan
    for layout in (np.ascontiguousarray, np.asfortranarray):
        assert_same_bits(product(layout(a), layout(b)), written(a, b))


@pytest.mark.parametrize("shape", [(1, 257), (5, 4096), (3, 9000), (130, 4200), (2, 3, 700)])
def test_a_matrix_times_a_vector_is_as_precise_as_float32_at_any_thread_count(shape, set_threads):
    a, b = scattered(shape, (0, 1), 7), scattered(shape[-1], (0, 1), 8)
    terms = a.astype(np.float64) * b.astype(np.float64)
    first = np.asarray(nc.jit(product)(a, b))
    assert np.all(abs(first - terms.sum(-1)) <= 2.0**-22 * abs(terms).sum(-1))
    assert_same_bits(product(b, np.swapaxes(a, -1, -2)), first)
    assert_same_bits(run_on(replace(host(), vector_bytes=16), product, a, b), first)
    for threads in (1, 3):
        set_threads(threads)
        assert_same_bits(nc.jit(product)(a, b), first)


def test_a_long_integer_product_wraps_and_a_narrow_accumulator_rounds_in_order():
    codes = np.random.default_rng(9).integers(-128, 128, (3, 600)).astype(np.int8)
    assert_same_bits(nc.asarray(codes) @ codes[0], codes @ codes[0])
    ones = np.ones(600, ml_dtypes.bfloat16)
    assert nc.matmul(ones, ones, accumulate="bf16").item() == 256
