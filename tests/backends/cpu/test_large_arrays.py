"""Arrays with more elements than a 32-bit index can count, in every kind of kernel that streams.

The inputs are zeros with a few marks, so their pages cost nothing.
"""

import numpy as np
import pytest

import narrowcast as nc

SIZE = 2**32 + 2**16
MARKS = {5: 1.0, 2**31 - 1: 2.0, 2**31 + 3: 4.0, 2**32 + 7: 16.0, SIZE - 1: 8.0}


@pytest.fixture(scope="module")
def marked():
    codes = np.zeros(SIZE, np.uint8)
    codes[list(MARKS)] = nc.asarray(list(MARKS.values()), "e4m3fn").to_bits()
    return nc.from_bits(codes, "e4m3fn")


def test_reductions_and_indexing(marked):
    assert nc.sum(marked, dtype="f32").item() == 31
    assert marked[np.array(list(MARKS))].tolist() == list(MARKS.values())
    assert nc.jit(lambda x: x[5 :: 2**31 - 2] * 2)(marked).tolist() == [2, 8, 0]
    assert nc.jit(lambda x: x[::-1][:2] * 2)(marked).tolist() == [16, 0]


@pytest.mark.slow
def test_a_map_and_an_argmax(marked):
    doubled = marked * 2
    assert doubled[np.array(list(MARKS))].tolist() == [2 * x for x in MARKS.values()]
    assert np.count_nonzero(doubled.to_bits()) == len(MARKS)
    assert marked.argmax().item() == 2**32 + 7


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "pedantic"])
def test_products_and_sums_along_either_axis(marked, mode):
    matrix = marked.reshape(-1, 2**16)
    for axis, each in enumerate((matrix.T, matrix)):
        expected = np.zeros(len(each))
        np.add.at(expected, np.divmod(list(MARKS), 2**16)[1 - axis], list(MARKS.values()))
        ones = nc.asarray(np.ones((each.shape[1], 2)), "e4m3fn")
        with nc.math_mode(mode):
            product = nc.matmul(each, ones, dtype="f32")[:, 1]
            vector = nc.matmul(each, ones[:, 0].copy(), dtype="f32")
            for result in (product, vector, nc.sum(each, 1, dtype="f32")):
                assert np.array_equal(result, expected)
