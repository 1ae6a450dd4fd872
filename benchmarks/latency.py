"""What is not a kernel: starting, compiling, calling, and the memory that a model takes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import huggingface_hub
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from onnx import helper

import narrowcast as nc
from benchmarks.harness import ROUNDS, median_seconds

BATCH = 200
"""Calls to a turn of the clock, which itself takes a noticeable share of one."""

PRELUDE = """
import json, sys, time
clock, figures = time.perf_counter, {}
"""

IMPORT = """
start = clock()
__import__(sys.argv[1])
figures["import"] = clock() - start
"""

FIRST_CALLS = """
import ml_dtypes, numpy as np
if sys.argv[1] == "jax":
    import jax as library, jax.numpy as xp
else:
    import narrowcast as library, numpy as xp
x = np.linspace(1, 2, 1024).astype(ml_dtypes.bfloat16)
functions = {
    "first": lambda x: xp.tanh(x * x + x) * x - x,
    "second": lambda x: xp.exp(x / 3 - x) * x + x,
}
for name, function in functions.items():
    start = clock()
    np.asarray(library.jit(function)(x))
    figures[name] = clock() - start
"""

MINILM = """
start = clock()
import numpy as np

def megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(field))

def run(*shape):
    ones = np.ones(shape, np.int64)
    words = 1000 + 7919 * np.arange(ones.size).reshape(shape) % 19000
    return model({"input_ids": words, "attention_mask": ones, "token_type_ids": 0 * ones})

def peak_of(name, shape):
    with open("/proc/self/clear_refs", "w") as refs:
        refs.write("5")  # The peak starts again from here.
    before = megabytes("VmRSS")
    run(*shape)
    figures[f"{name} peak"] = peak = megabytes("VmHWM")
    figures[f"{name} growth"] = peak - before

if sys.argv[1] == "onnxruntime":
    import functools, onnxruntime
    model = functools.partial(onnxruntime.InferenceSession(sys.argv[2]).run, None)
else:
    import narrowcast as nc
    model = nc.narrow(nc.onnx.load(sys.argv[2]), "bf16")
