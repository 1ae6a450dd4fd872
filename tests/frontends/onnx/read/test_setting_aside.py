"""A loaded model owns its weights, and they take memory only while they are read."""

import os
import pickle
import re
import tempfile
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from onnx import numpy_helper
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.frontends.onnx.read import setting_aside

W = np.random.default_rng(0).normal(size=(67, 129)).astype(np.float32)
FEEDS, INPUTS = {"x": W[::-1]}, {"x": ("float32", W.shape)}
EXPECTED = W[::-1] * W + W / 3


def proto_of(w=W):
    third = node("Constant", "", "third", value=numpy_helper.from_array(w / 3))
    nodes = [third, node("Mul", "x w", "p"), node("Add", "p third", "y")]
    return model_of(nodes, {"x": ("float32", w.shape)}, weights={"w": w})


@pytest.fixture
def path(tmp_path):
    onnx.save(proto_of(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_weights_outlast_the_file(path):
    original, model = path.read_bytes(), nc.onnx.load(path)
    assert model.source.external.set_aside.nbytes >= 2 * W.nbytes
    nc.narrow(model, "bf16")(FEEDS)
    path.write_bytes(b"")
    for each in (model, nc.narrow(model, "bf16", keep="*"), pickle.loads(pickle.dumps(model))):
        assert_same_bits(each(FEEDS)["y"], EXPECTED)
    model.save(path)
    assert path.read_bytes() == original and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_every_kind_of_element(tmp_path, dtype):
    w = np.random.default_rng(0).integers(-8, 8, 40_001).astype(dtype)
    proto = model_of([node("Cast", "w", "y", to=1)], {}, weights={"w": w}, opset=21)
    onnx.save(proto, tmp_path / "model.onnx")
    assert_same_bits(nc.onnx.load(tmp_path / "model.onnx")({})["y"], w.astype(np.float32))


def test_a_weight_of_the_wrong_length_is_named(path):
    proto = proto_of()
    proto.graph.initializer[0].raw_data = W.tobytes()[:-3]
    onnx.save(proto, path)
    with pytest.raises(nc.Error, match="tensor 'w' is damaged"):
        nc.onnx.load(path)


def test_it_reads_what_the_parser_reads_whatever_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(setting_aside, "SMALLEST_SET_ASIDE", 16)
    good, path = proto_of(W[:2, :3]).SerializeToString(), tmp_path / "model.onnx"
    generator, loaded = np.random.default_rng(0), 0
    changed = [good[:at] + generator.bytes(1) + good[at + 1 :] for at in [*range(len(good))] * 3]
    for contents in (*changed, *(good[:length] for length in range(len(good)))):
        path.write_bytes(contents)
        try:
            model = nc.onnx.load(path)
        except nc.Error:
            continue
        assert model.source.whole_proto() == onnx.ModelProto.FromString(contents)
        loaded += 1
    assert loaded > 100


def test_without_a_temporary_folder(path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent / "missing"))
    assert_same_bits(nc.onnx.load(path)(FEEDS)["y"], EXPECTED)


def test_from_a_pipe(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()]).start()
    assert_same_bits(nc.onnx.load(pipe)(FEEDS)["y"], EXPECTED)


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads Linux's memory map")
def test_a_narrow_run_leaves_the_wide_weights_out_of_memory(path):
    def resident_kilobytes():
        start = f"{model.source.external.set_aside.ctypes.data:x}-"
        mapping = Path("/proc/self/smaps").read_text().partition(f"\n{start}")[2]
        return int(re.search(r"Rss: +(\d+)", mapping)[1])

    model = nc.onnx.load(path)
    assert resident_kilobytes() == 0
    nc.narrow(model, "bf16")(FEEDS)
    assert resident_kilobytes() == 0
    model(FEEDS)
    assert resident_kilobytes() >= W.nbytes // 1024
