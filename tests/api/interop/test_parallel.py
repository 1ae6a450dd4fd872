"""Compiled functions under Dask's arrays, and in process pools."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import tools
from bits import assert_same_bits
from ml_dtypes import bfloat16

import narrowcast as nc

X = np.random.default_rng(0).normal(size=(40, 6)).astype(bfloat16)
EXPECTED = X * X + X  # ml_dtypes rounds each operation.


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
@pytest.mark.thorough
def test_map_blocks(scheduler):
    dask, arrays = tools.module("dask"), tools.module("dask.array")
    mapped = arrays.from_array(X, chunks=(16, 4)).map_blocks(nc.jit(lambda x: x * x + x))
    assert (mapped.dtype, mapped.nbytes) == (bfloat16, X.nbytes)
    assert not np.iscomplexobj(mapped)
    uses = (
        mapped,
        mapped[3:30, 1],
        mapped.T.rechunk(5),
        mapped + mapped,
        mapped.astype(float).sum(0),
    )
    results = dask.compute(*uses, mapped.argmax(0), scheduler=scheduler, num_workers=2)
    expected = EXPECTED, EXPECTED[3:30, 1], EXPECTED.T, EXPECTED * 2, EXPECTED.astype(float).sum(0)
    for result, values in zip(results, (*expected, EXPECTED.astype("f4").argmax(0)), strict=True):
        assert_same_bits(result, values)


@pytest.mark.filterwarnings("ignore:.*fork:")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools(method, set_threads):
    set_threads(2)
    square = nc.jit(np.square)
    large = nc.asarray(np.tile(X, (5000, 1)))
    expected = square(large)  # The threads are running when the pool forks.
    custom = nc.asarray([1.0625, 3], nc.Format(5, 4))
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        results = list(pool.map(square, [large, custom, X], timeout=120))
    for result, values in zip(results, (expected, [1.125, 9], X * X), strict=True):
        assert_same_bits(result, values)
    assert results[1].dtype == custom.dtype
