"""Large graphs, many calls and many shapes: the cost stays in proportion, and memory is bounded."""

import cProfile
import gc
import pstats
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import psutil
import pytest
from bits import assert_same_bits
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.backends.cpu.build import load_kernel
from narrowcast.schedule.access import Buffer
from narrowcast.schedule.arena import plan_arena

X = np.linspace(0.1, 0.9, 8).astype(ml_dtypes.bfloat16)


def logistic(operations):
    """Chaotic, so that every rounding shows in the result."""

    def function(x, rate):
        for _ in range(operations // 3 + 1):
            x = rate * (x - x * x)
        return x

    return function


def logistic_model(operations):
    trips = operations // 3 + 1
    steps = [("Mul", "x{0} x{0}", "s{0}"), ("Sub", "x{0} s{0}", "d{0}"), ("Mul", "r d{0}", "x{1}")]
    nodes = [
        node(op, inputs.format(at), output.format(at, at + 1))
        for at in range(trips)
        for op, inputs, output in steps
    ]
    proto = model_of(nodes, {"x0": ("float32", ["n"])}, [f"x{trips}"], {"r": np.float32(3.75)})
    model = nc.narrow(nc.onnx.load(proto), "bf16")
    return lambda x: model({"x0": x.astype(np.float32)})[f"x{trips}"]


def test_a_function_of_20_000_operations():
    function, rate = logistic(20_000), ml_dtypes.bfloat16(3.75)
    assert_same_bits(nc.jit(function)(X, rate), function(X, rate))


@pytest.mark.slow
def test_a_model_of_20_000_operations():
    assert_same_bits(logistic_model(20_000)(X), logistic(20_000)(X, ml_dtypes.bfloat16(3.75)))


def with_constants_in_a_line(x, count):
    constant = np.ones_like(x)
    for _ in range(count):
        constant = -constant
        x = x * constant
    return x


GROWING = {
    "gradient": lambda n: nc.grad(lambda x: logistic(n)(x, x).sum())(X),
    "carries": lambda n: nc.fori_loop(0, 2, lambda _, xs: [-x for x in xs], [X] * n),
    "constants": lambda n: nc.jit(lambda x: with_constants_in_a_line(x, n))(X),
    "model": lambda n: logistic_model(n)(X),
}


@pytest.mark.parametrize("name", GROWING)
def test_compiling_takes_steps_in_proportion_to_the_graph(name):
    def calls_for(size):
        profile = cProfile.Profile()
        profile.runcall(GROWING[name], size)
        return pstats.Stats(profile).total_calls

    for size in (40, 200):  # Their kernels are then compiled already.
        GROWING[name](size)
    assert calls_for(200) < 5.5 * calls_for(40)


def test_buffers_that_are_alive_together_never_overlap_and_space_is_reused():
    generator = random.Random(0)
    buffers = [
        Buffer(np.dtype(np.uint8), generator.choice([0, 1, 64, 200, 999])) for _ in range(300)
    ]
    spans = {x: (at, at + generator.randrange(20)) for at, x in enumerate(buffers)}
    steps = [SimpleNamespace(buffers=[x for x in buffers if at in spans[x]]) for at in range(320)]
    offsets, size = plan_arena(steps)
    for time in range(320):
        alive = [x for x, (first, last) in spans.items() if first <= time <= last]
        places = [at for x in alive for at in range(offsets[x], offsets[x] + x.nbytes)]
        assert len(set(places)) == len(places) and max(places, default=0) < size
    assert size <= 20 * 1024


def assert_no_growth(work):
    """Python's own objects are counted exactly, and the rest through the resident size."""

    def measure():
        gc.collect()
        return np.array([sys.getallocatedblocks(), psutil.Process().memory_info().rss])

    before = measure()
    work()
    objects, resident = measure() - before
    assert objects < 2000 and resident < 4 * 2**20, (objects, resident)


def make_100_000_calls():
    function, x = nc.jit(lambda x, k: (x * k, x.sum())), nc.asarray(X)
    model = nc.onnx.load(model_of([node("Neg", "x", "y")], {"x": ("float32", ["n"])}))

    def call(count):
        for k in range(count // 4):
            function(x, k), function(X[::2], 0.5), x + x, model({"x": np.ones(9, np.float32)})

    call(4)
    assert_no_growth(lambda: call(100_000))


def run_1_000_shapes(kind):
    def function(x):
        return (abs(x - x * x) + x) / np.sqrt(-x) + np.maximum(x, x)

    ops = ["Abs", "Neg", "Sqrt", "Relu", "Floor", "Ceil", "Reciprocal", "Identity"]
    nodes = [node(op, f"v{at}", f"v{at + 1}") for at, op in enumerate(ops)]
    model = nc.onnx.load(model_of(nodes, {"v0": ("float32", ["n"])}, ["v8"]))
    run = nc.jit(function) if kind == "function" else lambda x: model({"v0": x})

    def call(sizes):
        for size in sizes:
            run(np.ones(size, np.float32))

    call(range(1000, 1300))  # Fills every cache.
    kernels = load_kernel.cache_info().misses
    assert_no_growth(lambda: call(range(1300, 2000)))
    assert load_kernel.cache_info().misses - kernels <= 1


@pytest.mark.parametrize(
    "work", ["make_100_000_calls()", "run_1_000_shapes('function')", "run_1_000_shapes('model')"]
)
@pytest.mark.thorough
def test_memory_stays_bounded(work):
    """In a process of its own, where nothing that earlier tests left can change its size."""
    folders = [str(Path(__file__).parent), *sys.path]
    code = f"import sys; sys.path += {folders}; from {Path(__file__).stem} import *; {work}"
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
