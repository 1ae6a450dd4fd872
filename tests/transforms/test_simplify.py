"""Arithmetic on small constants is done at once, since each would cost a kernel of its own."""

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.driver.pipeline import prepare


@pytest.mark.parametrize(("size", "is_folded"), [(16, True), (17, False)])
def test_a_small_constant_is_folded_with_a_number(size, is_folded):
    x, exponents = np.full(size, 3, np.uint8), np.arange(size, dtype=np.uint8)
    power = nc.jit(lambda x: x**exponents)
    nodes = prepare(power.trace(x)[0].graph).nodes
    masks = [node for node in nodes if (node.op, node.dtype) == ("and", np.uint8)]
    assert len(masks) == (0 if is_folded else 8)
    assert power(x).tolist() == (x**exponents).tolist()
