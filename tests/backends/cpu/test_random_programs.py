"""Compiled code equals the interpreter bit for bit, and stays inside its buffers."""

import subprocess
import sys
from pathlib import Path

import pytest
from bits import assert_same_bits, run_on, runnable_targets
from random_programs import random_program

import narrowcast as nc
from narrowcast.backends.cpu.schedule import calls, groups, launches


@pytest.fixture(autouse=True)
def pedantic_and_finely_divided(monkeypatch):
    """With these limits, arrays of a testable size are split into chunks and shared by threads."""
    monkeypatch.setattr(launches, "OPERATIONS_PER_THREAD", 64)
    monkeypatch.setattr(launches, "CHUNK_ELEMENTS", 300)
    monkeypatch.setattr(calls, "LONG_STREAM", 600)
    monkeypatch.setattr(groups, "SMALL_ELEMENTS", 40)
    with nc.math_mode("pedantic"):
        yield


def assert_equals_interpreter(program, arguments, *results):
    expected = nc.jit(program, device="reference")(*arguments)
    for outputs in results:
        for actual, wanted in zip(outputs, expected, strict=True):
            assert actual.dtype == wanted.dtype
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize(
    "seed",
    [*range(150), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(150, 1000))],
)
def test_on_one_and_two_threads(seed, set_threads):
    program, arguments = random_program(seed)
    results = []
    for threads in (1, 2):
        set_threads(threads)
        results.append(nc.jit(program)(*arguments))
    assert_equals_interpreter(program, arguments, *results)


@pytest.mark.parametrize("target", runnable_targets(), ids=lambda target: target.name)
@pytest.mark.parametrize("seed", range(2000, 2020))
def test_on_every_vector_width(seed, target):
    program, arguments = random_program(seed)
    assert_equals_interpreter(program, arguments, run_on(target, program, *arguments))


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect from the C library")
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.thorough
def test_nothing_is_touched_beside_a_buffer(side):
    script = Path(__file__).with_name("guarded_run.py")
    finished = subprocess.run([sys.executable, script, side], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout.strip()) == (0, "60 programs"), finished.stderr
