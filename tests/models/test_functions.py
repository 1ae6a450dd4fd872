"""Nodes that are defined by functions: ONNX's own, and the model's."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx_models import assert_like_onnxruntime, graph_of, model_of, node, program_count
from support import assert_same_bits

import narrowcast as nc
from narrowcast.importer.registry import OPERATORS

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
MATRIX = {"x": ("float32", X.shape)}


def function(name, inputs, outputs, nodes, **options):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("my", 1)]
    return helper.make_function(
        "my", name, inputs.split(), outputs.split(), nodes, opsets, **options
    )


def call(name, inputs, outputs, **attributes):
    return node(name, inputs, outputs, domain="my", **attributes)


def cubic(dtype):
    """x * x * x + 0.1, with the constant in `dtype`."""
    tenth = node("Constant", "", "tenth", value=numpy_helper.from_array(np.array(0.1, dtype)))
    nodes = [tenth, node("Mul", "a a", "b"), node("Mul", "b a", "c"), node("Add", "c tenth", "d")]
    functions = [function("Cubic", "a", "d", nodes)]
    return nc.onnx.load(
        model_of([call("Cubic", "x", "y")], {"x": (dtype, X.shape)}, functions=functions)
    )


def test_a_function_rounds_once_under_narrow():
    model, x = cubic(np.float32), X.astype(bfloat16).astype(np.float32)
    expected = (x * x * x + np.float32(0.1)).astype(bfloat16)
    assert_same_bits(nc.narrow(model, "bf16")({"x": X})["y"], expected)
    assert_same_bits(nc.narrow(model, "bf16", keep="Cubic")({"x": X})["y"], model({"x": X})["y"])


def test_a_function_rounds_once_in_a_narrow_model():
    x = X.astype(np.float16).astype(np.float32)
    y = cubic(np.float16)({"x": x})["y"]
    assert y.dtype == np.float16
    assert_same_bits(y, (x * x * x + np.float32(np.float16(0.1))).astype(np.float16))


def test_a_narrow_model_in_another_format_rounds_only_to_that():
    x = X.astype(bfloat16).astype(np.float32)
    y = nc.narrow(cubic(np.float16), "bf16")({"x": x})["y"]
    assert_same_bits(y, (x * x * x + np.float32(np.float16(0.1))).astype(bfloat16))


def test_grad_through_a_function():
    model = cubic(np.float32)
    np.testing.assert_allclose(nc.grad(lambda x: model({"x": x})["y"].sum())(X), 3 * X**2, 1e-6)


def test_a_cast_that_a_function_writes_happens():
    nodes = [
        node("Cast", "a", "b", to=TensorProto.FLOAT16),
        node("Cast", "b", "c", to=TensorProto.FLOAT),
    ]
    proto = model_of([call("F", "x", "y")], MATRIX, functions=[function("F", "a", "c", nodes)])
    assert_same_bits(nc.onnx.load(proto)({"x": X})["y"], X.astype(np.float16))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [("Gelu", "x", {"approximate": "tanh"}), ("LayerNormalization", "x w", {}), ("Mish", "x", {})],
)
def test_a_standard_body_that_casts_to_its_input_type_runs_wide(
    op, inputs, attributes, monkeypatch
):
    monkeypatch.delitem(OPERATORS, ("", op), raising=False)

    def run(dtype):
        nodes, x = [node(op, inputs, "y", **attributes)], X.astype(np.float16).astype(dtype)
        proto = model_of(nodes, {"x": (dtype, X.shape)}, weights={"w": x[0]}, opset=20)
        return np.asarray(nc.onnx.load(proto)({"x": x})["y"])

    assert_same_bits(run(np.float16), run(np.float32).astype(np.float16))


def referring(op, inputs, outputs, attribute, reference):
    result = node(op, inputs, outputs)
    result.attribute.add(name=attribute, ref_attr_name=reference, type=AttributeProto.FLOAT)
    return result


def test_attributes_absent_inputs_and_nesting(device):
    leak = function(
        "Leak",
        "a low",
        "b c",
        [referring("LeakyRelu", "a", "b", "alpha", "slope"), node("Clip", "b low", "c")],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    inner = referring("Leak", "a", "b", "slope", "outer")
    inner.domain = "my"
    nodes = [
        call("Leak", "x", "y"),
        call("Leak", "x low", "unused z", slope=0.25),
        call("Outer", "x", "v", outer=2.0),
        call("Outer", "x", "w"),
    ]
    functions = [leak, function("Outer", "a", "b", [inner], attributes=["outer"])]
    proto = model_of(nodes, MATRIX, "yzvw", {"low": np.float32(-0.1)}, functions=functions)
    y, z, v, w = nc.onnx.load(proto, device=device)({"x": X}).values()
    for actual, slope in ((y, 0.5), (v, 2), (w, 0.5)):
        assert_same_bits(actual, np.where(X < 0, X * slope, X))
    assert_same_bits(z, np.where(X < 0, X / 4, X).clip(np.float32(-0.1)))


def test_a_body_that_needs_values(device):
    nodes = [
        node("Reshape", "a shape", "rows"),
        node("Relu", "rows", "positive"),
        node("NonZero", "positive", "b"),
    ]
    functions = [function("Find", "a shape", "b", nodes)]
    inputs = MATRIX | {"shape": ("int64", [3])}
    proto = model_of([call("Find", "x shape", "y")], inputs, functions=functions)
    model = nc.onnx.load(proto, device=device)
    for feeds in ({"x": X, "shape": [2, 4, 16]}, {"x": X - 1, "shape": [4, 4, 8]}):
        assert_like_onnxruntime(model, feeds)
        assert program_count(model, feeds) == 3


def test_a_float_that_a_body_uses_as_a_size_stays_wide():
    nodes = [node("Cast", "n", "shape", to=TensorProto.INT64), node("Tile", "a shape", "b")]
    inputs = {"x": ("float32", [1]), "root": ("float32", [1])}
    outer = [node("Mul", "root root", "n"), call("Repeat", "x n", "y")]
    proto = model_of(outer, inputs, functions=[function("Repeat", "a n", "b", nodes)])
    outputs = nc.narrow(nc.onnx.load(proto), "bf16")({"x": [1.0], "root": [17.0]})
    assert outputs["y"].shape == (289,)


def test_a_float_that_a_body_uses_as_an_index_stays_wide():
    nodes = [node("Cast", "n", "at", to=TensorProto.INT64), node("Gather", "a at", "b")]
    inputs = {"n": ("float32", []), "x": ("float32", [300])}
    functions = [function("Pick", "n a", "b", nodes)]
    model = nc.onnx.load(model_of([call("Pick", "n x", "y")], inputs, functions=functions))
    assert nc.narrow(model, "bf16")({"n": 289, "x": np.arange(300) - 280})["y"].item() == 9


def test_each_call_of_a_random_function_has_its_own_stream():
    functions = [function("Noise", "a", "b", [node("RandomUniformLike", "a", "b")])]
    nodes = [call("Noise", "x", name) for name in "yz"]
    y, z = nc.onnx.load(model_of(nodes, MATRIX, "yz", functions=functions))({"x": X}).values()
    assert np.mean(np.asarray(y) == np.asarray(z)) < 0.1


def test_all_unsupported_operators_are_listed_at_once():
    branch = graph_of([node("ImageDecoder", "x", "b")], {}, ["b"])
    nodes = [
        node("Binarizer", "x", "a", domain="ai.onnx.ml"),
        node("If", "a", "c", then_branch=branch, else_branch=branch),
        call("F", "c", "y"),
    ]
    functions = [function("F", "a", "b", [node("StringSplit", "a", "b")])]
    listed = r"ImageDecoder \(2\), StringSplit \(1\), ai.onnx.ml.Binarizer \(1\)$"
    with pytest.raises(NotImplementedError, match=listed):
        nc.onnx.load(model_of(nodes, MATRIX, functions=functions))


def test_a_function_that_calls_itself():
    functions = [function("F", "a", "b", [call("F", "a", "b")])]
    with pytest.raises(nc.Error, match="F calls itself"):
        nc.onnx.load(model_of([call("F", "x", "y")], MATRIX, functions=functions))
