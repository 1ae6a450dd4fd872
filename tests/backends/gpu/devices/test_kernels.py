"""Each choice of the GPU's schedule, on a device, where blocks really run at the same time."""

import numpy as np
import pytest
from backends.gpu.kernels.programs import PROGRAMS, assert_equals_interpreter
from bits import assert_same_bits

import narrowcast as nc
from narrowcast.backends.gpu.schedule import tiles

QUICK = ["products-bf16-nt-136-40-72", "many_axes"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else [pytest.mark.slow]) for x in PROGRAMS]
)
def test_every_choice_of_the_schedule(gpu, name, monkeypatch):
    monkeypatch.setattr(tiles, "ENOUGH_BLOCKS", 1)
    function, *arguments = PROGRAMS[name]()
    results = nc.jit(function, device=gpu)(*arguments)
    assert_equals_interpreter([x.to_device("cpu") for x in results], function, arguments)


def test_each_block_has_its_own_shared_memory(gpu):
    a, b = np.random.default_rng(0).normal(size=(2, 3000, 16, 16)).astype(np.float32)
    product = nc.jit(np.matmul, device=gpu)(a, b).to_device("cpu")
    assert_same_bits(product, nc.jit(np.matmul)(a, b))
