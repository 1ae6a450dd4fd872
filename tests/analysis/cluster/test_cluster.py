"""`verify`, `convert` and `sweep` on a real cluster, which these tests start on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

import faulty_models
import numpy as np
import onnx
import pytest
import tools
from faulty_models import F32, normal
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.analysis.cluster.workers import silent
from narrowcast.analysis.verdict.examination import Examination, comparison_of, workbench
from narrowcast.api.compiling.draws import same_draws
from narrowcast.api.program import program_of
from narrowcast.cli import main
from narrowcast.formats import FLOAT16
from narrowcast.transforms.precision.narrowing import Narrowing

SAMPLES = [{"x": normal(3, 8, seed=seed) * F32(888 if seed == 5 else 1)} for seed in range(9)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = tools.module("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            scheduler_port=0,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("workers"),
            silence_logs=100,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def address(client):
    """Every test must leave the cluster as it found it."""
    client.wait_for_workers(2)
    yield client.scheduler.address
    wait_until(lambda: not leftovers(client))


@pytest.fixture(scope="module")
def model():
    return nc.onnx.load(faulty_models.rms_norm())


def leftovers(client):
    scheduler = client.cluster.scheduler
    on_workers = client.run(lambda dask_worker: list(dask_worker.plugins), on_error="ignore")
    names = [*scheduler.plugins, *scheduler.worker_plugins, *sum(on_workers.values(), [])]  # noqa: RUF017
    return [*scheduler.tasks, *(name for name in names if name.startswith("narrowcast"))]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def untimed(result):
    fields = result if isinstance(result, dict) else result.to_json()
    return {key: x for key, x in fields.items() if not key.endswith("_seconds")}


@pytest.mark.thorough
def test_verify_gives_the_local_report(address, model):
    local = nc.verify(model, SAMPLES, "f16")
    assert (local.samples, local.findings[0].node) == (9, "square")
    assert untimed(nc.verify(model, iter(SAMPLES), "f16", scheduler=address)) == untimed(local)


def test_sweep_gives_the_local_reports(client, address, model):
    formats = ["f16", nc.Format(5, 4), "mxint8"]
    local, spread = (nc.sweep(model, SAMPLES, formats, scheduler=x) for x in (None, client))
    assert list(spread) == formats
    assert list(map(untimed, spread.values())) == list(map(untimed, local.values()))
    assert client.status == "running"


def test_convert_writes_the_local_model(address, model):
    options = {"operands": "e4m3fn", "tolerance": 0.2}
    local, spread = (
        nc.convert(model, SAMPLES, "f16", scheduler=x, **options) for x in (None, address)
    )
    assert "square" in local.kept
    assert untimed(spread) == untimed(local)
    assert spread.model.source.whole_proto() == local.model.source.whole_proto()


@pytest.mark.thorough
def test_the_trials_of_one_sample_spread_and_change_nothing(address, tmp_path):
    log = tmp_path / "processes"

    def metric(narrow, wide):
        with log.open("a") as file:
            print(os.getpid(), file=file)
        one, other = (np.asarray(x["x4"], np.float64) for x in (narrow, wide))
        return float(np.linalg.norm(one - other) / np.linalg.norm(other))

    def converted(scheduler):
        log.write_text("")
        steps, model = [], nc.onnx.load(faulty_models.layers(4))
        options = {"metric": metric, "tolerance": 0.005, "progress": steps.append}
        conversion = nc.convert(
            model, {"x0": normal(8, 32)}, "bf16", scheduler=scheduler, **options
        )
        return untimed(conversion), steps, Counter(log.read_text().split())

    (*local, here), (*spread, there) = converted(None), converted(address)
    assert spread == local
    assert there.pop(str(os.getpid()), 0) < here.total() / 2 < there.total()
    assert len(there) == 2


@pytest.mark.thorough
def test_a_trial_that_nobody_asks_for_neither_counts_nor_raises(address, model):
    def metric(narrow, wide):
        if np.array_equal(narrow["y"], wide["y"]):
            raise ZeroDivisionError
        return 1.0

    comparison = comparison_of(program_of(model), Narrowing(FLOAT16), metric, None, None)
    with workbench(comparison, SAMPLES[0], address, silent) as (samples, map_):
        experiments = Examination(comparison, samples, 2, map_, silent).experiments([0])
        narrow = experiments.trial(set())
        experiments.foresee([narrow, {}])
        assert experiments.count == 0
        assert (experiments.outcomes([narrow, narrow]), experiments.count) == ([(1, None)] * 2, 1)
        with pytest.raises(ZeroDivisionError):
            experiments.outcome({})


def test_workers_need_neither_the_files_nor_the_mode(address, tmp_path):
    proto = model_of(
        [node("MatMul", "x w", "y")], {"x": (F32, [3, 8])}, weights={"w": normal(8, 99)}
    )
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    model = nc.onnx.load(tmp_path / "m.onnx")
    for path in tmp_path.iterdir():
        path.unlink()
    with nc.math_mode("fast", precision="bf16"):
        local, spread = (nc.verify(model, SAMPLES, "f16", scheduler=x) for x in (None, address))
    assert untimed(spread) == untimed(local)
    assert "unless it is fused" in spread.assumptions
    assert spread.error > 2 * nc.verify(model, SAMPLES, "f16").error


def test_a_model_that_takes_many_parcels(address, model, monkeypatch):
    monkeypatch.setattr("narrowcast.analysis.cluster.scheduler.PARCEL_BYTES", 200)
    local, spread = (nc.verify(model, SAMPLES, "f16", scheduler=x) for x in (None, address))
    assert untimed(spread) == untimed(local)


def test_workers_draw_what_the_caller_draws(address):
    nodes = [node("RandomNormalLike", "x", "noise"), node("Add", "x noise", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [3, 8])}))
    with same_draws(5):
        local, spread = (nc.verify(model, SAMPLES, "f16", scheduler=x) for x in (None, address))
    assert local.passed and untimed(spread) == untimed(local)


def test_a_function_goes_once_to_each_worker(address, tmp_path):
    class Counted:
        def __init__(self):
            self.scale = 3

        def __setstate__(self, state):
            vars(self).update(state)
            with (tmp_path / "copies").open("a") as file:
                print(os.getpid(), file=file)

        def __call__(self, x):
            return np.tanh(x * self.scale)

    def one_buffer():
        buffer = np.empty((3, 8), F32)
        for sample in SAMPLES:
            buffer[...] = sample["x"]
            yield buffer

    local, spread = (
        nc.sweep(Counted(), one_buffer(), ["f16", "bf16"], scheduler=x) for x in (None, address)
    )
    assert list(map(untimed, spread.values())) == list(map(untimed, local.values()))
    copies = Counter((tmp_path / "copies").read_text().split())
    assert list(copies.values()) == [1, 1]
    assert str(os.getpid()) not in copies


def test_an_error_on_a_worker_arrives_as_itself(address, model):
    spoiled = [*SAMPLES[:2], {"x": np.full((3, 8), np.nan, F32)}, *SAMPLES]
    with pytest.raises(nc.Error, match=r"^expected finite outputs .* sample 3,") as caught:
        nc.verify(model, spoiled, "f16", scheduler=address)
    assert isinstance(caught.value, ValueError)
    with pytest.raises(ZeroDivisionError):
        nc.verify(model, SAMPLES, "f16", metric=lambda *_: 1 / 0, scheduler=address)


def test_what_cannot_be_sent_is_named(address, model):
    lock = threading.Lock()
    with pytest.raises(nc.Error, match=r"sent to a cluster: .*lock"):
        nc.verify(model, SAMPLES, "f16", metric=lambda *_: lock.locked(), scheduler=address)


@pytest.mark.parametrize(
    "verb", ["verify --format", "sweep --formats", "convert -o o.onnx --format"]
)
def test_the_commands(client, address, verb, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(faulty_models.rms_norm(), "m.onnx")
    os.mkdir("in")
    for number, sample in enumerate(SAMPLES):
        np.save(f"in/{number}.npy", sample["x"])

    def outcome(*more):
        with pytest.raises(SystemExit) as exit_:
            main([*f"{verb} f16 m.onnx --inputs in --json".split(), *more])
        return exit_.value.code, json.loads(capsys.readouterr().out, object_hook=untimed)

    local, tasks_before = outcome(), client.cluster.scheduler.n_tasks
    assert outcome("--scheduler", address) == local
    assert client.cluster.scheduler.n_tasks >= tasks_before + len(SAMPLES)


def test_a_killed_caller_leaves_nothing_behind(client, address):
    program = f"""
