"""Nodes that are defined by functions: ONNX's own, and the model's."""

import pickle

import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from ml_dtypes import bfloat16
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx_models import assert_like_onnxruntime, graph_of, model_of, node, program_count

import narrowcast as nc
from narrowcast.frontends.onnx.read.registry import OPERATORS

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
MATRIX = {"x": ("float32", X.shape)}


def function(name, inputs, outputs, nodes, opset=18, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("my", 1)]
    return helper.make_function(
        "my", name, inputs.split(), outputs.split(), nodes, opsets, **options
    )


def call(op, inputs, outputs, **attributes):
    return node(op, inputs, outputs, domain="my", **attributes)


def cubic(dtype):
    """x * x * x + 0.1, with the constant in `dtype`."""
    tenth = node("Constant", "", "tenth", value=numpy_helper.from_array(np.array(0.1, dtype)))
    nodes = [tenth, node("Mul", "a a", "b"), node("Mul", "b a", "c"), node("Add", "c tenth", "d")]
    functions = [function("Cubic", "a", "d", nodes)]
    return nc.onnx.load(
        model_of([call("Cubic", "x", "y")], {"x": (dtype, X.shape)}, functions=functions)
    )


def test_narrow_rounds_each_node_of_a_function():
    model, x = cubic(np.float32), X.astype(bfloat16)
    assert_same_bits(nc.narrow(model, "bf16")({"x": X})["y"], x * x * x + bfloat16(0.1))
    for keep in ("Cubic", "y", "y/*"):
        assert_same_bits(nc.narrow(model, "bf16", keep=keep)({"x": X})["y"], model({"x": X})["y"])
    y = nc.narrow(model, "bf16", keep="y/d")({"x": X})["y"]
    assert_same_bits(y, (x * x * x).astype(np.float32) + np.float32(0.1))


def test_a_narrow_model_computes_narrow_inside_a_function():
    nodes = [node("Mul", "a a", "q"), node("Sqrt", "q", "s"), node("Div", "a s", "b")]
    inputs, functions = {"x": ("float16", [2])}, [function("Norm", "a", "b", nodes)]
    model = nc.onnx.load(model_of([call("Norm", "x", "y")], inputs, functions=functions))
    feeds = {"x": np.float16([888, 2])}
    assert model(feeds)["y"].tolist() == [0, 1]
    report = nc.verify(model, feeds)
    assert not report.passed and report.findings[0].node == "y/q"


def test_convert_writes_the_body_of_a_function_narrow():
    written = nc.convert(cubic(np.float32), [{"x": X}], "f16").model.source.whole_proto()
    assert not written.functions
    inferred = onnx.shape_inference.infer_shapes(written).graph.value_info
    types = {each.name: each.type.tensor_type.elem_type for each in inferred}
    products = [each.output[0] for each in written.graph.node if each.op_type == "Mul"]
    assert [types[name] for name in products] == [TensorProto.FLOAT16] * 2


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


def test_inner_nodes_are_named_after_their_callers():
    functions = [
        function("Norm", "a", "b", [node("Abs", "a", "b", name="")]),
        function("Block", "a", "b", [call("Norm", "a", "n", name="norm"), node("Neg", "n", "b")]),
    ]
    nodes = [call("Block", "x", "t", name="/blocks.0/Block"), call("Norm", "t", "y", name="")]
    model = nc.onnx.load(model_of(nodes, MATRIX, functions=functions))
    sources = [each.source for each in model.source.body.nodes]
    assert [(x.name, [caller.op for caller in x.callers], x.layer) for x in sources] == [
        ("/blocks.0/Block/norm/Abs#2", ["Block", "Norm"], "blocks.0/norm"),
        ("/blocks.0/Block/b", ["Block"], "blocks.0"),
        ("Norm#4/Abs#5", ["Norm"], "Norm#4"),
    ]


def test_the_names_of_a_body_hide_none_of_the_model():
    """The calls have one name, which the model also uses, and each branch reuses its output's."""
    branches = {
        "then_branch": graph_of([node("Mul", "a k", "b")], {}, ["b"], {"k": np.float32(2)}),
        "else_branch": graph_of([node("Neg", "a", "b")], {}, ["b"]),
    }
    body = [node("If", "flag", "t", **branches), node("Add", "t a", "b")]
    nodes = [
        node("Exp", "x", "f/t"),
        call("F", "f/t yes", "b", name="f"),
        call("F", "x no", "a", name="f"),
        node("Sum", "a b f/t", "y"),
    ]
    weights, functions = {"yes": True, "no": False}, [function("F", "a flag", "b", body)]
    model = nc.onnx.load(model_of(nodes, MATRIX, weights=weights, functions=functions))
    np.testing.assert_allclose(model({"x": X})["y"], 4 * np.exp(X), 1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([node("Neg", "x", "b")], "y/b reads 'y/x', which no earlier node defines"),
        ([node("Neg", "a", "a"), node("Neg", "a", "b")], "F at y defines 'a'"),
        ([node("Neg", "a", "c")], "reads 'y/b'"),
    ],
)
def test_a_body_reaches_nothing_around_its_call(body, message):
    proto = model_of([call("F", "x", "y")], MATRIX, functions=[function("F", "a", "b", body)])
    with pytest.raises(nc.Error, match=message):
        nc.onnx.load(proto)


