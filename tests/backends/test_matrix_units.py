"""Every kernel that emulates a matrix unit has the interpreter's bits, in every mode."""

import c_programs
import numpy as np
import pytest
from backends.gpu.kernels import toolchains
from backends.gpu.kernels.simulator import simulate
from bits import assert_same_bits, run_on, runnable_targets
from unit_cases import CASES, UnitCase

import narrowcast as nc

ONE_OF_EACH_STYLE = [
    UnitCase("h100", "bf16"),
    UnitCase("h100", "e4m3fn", "e5m2"),
    UnitCase("h100:mma_sync:f16", "e5m2"),
    UnitCase("mi200", "bf16"),
    UnitCase("mi300", "bf16"),
    UnitCase("arm", "bf16"),
]


def interpreted(function, *arguments):
    return nc.jit(function, device="reference")(*arguments)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_cpu_at_every_edge(case):
    for depth in (3, 37, 150):
        arguments = case.operands(3, depth, 19, seed=depth)
        assert_same_bits(case.product(*arguments), interpreted(case.product, *arguments), depth)


@pytest.mark.thorough
@pytest.mark.parametrize("case", ONE_OF_EACH_STYLE, ids=str)
def test_long_ragged_sums(case):
    a, b, _ = case.operands(2, 2083, 3)
    assert_same_bits(case.product(a, b), interpreted(case.product, a, b))


@pytest.mark.parametrize("shape", [(1, 40), (40, 1), (40, 2), (1, 1), (270, 17), (3, 530)])
def test_every_shape_of_task(shape, set_threads):
    """A product with few columns is transposed, and its operands' formats with it."""
    case = UnitCase("h100", "e4m3fn", "e5m2")
    a, b, initial = (x[2:4] for x in case.operands(shape[0], 35, shape[1]))
    expected = interpreted(case.product, a, b, initial)
    for threads in (1, 3):
        set_threads(threads)
        assert_same_bits(nc.jit(case.product)(a, b, initial), expected)


@pytest.mark.thorough
def test_every_layout_and_weights():
    case = UnitCase("a100", "f16")
    a, b, initial = (np.asarray(x[1]) for x in case.operands(9, 140, 21))
    weights, expected = nc.asarray(b), interpreted(case.product, a, b, initial)
    for layout in (np.ascontiguousarray, np.asfortranarray, lambda x: np.repeat(x, 2, 1)[:, ::2]):
        assert_same_bits(case.product(*map(layout, (a, b, initial))), expected)
    assert_same_bits(nc.jit(lambda a: case.product(a, weights, initial))(a), expected)
    assert_same_bits(nc.jit(lambda a: case.product(a, weights, initial[0]))(a[0]), expected[0])


def test_operands_and_totals_that_are_stored_narrower():
    """A widened subnormal is normal, and so counts at a lower exponent."""
    case = UnitCase("h100", "e4m3fn")
    a, b, initial = case.operands(3, 20, 5)

    def function(a, b, row):
        return np.tanh(case.product(a.astype("f16"), b.astype("f16"), row)) + 1

    row = initial[0, 0].astype("bf16")
    assert_same_bits(nc.jit(function)(a, b, row), interpreted(function, a, b, row))


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["pedantic", "default", "fast", "fast:bf16"])
def test_no_mode_changes_a_bit(mode, device):
    case = UnitCase("a100", "f32")
    a, b, _ = (x[:2] for x in case.operands(1, 300, 4))
    expected = interpreted(case.product, a, b)
    with nc.math_mode(mode):
        assert_same_bits(nc.jit(case.product, device=device)(a, b), expected)
        assert "cuBLAS" not in nc.jit(case.product).lower(a, b, target="sm_90").graph


@pytest.mark.slow
@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)
def test_other_instruction_sets(target):
    for case in ONE_OF_EACH_STYLE:
        arguments = case.operands(3, 37, 35)
        expected = interpreted(case.product, *arguments)
        assert_same_bits(run_on(target, case.product, *arguments), expected, case)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64", "aarch64", "aarch64+bf16", "ppc64le", "riscv64"])
def test_other_processors(target, tmp_path):
    calls = []
    for case in ONE_OF_EACH_STYLE:
        arguments = [x.copy(order="C") for x in case.operands(3, 37, 9)]
        lowered = nc.jit(case.product).lower(*arguments, target=target)
        calls.append((lowered, arguments, [interpreted(case.product, *arguments)]))
    results = c_programs.call_from_c(target, tmp_path, calls)
    for (status, [result]), (*_, [expected]) in zip(results, calls, strict=True):
        assert status == 0
        assert_same_bits(result, expected)


@pytest.mark.thorough
@pytest.mark.parametrize("case", ONE_OF_EACH_STYLE, ids=str)
@pytest.mark.parametrize("shape", [(3, 135, 18), (5, 33, 1)], ids=["tiles", "column"])
def test_simulated_gpus(case, shape):
    arguments = case.operands(*shape)
    result = simulate(case.product, *arguments, target="sm_75")
    assert_same_bits(result, interpreted(case.product, *arguments))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_75", "sm_120", "gfx1100", "spirv"])
def test_the_vendors_tools_accept_the_emulation(target, tmp_path):
    programs = [(case.product, *case.operands(3, 37, 9)) for case in CASES]
    toolchains.accepted(toolchains.compiled(programs, target), target, tmp_path)


def test_stablehlo_refuses():
    a = np.ones((2, 2), np.float16)
    with pytest.raises(nc.Error, match=r"matmul at .*StableHLO has no way to name.*got h100"):
        _ = nc.jit(UnitCase("h100", "f16").product).lower(a, a).stablehlo
