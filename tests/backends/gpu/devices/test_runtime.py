"""Memory, weights, errors, threads and signals on a GPU, and the tools that run models there."""

import gc
import itertools
import json
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from onnx_models import model_of, node
from typer.testing import CliRunner

import narrowcast as nc
from narrowcast.backends.device import IDLE_SHARE
from narrowcast.backends.registry import open_device
from narrowcast.cli.app import app

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


def spy(monkeypatch, device, method):
    """The arguments of each call of a device's method from now on."""
    calls, original = [], getattr(device, method)
    monkeypatch.setattr(device, method, lambda *args: (calls.append(args), original(*args))[1])
    return calls


def test_repeated_calls_allocate_nothing(gpu, monkeypatch):
    function = nc.jit(lambda x: -x, device=gpu)
    function(function(VALUES))
    allocations = spy(monkeypatch, open_device(gpu), "_allocate")
    results = [function(function(VALUES)).tolist() for _ in range(50)]
    assert not allocations and results[-1] == VALUES.tolist()


def test_the_pool_keeps_only_its_share(gpu, monkeypatch):
    device = open_device(gpu)
    gc.collect()
    device.trim()
    monkeypatch.setattr(device, "memory_bytes", 2**20 * IDLE_SHARE)
    freed, blocks = spy(monkeypatch, device, "_free"), [device.allocate(2**19) for _ in range(3)]
    del blocks[:2]
    assert not freed
    del blocks[0]
    assert len(freed) == 3


def test_running_out_of_memory_is_an_error_and_no_more(gpu):
    x = nc.asarray(VALUES, device=gpu)
    with pytest.raises(MemoryError, match=f"cannot allocate .* bytes on {gpu}") as caught:
        -np.broadcast_to(x, (2**36, 4, 6))
    assert isinstance(caught.value, nc.Error)
    assert_same_bits(-x, -VALUES)


def test_weights_are_uploaded_once_for_all_shapes_and_freed_with_the_model(gpu, monkeypatch):
    weights = np.linspace(0, 1, 6, dtype=np.float32)
    proto = model_of([node("Add", "x w", "y")], {"x": ("f4", ["n", 6])}, weights={"w": weights})
    model, x = nc.onnx.load(proto), nc.asarray(VALUES, device=gpu)
    np.negative(x)  # The device's first program is a trial of its arithmetic.
    uploads = spy(monkeypatch, open_device(gpu), "upload")
    for rows in (slice(4), slice(2), slice(1, 4)):
        assert_same_bits(model({"x": x[rows]})["y"], VALUES[rows] + weights)
    (memory,) = (weakref.ref(to) for to, source in uploads if source.dtype == np.uint32)
    uploads.clear()
    assert memory()
    del model
    gc.collect()
    assert not memory()


def test_a_bad_index_stops_the_run_and_not_the_next(gpu):
    take = nc.jit(lambda x, at: x[at], device=gpu)
    with pytest.raises(IndexError, match=r"index 1000000 "):
        take(VALUES, np.array([0, 10**6]))
    assert_same_bits(take(VALUES, np.array([3, -1])), VALUES[[3, -1]])


def endless(x, at, step):
    return nc.while_loop(lambda s: s[1] >= 0, lambda s: (s[0] + x[s[1]], s[1] + step), (x[0], at))


def test_a_bad_index_ends_a_loop(gpu):
    with pytest.raises(IndexError, match=r"index 4 "):
        nc.jit(endless, device=gpu)(VALUES, np.int64(0), np.int64(1))


def test_ctrl_c_ends_a_loop(gpu, monkeypatch):
    function = nc.jit(endless, device=gpu)
    function(VALUES, np.int64(3), np.int64(-1))
    device, reads = open_device(gpu), itertools.count()

    def download(*args, original=device.download):
        if next(reads) == 20:
            os.kill(os.getpid(), signal.SIGINT)
        original(*args)

    monkeypatch.setattr(device, "download", download)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        function(VALUES, np.int64(0), np.int64(0))
    signal.signal(signal.SIGINT, before)
    with ThreadPoolExecutor(1) as other:  # The device's lock was let go.
        total, _ = other.submit(function, VALUES, np.int64(3), np.int64(-1)).result(60)
    assert_same_bits(total, VALUES[0] + VALUES.sum(0))


def test_threads_share_a_function(gpu):
    function = nc.jit(lambda x: x - x.sum(0), device=gpu)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: function(VALUES * n), range(100)))
    for n, result in enumerate(results):
        assert_same_bits(result, VALUES * n - (VALUES * n).sum(0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_an_error(gpu):
    x = nc.asarray(VALUES, device=gpu)
    if not (child := os.fork()):
        try:
            x.tolist()
        except nc.Error as error:
            os._exit(0 if "forked" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(x, VALUES)


def test_verify_takes_a_function_with_arrays_on_the_device(gpu):
    x = nc.asarray(VALUES * 100, device=gpu)
    reports = [nc.verify(lambda x: x * x, (each,), "f16") for each in (x, x.to_device("cpu"))]
    assert [(x.error, [y.kind for y in x.findings]) for x in reports] == [(None, ["overflow"])] * 2


@pytest.fixture
def run(gpu, tmp_path):
    """Runs a command on a model that overflows in float16."""
    nodes = [node("Mul", "x x", "square"), node("Sqrt", "square", "y")]
    proto = onnx.shape_inference.infer_shapes(model_of(nodes, {"x": ("f4", [4, 6])}))
    onnx.save(proto, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=VALUES * 99.9)

    def run(command, *options, device=gpu):
        shared = [tmp_path / "m.onnx", "--inputs", tmp_path / "x.npz", "--device", device]
        done = CliRunner().invoke(app, [command, *map(str, (*shared, *options))])
        assert isinstance(done.exception, SystemExit | None), done.exception
        return done

    return run


def test_the_commands_give_what_they_give_on_the_cpu(gpu, run, tmp_path):
    def timeless(value):
        if isinstance(value, dict):
            return {key: timeless(x) for key, x in value.items() if "second" not in key}
        return list(map(timeless, value)) if isinstance(value, list) else value

    for command in (
        ("verify", "--format", "f16"),
        ("sweep", "--formats", "f16,bf16"),
        ("convert", "--format", "f16", "-o", tmp_path / "out.onnx"),
    ):
        reports = (json.loads(run(*command, "--json", device=x).stdout) for x in (gpu, "cpu"))
        assert timeless(next(reports)) == timeless(next(reports))
    assert run("run", "-o", tmp_path / "y.npz").exit_code == 0
    assert_same_bits(np.load(tmp_path / "y.npz")["y"], np.sqrt((VALUES * 99.9) ** 2))


def test_perf_shows_each_launch(run):
    assert "Mul Sqrt" in run("perf").stdout
