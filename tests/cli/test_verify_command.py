"""The options of `narrowcast verify` that reach the diagnosis."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import model_of, node

from narrowcast.cli import main

WEIGHT = np.random.default_rng(0).normal(size=(32, 32))


@pytest.fixture
def verify(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, dtype in (("model", "f4"), ("half", "f2")):
        weights = {"w": WEIGHT.astype(dtype)}
        model = model_of([node("MatMul", "x w", "y")], {"x": (dtype, [32])}, weights=weights)
        onnx.save(model, f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    Path("in.json").write_text(json.dumps({"x": WEIGHT[0].tolist()}))

    def run(arguments):
        with pytest.raises(SystemExit) as ended:
            main(["verify", "--inputs", "in.json", *arguments.split()])
        return ended.value.code, *capsys.readouterr()

    return run


def test_operands(verify):
    assert verify("model.onnx --format f16 --tolerance 0.01")[0] == 0
    status, output, _ = verify("model.onnx --format f16 --tolerance 0.01 --operands mxfp4 --json")
    (finding,) = json.loads(output)["findings"]
    assert (status, finding["node"], finding["op"], finding["kind"]) == (
        1,
        "y",
        "MatMul",
        "precision",
    )


def test_without_a_format_the_model_must_be_narrow(verify):
    assert verify("half.onnx")[1].startswith("PASS in float16")
    status, _, error = verify("model.onnx")
    assert status == 2
    assert "expected a format" in error


def test_the_page_is_written(verify):
    assert verify("model.onnx --format f16 --html page.html")[0] == 0
    assert "MatMul" in Path("page.html").read_text()


@pytest.mark.parametrize("name", ["model.onnx", "model.data", "in.json"])
def test_the_page_never_replaces_an_input(verify, name):
    before = Path(name).read_bytes()
    assert verify(f"model.onnx --format f16 --html {name}")[0] == 2
    assert Path(name).read_bytes() == before


def test_a_log_gets_each_kind_of_step_once(verify):
    lines = verify("model.onnx --format f16 --tolerance 1e-4 --inputs in.json")[2].splitlines()
    assert lines[0] == "measuring sample 1 of 2"
    assert {line.split()[0] for line in lines} == {"measuring", "trying", "estimating"}


def test_a_terminal_gets_a_status_line(verify):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "narrowcast", "verify", "model.onnx", "--format", "f16"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as job:
        os.close(terminal)
        shown = b""
        with open(reader, "rb", buffering=0) as screen, suppress(OSError):  # How a terminal ends.
            while chunk := screen.read(4096):
                shown += chunk
        assert job.stdout.read().startswith(b"PASS")
    assert b"sample 1" in shown


def test_an_engine_and_what_it_gave(verify):
    x, w = (each.astype("f2").astype("f8") for each in (WEIGHT[0], WEIGHT))
    Path("set").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array((x @ w).astype("f2")), "set/output_0.pb")
    np.savez("wrong.npz", x=x, y=x @ w * 1.01)
    np.savez("other.npz", z=x)
    status, output, _ = verify("half.onnx --engine onnxruntime-cpu --observed set")
    assert status == 0 and output.startswith("PASS in float16 on onnxruntime-cpu: ")
    assert "--engine onnxruntime-cpu" in output and "rounding explains 1 of 1 value" in output
    status, output, _ = verify("half.onnx --observed wrong.npz --json")
    report = json.loads(output)
    assert (status, report["passed"], report["explained"]) == (1, True, False)
    status, _, errors = verify("half.onnx --observed other.npz")
    assert status == 2 and "other.npz: expected values of the model" in errors
