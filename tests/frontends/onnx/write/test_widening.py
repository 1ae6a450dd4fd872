"""A model that has 16-bit floats, rewritten in float32 and then narrowed again."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import model_of, node, onnxruntime_session
from written_models import (
    assert_same_bits,
    checked,
    narrowing_for,
    normal,
    operators,
    subgraph,
    weight_types,
    write,
)

import narrowcast as nc
from narrowcast.frontends.onnx.write.writer import widened

HALF = TensorProto.FLOAT16
X = {"x": (np.float16, [2, 32])}
FEEDS = {"x": normal(2, 32).astype(np.float16)}
NORM = [node("Mul", "x x", "square"), node("Sqrt", "square", "root"), node("Div", "x root", "y")]


def wide_file(proto):
    """The widened model and its file, which is valid and has the original's interface."""
    proto = onnx.shape_inference.infer_shapes(proto)
    wide = widened(nc.onnx.load(proto))
    file = wide.source.whole_proto()
    onnx.checker.check_model(file, full_check=True)
    assert (file.graph.input, file.graph.output) == (proto.graph.input, proto.graph.output)
    return wide, file


def test_a_model_without_halves_is_itself():
    model = nc.onnx.load(model_of(NORM, {"x": (np.float32, [2])}))
    assert widened(model) is model


def test_an_overflow_in_a_half_model_can_be_repaired():
    proto, feeds = model_of(NORM, X), {"x": np.full((2, 32), 888, np.float16)}
    assert not np.asarray(nc.onnx.load(proto)(feeds)["y"]).any()
    wide, file = wide_file(proto)
    assert operators(file) == ["Cast", "Mul", "Sqrt", "Div", "Cast"]
    repaired = write(wide, narrowing_for(wide, "f16", keep=["square", "root"]))
    for model in (wide, repaired):
        assert_same_bits(model(feeds), {"y": np.ones((2, 32), np.float16)})


def test_nodes_without_names_keep_those_that_their_positions_gave_them():
    proto = model_of([node("Neg", "x", "a", name=""), node("Exp", "a", "y", name="")], X)
    names = [x.source.name for x in wide_file(proto)[0].source.body.nodes]
    assert names[1:3] == [x.source.name for x in nc.onnx.load(proto).source.body.nodes]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_attributes_and_subgraphs(dtype):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    state, flag = (code, [2, 32]), (TensorProto.BOOL, [])
    steps = [node("MatMul", "state w", "mixed"), node("Mul", "mixed x", "product")]
    steps += [node("Add", "product inner", "next"), node("Identity", "go", "again")]
    inputs = {"trip": (TensorProto.INT64, []), "go": flag, "state": state}
    body = subgraph(steps, inputs, {"again": flag, "next": state}, {"inner": np.ones(32, dtype)})
    nodes = [
        node("Shape", "x", "shape"),
        node("ConstantOfShape", "shape", "ones", value=numpy_helper.from_array(np.ones(1, dtype))),
        node("EyeLike", "x", "eye", dtype=code),
        node("Cast", "trips", "count", to=code),
        node("Constant", "", "third", value=numpy_helper.from_array(np.array(1 / 3, dtype))),
        node("Sum", "ones eye count third", "start"),
        node("Loop", "trips  start", "y", body=body),
    ]
    # With these, float32 is exact, and 16 bits are not.
    w, x = (np.sign(normal(32, 32)) / 4).astype(dtype), np.sign(normal(2, 32)).astype(dtype)
    constants = {"w": w, "trips": np.int64(2)}
    proto = model_of(nodes, {"x": (dtype, [2, 32])}, weights=constants, opset=22)
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    wide, file = wide_file(proto)
    inner = onnx.shape_inference.infer_shapes(file).graph.value_info
    assert code not in {value.type.tensor_type.elem_type for value in inner}
    assert weight_types(file)["w"] == "float32"
    expected = 3 + np.eye(2, 32) + float(np.array(1 / 3, dtype))
    for _ in range(2):
        expected = expected @ w.astype(np.float64) * x.astype(np.float64) + 1
    assert_same_bits(wide({"x": x}), {"y": expected.astype(dtype)})


def test_outputs_that_are_inputs_weights_or_read_again():
    nodes = [node("Add", "x w", "y"), node("Sub", "y x", "z")]
    proto = model_of(nodes, X, ("y", "z", "x", "w"), {"w": np.full(32, 2**-14, np.float16)})
    proto.graph.output[2].CopyFrom(proto.graph.input[0])
    proto.graph.output[3].CopyFrom(helper.make_tensor_value_info("w", HALF, [32]))
    results = wide_file(proto)[0]({"x": np.ones((2, 32), np.float16)})
    assert [np.asarray(x).max() for x in results.values()] == [1, 2**-14, 1, 2**-14]


@pytest.mark.parametrize("ir_version", [3, 8])
def test_initialisers_that_are_inputs(ir_version):
    weights = {"w": normal(32, 32).astype(np.float16)}
    proto = model_of([node("MatMul", "x w", "y")], X, weights=weights, opset=8)
    proto.graph.input.append(helper.make_tensor_value_info("w", HALF, [32, 32]))
    proto.ir_version = ir_version
    wide = widened(nc.onnx.load(onnx.shape_inference.infer_shapes(proto)))
    written = checked(wide.source.whole_proto(), FEEDS)
    assert weight_types(written) == {"w": "float16"}
    assert "Cast" not in operators(written)


def test_a_bit_cast_still_reads_16_bits():
    nodes = [
        node("Neg", "x", "negated"),
        node("BitCast", "negated", "bits", to=TensorProto.INT16),
        node("BitCast", "bits", "back", to=HALF),
        node("Neg", "back", "y"),
    ]
    wide, _ = wide_file(model_of(nodes, X, ("bits", "y"), opset=26))
    assert_same_bits(wide(FEEDS), {"bits": (-FEEDS["x"]).view(np.int16), "y": FEEDS["x"]})


def test_packed_weights_get_their_f16_scales_back():
    sizes = {"K": 32, "N": 80, "block_size": 32}
    product = node("MatMulNBits", "x packed scales", "y", domain="com.microsoft", **sizes)
    packed = np.arange(80 * 16).astype(np.uint8).reshape(80, 1, 16)
    proto = model_of([product], X, weights={"packed": packed, "scales": np.float16(normal(80))})
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", HALF, [2, 80]))
    written = checked(wide_file(proto)[1], FEEDS)
    assert weight_types(written) == weight_types(proto)
    assert_same_bits(nc.onnx.load(written)(FEEDS), nc.onnx.load(proto)(FEEDS))


def test_quantized_operators_come_back_as_they_were():
    nodes = [
        node("Relu", "x", "active"),
        node("QuantizeLinear", "active step", "codes"),
        node("DequantizeLinear", "codes step", "steps"),
        node("DequantizeLinear", "stored scales", "w", axis=0, block_size=16),
        node("MatMul", "steps w", "y"),
    ]
    stored = (normal(32, 1024) * 2).clip(-8, 7).astype(ml_dtypes.int4)
    constants = {"step": np.float16(0.02), "stored": stored, "scales": np.float16(normal(2, 1024))}
    proto = model_of(nodes, X, weights=constants, opset=21)
    written = checked(wide_file(proto)[1], FEEDS)
    assert weight_types(written) == weight_types(proto)
    assert [op for op in operators(written) if op != "Identity"] == operators(proto)
    assert_same_bits(nc.onnx.load(written)(FEEDS), nc.onnx.load(proto)(FEEDS))
    np.testing.assert_array_equal(
        *(onnxruntime_session(x).run(None, FEEDS) for x in (written, proto))
    )
