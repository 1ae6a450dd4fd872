"""The written order, against a transcription of the manual in plain float32 and MPFR."""

import gmpy2
import numpy as np
import pytest
from bits import assert_same_bits, run_on, runnable_targets

import narrowcast as nc


def written_sum(row):
    if len(row) > 4096:
        return written_sum([written_sum(row[at : at + 4096]) for at in range(0, len(row), 4096)])
    partials = np.zeros(32, np.float32)
    for index, value in enumerate(row):
        partials[index % 32] += value
    for half in (16, 8, 4, 2, 1):
        partials = partials[:half] + partials[half:]
    return partials[0]


def written_product(row, column):
    total = None
    with gmpy2.context(gmpy2.ieee(32)):
        for start in range(0, len(row), 256):
            block = gmpy2.mpfr(0)
            for a, b in zip(row[start : start + 256], column[start : start + 256], strict=True):
                block = gmpy2.fma(float(a), float(b), block)
            total = block if total is None else total + block
    return float(total)


@pytest.fixture(autouse=True)
def pedantic():
    with nc.math_mode("pedantic"):
        yield


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("length", [1, 5, 31, 32, 33, 100, 4096, 4097, 13_000])
def test_sum_in_either_layout(length, device):
    x = normal(3, length)
    expected = [written_sum(row) for row in x]
    assert_same_bits(nc.asarray(x, device=device).sum(1), expected)
    assert_same_bits(nc.asarray(x.T.copy(), device=device).sum(0), expected)


def test_several_axes_are_summed_in_row_major_order(device):
    x = normal(5, 3, 70)
    expected = [written_sum(x[:, middle].ravel()) for middle in range(3)]
    assert_same_bits(nc.asarray(np.asfortranarray(x), device=device).sum((2, 0)), expected)


def test_blocks_of_blocks():
    x = normal(4096 * 4097 + 5)
    blocks = nc.asarray(x[:-5].reshape(-1, 4096)).sum(1)
    assert_same_bits(nc.sum(x), written_sum([*np.asarray(blocks), written_sum(x[-5:])]))


@pytest.mark.parametrize("depth", [1, 255, 256, 257, 600])
def test_product(depth, device):
    a, b = normal(3, depth), normal(depth, 4)
    expected = [[written_product(row, column) for column in b.T] for row in a]
    assert_same_bits(nc.asarray(a, device=device) @ b, expected)


@pytest.mark.parametrize("fmt", ["bf16", "f32", "e4m3fn"])
def test_product_is_the_same_in_every_layout_batch_and_width(fmt, set_threads):
    a, b = (np.asarray(nc.asarray(x, fmt)) for x in (normal(281, 530), normal(530, 601)))

    def product(a, b):
        return nc.matmul(a, b, dtype="f32")

    expected = np.asarray(product(a, b))
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(expected, exact, atol=1e-4)
    columns = np.asfortranarray(b)
    assert_same_bits(product(np.asfortranarray(a), columns), expected)
    assert_same_bits(product(a[::-1], b[:, ::-2]), expected[::-1, ::-2])
    assert_same_bits(nc.jit(lambda a: product(a, b))(a[:9]), expected[:9])
    for matrix in (b, columns):
        assert_same_bits(product(a[7], matrix), expected[7])
        assert_same_bits(product(matrix.T, a[7]), expected[7])
    for threads in (1, 5):
        set_threads(threads)
        assert_same_bits(nc.jit(product)(a, b), expected)
    for target in runnable_targets():
        assert_same_bits(run_on(target, product, a[:20], columns), expected[:20])


@pytest.mark.parametrize("length", [256, 1001, 4200])
def test_many_long_rows_are_summed_like_a_few(length):
    x = normal(2**19 // length + 300, length)
    for target in runnable_targets():
        totals = run_on(target, lambda x: x.sum(1), x)
        assert_same_bits(totals[-2:], [written_sum(row) for row in x[-2:]])


@pytest.mark.parametrize("mode", ["pedantic", "default"])
def test_a_product_with_few_columns_and_a_tail_keeps_its_bits_when_transposed(mode):
    w, x, bias = (nc.asarray(normal(*each), "bf16") for each in ((96, 700), (2, 700, 3), (96, 1)))

    def layer(x):
        return w @ x + bias * np.arange(3)

    with nc.math_mode(mode):
        assert_same_bits(nc.jit(layer)(x), nc.jit(layer, device="reference")(x))
