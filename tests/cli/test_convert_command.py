"""`narrowcast convert`, as a user calls it."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from faulty_models import F32, rms_norm
from onnx_models import relative_error

import narrowcast as nc
from narrowcast.cli import main

SAMPLE = {"x": np.full((2, 8), 888, F32)}
COMMAND = "convert model.onnx --inputs in.npz --format f16"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = rms_norm()
    proto.graph.node[0].name = "[b]square\x1b[31m"
    external = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 100}
    onnx.save(proto, "model.onnx", **external)
    np.savez("in.npz", **SAMPLE)


@pytest.fixture
def command(capsys):
    def call(options):
        with pytest.raises(SystemExit) as exit_:
            main(f"{COMMAND} {options}".split())
        return exit_.value.code, *capsys.readouterr()

    return call


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_it_diagnoses_and_then_repairs(command):
    status, output, errors = command("-o out.onnx")
    assert (status, errors.splitlines()[-1]) == (0, "checking the new model on sample 1 of 1")
    assert output.endswith(f"wrote out.onnx, {Path('out.onnx').stat().st_size} bytes\n")
    parts = ["before: FAIL", "overflow: Mul at [b]square\\x1b[31m", "keep 3 of 6", "after:  PASS"]
    assert sorted(parts, key=output.index) == parts
    assert "\x1b" not in output
    assert nc.verify(nc.onnx.load("out.onnx"), SAMPLE).passed


def test_json_has_the_error_of_the_file(command):
    status, output, _ = command("-o out.onnx --json --metric l2")
    result = json.loads(output)
    assert (status, result["passed"], result["before"]["passed"]) == (0, True, False)
    assert [each["op"] for each in result["kept"]] == ["Mul", "ReduceMean", "Sqrt"]
    outputs = (nc.onnx.load(path)(SAMPLE)["y"] for path in (result["output"], "model.onnx"))
    assert result["error"] == pytest.approx(relative_error(*outputs), rel=1e-3)


def test_a_terminal_sees_progress(command, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "trying 3 nodes wide" in command("-o out.onnx")[2]


@pytest.mark.parametrize("as_json", ["", "--json"])
def test_a_missed_tolerance_writes_nothing(command, as_json):
    Path("out.onnx").write_text("earlier")
    before = contents()
    status, output, errors = command(f"-o out.onnx --tolerance 1e-9 {as_json}")
    assert status == 1
    assert "nothing written" in errors
    assert json.loads(output)["passed"] is False if as_json else "FAIL" in output
    assert contents() == before


@pytest.mark.parametrize(
    "output", ["model.onnx", "link.onnx", "in.npz", "weights.data", "weights", ".", "absent/x.onnx"]
)
def test_what_it_will_not_write(command, output):
    Path("link.onnx").symlink_to("model.onnx")
    before = contents()
    status, _, errors = command(f"-o {output}")
    assert status == 2
    assert "expected a" in errors
    assert contents() == before
