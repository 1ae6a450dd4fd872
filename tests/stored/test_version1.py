"""What a user pickled with the first release still opens, and gives the bits that it gave."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from bits import assert_same_bits

import narrowcast as nc
from narrowcast import errors
from narrowcast.support.migrations import HOMES
from narrowcast.trace.tree import flatten

STORED = pickle.loads(Path(__file__).with_name("version1.pickle").read_bytes())
X = pickle.loads(STORED["x"])


def opened(name):
    return pickle.loads(STORED[name])


def test_formats_arrays_and_errors():
    assert opened("formats") == [nc.Format(5, 4, specials="fn"), nc.Format(8, 7)]
    assert opened("finfo").max == 448
    for array, fmt in zip(
        opened("arrays"), ("bf16", "e2m1fn", nc.Format(6, 5), "f32"), strict=True
    ):
        assert_same_bits(array, nc.asarray(X, fmt))
    for blocks, name in zip(opened("blocks"), ("mxfp4", "nvfp4"), strict=True):
        assert_same_bits(blocks.dequantize(), nc.quantize(X, name).dequantize())
    assert list(map(type, opened("errors"))) == [errors.ShapeError, nc.ToleranceError]
    assert str(opened("types")["x"]) == str(opened("models")["external"][0].inputs["x"])


def test_public_functions_and_classes_by_name():
    assert [name for name, x in opened("public").items() if x is not getattr(nc, name)] == []


@pytest.mark.parametrize(("kind", "argument"), [("functions", X), ("models", {"x": X})])
def test_programs_give_the_same_bits(kind, argument):
    with nc.math_mode("pedantic"):
        for program, expected in opened(kind).values():
            for _ in range(2):  # The second call takes a shortcut.
                for new, old in zip(
                    flatten(program(argument))[0], flatten(expected)[0], strict=True
                ):
                    assert_same_bits(new, old)


def test_a_model_can_be_judged_and_saved(tmp_path):
    models = {name: model for name, (model, _) in opened("models").items()}
    assert nc.verify(models["narrowed"], {"x": X}).fmt == nc.Format(8, 7)
    models["external"].save(tmp_path / "model.onnx")
    again = nc.onnx.load(tmp_path / "model.onnx")
    assert_same_bits(again({"x": X})["y"], models["external"]({"x": X})["y"])


def test_reports_and_conversions():
    report, sweep, conversion = map(opened, ("report", "sweep", "conversion"))
    assert (report.passed, report.metric, report.findings[0].kind) == (False, "l2", "overflow")
    assert str(report).startswith("FAIL in float16") and report.to_json()["risks"] == []
    assert sweep["bf16"].passed and sweep["bf16"].error > sweep["f16"].error > 0
    assert "after:  PASS in float16" in str(conversion) and conversion.to_json()["passed"]
    assert np.isfinite(np.asarray(conversion.model({"x": X})["y"])).all()


def test_in_a_process_that_has_not_imported_narrowcast():
    reader = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['external'][0].outputs)"
    run = subprocess.run(
        [sys.executable, "-c", reader], input=STORED["models"], capture_output=True
    )
    assert run.stdout.strip() == b"['y']", run.stderr


def test_every_home_exists():
    for home in {home for homes in HOMES.values() for home in homes}:
        assert (Path(nc.__file__).parent / f"{home.replace('.', '/')}.py").exists()