def test_a_graph_that_is_passed_reads_the_values_of_its_caller():
    choice = node("If", "a", "b")
    for name in ("then_branch", "else_branch"):
        choice.attribute.add(name=name, type=AttributeProto.GRAPH, ref_attr_name="g")
    passed = graph_of([node("Neg", "a", "n")], {}, ["n"])
    nodes = [node("Exp", "x", "a"), call("F", "yes", "y", g=passed)]
    functions = [function("F", "a", "b", [choice], attributes=["g"])]
    model = nc.onnx.load(model_of(nodes, MATRIX, weights={"yes": True}, functions=functions))
    np.testing.assert_allclose(model({"x": X})["y"], -np.exp(X), 1e-6)


def test_outputs_that_are_inputs_constants_or_repeated():
    body = [node("Neg", "a", "b"), node("Constant", "", "c", value_float=3.0)]
    functions = [function("F", "a", "a b b c", body)]
    proto = model_of([call("F", "x", "v w y z")], MATRIX, "vwyz", functions=functions)
    for actual, expected in zip(
        nc.onnx.load(proto)({"x": X}).values(), (X, -X, -X, 3), strict=True
    ):
        assert_same_bits(actual, np.float32(expected))


def test_overloads():
    functions = [
        function("F", "a", "b", [node(op, "a", "b")], overload=op) for op in ("Abs", "Neg")
    ]
    nodes = [call("F", "x", "t", overload="Abs"), call("F", "t", "y", overload="Neg")]
    model = nc.onnx.load(model_of(nodes, MATRIX, functions=functions))
    assert_same_bits(model({"x": X})["y"], -abs(X))


def test_a_sequence_passes_between_functions():
    functions = [
        function("Rows", "a", "b", [node("SplitToSequence", "a", "b")]),
        function("Joined", "a", "b", [node("ConcatFromSequence", "a", "b", axis=1)]),
    ]
    nodes = [call("Rows", "x", "rows"), call("Joined", "rows", "y")]
    assert_like_onnxruntime(nc.onnx.load(model_of(nodes, MATRIX, functions=functions)), {"x": X})


@pytest.mark.parametrize(("own", "outer"), [(11, 18), (18, 11)])
def test_a_body_means_what_its_own_opset_says(own, outer):
    """Before opset 13, a softmax works on all the axes but the first."""
    x, functions = X.reshape(8, 4, 4), [function("F", "a", "b", [node("Softmax", "a", "b")], own)]
    nodes = [call("F", "x", "y"), node("Softmax", "x", "z")]
    proto = model_of(nodes, {"x": ("float32", x.shape)}, "yz", opset=outer, functions=functions)
    model = nc.onnx.load(proto)
    for each in (model, nc.convert(model, [{"x": x}], "f16").model):
        totals = [np.asarray(y).sum() for y in each({"x": x}).values()]
        assert totals == pytest.approx([8, 32] if own == 11 else [32, 8], rel=1e-3)


def test_a_domain_that_only_a_function_imports():
    gelu = function("F", "a", "b", [node("Gelu", "a", "b", domain="com.microsoft")])
    gelu.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model = nc.onnx.load(model_of([call("F", "x", "y")], MATRIX, functions=[gelu]))
    assert_like_onnxruntime(model, {"x": X})
    assert "com.microsoft" in {each.domain for each in model.source.bare.opset_import}


@pytest.mark.parametrize("from_file", [False, True])
def test_weights_are_not_copied_and_the_model_is_saved_as_it_came(from_file, tmp_path):
    w, path = np.ones((16, 1024), np.float32), tmp_path / "model.onnx"
    body = [node("Constant", "", "c", value=numpy_helper.from_array(w)), node("Add", "a c", "b")]
    nodes = [call("F", "t", "y"), call("F", "w", "t")]
    proto = model_of(nodes, {}, weights={"w": w}, functions=[function("F", "a", "b", body)])
    onnx.save(proto, path)
    model = nc.onnx.load(path if from_file else proto)
    assert model.source.bare.ByteSize() < 1000 and len(model.source.body.constants) == 2
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same_bits(each({})["y"], 3 * w)
        each.save(path)
        assert onnx.load(path) == proto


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
