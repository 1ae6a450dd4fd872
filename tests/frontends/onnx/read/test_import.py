"""Common operators against onnxruntime, and what `Model` does with feeds and formats."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from ml_dtypes import bfloat16
from onnx_models import model_of, node, onnxruntime_session

import narrowcast as nc

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
POSITIVE, INTEGERS = np.abs(X) + 0.5, np.array([7, -7, 9, -1])
FLOATS = {"x": ("float32", ["batch", 3])}


def case(op, *inputs, opset=18, **attributes):
    return pytest.param(op, inputs, opset, attributes, id=f"{op}-{opset}")


CASES = [
    *(case(op, X) for op in ["Abs", "Erf", "Exp", "Identity", "Neg", "Relu", "Sigmoid", "Tanh"]),
    *(case(op, POSITIVE) for op in ["Log", "Sqrt"]),
    *(case(op, X, X[1, :, :1]) for op in ["Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater"]),
    case("Div", INTEGERS, [2]),
    *(case("Pow", POSITIVE, y) for y in [np.float32(2), np.float32(-0.5), X, np.int64(3)]),
    case("Pow", INTEGERS, np.int64(2)),
    case("Where", X > 0, X, np.float32(1)),
    *(case("Cast", X * 9, to=to) for to in [onnx.TensorProto.INT32, onnx.TensorProto.FLOAT16, 9]),
    case("MatMul", X, X[0].T.copy()),
    *(case("Softmax", X, opset=opset, **axis) for opset in (11, 13) for axis in ({}, {"axis": 1})),
    case("ReduceMean", X, opset=11, axes=[-1]),
    case("ReduceMean", X, [0, 2], keepdims=0),
    case("ReduceSum", INTEGERS.astype(np.int32)),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("Shape", X, start=-2),
    case("Reshape", X, [0, -1]),
    case("Reshape", X[:0], [3, 0], allowzero=1),
    case("Transpose", X),
    case("Transpose", X, perm=[1, 0, 2]),
    case("Unsqueeze", X, opset=11, axes=[4, 0]),
    case("Unsqueeze", X, [-1]),
    case("Squeeze", X[:1, :1]),
    case("Squeeze", X[:1, :1], [1]),
    case("Concat", X, X[:, :1], X, axis=-2),
    case("Gather", X, np.int32([[-1, 0]]), axis=2),
    case("Slice", X, opset=9, starts=[1], ends=[1000], axes=[1]),
    case("Slice", X, [-1, -100], [-(2**63), -100], [2, 1], [-2, -1]),
]


@pytest.mark.parametrize(("op", "inputs", "opset", "attributes"), CASES)
def test_operator(op, inputs, opset, attributes, device):
    first, *others = inputs
    weights = {f"w{index}": value for index, value in enumerate(others)}
    nodes = [node(op, " ".join(["x", *weights]), "y", **attributes)]
    proto = model_of(nodes, {"x": (first.dtype, first.shape)}, weights=weights, opset=opset)
    (expected,) = onnxruntime_session(proto).run(None, {"x": first})
    actual = nc.onnx.load(proto, device=device)({"x": first})["y"]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, atol=1e-6)


@pytest.fixture
def model():
    nodes = [node("Mul", "x w", "scaled"), node("Add", "scaled x", "y")]
    return nc.onnx.load(model_of(nodes, FLOATS, weights={"w": X[0, :, 0]}))


def test_inner_values_and_keep(model):
    x, w = X[1].T, X[0, :, 0]
    outputs = nc.narrow(model, "bf16")({"x": x}, outputs=["scaled", "y"])
    assert_same_bits(outputs["scaled"], x.astype(bfloat16) * w.astype(bfloat16))
    assert_same_bits(nc.narrow(model, "bf16", keep="sca*")({"x": x}, ["scaled"])["scaled"], x * w)
    with pytest.raises(ValueError, match="nowhere"):
        model({"x": x}, outputs=["nowhere"])


def test_a_model_inside_a_function(model):
    assert_same_bits(
        nc.jit(lambda x: -model({"x": x * 2})["y"])(X[1].T), -model({"x": X[1].T * 2})["y"]
    )


def test_constants_fold_wide_but_values_from_shapes_do_not():
    nodes = [
        node("Constant", "", "large", value_float=1e6),
        node("Div", "large thousands", "hundred"),
        node("Mul", "x hundred", "y"),
        node("Shape", "x", "shape"),
        node("Cast", "shape", "sizes", to=onnx.TensorProto.FLOAT),
        node("Mul", "sizes one", "whole"),
        node("Cast", "whole", "again", to=onnx.TensorProto.INT64),
        node("Reshape", "x again", "same"),
        node("Cast", "shape", "rounded", to=onnx.TensorProto.FLOAT),
    ]
    weights = {"thousands": np.float32(1e4), "one": np.float32(1)}
    proto = model_of(nodes, FLOATS, ["y", "same", "rounded"], weights)
    outputs = nc.narrow(nc.onnx.load(proto), "f16")({"x": np.ones((2049, 3), np.float32)})
    assert outputs["y"][0, 0].item() == 100
    assert outputs["same"].shape == (2049, 3)
    assert outputs["rounded"].tolist() == [2048, 3]


def test_an_initialiser_that_is_also_an_input_has_a_default():
    inputs = {"x": ("int64", [1]), "w": ("int64", [1])}
    model = nc.onnx.load(model_of([node("Add", "x w", "y")], inputs, weights={"w": [5]}))
    assert [model(feeds)["y"].item() for feeds in ({"x": [1]}, {"x": [1], "w": [2]})] == [6, 3]


def test_an_initialiser_that_is_fed_is_narrowed_like_any_input():
    inputs, third = {"w": ("float32", [])}, np.float32(1 / 3)
    proto = model_of([node("Mul", "w w", "y")], inputs, weights={"w": third})
    model = nc.narrow(nc.onnx.load(proto), "bf16")
    assert_same_bits(model({})["y"], third * third)
    assert_same_bits(model({"w": third})["y"], bfloat16(third) * bfloat16(third))


def test_unnamed_nodes_are_named_by_type_and_position():
    nodes = [node("Mul", "x x", "a", name=""), node("Mul", "a x", "y", name="")]
    model, x = nc.onnx.load(model_of(nodes, FLOATS)), X[1].T
    square = (x.astype(bfloat16) * x.astype(bfloat16)).astype(np.float32)
    assert_same_bits(nc.narrow(model, "bf16", keep="Mul#1")({"x": x})["y"], square * x)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_model_that_is_already_narrow(dtype):
    x, w = X[1].T.astype(dtype), X[0, :, 0].astype(dtype)
    nodes = [node("Mul", "x w", "scaled"), node("Add", "scaled x", "y")]
    y = nc.onnx.load(model_of(nodes, {"x": (dtype, x.shape)}, weights={"w": w}))({"x": x})["y"]
    assert y.dtype == dtype
    assert_same_bits(y, x * w + x)


def test_an_old_opset_is_refused_only_where_it_differs():
    assert nc.onnx.load(model_of([node("Not", "x", "y")], {"x": (bool, [1])}, opset=1))
    with pytest.raises(NotImplementedError, match=r"opset from 7 to .*; got 6"):
        nc.onnx.load(model_of([node("Add", "x x", "y")], FLOATS, opset=6))


def test_strings_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="STRING"):
        nc.onnx.load(model_of([node("Identity", "x", "y")], {"x": (object, [1])}))


def test_harmless_differences_in_feeds(model):
    expected = model({"x": np.float32([[1, 2, 3]])})["y"]
    for x in ([[1, 2, 3]], np.float64([[1, 2, 3]]), np.int32([[1, 2, 3]])):
        assert_same_bits(model({"x": x, "unused": "text"})["y"], expected)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "missing input 'x'"),
        ([X], "expected a dict"),
        ({"x": X}, r"expected float32\[batch, 3\]; got shape \(2, 3, 4\)"),
        ({"x": X[0]}, r"got shape \(3, 4\)"),
        ({"x": [[1e300, 0, 0]]}, r"value 1e\+300, which float32 does not hold"),
        ({"x": [[1, 2, 3], [4]]}, "input 'x'"),
    ],
)
def test_bad_feeds(model, feeds, message):
    with pytest.raises(nc.Error, match=message):
        model(feeds)


def test_a_named_dimension_has_one_size():
    inputs = {name: ("float32", ["length"]) for name in "ab"}
    with pytest.raises(ValueError, match="expected length to be 3, as in 'a'"):
        nc.onnx.load(model_of([node("Add", "a b", "y")], inputs))({"a": [1, 2, 3], "b": [1]})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "x y", "z"), node("Neg", "z", "y")], "Add at z reads 'y'"),
        ([node("Neg", "x", "y"), node("Neg", "x", "y")], "already defined"),
        ([node("Neg", "x", "z")], "output 'y' is defined by no node"),
        ([node("Add", "x", "y")], "Add at y is not valid"),
        ([node("Concat", "x x", "y")], "axis"),
        (
            [node("StringConcat", "x x", "z"), node("Odd", "z", "y", domain="my")],
            r"StringConcat \(1\), my.Odd",
        ),
    ],
)
def test_bad_graphs(nodes, message):
    with pytest.raises(nc.Error, match=message):
        nc.onnx.load(model_of(nodes, FLOATS))


def test_save(model, tmp_path):
    model.save(tmp_path / "copy.onnx")
    assert onnx.load(tmp_path / "copy.onnx") == model.source.whole_proto()
    assert [path.name for path in tmp_path.iterdir()] == ["copy.onnx"]


def test_randomly_damaged_files_load_or_raise_our_errors(model, tmp_path):
    generator, path, refused = np.random.default_rng(0), tmp_path / "damaged.onnx", 0
    good = np.frombuffer(model.source.whole_proto().SerializeToString(), np.uint8)
    for _ in range(1500):
        damaged = good.copy()
        damaged[generator.integers(good.size, size=2)] = generator.choice(
            [0, 1, 7, 9, 120, 200, 255], 2
        )
        damaged.tofile(path)
        try:
            nc.onnx.load(path, device="reference")({"x": X[1].T})
        except nc.Error:
            refused += 1
    assert 500 < refused < 1500
