"""What a program is compared with, and which of its outputs are."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from faulty_models import F32, normal
from onnx_models import model_of, node, onnxruntime_session, relative_error

import narrowcast as nc
from narrowcast.cli import main

WEIGHT, SAMPLE = normal(64, 64) / 8, {"x": normal(8, 64, seed=1)}
LARGE = {"x": np.full((2, 8), 888, F32)}


def linear(dtype=F32, output="y", weight=WEIGHT):
    inputs = {"x": (dtype, ["rows", 64])}
    return model_of([node("MatMul", "x w", output)], inputs, [output], {"w": weight.astype(dtype)})


def quantised(steps):
    scale = abs(WEIGHT).max() / steps
    nodes = [node("DequantizeLinear", "codes scale", "w"), node("MatMul", "x w", "y")]
    weights = {"codes": np.int8(np.rint(WEIGHT / scale)), "scale": F32(scale)}
    return model_of(nodes, {"x": (F32, ["rows", 64])}, weights=weights)


def norm(dtype):
    nodes = [
        node("Mul", "x x", "square"),
        node("Sqrt", "square", "root"),
        node("Div", "x root", "y"),
    ]
    return model_of(nodes, {"x": (dtype, [2, 8])})


@pytest.mark.parametrize("fmt", [None, "f16"])
def test_a_float16_model_is_not_compared_with_itself(fmt):
    model = nc.onnx.load(norm(np.float16))
    report = nc.verify(model, LARGE, fmt)
    assert (report.error, report.findings[0].node) == (1, "square")
    assert nc.verify(model, LARGE, "f16", keep=report.keep).passed


def test_nor_is_a_float16_function():
    report = nc.verify(lambda x: x / np.sqrt(x * x), np.float16([888]), "f16")
    assert (report.error, report.findings[0].op) == (1, "multiply")


def test_a_float16_model_is_repaired():
    conversion = nc.convert(nc.onnx.load(norm(np.float16)), LARGE, "f16")
    assert (conversion.diagnosis.passed, list(conversion.kept)) == (False, ["square", "root"])
    y = conversion.model(LARGE)["y"]
    assert (y.dtype, y.tolist()) == (np.float16, [[1] * 8] * 2)


@pytest.mark.parametrize(
    ("proto", "word"), [(linear(np.float16), "16-bit"), (quantised(3), "quantised")]
)
def test_the_verdict_says_that_rounded_weights_were_not_judged(proto, word):
    model = nc.onnx.load(proto)
    for report in nc.verify(model, SAMPLE, "f16"), nc.convert(model, SAMPLE, "f16").report:
        assert report.passed
        assert str(report).splitlines()[0].endswith(f"; its {word} weights were not judged")
    assert "not judged" not in str(nc.verify(model, SAMPLE, reference=nc.onnx.load(linear())))


@pytest.mark.parametrize(("steps", "passes"), [(127, True), (3, False)])
def test_a_quantised_file_against_its_original(steps, passes):
    model, original = nc.onnx.load(quantised(steps)), nc.onnx.load(linear(output="renamed"))
    report = nc.verify(model, SAMPLE, reference=original, metric="l2")
    weight = np.rint(WEIGHT / abs(WEIGHT).max() * steps) * abs(WEIGHT).max() / steps
    (expected,) = onnxruntime_session(linear()).run(None, SAMPLE)
    assert report.error == pytest.approx(relative_error(SAMPLE["x"] @ weight, expected), rel=1e-3)
    assert (report.passed, report.tolerance, report.fmt) == (passes, 0.1, None)
    assert [each.kind for each in report.findings] == ["reference"] * (not passes)
    with pytest.raises(nc.Error, match="pass its original as reference="):
        nc.verify(model, SAMPLE)


def test_causes_are_found_in_a_file_that_is_compared_with_its_original():
    report = nc.verify(nc.onnx.load(norm(np.float16)), LARGE, reference=nc.onnx.load(norm(F32)))
    assert [(each.kind, each.node) for each in report.findings] == [("overflow", "square")]
    assert "against the reference" in str(report)


def test_a_reference_with_other_outputs():
    with pytest.raises(nc.Error, match="expected a reference with the outputs"):
        nc.verify(lambda x: {"a": x}, F32([1]), reference=lambda x: {"b": x, "c": x})


def with_cache(x):
    return {"logits": np.tanh(x), "present.0.key": (x + 512) - 512, "extra": x * 2}


def test_a_cache_is_judged_only_on_request():
    x = normal(2, 8)
    assert list(nc.verify(with_cache, x, "bf16").outputs) == ["logits", "extra"]
    assert nc.verify(with_cache, x, "bf16").passed
    assert list(nc.verify(with_cache, x, "bf16", outputs="log*").outputs) == ["logits"]
    assert not nc.verify(with_cache, x, "bf16", outputs=["*"]).passed
    assert not nc.sweep(with_cache, x, "bf16", outputs="present.*")["bf16"].passed
    with pytest.raises(nc.Error, match="'y' matches nothing; expected one of logits, present"):
        nc.verify(with_cache, x, "bf16", outputs="y")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, proto in {"my norm": norm(F32), "small": quantised(3), "whole": linear()}.items():
        onnx.save(proto, f"{name}.onnx")
    np.savez("large.npz", **LARGE)
    np.savez("in.npz", **SAMPLE)

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(line.removeprefix("narrowcast ")))
        return ended.value.code, capsys.readouterr().out

    return run


def test_one_command_checks_a_file_against_its_original(command):
    line = "verify small.onnx --inputs in.npz --reference whole.onnx --metric cosine --outputs y"
    status, output = command(f"{line} --json")
    assert (status, json.loads(output)["metric"], json.loads(output)["format"]) == (
        1,
        "cosine",
        None,
    )
    before = Path("whole.onnx").read_bytes()
    assert command(f"{line} --html whole.onnx")[0] == 2
    assert Path("whole.onnx").read_bytes() == before


@pytest.mark.parametrize(
    "line",
    [
        "verify 'my norm.onnx' --inputs large.npz --format f16 --metric l2",
        "verify 'my norm.onnx' --inputs large.npz --format e5m8",
        "verify small.onnx --inputs in.npz --reference whole.onnx",
    ],
)
def test_the_report_leads_with_the_cause_and_a_command_that_works(command, line):
    status, output = command(line)
    lead = output.partition("\n\n")[0].splitlines()
    assert (status, lead[0][:4], lead[1][:3], lead[-1][:6]) == (1, "FAIL", "1. ", "next: ")
    status, output = command(lead[-1][6:])
    assert (status, "PASS" in output) == (0, True)


def test_a_float16_model_keeps_its_own_function_by_name():
    body = [node("Neg", "a", "b"), node("Abs", "b", "c")]
    function = onnx.helper.make_function(
        "own", "Size", ["a"], ["c"], body, [onnx.helper.make_opsetid("", 18)]
    )
    nodes = [
        onnx.helper.make_node("Size", ["x"], ["h"], "call", domain="own"),
        node("Sqrt", "h", "y"),
    ]
    model = nc.onnx.load(model_of(nodes, {"x": (np.float16, [2, 8])}, functions=[function]))
    assert list(nc.convert(model, LARGE, "f16", keep="Size").kept) == ["call/b", "call/c"]
