"""Models whose shapes depend on the values of their inputs."""

import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from ml_dtypes import bfloat16
from onnx import TensorProto
from onnx_models import assert_like_onnxruntime, model_of, node, program_count

import narrowcast as nc
from narrowcast.cli import main
from narrowcast.frontends.onnx.read import segments

X = np.random.default_rng(0).normal(size=12).astype(np.float32)
VECTOR = {"x": ("float32", ["length"])}


def positives():
    """The positive squares less one, scaled; and the sum of all the squares."""
    nodes = [
        node("Mul", "x x", "squares"),
        node("Sub", "squares one", "shifted"),
        node("Greater", "shifted zero", "chosen"),
        node("Compress", "shifted chosen", "picked"),
        node("Mul", "picked w", "y"),
        node("ReduceSum", "squares", "total"),
    ]
    weights = {"one": np.float32(1), "zero": np.float32(0), "w": np.float32([1.7])}
    return model_of(nodes, VECTOR, ["y", "total"], weights)


@pytest.mark.parametrize("x", [X, X[:5], X * 0, X * 9])
def test_a_size_that_depends_on_data(x, device):
    model = nc.onnx.load(positives(), device=device)
    assert_like_onnxruntime(model, {"x": x})
    assert program_count(model, {"x": x}) == 2


def test_narrow_bits_across_a_split():
    x = np.float32([*X, 1.001])  # Positive when wide, and zero when narrow.
    shifted = x.astype(bfloat16) * x.astype(bfloat16) - bfloat16(1)
    outputs = nc.narrow(nc.onnx.load(positives()), "bf16")({"x": x}, ["y", "shifted"])
    assert_same_bits(outputs["y"], shifted[shifted > 0] * bfloat16(1.7))
    assert_same_bits(outputs["shifted"], shifted)


def test_one_answer_settles_all_that_follows_from_it():
    nodes = [
        node("ReduceSum", "counts", "count", keepdims=0),
        node("Unsqueeze", "count first", "shape"),
        node("Add", "shape shape", "twice"),
        node("Expand", "one shape", "y"),
        node("ConstantOfShape", "twice", "z"),
    ]
    weights = {"first": [0], "one": 1}
    model = nc.onnx.load(model_of(nodes, {"counts": ("int64", [2])}, ["y", "z"], weights))
    for counts in ([1, 2], [4, 3], [2, 1]):
        assert_like_onnxruntime(model, {"counts": counts})
        assert program_count(model, {"counts": counts}) == 2


def test_segments_are_reused_and_bounded(monkeypatch):
    monkeypatch.setattr(segments, "SEGMENTS_KEPT", 2)
    resumed, resume = [], segments._resume
    monkeypatch.setattr(segments, "_resume", lambda *key: resumed.append(key) or resume(*key))
    model = nc.onnx.load(positives(), device="reference")
    for count in (1, 2, 1, 2, 3, 1):
        x = np.where(np.arange(12) < count, X + 9, 0)
        assert model({"x": x})["y"].shape == (count,)
    assert len(resumed) == 4


def masked():
    nodes = [
        node("Gather", "table hidden", "mask"),
        node("Reshape", "x shape", "rows"),
        node("Add", "rows mask", "y"),
        node("Mul", "rows large", "z"),
    ]
    inputs = VECTOR | {"hidden": ("int64", [3]), "shape": ("int64", [2])}
    weights = {"table": np.float32([0, -3e38]), "large": np.float32(6e4)}
    return nc.onnx.load(model_of(nodes, inputs, ["y", "z"], weights))


MASKED = {"x": X, "hidden": [1, 0, 0], "shape": [4, 3]}


def test_a_constant_from_before_a_split_is_still_clamped():
    assert nc.narrow(masked(), "f16")(MASKED)["y"][0, 0].item() == -65504


def test_verify_looks_at_every_segment():
    findings = nc.verify(masked(), MASKED, "f16").findings
    assert {(x.node, x.kind) for x in findings} == {("y", "constant"), ("z", "overflow")}


def test_perf_looks_at_every_segment(tmp_path, capsys):
    onnx.save(positives(), tmp_path / "model.onnx")
    with pytest.raises(SystemExit):
        main(["perf", str(tmp_path / "model.onnx")])
    output = capsys.readouterr().out
    assert all(text in output for text in ("as 2 programs", "Greater", "ReduceSum"))


def test_floats_that_feed_a_size_stay_wide():
    nodes = [
        node("Mul", "x x", "square"),
        node("Cast", "square", "shape", to=TensorProto.INT64),
        node("ConstantOfShape", "shape", "y"),
    ]
    model = nc.narrow(nc.onnx.load(model_of(nodes, VECTOR)), "bf16")
    assert model({"x": [17.0]})["y"].shape == (289,)


def repeated():
    nodes = [
        node("Abs", "counts", "positive"),
        node("Tile", "x positive", "tiled"),
        node("Mul", "tiled tiled", "y"),
    ]
    return nc.onnx.load(model_of(nodes, {"x": ("float32", [3, 4]), "counts": ("int64", [2])}))


def test_concrete_feeds_are_known_inside_grad():
    model, x = repeated(), X.reshape(3, 4)
    gradient = nc.grad(lambda x: model({"x": x, "counts": [2, -3]})["y"].sum())(x)
    np.testing.assert_allclose(gradient, 12 * x, rtol=1e-6)


def test_a_traced_feed_that_is_needed_is_an_error():
    with pytest.raises(nc.Error, match=r"Tile at tiled needs a concrete value.*traced input"):
        nc.jit(repeated())({"x": X.reshape(3, 4), "counts": np.array([2, 3])})
