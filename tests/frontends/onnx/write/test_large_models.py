"""Weights are written a piece at a time, to a file that the written model maps."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import tools
from onnx import TensorProto
from onnx_models import model_of, node
from written_models import narrowing_for, normal, weights, write

import narrowcast as nc
from narrowcast.frontends.onnx.write.weights import PIECE

COLUMNS = 1024
WRITE = """
import re, sys
import narrowcast as nc
from narrowcast.frontends.onnx.write.writer import ModelWriter
from narrowcast.api.transformations.narrow import narrowing_of

model = nc.onnx.load(sys.argv[1])
writer = ModelWriter(model, narrowing_of("f16", sys.argv[3:], None, False))
writer.write({}).original.save(sys.argv[2])
print(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""


def lookups(count):
    nodes = [node("Gather", f"table{at} ids", f"rows{at}") for at in range(count)]
    nodes.append(node("Sum", " ".join(each.output[0] for each in nodes), "y"))
    return model_of(nodes, {"ids": (np.int64, [3])})


def test_a_weight_of_several_pieces_is_outside_the_graph_and_saves_as_one_file(tmp_path):
    table = normal(2 * PIECE // COLUMNS + 1, COLUMNS)
    table[-1, -2:] = [1e9, -np.inf]
    proto = lookups(2)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(table, f"table{x}") for x in "01")
    model = nc.onnx.load(proto)
    written = write(model, narrowing_for(model, "f16"))
    assert written.source.bare.ByteSize() < 1000
    assert written.source.external.set_aside.size == table.nbytes // 2
    written.save(tmp_path / "model.onnx")
    (saved,) = tmp_path.iterdir()
    table[-1, -2] = 65504
    (stored,) = weights(onnx.load(saved)).values()
    np.testing.assert_array_equal(stored, table.astype(np.float16))


def test_no_place_for_the_weights(monkeypatch, tmp_path):
    model = nc.onnx.load(model_of([node("Neg", "x", "y")], {"x": (np.float32, [1])}))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(nc.Error, match="Set TMPDIR"):
        write(model, narrowing_for(model, "f16"))


def save_tables(folder, count, rows, proto):
    """Row `r` of table `t` is `(r + t) % 251` throughout."""
    with (folder / "weights").open("wb") as file:
        for at in range(count):
            table = proto.graph.initializer.add(name=f"table{at}", dims=[rows, COLUMNS])
            table.data_type, table.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": file.tell()}.items():
                table.external_data.add(key=key, value=str(value))
            for block in np.array_split(np.arange(rows), 256):
                file.write(np.repeat(np.float32((block + at) % 251), COLUMNS))
    onnx.save(proto, folder / "wide.onnx")
    return (folder / "weights").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "rows", "keep"),
    [(1, 2**20 + 9, []), (1, 2**19 + 9, ["y"]), (8, 2**17 + 9, []), (8, 70_000, [])],
    ids=["a narrow tensor", "a wide tensor", "a narrow model", "a wide original"],
)
def test_over_2_gib(count, rows, keep):
    with tempfile.TemporaryDirectory() as name:  # pytest would keep these gigabytes.
        folder = Path(name)
        size = save_tables(folder, count, rows, lookups(count))
        command = [sys.executable, "-c", WRITE, folder / "wide.onnx", folder / "out.onnx", *keep]
        peak = 1024 * int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        written = sum(path.stat().st_size for path in folder.glob("out.onnx*"))
        print(f"\n{size / 1e6:.0f} MB to {written / 1e6:.0f} MB, in {peak / 1e6:.0f} MB of memory")
        assert size > 2**31
        assert written == pytest.approx(size if keep else size / 2, rel=1e-4)
        assert peak < 2 * size
        ids = np.array([0, rows // 2, rows - 1])
        expected = sum((ids + at) % 251 for at in range(count))[:, None] * np.ones(COLUMNS)
        session = tools.module("onnxruntime").InferenceSession(folder / "out.onnx")
        np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], expected)
        del session
        np.testing.assert_array_equal(
            nc.onnx.load(folder / "out.onnx")({"ids": ids})["y"], expected
        )


CONVERT = """
import re, sys
import numpy as np
import narrowcast as nc

model = nc.onnx.load(sys.argv[1])
x = np.ones(model.inputs["x"].shape, np.float32) / 2**17
nc.convert(model, {"x": x}, "f16").model.save(sys.argv[2])
print(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("count", "rows"), [(1, 2**19 + 9), (36, 2**14)], ids=["one", "many"])
def test_converting_products_of_over_2_gib(count, rows):
    nodes = [node("MatMul", f"x table{at}", f"rows{at}") for at in range(count)]
    nodes.append(node("Sum", " ".join(each.output[0] for each in nodes), "y"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = save_tables(folder, count, rows, model_of(nodes, {"x": (np.float32, [1, rows])}))
        command = [sys.executable, "-c", CONVERT, folder / "wide.onnx", folder / "out.onnx"]
        peak = 1024 * int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        print(f"\n{size / 1e6:.0f} MB, converted in {peak / 1e6:.0f} MB of memory")
        assert sum(x.stat().st_size for x in folder.glob("out.onnx*")) == pytest.approx(
            size / 2, 1e-4
        )
        assert 2**31 < size > peak / 2