import os, numpy as np, narrowcast as nc
def samples():
    yield from [np.ones(3, np.float32)] * 2
    print("sent", flush=True)
    input()
nc.verify(np.tanh, samples(), "f16", scheduler={address!r})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as caller:
        assert caller.stdout.readline() == b"sent\n"
        assert leftovers(client)
        caller.kill()


def test_a_worker_killed_midway_changes_nothing(client, address, model, tmp_path):
    caller, doomed = os.getpid(), min(client.run(os.getpid).values())

    def metric(narrow, wide):
        if os.getpid() == doomed != caller:
            if (tmp_path / "has worked").exists():
                os.kill(doomed, signal.SIGKILL)
            (tmp_path / "has worked").touch()
        return float(np.abs(np.asarray(narrow["y"]) - np.asarray(wide["y"])).max())

    local, spread = (
        nc.verify(model, SAMPLES * 3, "f16", metric=metric, scheduler=x) for x in (None, address)
    )
    assert untimed(spread) == untimed(local)
    assert doomed not in client.run(os.getpid).values()


@pytest.mark.slow
def test_a_sample_that_kills_every_worker(address, model):
    with pytest.raises(nc.Error, match=r"every worker .* died"):
        nc.verify(model, SAMPLES[0], "f16", metric=lambda *_: os._exit(1), scheduler=address)


@pytest.mark.thorough
def test_a_scheduler_that_is_not_there(model):
    tools.module("distributed")
    with socket.socket() as reserved:  # Bound, so nobody else has it, and not listening.
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(nc.Error, match=f"cannot reach a Dask scheduler at {address}"):
            nc.verify(model, SAMPLES, "f16", scheduler=address)
    for wrong in ("", 8786, "pigeon://127.0.0.1:1", "tcp://127.0.0.1:port"):
        with pytest.raises(nc.Error, match="Dask"):
            nc.verify(model, SAMPLES, "f16", scheduler=wrong)


def test_without_dask(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(nc.Error, match=r"pip install '\.\[dask\]'"):
        nc.verify(model, SAMPLES, "f16", scheduler="pigeon://127.0.0.1:1")


def test_an_engine_and_its_observed_values_go_to_the_workers(client):
    model = nc.onnx.load(faulty_models.rms_norm())
    options = {
        "engine": "onnxruntime-cpu",
        "observed": lambda x: [np.asarray(model(x)["y"]) * 1.01],
    }
    here, there = (
        nc.verify(model, SAMPLES[4:6], "f16", scheduler=x, **options) for x in (None, client)
    )
    assert there.explained is False and (there.error, there.observed) == (here.error, here.observed)
