"""Where the casts go, and what a written file keeps of the original."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import (
    added_casts,
    checked,
    file_of,
    narrowing_for,
    normal,
    operators,
    opset,
    subgraph,
    unwritable,
    weights,
    write,
)

import narrowcast as nc
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.formats import BFLOAT16, FLOAT16, as_format

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy")
both_formats = pytest.mark.parametrize("fmt", ["f16", "bf16"])
X = {"x": (np.float32, ["batch", 4])}
FEEDS = {"x": normal(3, 4)}


@both_formats
def test_a_cast_to_float_becomes_a_cast_to_the_format(fmt):
    nodes = [
        node("Cast", "n", "count", to=TensorProto.FLOAT),
        node("Mul", "x count", "scaled"),
        node("Cast", "scaled", "same", to=TensorProto.FLOAT),
        node("Exp", "same", "y"),
    ]
    proto = model_of(nodes, X | {"n": (np.int64, [4])})
    written = checked(proto, {"x": FEEDS["x"] / 3000, "n": np.array([1, 2049, 3, 4])}, fmt)
    assert operators(written) == ["Cast", "Cast", "Mul", "Identity", "Exp", "Cast"]


@both_formats
@pytest.mark.parametrize("to", ["INT64", "BOOL", "FLOAT16", "DOUBLE"])
@pytest.mark.parametrize("keep", [(), ("Cast",)])
def test_a_cast_to_another_type(fmt, to, keep):
    cast = node("Cast", "scaled", "y", to=TensorProto.DataType.Value(to))
    proto = model_of([node("Mul", "x k", "scaled"), cast], X, weights={"k": np.float32(999)})
    checked(proto, FEEDS, fmt, keep=keep)


def test_a_kept_cast_reads_a_narrow_value_as_it_is():
    nodes = [node("Exp", "x", "a"), node("Cast", "a", "y", to=TensorProto.INT64)]
    assert operators(checked(model_of(nodes, X), FEEDS, keep=("Cast",))) == ["Cast", "Exp", "Cast"]


@both_formats
def test_a_scan_and_sequences(fmt):
    row = (TensorProto.FLOAT, [4])
    steps = [node("Add", "total row", "next"), node("Mul", "next w", "out")]
    body = subgraph(steps, {"total": row, "row": row}, {"next": row, "out": row})
    nodes = [
        node("Scan", "w x", "last rows", body=body, num_scan_inputs=1),
        node("Exp", "rows", "a"),
        node("SequenceConstruct", "a x", "pair"),
        node("ConcatFromSequence", "pair", "joined", axis=0),
        node("Neg", "joined", "y"),
    ]
    proto = model_of(nodes, X, weights={"w": normal(4)})
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 4]))
    checked(proto, FEEDS, fmt)


@both_formats
def test_the_scales_of_a_resize_stay_wide(fmt):
    scales = np.float32([1, 1, 1, 1.99999])
    nodes = [node("Mul", "half two", "scales"), node("Resize", "x  scales", "y", mode="linear")]
    constants = {"half": scales / 2, "two": np.float32(2)}
    proto = model_of(nodes, {"x": (np.float32, [1, 1, 2, 4])}, weights=constants)
    feeds = {"x": normal(1, 1, 2, 4)}
    written = checked(proto, feeds, fmt, engine="tensorrt")
    assert nc.onnx.load(written)(feeds)["y"].shape == (1, 1, 2, 7)
    assert len(added_casts(written, proto)) == 2


@both_formats
def test_a_range_stays_wide(fmt):
    nodes = [
        node("Cast", "n", "limit", to=TensorProto.FLOAT),
        node("Range", "zero limit one", "steps"),
        node("Mul", "steps one", "y"),
    ]
    constants = {"zero": np.float32(0), "one": np.float32(1)}
    proto = model_of(nodes, {"n": (np.int64, [])}, weights=constants)
    feeds = {"n": np.array(2049)}
    assert nc.onnx.load(checked(proto, feeds, fmt))(feeds)["y"].shape == (2049,)


@both_formats
@pytest.mark.parametrize("keep", [(), ("inner",), ("outer",)])
@pytest.mark.parametrize("flag", [True, False])
def test_branches_read_outer_values(fmt, keep, flag):
    result = (TensorProto.FLOAT, ["batch", 4])
    product = [node("Mul", "outer w", "inner"), node("Add", "inner b", "end")]
    other = [node("Sub", "x w", "end", name="other")]
    choice = node(
        "If",
        "flag",
        "chosen",
        then_branch=subgraph(product, {}, {"end": result}, {"w": normal(4)}),
        else_branch=subgraph(other, {}, {"end": result}, {"w": normal(4)}),
    )
    nodes = [node("Exp", "x", "outer"), choice, node("Neg", "chosen", "y")]
    proto = model_of(nodes, X | {"flag": (bool, [])}, weights={"b": normal(4)}, opset=11)
    checked(proto, FEEDS | {"flag": np.array(flag)}, fmt, keep=keep)


@both_formats
def test_a_loop_carries_wide_values_through_a_narrow_body(fmt):
    state, flag = (TensorProto.FLOAT, ["batch", 4]), (TensorProto.BOOL, [])
    steps = [
        node("MatMul", "state w", "mixed"),
        node("Tanh", "mixed", "next"),
        node("Add", "next x", "row"),
        node("Identity", "go", "again"),
    ]
    inputs = {"trip": (TensorProto.INT64, []), "go": flag, "state": state}
    body = subgraph(steps, inputs, {"again": flag, "next": state, "row": state})
    nodes = [node("Loop", "trips true x", "last y", body=body)]
    constants = {"w": normal(4, 4), "trips": np.int64(3), "true": np.True_}
    written = checked(model_of(nodes, X, weights=constants), FEEDS, fmt)
    assert weights(written)["w"].itemsize == 2


@both_formats
def test_no_casts_between_kept_neighbours(fmt):
    nodes = [
        node("Neg", "x", "a"),
        node("Mul", "a a", "square"),
        node("Transpose", "square", "turned"),
        node("Sqrt", "turned", "root"),
        node("Abs", "root", "y"),
    ]
    written = checked(model_of(nodes, X), FEEDS, fmt, keep=("square", "root"))
    expected = ["Cast", "Neg", "Cast", "Mul", "Transpose", "Sqrt", "Cast", "Abs", "Cast"]
    assert operators(written) == expected


def test_a_narrow_value_is_not_widened_to_be_joined_or_measured():
    nodes = [
        node("Exp", "x", "a"),
        node("Shape", "a", "shape"),
        node("Concat", "a x", "joined", axis=0),
        node("Neg", "joined", "y"),
    ]
    written = checked(model_of(nodes, X, ("y", "shape")), FEEDS)
    assert operators(written) == ["Cast", "Exp", "Shape", "Concat", "Neg", "Cast"]


def test_outputs_keep_their_names_whatever_gives_them():
    nodes = [node("Add", "x w", "y"), node("Neg", "y", "z")]
    proto = model_of(nodes, X, ("y", "z", "x", "w"), {"w": normal(4)})
    proto.graph.output[3].CopyFrom(helper.make_tensor_value_info("w", TensorProto.FLOAT, [4]))
    assert [each.name for each in checked(proto, FEEDS).graph.output] == ["y", "z", "x", "w"]


def test_names_that_the_writer_would_choose_are_taken():
    nodes = [node("Exp", "x", "x_float16"), node("Add", "x_float16 x", "y_float16")]
    checked(model_of([*nodes, node("Neg", "y_float16", "y")], X), FEEDS)


def test_metadata_is_kept_and_stale_annotations_are_not():
    proto = model_of([node("Exp", "x", "a", name="first"), node("Neg", "a", "y")], X, opset=11)
    proto.producer_name, proto.doc_string, proto.graph.doc_string = "maker", "about", "graph"
    helper.set_model_props(proto, {"licence": "MIT"})
    helper.set_metadata_props(proto.graph.node[0], {"layer": "1"})
    proto.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.INT8, [9]))
    written = checked(proto, FEEDS)
    for field in ("producer_name", "doc_string", "metadata_props", "opset_import", "ir_version"):
        assert getattr(written, field) == getattr(proto, field)
    assert (written.graph.doc_string, written.graph.input) == ("graph", proto.graph.input)
    assert not written.graph.value_info
    first = next(each for each in written.graph.node if each.name == "first")
    assert first.metadata_props == proto.graph.node[0].metadata_props


@both_formats
def test_declared_shapes_are_kept_with_the_written_types(fmt):
    proto = model_of([node("Exp", "x", "a"), node("Neg", "a", "b"), node("Abs", "b", "y")], X)
    written = checked(onnx.shape_inference.infer_shapes(proto), FEEDS, fmt, keep=["b"])
    narrow = helper.np_dtype_to_tensor_dtype(as_format(fmt).dtype)
    declared = {x.name: x.type for x in written.graph.value_info}
    assert declared["a"] == helper.make_tensor_type_proto(narrow, ["batch", 4])
    assert declared["a_float32"] == declared["b"] == proto.graph.input[0].type


@both_formats
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("place", ["initialiser", "node", "outside"])
def test_a_resize_to_sizes_inside_a_loop(fmt, opset, place):
    image, flag = (TensorProto.FLOAT, [1, 1, 2, 2]), (TensorProto.BOOL, [])
    constants = {"none": np.float32([]), "sizes": np.array([1, 1, 4, 4])}
    steps = [node("Resize", "state none none sizes", "large"), node("Neg", "state", "next")]
    steps.append(node("Identity", "go", "again"))
    while place == "node" and constants:
        name, values = constants.popitem()
        steps.insert(0, node("Constant", "", name, value=numpy_helper.from_array(values)))
    inputs = {"trip": (TensorProto.INT64, []), "go": flag, "state": image}
    outputs = {"again": flag, "next": image, "large": (TensorProto.FLOAT, [1, 1, 4, 4])}
    inner, outer = ({}, constants) if place == "outside" else (constants, {})
    loop = node("Loop", "trips  x", "last y", body=subgraph(steps, inputs, outputs, inner))
    outer["trips"] = np.int64(2)
    proto = model_of([loop], {"x": (np.float32, [1, 1, 2, 2])}, weights=outer, opset=opset)
    declared = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 1, 1, 4, 4])
    proto.graph.output[0].CopyFrom(declared)
    checked(proto, {"x": normal(1, 1, 2, 2)}, fmt)


@both_formats
def test_a_function_of_the_model_is_written_out(fmt):
    mean = node("ReduceMean", "shifted", "mean")
    mean.attribute.append(helper.make_attribute_ref("axes", onnx.AttributeProto.INTS))
    mean.attribute[0].ref_attr_name = "axes"
    steps = [node("Constant", "", "tenth", value_float=0.1), node("Add", "a tenth", "shifted")]
    steps += [mean, node("Mul", "mean b", "c")]
    opsets = [helper.make_opsetid("", 13)]
    function = helper.make_function("own", "Scale", ["a", "b"], ["c"], steps, opsets, ["axes"])
    nodes = [node("Scale", "x w", "scaled", domain="own", axes=[1]), node("Sin", "scaled", "y")]
    proto = model_of(nodes, X, weights={"w": normal(4)}, opset=13)
    proto.functions.append(function)
    proto.opset_import.append(helper.make_opsetid("own", 1))
    written = checked(proto, FEEDS, fmt)
    assert opset(written) == {"f16": 13, "bf16": 22}[fmt]
    assert weights(written)["w"].itemsize == 2


@pytest.mark.parametrize(
    ("fmt", "engine", "size"), [("f16", None, 2), ("bf16", None, 2), ("f16", "tensorrt", 4)]
)
def test_operators_of_onnxruntime_are_narrow_where_it_has_them(fmt, engine, size):
    nodes = [
        node("SkipLayerNormalization", "x x gain", "normal", domain="com.microsoft"),
        node("BiasGelu", "normal gain", "active", domain="com.microsoft"),
        node("Neg", "active", "y"),
    ]
    proto = model_of(nodes, {"x": (np.float32, [1, 3, 4])}, weights={"gain": normal(4)})
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    written = checked(proto, {"x": normal(1, 3, 4)}, fmt, engine=engine)
    assert weights(written)["gain"].itemsize == size


def test_a_node_that_onnx_lacks_in_the_format_must_be_kept():
    nodes = [node("Neg", "x", "a"), node("Einsum", "a a", "y", equation="ij,kj->ik")]
    model = nc.onnx.load(model_of(nodes, X))
    assert unwritable(model, FLOAT16) == {}
    assert unwritable(model, BFLOAT16) == {1: "ONNX does not define Einsum for bfloat16"}
    with pytest.raises(nc.Error, match=r"Einsum.*Keep it wide"):
        write(model, narrowing_of("bf16", (), None, False))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("e5m2", (), None, False), "f16 and bf16"),
        (("f32", (), None, False), "f16 and bf16"),
        (("f16", (), "f16", False), "format of sums"),
        (("f16", (), None, True), "overflows to Inf"),
        (("f16", (), None, False, "e3m4"), "one QuantizeLinear scale"),
        (("f16", (), None, False, "e4m3fnuz"), "e4m3fn or e5m2"),
    ],
)
def test_options_that_a_file_cannot_express(arguments, reason):
    with pytest.raises(nc.Error, match=reason):
        write(nc.onnx.load(model_of([node("Neg", "x", "y")], X)), narrowing_of(*arguments))


def test_a_written_model_can_be_written_again():
    nodes = [node("MatMul", "x w", "a"), node("Exp", "a", "y")]
    first = checked(model_of(nodes, X, weights={"w": normal(4, 4)}), FEEDS, keep=("y",))
    checked(first, FEEDS)
    checked(first, FEEDS, "bf16")


def test_a_random_node_is_not_folded():
    nodes = [node("RandomNormal", "", "noise", shape=[4], seed=1.0), node("Add", "x noise", "y")]
    assert "RandomNormal" in operators(checked(model_of(nodes, X), FEEDS))


def test_onnxruntime_computes_the_same_function():
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "y")]
    proto = model_of(nodes, X, weights={"w": normal(4, 4)})
    model = nc.onnx.load(proto)
    written = file_of(model, narrowing_for(model, "f16"))
    narrow, wide = (onnxruntime_session(each).run(None, FEEDS)[0] for each in (written, proto))
    assert 0 < relative_error(narrow, wide) < 5e-3


def random_model(choose):
    """Square matrices throughout, some of them weights that overflow or hold an Inf."""
    huge, mask = normal(9, 9) * 1e5, np.where(normal(9, 9) > 0, -np.inf, -3.4e38)
    constants = {"w": normal(9, 9), "huge": huge, "mask": mask.astype(np.float32)}
    constants |= {"half": np.full((9, 9), 0.5, np.float32), "rows": np.arange(9)[::-1]}
    values, nodes = ["x", "x", "w", "huge", "mask", "half"], []
    for at in range(12):
        a, b, y = choose(values[-4:]), choose(values), f"v{at}"
        nodes += choose(
            [
                [node(choose(["Tanh", "Relu", "Neg", "Softmax"]), a, y)],
                [node(choose(["Add", "Mul", "Max", "MatMul"]), f"{a} {b}", y)],
                [node(choose(["Add", "Sub", "Min"]), f"{a} x", y)],
                [node(choose(["Transpose", "Identity"]), a, y)],
                [node("Cast", a, y, to=TensorProto.FLOAT)],
                [node("Gather", f"{b} ids", y)],
                [node("Concat", f"{a} {b}", f"c{at}", axis=0), node("Gather", f"c{at} far", y)],
                [node("Less", f"{a} {b}", f"c{at}"), node("Where", f"c{at} {b} {a}", y)],
            ]
        )
        values.append(y)
    inputs = {"x": (np.float32, [9, 9]), "ids": (np.int64, [9]), "far": (np.int64, [9])}
    return model_of(nodes, inputs, values[-5:], constants, opset=choose([11, 13, 18]))


@both_formats
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_random_nodes_kept(fmt, seed):
    generator = random.Random(seed)
    proto = random_model(generator.choice)
    keep = [each.name for each in proto.graph.node if generator.random() < 0.3]
    feeds = {"x": normal(9, 9), "ids": np.arange(9) // 2, "far": np.arange(9) * 2}
    checked(proto, feeds, fmt, keep=keep)
