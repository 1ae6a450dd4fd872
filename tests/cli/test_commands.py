"""`run`, `perf` and `verify`, as a user calls them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx_models import MINILM, model_of, node
from paths import ROOT

from narrowcast.backends.cpu.runtime.executable import ExactExecutable
from narrowcast.cli import machine, main

TABLE = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
SAMPLE = {"ids": [1, 9, 3], "scale": [0.7]}
INPUTS = {"ids": ("int64", ["length"]), "scale": ("float32", [1])}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [
        node("Gather", "table ids", "rows"),
        node("Mul", "rows scale", "file", name="[b]\x1b[31m"),
    ]
    onnx.save(model_of(nodes, INPUTS, ["file"], {"table": TABLE}), "model.onnx")
    Path("in.json").write_text(json.dumps(SAMPLE))
    np.savez("in.npz", **SAMPLE, labels=np.array([{}], object))


@pytest.fixture
def command(capsys):
    def call(line):
        with pytest.raises(SystemExit) as exit_:
            main(line.split())
        return exit_.value.code, *capsys.readouterr()

    return call


@pytest.mark.parametrize("inputs", ["in.json", "in.npz"])
def test_run(command, inputs):
    assert command(f"run model.onnx --inputs {inputs} --format bf16 -o out.npz")[0] == 0
    expected = TABLE[SAMPLE["ids"]].astype(bfloat16) * bfloat16(0.7)
    with np.load("out.npz") as saved:
        assert saved["file"].dtype == np.float32
        assert saved["file"].tolist() == expected.tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_other_programs_save_it(command, encoding):
    Path("IN.JSON").write_text(
        json.dumps(SAMPLE | {"ids": [1.0, 9.0, 3.0]}, indent=1), encoding, newline="\r\n"
    )
    errors = [
        json.loads(command(f"verify model.onnx --format f16 --json --inputs {name}")[1])["error"]
        for name in ("in.json", "IN.JSON")
    ]
    assert errors[0] == errors[1] > 0


def test_verify_passes_and_fails(command):
    line = "verify model.onnx --inputs in.json --inputs in.npz --format bf16"
    status, output, _ = command(line)
    assert (status, output.split()[0]) == (0, "PASS")
    assert "2 samples" in output
    status, output, _ = command(f"{line} --tolerance 1e-6 --json")
    assert (status, json.loads(output)["passed"]) == (1, False)
    assert json.loads(command(f"{line} --keep Mul --json")[1])["error"] == 0


def test_overflow_is_null_in_json_and_names_stay_text(command):
    Path("big.json").write_text(json.dumps([SAMPLE, SAMPLE | {"scale": [1e9]}]))
    status, output, _ = command("verify model.onnx --inputs big.json --format f16 --json")
    assert (status, json.loads(output)["error"]) == (1, None)
    assert (
        r"overflow: Mul at [b]\x1b[31m"
        in command("verify model.onnx --inputs big.json --format f16")[1]
    )


def test_random_inputs_give_a_weak_verdict(command):
    assert "verdict is weak" in command("verify model.onnx --format f16")[1]


def test_perf(command):
    status, output, _ = command("perf model.onnx --format bf16")
    assert status == 0
    assert "bf16: " in output
    assert "Gather Mul" in output
    assert "GB/s" in output


def test_perf_shows_a_product_with_its_plan_nodes_and_share_of_the_peak(command, monkeypatch):
    nodes = [node("MatMul", "x x", "p", name="/[b]/one"), node("Relu", "p", "y", name="/[b]/two")]
    onnx.save(model_of(nodes, {"x": ("float32", [8, 8])}), "square.onnx")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(machine, "bandwidth", lambda device: 8 * 8 * 4 * 2 / 0.001)
    monkeypatch.setattr(machine, "peak", lambda plan, device: 8**3 / 0.0005)
    monkeypatch.setattr(
        ExactExecutable, "profile", lambda self, _: [(step, 0.002) for step in self.program.steps]
    )
    status, output, _ = command("perf square.onnx --math-mode pedantic")
    assert status == 0
    assert "plan 1: kernel matmul: float32 x float32, compute float32" in output
    row = "2.000 100.0% 1 50% 25% MatMul Relu [8x8x8] plan 1 /[b]/{one, two}"
    assert row in " ".join(output.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx --inputs in.json", "absent.onnx: no such file"),
        (". --inputs in.json", "Is a directory"),
        ("cut.onnx --inputs in.json", "cut.onnx is damaged"),
        ("empty.onnx --inputs in.json", "empty.onnx is damaged"),
        ("in.json --inputs in.json", "not an ONNX model"),
        ("hf://owner --inputs in.json", "hf://owner/repository/path"),
        ("odd.onnx --inputs in.json", "not supported: StringConcat (2), StringSplit (1)"),
        ("model.onnx --inputs absent.npz", "absent.npz: no such file"),
        ("model.onnx --inputs model.onnx", "one of .npz, .npy"),
        ("model.onnx --inputs cut.npz", "cannot read cut.npz"),
        ("model.onnx --inputs cut.json", "line 1"),
        ("model.onnx --inputs pickled.npz", "is a pickle"),
        ("model.onnx --inputs missing.json", "missing input 'scale'"),
        ("model.onnx --inputs shape.json", "expected int64[length]; got shape (1, 1)"),
        ("model.onnx --inputs type.json", "input 'ids': expected int64; got float64"),
        ("model.onnx --inputs null.json", "input 'ids'"),
        ("model.onnx --inputs range.json", "index 10 is out of range in Gather at rows"),
        ("model.onnx --inputs in.json --format fp8", "ambiguous"),
        ("model.onnx --inputs in.json --keep Conv", "matches nothing"),
        ("model.onnx --inputs in.json --threads 0", "number of threads"),
        ("model.onnx --inputs in.json --device tpu", "cpu, reference"),
        ("model.onnx --inputs in.json --math-mode quick", "pedantic"),
    ],
)
@pytest.mark.parametrize("verb", ["verify", "perf", "run -o out.npz"])
def test_bad_input(command, verb, arguments, message):
    for name in ("model.onnx", "in.npz", "in.json"):
        Path(name).with_stem("cut").write_bytes(Path(name).read_bytes()[:-9])
    Path("empty.onnx").touch()
    odd = [node("StringConcat", "ids ids", name) for name in "ab"] + [
        node("StringSplit", "a", "y z")
    ]
    onnx.save(model_of(odd, INPUTS), "odd.onnx")
    np.savez("pickled.npz", ids=np.array([{}], object), scale=[1])
    Path("missing.json").write_text('{"ids": [1]}')
    for name, ids in {"shape": [[1]], "type": [1.5], "null": [None], "range": [10]}.items():
        Path(f"{name}.json").write_text(json.dumps(SAMPLE | {"ids": ids}))
    status, output, errors = command(f"{verb} --format bf16 {arguments}")
    assert (status, output) == (2, "")
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert not Path("out.npz").exists()


@pytest.mark.parametrize("output", ["in.npz", "model.onnx", "absent/out.npz", "."])
def test_run_never_overwrites_its_inputs(command, output):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert command(f"run model.onnx --inputs in.npz -o {output}")[0] == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("output", ["out.json", "out.npy", "out"])
def test_run_writes_no_archive_under_another_kind_of_name(command, output):
    status, _, errors = command(f"run model.onnx --inputs in.npz -o {output}")
    assert status == 2 and ".npz or .safetensors" in errors
    assert not Path(output).exists()


def test_the_main_job():
    sentences = ROOT / "examples" / "sentences.json"
    arguments = ["verify", MINILM, "--format", "bf16", "--inputs", sentences]
    finished = subprocess.run(
        [sys.executable, "-m", "narrowcast", *arguments], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith("PASS in bfloat16: error 0.02")
    assert " ms narrow, " in finished.stdout
