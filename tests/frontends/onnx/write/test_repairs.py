"""Products that work at a smaller scale, and tables that are narrow under wide readers."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_models import model_of, node, onnxruntime_session
from written_models import (
    changed,
    file_of,
    narrowing_for,
    normal,
    operators,
    subgraph,
    weight_types,
    write,
    writer_for,
)

import narrowcast as nc
from narrowcast.formats import FLOAT16

X = {"x": (np.float32, [1, 8])}
LARGE = {"large": np.full((8, 8), 7500, np.float32), "divisor": np.float32(30000)}
PRODUCT = [node("MatMul", "x large", "product"), node("Div", "product divisor", "y")]


def test_a_scaled_product_holds_four_times_as_much():
    model, feeds = nc.onnx.load(model_of(PRODUCT, X, weights=LARGE)), {"x": np.full((1, 8), 4.0)}
    narrowing = narrowing_for(model, "f16", keep=["y"])
    assert np.isinf(np.asarray(write(model, narrowing)(feeds)["y"])).all()
    assert write(model, changed(narrowing, {0}, headroom=4))(feeds)["y"].tolist() == [[8] * 8]
    assert model.narrowed(changed(narrowing, {0}, headroom=4))(feeds)["y"].tolist() == [[8] * 8]
    written = file_of(model, changed(narrowing, {0}, headroom=4))
    onnx.checker.check_model(written, full_check=True)
    assert operators(written) == ["Cast", "Mul", "MatMul", "Cast", "Mul", "Div"]


@pytest.mark.parametrize("keep", [(), ("y",), ("product",)])
def test_every_reader_of_a_scaled_product_gets_its_whole_value(keep):
    nodes = [*PRODUCT, node("Transpose", "product", "turned"), node("Shape", "product", "shape")]
    model = nc.onnx.load(model_of(nodes, X, ("y", "product", "turned", "shape"), LARGE))
    feeds = {"x": np.ones((1, 8), np.float32)}
    written = write(model, changed(narrowing_for(model, "f16", keep=keep), {0}, headroom=4))
    for name, expected in model(feeds).items():
        np.testing.assert_array_equal(written(feeds)[name], expected)


def test_a_product_in_a_branch_can_be_scaled():
    branch = subgraph(PRODUCT, {}, {"y": (TensorProto.FLOAT, [1, 8])})
    choice = node("If", "flag", "z", then_branch=branch, else_branch=branch)
    model = nc.onnx.load(model_of([choice], X | {"flag": (bool, [])}, ["z"], LARGE))
    narrowing = narrowing_for(model, "f16", keep=["y"])
    scaled = writer_for(model, "f16").scalable(set(range(5)))
    assert len(scaled) == 2
    feeds = {"x": np.full((1, 8), 4, np.float32), "flag": np.array(True)}
    assert write(model, changed(narrowing, scaled, headroom=4))(feeds)["z"].tolist() == [[8] * 8]


def test_only_a_matmul_with_wide_readers_is_scalable():
    model = nc.onnx.load(model_of(PRODUCT, X, weights=LARGE))
    narrowing = narrowing_for(model, "f16")
    scalable = writer_for(model, "f16").scalable
    assert (scalable({0, 1}), scalable({0})) == ({0}, set())
    with pytest.raises(nc.Error, match="expected to scale a MatMul"):
        write(model, changed(narrowing, {1}, headroom=4))


@pytest.mark.parametrize(
    ("size", "other_reader", "dtype"),
    [
        (1, "Shape", "float16"),
        (1, "Transpose", "float32"),
        (1e6, "Shape", "float32"),
        (1e-6, "Shape", "float32"),
    ],
)
def test_a_table_under_a_wide_reader(size, other_reader, dtype):
    nodes = [node("Gather", "table ids", "rows"), node("Neg", "rows", "y")]
    table = normal(9, 16) * np.float32(size)
    nodes.append(node(other_reader, "table", "z"))
    model = nc.onnx.load(model_of(nodes, {"ids": (np.int64, [2])}, ("y", "z"), {"table": table}))
    exact, lookups = narrowing_for(model, "f16", keep=["y"]), writer_for(model, "f16").tables
    assert weight_types(file_of(model, exact)) == {"table": "float32"}
    narrowing = changed(exact, lookups.get("table", ()), weights=FLOAT16)
    written = file_of(model, narrowing)
    assert weight_types(written) == {"table": dtype}
    feeds = {"ids": np.array([7, 2])}
    for each in (nc.onnx.load(written), model.narrowed(narrowing)):
        np.testing.assert_array_equal(each(feeds)["y"], -table[[7, 2]].astype(dtype))
    assert onnxruntime_session(written).run(None, feeds)[0].dtype == np.float32
