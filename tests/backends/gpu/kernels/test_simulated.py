"""GPU kernels, run with simulated threads, equal the interpreter bit for bit."""

import numpy as np
import pytest
from backends.gpu.kernels.programs import PROGRAMS, aligned, assert_equals_interpreter, floats
from backends.gpu.kernels.simulator import planned, simulate
from random_programs import random_program
from target_programs import CASES

import narrowcast as nc
from narrowcast.backends.gpu.schedule import launches, tiles
from narrowcast.backends.gpu.schedule.kernels import GpuDotKernel
from narrowcast.schedule.bodies import LoopKernel


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_programs_of_every_target(case):
    case.check(simulate(case.function, *case.arguments))


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_choice_of_the_schedule(name):
    function, *arguments = PROGRAMS[name]()
    assert_equals_interpreter(simulate(function, *arguments), function, arguments)


@pytest.mark.parametrize("target", ["sm_75", "gfx942", "spirv"])
@pytest.mark.parametrize(
    "name",
    ["vectors-bf16", "vectors-f16", "vectors-e4m3fn", "vector_operations", "batched_products"],
)
def test_other_targets(name, target):
    function, *arguments = PROGRAMS[name]()
    assert_equals_interpreter(simulate(function, *arguments, target=target), function, arguments)


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 600))]
)
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr(launches, "LONG_MAP", 16)
    monkeypatch.setattr(launches, "MOST_BLOCKS", 5)
    function, arguments = random_program(seed, aligned)
    assert_equals_interpreter(simulate(function, *arguments), function, arguments)


def test_the_programs_reach_every_tile_in_every_layout():
    programs = [planned(*make())[1] for name, make in PROGRAMS.items() if "product" in name]
    kernels = [x for program in programs for x in program.kernels if isinstance(x, GpuDotKernel)]
    assert {x.tile for x in kernels} == {
        tiles.LARGE,
        tiles.SHALLOW,
        tiles.MEDIUM,
        tiles.SMALL,
        tiles.ROW,
    }
    for side in ("a", "b"):
        factors = [getattr(x, side) for x in kernels if x.tile.rows == tiles.LARGE.rows]
        assert len({(x.along_depth, x.lanes > 1) for x in factors}) == 4


def test_offsets_beyond_32_bits():
    """The pages between the rows are never touched, so they take no memory."""
    rows = np.zeros((3, 2**31 + 16), np.int8)[:, :48]
    rows[...] = np.arange(144).reshape(3, 48) % 7

    def function(x, picks):
        return x + 1, x.sum(0), x @ x.T, x[picks], np.cumsum(x, 0)

    arguments = rows, np.array([2, 0])
    assert_equals_interpreter(simulate(function, *arguments), function, (rows.copy(), arguments[1]))


def test_a_grid_too_large_for_one_launch():
    program = planned(lambda x: x + x.T, np.zeros((2**18, 1), np.int8))[1]
    assert [(x.first_block, x.grid) for x in program.launches] == [
        (first, 2**22) for first in range(0, 2**36 // (256 * 16), 2**22)
    ]


def test_other_sizes_share_kernels():
    def function(x, w):
        return nc.softmax(x @ w + 1)

    small, large = (
        planned(function, floats("bf16", n, n), floats("bf16", n, n)) for n in (96, 160)
    )
    assert small[1].kernels == large[1].kernels


@pytest.mark.parametrize("bad", [40, -41, 2**40])
@pytest.mark.parametrize("which", [0, 1])
def test_a_bad_index_is_the_interpreters_error(bad, which):
    def function(x, first, second):
        return x[first], x[:, second]

    indices = [aligned(np.arange(600) % 11) for _ in range(2)]
    indices[which][333] = bad
    arguments = floats("bf16", 40, 12), *indices
    with pytest.raises(IndexError) as expected:
        nc.jit(function, device="reference")(*arguments)
    with pytest.raises(IndexError) as actual:
        simulate(function, *arguments)
    assert str(actual.value) == str(expected.value)


def test_a_bad_index_ends_a_loop_that_would_not_end():
    def function(x):
        return nc.while_loop(lambda at: x[at] == x[at], lambda at: at + 1, np.int64(0))

    x = np.zeros(5, np.float32)
    assert any(isinstance(kernel, LoopKernel) for kernel in planned(function, x)[1].kernels)
    with pytest.raises(IndexError, match="index 5 is out of range"):
        simulate(function, x)


def test_a_loop_of_more_trips_than_one_launch_takes():
    def function(count):
        return nc.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + s[0]), (0, 0))[1]

    assert int(simulate(function, np.int64(100_000))) == sum(range(100_000))
