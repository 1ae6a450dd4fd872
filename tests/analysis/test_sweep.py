"""`sweep`, in Python and on the command line."""

import json

import numpy as np
import onnx
import pytest
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.cli import main

GENERATOR = np.random.default_rng(0)
WEIGHTS = {
    "table": GENERATOR.standard_normal((100, 64), np.float32),
    "w": GENERATOR.standard_normal((32, 64), np.float32),
    "b": GENERATOR.standard_normal(32, np.float32),
}
NODES = [
    node("Gather", "table ids", "rows"),
    node("Tanh", "rows", "squashed"),
    node("Transpose", "w", "columns"),
    node("MatMul", "squashed columns", "product"),
    node("Add", "product b", "y"),
]
PROTO = model_of(NODES, {"ids": ("int64", ["length"])}, weights=WEIGHTS)
SAMPLES = [{"ids": [1, 5, 9]}, {"ids": [99]}]


def test_each_report_is_that_of_verify():
    model = nc.onnx.load(PROTO)
    reports = nc.sweep(model, iter(SAMPLES), ["f16", nc.Format(5, 4), "mxfp4"])
    assert list(reports) == ["f16", nc.Format(5, 4), "mxfp4"]
    assert reports["f16"].error == nc.verify(model, SAMPLES, "f16").error
    assert reports["mxfp4"].error == nc.verify(model, SAMPLES, "f32", operands="mxfp4").error
    assert [report.tolerance for report in reports.values()] == [0.01, 0.1, 0.1]
    assert {report.samples for report in reports.values()} == {2}


@pytest.mark.parametrize(
    ("fmt", "options", "bits"),
    [
        ("bf16", {}, (16, 16, 16)),
        ("e5m4", {"keep": "MatMul"}, (10, 32, 10)),
        ("bf16", {"operands": "e4m3fn"}, (16, 8, 16)),
        ("nvfp4", {}, (32, 4.5, 32)),
    ],
)
def test_weight_size(fmt, options, bits):
    report = nc.sweep(nc.onnx.load(PROTO), SAMPLES, fmt, **options)[fmt]
    sizes = [weight.size for weight in WEIGHTS.values()]
    assert (report.weight_bytes, report.wide_weight_bytes) == (
        np.dot(sizes, bits) / 8,
        4 * sum(sizes),
    )


def test_a_function_with_weights_inside_and_outside_a_loop():
    def function(x):
        bias = nc.asarray(WEIGHTS["b"])
        return nc.fori_loop(0, 2, lambda _, x: np.tanh(x @ WEIGHTS["w"][:, :32] + bias), x)

    report = nc.sweep(function, WEIGHTS["b"], ["bf16"])["bf16"]
    assert (report.weight_bytes, report.wide_weight_bytes) == (33 * 32 * 2, 33 * 32 * 4)


def test_the_command(tmp_path, monkeypatch, capsys):
    def command(line):
        with pytest.raises(SystemExit) as exit_:
            main(["sweep", "model.onnx", *line.split()])
        return exit_.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    onnx.save(PROTO, "model.onnx")
    (tmp_path / "in.json").write_text(json.dumps(SAMPLES))
    status, output, _ = command("--inputs in.json --formats f16,e2m1fn")
    assert status == 0
    assert [line.split()[:2] for line in output.splitlines()[1:]] == [
        ["f16", "PASS"],
        ["e2m1fn", "FAIL"],
    ]
    result = json.loads(command("--formats bf16,mxint8 --operands e4m3fn,mxfp4 --json")[1])
    assert list(result["formats"]) == ["bf16+e4m3fn", "bf16+mxfp4", "mxint8"]
    assert "weak" in result["notes"][0]
    assert command("--formats bf16,fp8")[::2] == (2, command("--formats fp8")[2])
    assert "at least one format" in command("--formats ,")[2]
