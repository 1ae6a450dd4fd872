"""A function sees the value of a Python bool that it is given."""

import itertools

import numpy as np
import pytest
from api.compiling.ways import WAYS, compiled, counted

import narrowcast as nc

X = np.float32([1, 2])


def doubled_if(x, flag):
    return x * 2 if flag is True else x


def matched(x, flag):
    match flag:
        case False:
            return x
    return x * 2


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", [doubled_if, matched, lambda x, flag: x * 2 if flag else x])
def test_a_branch_on_a_flag(function, way):
    run = compiled(way, function)
    for flag in (True, False, True, False):
        assert run(X, flag).tolist() == function(X, flag).tolist()


def test_a_flag_costs_two_programs():
    run, traces = counted(lambda x, options, step: doubled_if(x, options["train"]) + step)
    for step in range(6):
        assert run(X, {"train": step % 2 == 1}, step)[0].item() == 1 + step % 2 + step
    assert len(traces) == 2


def test_outside_jit_too():
    custom = nc.custom_vjp(doubled_if)
    custom.defvjp(lambda x, flag: (doubled_if(x, flag), None), lambda _, g: (g * 7, None))
    assert custom(X, True).tolist() == [2, 4]
    assert nc.grad(lambda x: custom(x, True).sum())(X).tolist() == [7, 7]
    assert nc.cond(False, matched, doubled_if, X, True).tolist() == [2, 4]


def test_verify_takes_each_samples_branch():
    def function(x, squares):
        return x * x / x if squares is True else x + 1

    samples = [(X * 1000, False), (X * 1000, True)]
    assert nc.verify(function, samples[0], "f16").passed
    for given in (samples[1], samples, samples[::-1]):
        assert not nc.verify(function, given, "f16").passed


def test_a_flag_chooses_a_compiled_branch_and_is_carried():
    def function(x, flag):
        def step(_, state):
            return nc.cond(state[1], np.negative, np.square, state[0]), state[1] ^ True

        return nc.fori_loop(0, 3, step, (nc.cond(flag, np.negative, np.positive, x), flag))[0]

    assert [nc.jit(function)(X, flag).tolist() for flag in (True, False)] == [[-1, -4], [1, 16]]


def test_many_bools_are_data():
    run, traces = counted(lambda bits, flag: sum(bits) if flag else 0)
    for bits in itertools.product([False, True], repeat=7):
        assert run(bits, True).item() == sum(bits)
    assert len(traces) == 1


def test_unless_the_function_asks_which_they_are():
    run = nc.jit(lambda x, flags: doubled_if(x, flags[3]))
    assert [run(X, [flag] * 20)[0].item() for flag in (True, False)] == [2, 1]


def test_an_exported_function_takes_a_bool_as_a_parameter():
    def chosen(x, flag):
        return nc.cond(flag, np.negative, np.positive, x)

    lowered = [nc.jit(chosen).lower(X, flag) for flag in (True, False)]
    assert '"flag": bool[]' in lowered[0].header and lowered[0].llvm == lowered[1].llvm
    for function in (doubled_if, matched):
        with pytest.raises(nc.Error, match=r"test_flags.py:\d+: .*`is True`.*static_argnames"):
            nc.jit(function).lower(X, True)
        assert "flag" not in nc.jit(function, static_argnames="flag").lower(X, True).header
