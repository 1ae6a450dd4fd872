"""A matrix unit gives the interpreter's bits on a device, whichever unit that has itself."""

import pytest
from bits import assert_same_bits
from unit_cases import CASES

import narrowcast as nc


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_rule_at_every_edge(case, gpu):
    arguments = case.operands(3, 150, 19)
    with nc.math_mode("default"):
        result = nc.jit(case.product, device=gpu)(*arguments)
    assert_same_bits(result.to_device("cpu"), nc.jit(case.product, device="reference")(*arguments))