figures["loading peak"] = megabytes("VmHWM")
peak_of("1x128", (1, 128))
figures["first result"] = clock() - start
peak_of("8x128", (8, 128))
figures["process peak"] = max(figures[f"{name} peak"] for name in ("loading", "1x128", "8x128"))
figures["private"] = megabytes("RssAnon")
"""


def in_new_processes(script, contenders, warm=()):
    """The median of each figure that `script` sets, for each contender's arguments.

    Bytecode is cached, as after an installation. Kernels are cached only for those in `warm`.
    """
    runs = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        for turn in range(ROUNDS + 1):
            for number, (name, arguments) in enumerate(contenders.items()):
                kernels = f"{folder}/kernels{number}.{0 if name in warm else turn}"
                program = f"{PRELUDE}{script}print(json.dumps(figures))"
                printed = subprocess.check_output(
                    [sys.executable, "-c", program, *arguments],
                    env=environment | {"NARROWCAST_CACHE_DIR": kernels},
                )
                runs[name].append(json.loads(printed))
    return {
        name: {key: statistics.median(run[key] for run in rest) for key in first}
        for name, (first, *rest) in runs.items()
    }


def report(title, ours, peer, theirs, unit, *, ratio=None, limit=None):
    """Less is better. The mark is a `ratio` to the peer, or a `limit` of our own."""
    verdict = ""
    if ratio or limit:
        is_met = theirs >= ratio * ours if ratio else ours <= limit
        mark = f"{ratio}x" if ratio else f"{limit} {unit}"
        verdict = f" (mark {mark}: {'met' if is_met else 'MISSED'})"
    print(f"{title}: {theirs / ours:.2f}x {peer}{verdict}")
    for name, figure in (("narrowcast", ours), (peer, theirs)):
        print(f"    {name:<24}{figure:10.3f} {unit}", flush=True)


def start():
    found = in_new_processes(IMPORT, {name: [name] for name in ("narrowcast", "jax")})
    ours, theirs = found["narrowcast"]["import"], found["jax"]["import"]
    report("import, with NumPy", ours, "jax", theirs, "s", limit=0.3)
    found = in_new_processes(FIRST_CALLS, {name: [name] for name in ("narrowcast", "jax")})
    for which in ("first", "second"):
        title = f"first call of a process's {which} five-operation function, cold cache"
        ours, theirs = (1e3 * figures[which] for figures in found.values())
        report(title, ours, "jax.jit", theirs, "ms", ratio=1)


def calls():
    def function(x, y):
        return x * y + x

    def repeat(call, *arguments):
        for _ in range(BATCH):
            result = call(*arguments)
        np.asarray(result)  # JAX may not have finished before this.

    x = np.linspace(1, 2, 8).astype(ml_dtypes.bfloat16)
    mine, theirs, compiled = nc.asarray(x), jnp.asarray(x), (nc.jit(function), jax.jit(function))
    weights, bias = x.copy(), 2.0  # JAX reads these once, and we at each call.
    closures = [library.jit(lambda x: x * weights + bias) for library in (nc, jax)]
    for title, functions, arguments, mark in [
        ("compiled, on NumPy arrays", compiled, [(x, x)] * 2, 1),
        ("compiled, on its own arrays", compiled, [(mine, mine), (theirs, theirs)], 1),
        ("compiled, with a Python number", compiled, [(mine, 2.0), (theirs, 2.0)], None),
        ("compiled, closing over an array and a number", closures, [(mine,), (theirs,)], 1),
        ("two eager operations", [function] * 2, [(mine, mine), (theirs, theirs)], None),
    ]:
        pairs = enumerate(zip(functions, arguments, strict=True))
        turns = {side: partial(repeat, call, *given) for side, (call, given) in pairs}
        ours, peers = (1e6 * seconds / BATCH for seconds in median_seconds(turns).values())
        report(f"a call on 8 values, {title}", ours, "jax", peers, "us", ratio=mark)


def model_start():
    """Memory is read from Linux's /proc."""
    repository, file = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    path = huggingface_hub.hf_hub_download(repository, file)
    contenders = {
        "onnxruntime": ["onnxruntime", path],
        "cold cache": ["narrowcast", path],
        "warm cache": ["narrowcast", path],
        "warm cache, by hf://": ["narrowcast", f"hf://{repository}/{file}"],
    }
    found = in_new_processes(MINILM, contenders, warm=["warm cache", "warm cache, by hf://"])
    peer = found.pop("onnxruntime")

    def against_peer(title, case, key, unit, **mark):
        title = f"MiniLM in bf16, {case}, {title}"
        report(title, found[case][key], "onnxruntime float32", peer[key], unit, **mark)

    for case, limit in zip(found, (4, 1.5, 1.5), strict=True):
        against_peer("first result, imports included", case, "first result", "s", limit=limit)
    for case in ("cold cache", "warm cache"):
        for key in ("1x128 peak", "8x128 peak"):
            against_peer(f"{key} once loaded", case, key, "MB", ratio=1)
        for key in ("process peak", "private", "1x128 growth", "8x128 growth"):
            against_peer(f"memory, {key}", case, key, "MB")


def scaling():
    """Ten times the work should take about ten times as long."""

    def chain(size, x):
        for _ in range(size // 2):
            x = x * x - x
        return x

    def products(size, x):
        for _ in range(size // 2):
            x = x @ x - x
        return x

    def model(size):
        nodes = [helper.make_node("MatMul", [f"v{at}"] * 2, [f"v{at + 1}"]) for at in range(size)]
        ends = [[helper.make_tensor_value_info(f"v{at}", 1, [8, 8])] for at in (0, size)]
        proto = helper.make_model(helper.make_graph(nodes, "chain", *ends))
        return nc.narrow(nc.onnx.load(proto), "bf16")({"v0": np.eye(8, dtype=np.float32)})

    x = nc.asarray(np.eye(8), "bf16")
    for title, work in {
        "a chain": lambda size: nc.jit(partial(chain, size))(x),
        "products": lambda size: nc.jit(partial(products, size))(x),
        "a wide graph": lambda size: nc.jit(lambda xs: [-x for x in xs])([x] * size),
        "a gradient": lambda size: nc.grad(lambda x: chain(size, x).sum())(x),
        "an ONNX model": model,
    }.items():
        seconds = {}
        for size in (2_000, 2_000, 20_000):  # The first also compiles the kernels.
            begin = time.perf_counter()
            work(size)
            seconds[size] = time.perf_counter() - begin
        _report_growth(f"compiling {title}, 20,000 operations to 2,000", *seconds.values())
    for title, function in {"a chain": partial(chain, 6), "softmax": nc.softmax}.items():
        arrays = {rows: nc.asarray(np.ones((rows, 1024)), "bf16") for rows in (8_000, 80_000)}
        compiled = nc.jit(function)
        seconds = median_seconds({rows: partial(compiled, x) for rows, x in arrays.items()})
        _report_growth(f"running {title}, 80,000 rows to 8,000", *seconds.values())


def _report_growth(title, small, large):
    print(f"{title}: {large / small:.1f}x the time ({large:.3f} s, {small:.3f} s)", flush=True)
