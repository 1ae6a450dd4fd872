"""In pedantic mode, every CPU's exported objects give the interpreter's bits."""

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from c_programs import MACHINES, call_from_c, can_run
from kernel_programs import MAKERS
from random_programs import random_program
from target_programs import CASES, FORMATS, awkward

import narrowcast as nc
from narrowcast.backends.cpu.schedule import calls as lowering
from narrowcast.targets import CPUS

EMULATED_IN_CI = ["x86-64", "aarch64", "aarch64+bf16", "ppc64le", "riscv64"]


@pytest.fixture(autouse=True)
def pedantic():
    with nc.math_mode("pedantic"):
        yield


def runnable(name, *marks):
    lacks_it = pytest.mark.skipif(not can_run(name), reason=f"needs an {name} processor")
    return pytest.param(name, marks=[lacks_it, *marks])


def test_every_cpu_has_a_machine_to_run_on():
    assert list(MACHINES) == [target.name for target in CPUS]


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize(
    "target", [x if x in EMULATED_IN_CI else runnable(x, pytest.mark.slow) for x in MACHINES]
)
@pytest.mark.thorough
def test_the_programs_of_every_target(target, fmt, tmp_path):
    cases = [case for case in CASES if case.format == fmt]
    calls = [
        (nc.jit(x.function).lower(*x.arguments, target=target), x.arguments, x.expected)
        for x in cases
    ]
    for case, (status, results) in zip(cases, call_from_c(target, tmp_path, calls), strict=True):
        assert status == 0
        case.check(results)


def check_programs(target, programs, folder):
    """`programs` has a function and its arguments under each label."""
    calls = []
    for program, arguments in programs.values():
        expected = nc.jit(program, device="reference")(*arguments)
        calls.append((nc.jit(program).lower(*arguments, target=target), arguments, expected))
    outcomes = call_from_c(target, folder, calls)
    for label, (_, _, expected), (status, results) in zip(programs, calls, outcomes, strict=True):
        assert status == 0
        for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_same_bits(actual, wanted, f"in result {number} of {label}")


@pytest.mark.parametrize("count", [4, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", [runnable(name) for name in MACHINES])
def test_random_programs(target, count, tmp_path):
    first = count * (1000 + list(MACHINES).index(target))
    programs = {f"seed {seed}": random_program(seed) for seed in range(first, first + count)}
    check_programs(target, programs, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("target", [runnable(name) for name in EMULATED_IN_CI[1:]])
def test_the_special_kernels(target, tmp_path, monkeypatch):
    monkeypatch.setattr(lowering, "LONG_STREAM", 256)
    seed = EMULATED_IN_CI.index(target)
    programs = {maker.__name__: maker(seed) for maker in MAKERS}
    for fmt in ("bf16", nc.Format(6, 9)):
        operands = [awkward(fmt, 5000, seed=seed) for seed in range(2)]
        programs[fmt] = lambda a, b: [(a * b + a) * (a - b)], operands
    check_programs(target, programs, tmp_path)


def on_any_type(a, b):
    casts = [a.astype(x) for x in (bool, "uint8", "int32", "uint64", "int64", "bf16", "f16", "f64")]
    rounded = [nc.cast(a, "e5m2", rounding=x, seed=1) for x in ("stochastic", "odd", "up")]
    chosen = [np.where(a < b, a, b), np.minimum(a, b), a.max(0), a.argmin(1), a[::-1, ::2] == 1]
    return [*casts, *rounded, *chosen, a + b, a * b, a.sum(1), a @ b.T, np.sort(a), a.cumsum(1)]


def on_integers(a, b):
    return [*on_any_type(a, b), a // b, a % b, a << b, a >> b, a ^ ~b, abs(a), np.bitwise_count(a)]


def on_floats(a, b):
    exact = [a / b, np.fmod(a, b), np.sqrt(a), nc.fma(a, b, a), np.rint(a), np.nextafter(a, b)]
    return [*on_any_type(a, b), *exact, np.copysign(a, b), a**b]


@pytest.mark.slow
@pytest.mark.parametrize("target", [runnable(name) for name in MACHINES])
def test_the_primitives_on_every_type(target, tmp_path):
    generator, programs = np.random.default_rng(0), {}
    for dtype in ("int8", "uint8", "int16", "uint32", "int32", "int64", "uint64", ml_dtypes.int4):
        any_size = generator.integers(-(2**63), 2**63, (2, 7, 37)) >> generator.integers(
            64, size=37
        )
        programs[dtype] = on_integers, list(any_size.astype(dtype))
    for fmt in ("f16", "f32", "f64", "tf32", "e5m2fnuz", nc.Format(9, 30)):
        programs[fmt] = on_floats, [awkward(fmt, 7, 37, seed=seed, scale=9) for seed in (0, 1)]
    check_programs(target, programs, tmp_path)
