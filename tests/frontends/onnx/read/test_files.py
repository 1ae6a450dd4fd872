"""External data, sparse tensors, and saving."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from onnx import TensorProto, helper, numpy_helper
from onnx_models import graph_of, model_of, node

import narrowcast as nc
from narrowcast.frontends.onnx import saving

W = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)
FEEDS, INPUTS = {"x": W[::-1]}, {"x": ("float32", W.shape)}


def product():
    return model_of([node("Mul", "x w", "y")], INPUTS, weights={"w": W})


def write(path, location, **fields):
    """The model's own file, which says that the weight is at `location`."""
    proto = product()
    point(proto.graph.initializer[0], location=location, **fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(proto.SerializeToString())
    return path


def point(tensor, **fields):
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))


def assert_works(source):
    assert_same_bits(nc.onnx.load(source)(FEEDS)["y"], W * W[::-1])


@pytest.mark.parametrize("offset", [0, 3, 64])
def test_external_data(tmp_path, offset):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w").write_bytes(bytes(offset) + W.tobytes() + bytes(5))
    assert_works(write(tmp_path / "model.onnx", "data/w", offset=offset))


def test_external_data_is_mapped_and_not_copied(tmp_path):
    W.tofile(tmp_path / "w")
    model = nc.onnx.load(write(tmp_path / "model.onnx", "w"))
    model(FEEDS)
    with (tmp_path / "w").open("r+b") as file:
        file.write(np.ones_like(W).tobytes())
    assert_same_bits(model(FEEDS)["y"], FEEDS["x"])


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float4_e2m1fn, bool]
)
def test_external_data_of_any_type_in_a_subgraph(tmp_path, dtype):
    values = (W.ravel()[:33] * 3).astype(dtype)
    branch = graph_of([node("Constant", "", "c", value=numpy_helper.from_array(values))], {}, "c")
    proto = model_of(
        [node("If", "x", "y", then_branch=branch, else_branch=branch)], {"x": (bool, [])}
    )
    options = {"size_threshold": 0, "convert_attribute": True, "location": "data"}
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, **options)
    nc.onnx.load(tmp_path / "model.onnx").save(tmp_path / "copy.onnx")
    (tmp_path / "data").unlink()
    assert_same_bits(nc.onnx.load(tmp_path / "copy.onnx")({"x": True})["y"], values)


@pytest.mark.parametrize("location", ["../w", "{outside}/w", "link", "up/w", "..\\w", "", "a\0b"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    W.tofile(tmp_path / "w")
    path = write(tmp_path / "folder/model.onnx", location.format(outside=tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "w")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(nc.Error, match="'w': expected its data to be in the model's folder"):
        nc.onnx.load(path)


@pytest.mark.parametrize(
    ("location", "fields", "message"),
    [
        ("absent", {}, "no such file"),
        ("pipe", {}, "not a regular file"),
        ("w", {"offset": 4}, "expected 2048 bytes"),
        ("w", {"offset": -4}, "expected 2048 bytes"),
        ("w", {"length": 8}, "expected 2048 bytes"),
        ("w", {"offset": "far"}, "no valid place"),
    ],
)
def test_damaged_external_data(tmp_path, location, fields, message):
    W.tofile(tmp_path / "w")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(nc.Error, match=message):
        nc.onnx.load(write(tmp_path / "model.onnx", location, **fields))


def test_a_proto_has_no_folder(tmp_path):
    proto = onnx.load(write(tmp_path / "model.onnx", "w"), load_external_data=False)
    with pytest.raises(nc.Error, match="load the model by its path"):
        nc.onnx.load(proto)


def test_saving_over_the_files_that_are_mapped(tmp_path):
    (tmp_path / "model.onnx.data").write_bytes(bytes(8) + W.tobytes())
    path = write(tmp_path / "model.onnx", "model.onnx.data", offset=8)
    model = nc.onnx.load(path)
    for _ in range(2):
        model.save(path)
        assert_same_bits(numpy_helper.to_array(onnx.load(path).graph.initializer[0]), W)
    assert_same_bits(model(FEEDS)["y"], W * W[::-1])


def test_a_model_too_large_for_one_file_is_saved_as_two(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_FILE", 2000)
    nc.onnx.load(product()).save(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").read_bytes() == W.tobytes()
    assert_works(tmp_path / "model.onnx")


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    rows = 5 * 2**20
    with (tmp_path / "table").open("wb") as file:  # Sparse, so that it takes no room.
        file.seek((rows - 4) * 512)
        file.write(W.tobytes())
    proto = model_of([node("Gather", "table ids", "y")], {"ids": ("int64", [2])})
    table = proto.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[rows, 128])
    point(table, location="table")
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    y = nc.onnx.load(tmp_path / "model.onnx")({"ids": [0, rows - 1]})["y"]
    assert_same_bits(y, [np.zeros(128), W.ravel()[-128:]])


def sparse_model(indices):
    values = numpy_helper.from_array(np.float32([3, 4]), "w")
    proto = model_of([node("Identity", "w", "y")], {})
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    return proto


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initialisers(indices):
    assert nc.onnx.load(sparse_model(indices))({})["y"].tolist() == [[0, 3, 0], [0, 0, 4]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [1], [[0], [1]], [0.5, 1]])
def test_damaged_sparse_initialisers(indices):
    with pytest.raises(nc.Error, match="sparse tensor 'w' is damaged"):
        nc.onnx.load(sparse_model(indices))
