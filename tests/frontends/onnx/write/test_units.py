"""Layers that engines fuse are found, stay whole, and keep their epsilons."""

import numpy as np
import pytest
from fused_layers import LAYERS, WIDTH, between_products, model_from, splits
from onnx import TensorProto, helper
from onnx_models import model_of, node, onnxruntime_session
from written_models import (
    assert_same_bits,
    checked,
    file_of,
    narrowing_for,
    normal,
    operators,
    unwritable,
    weights,
    writer_for,
)

import narrowcast as nc
from narrowcast.formats import BFLOAT16, FLOAT16

FEEDS = {"input": normal(2, WIDTH, WIDTH)}
each_layer = pytest.mark.parametrize("layer", LAYERS)


def inner_ids(proto):
    return frozenset(range(1, len(proto.graph.node) - 1))


@each_layer
def test_a_layer_is_one_unit(layer):
    proto = between_products(layer)
    assert writer_for(nc.onnx.load(proto), "f16").units == [inner_ids(proto)]


@pytest.mark.parametrize(
    "text",
    [
        "a = Mul input input; b = Sqrt a; y = Div input b",
        "a = Tanh input; y = Mul input a",
        "a = Sigmoid input; b = Relu input; y = Mul a b",
        "a = MatMul input w; b = Softmax a; y = MatMul b input",
        "a = MatMul input input; y = Softmax a",
    ],
)
def test_what_only_looks_like_one(text):
    assert writer_for(nc.onnx.load(model_from(text)), "f16").units == []


def test_neighbouring_units_share_no_node():
    text = LAYERS["layer norm"].replace("out =", "affine =")
    gelu = "z = Div affine root_of_two; e = Erf z; g = Add e one; h = Mul affine g; y = Mul h half"
    found = writer_for(nc.onnx.load(model_from(f"x = Neg input; {text}; {gelu}")), "f16").units
    assert found == [frozenset(range(1, 10)), frozenset(range(10, 15))]


@each_layer
@pytest.mark.parametrize("fmt", ["f16", "bf16"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_a_whole_unit_has_casts_only_around_it(layer, fmt, is_wide):
    proto = between_products(layer)
    kept = inner_ids(proto) if is_wide else frozenset()
    written = checked(proto, FEEDS, fmt, kept_ids=kept)
    names = {each.output[0] for each in proto.graph.node[1:-2] if each.op_type != "Cast"}
    assert not [x for x in written.graph.node if x.op_type == "Cast" and x.input[0] in names]


@pytest.mark.parametrize("layer", [name for name in LAYERS if "norm" in name])
@pytest.mark.thorough
def test_onnxruntime_loads_a_norm_however_it_is_split(layer):
    proto = between_products(layer)
    model = nc.onnx.load(proto)
    for kept in splits(proto):
        onnxruntime_session(file_of(model, narrowing_for(model, "f16", kept_ids=kept)))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ("RMS norm with a reciprocal", "onnxruntime-cuda has no Reciprocal in bfloat16"),
        ("RMS norm with casts", "onnxruntime-cuda would not fuse its RMS norm in bfloat16"),
        ("GELU", "onnxruntime-cuda would not fuse its GELU in bfloat16"),
    ],
)
def test_a_unit_that_an_engine_would_split_stays_wide(layer, reason):
    proto = between_products(layer)
    model = nc.onnx.load(proto)
    reasons = unwritable(model, BFLOAT16)
    assert reasons.keys() == inner_ids(proto)
    assert all(text.endswith(reason) for text in reasons.values())
    assert unwritable(model, FLOAT16) == unwritable(model, BFLOAT16, "tensorrt") == {}


@pytest.mark.parametrize("layer", [name for name in LAYERS if "norm" in name])
def test_a_norm_of_a_constant_row_is_not_nan(layer):
    zeros = {"input": np.zeros((1, WIDTH, WIDTH), np.float32)}
    model = nc.onnx.load(between_products(layer))
    written = file_of(model, narrowing_for(model, "f16"))
    assert weights(written)["epsilon"] == 2**-24
    for y in (nc.onnx.load(written)(zeros)["y"], *onnxruntime_session(written).run(None, zeros)):
        np.testing.assert_allclose(np.asarray(y), np.asarray(model(zeros)["y"]), atol=1e-3)


def on_zeros(proto, **options):
    model = nc.onnx.load(proto)
    narrowing = narrowing_for(model, "f16", **options)
    zeros = {name: np.zeros((1, WIDTH, WIDTH), np.float32) for name in model.inputs}
    results = nc.onnx.load(file_of(model, narrowing))(zeros)
    assert_same_bits(results, model.narrowed(narrowing)(zeros))
    return [np.asarray(y).flat[0] for y in results.values()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a = Add input epsilon; y = Div input a", 0),
        ("a = Max epsilon input; b = Transpose a; c = Transpose b; y = Div input c", 0),
        ("a = Clip input epsilon; b = Cast a; y = Div input b", 0),
        ("e = Mul epsilon half; a = Add input e; y = Sqrt a", 2**-12),
        ("e = Transpose epsilon; a = Add e input; b = Add a input; y = Pow b half", 2**-12),
        ("a = Add input epsilon; y = Log a", np.float16(np.log(2**-24))),
        ("y = Add input epsilon", 0),
        ("a = Add input epsilon; y = Div a half", 0),
        ("a = Add input one; b = Mul a epsilon; y = Sqrt b", 0),
        ("a = Add input epsilon; y = Pow a one", 0),
    ],
)
def test_only_an_epsilon_is_lifted(text, expected):
    assert on_zeros(model_from(text)) == [expected]


def test_a_constant_is_lifted_only_where_it_is_an_epsilon():
    text = "a = Add input epsilon; y = Sqrt a; z = Add epsilon input; wide = Sub epsilon input"
    proto = model_from(text, outputs=("y", "z", "wide"))
    assert on_zeros(proto, keep=["wide"]) == [2**-12, 0, np.float32(1e-12)]


def test_an_epsilon_that_can_be_fed_is_lifted_as_the_model_runs():
    proto = model_from("a = Add input epsilon; y = Sqrt a")
    proto.graph.input.append(helper.make_tensor_value_info("epsilon", TensorProto.FLOAT, []))
    assert on_zeros(proto) == [2**-12]


@pytest.mark.parametrize("engine", ["onnxruntime-cpu", None])
def test_the_floor_of_an_old_clip(engine):
    nodes = [node("Clip", "input", "a", min=1e-9), node("Sqrt", "a", "y")]
    model = nc.onnx.load(model_of(nodes, {"input": (np.float32, [1])}, opset=9))
    written = file_of(model, narrowing_for(model, "f16"), engine=engine)
    assert operators(written) == ["Cast", "Clip", "Sqrt", "Cast"]
    assert nc.onnx.load(written)({"input": [0.0]})["y"].tolist() == [2**-12]
