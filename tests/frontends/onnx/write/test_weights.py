"""How constants are stored: narrow, rounded once, clamped, and no more than once."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import checked, normal, operators, weight_types, weights

import narrowcast as nc

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy")
both_formats = pytest.mark.parametrize("fmt", ["f16", "bf16"])
X = {"x": (np.float32, ["batch", 16])}
IDS = {"ids": (np.int64, ["batch"])}
FEEDS = {"x": normal(3, 16)}
ROWS = {"ids": np.array([0, 5, 1])}


def test_a_float64_weight_is_rounded_once():
    proto = model_of(
        [node("Mul", "x w", "y")], {"x": (np.float64, [])}, weights={"w": 1 + 2**-8 + 2**-40}
    )
    assert weights(checked(proto, {"x": np.array(1.0)}, "bf16"))["w"] == 1.0078125


@both_formats
def test_a_constant_that_would_overflow_is_clamped_and_an_inf_stays(fmt):
    mask = np.float32([-3.4e38, 3.4e38, -np.inf, np.nan] * 4)
    written = checked(model_of([node("Add", "x m", "y")], X, weights={"m": mask}), FEEDS, fmt)
    largest = float(nc.finfo(fmt).max)
    stored = weights(written)["m"][:4].astype(np.float64)
    np.testing.assert_array_equal(stored, [-largest, largest, -np.inf, np.nan])


@pytest.mark.parametrize("other", [1, -np.inf])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_constant_that_is_also_read_wide_is_clamped_at_run_time(dtype, other):
    largest = ml_dtypes.finfo(dtype).max
    mask = np.array([-largest, largest, other, 0] * 32, dtype)
    nodes = [node("Add", "x m", "y"), node("Sub", "x m", "z")]
    proto = model_of(nodes, {"x": (dtype, [128])}, ["y", "z"], {"m": mask})
    feeds = {"x": np.zeros(128, dtype)}
    written = checked(proto, feeds, keep=["z"], in_onnxruntime=dtype == np.float32)
    assert np.isfinite(np.asarray(nc.onnx.load(written)(feeds)["y"])[:2]).all()


def test_a_constant_subgraph_is_folded_wide():
    nodes = [node("Mul", "w w", "square"), node("Sqrt", "square", "k"), node("Add", "x k", "y")]
    written = checked(model_of(nodes, X, weights={"w": np.full(16, 1000, np.float32)}), FEEDS)
    assert operators(written) == ["Cast", "Add", "Cast"]
    assert {name: set(x.tolist()) for name, x in weights(written).items()} == {"k": {1000}}


def test_quantized_weights_are_not_folded_into_larger_ones():
    nodes = [node("DequantizeLinear", "codes step", "w"), node("MatMul", "x w", "y")]
    constants = {"codes": (normal(16, 16) * 30).astype(np.int8), "step": np.float32(0.013)}
    written = checked(model_of(nodes, X, weights=constants), FEEDS)
    assert weight_types(written) == {"codes": "int8", "step": "float32"}


@pytest.mark.parametrize(
    ("fmt", "opset", "code"),
    [
        ("f16", 11, TensorProto.FLOAT16),
        ("bf16", 20, TensorProto.BFLOAT16),
        ("bf16", 13, TensorProto.FLOAT),
    ],
)
def test_constant_nodes_and_fillers(fmt, opset, code):
    lowest = numpy_helper.from_array(np.float32([-3.4e38]))
    nodes = [
        node("Shape", "x", "shape"),
        node("ConstantOfShape", "shape", "mask", value=lowest),
        node("Constant", "", "half", value=numpy_helper.from_array(np.float32(0.5))),
        node("Mul", "mask half", "y"),
    ]
    written = checked(model_of(nodes, X, opset=opset), FEEDS, fmt)
    values = {x.name: x.attribute[0].t for x in written.graph.node if "Constant" in x.op_type}
    assert values["mask"].data_type == code
    assert len(values["half"].raw_data) == 2


@both_formats
@pytest.mark.parametrize(("keep", "size"), [((), 2), (("y",), 4)])
def test_a_table_is_narrow_if_all_its_readers_are(fmt, keep, size):
    nodes = [
        node("Gather", "table ids", "rows"),
        node("Exp", "rows", "y"),
        node("Neg", "rows", "z"),
    ]
    proto = model_of(nodes, IDS, ("y", "z"), {"table": normal(9, 16)})
    stored = weights(checked(proto, ROWS, fmt, keep=keep))
    assert {name: x.itemsize for name, x in stored.items()} == {"table": size}


def test_tied_duplicate_and_unused_weights():
    table = normal(9, 16)
    nodes = [
        node("Gather", "table ids", "rows"),
        node("Transpose", "table", "turned"),
        node("MatMul", "rows turned", "logits"),
        node("MatMul", "logits copy", "y"),
    ]
    constants = {"table": table, "copy": table.copy(), "unused": normal(99)}
    written = checked(model_of(nodes, IDS, weights=constants), ROWS)
    assert weight_types(written) == {"table": "float16"}


@pytest.mark.parametrize("opset", [7, 13])
def test_a_weight_that_a_kept_node_shares_is_stored_once_as_it_was(opset):
    weight = normal(9, 16)
    weight[0, :4] = [1e9, -np.inf, -0.0, np.nan]
    nodes = [node("Mul", "x w", "y"), node("Mul", "w x", "z")]
    proto = model_of(nodes, X, ("y", "z"), {"w": weight}, opset)
    written = checked(proto, {"x": np.ones((1, 16), np.float32)}, keep=("y",))
    assert {name: x.tobytes() for name, x in weights(written).items()} == {"w": weight.tobytes()}


def with_listed_weights(nodes, constants, listed=None, ir_version=8):
    proto = model_of(nodes, X, weights=constants, opset=8)
    proto.ir_version = ir_version
    for name in listed or constants:
        shape = constants[name].shape
        proto.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return proto


@both_formats
@pytest.mark.parametrize("rows", [1, 5, 4096])
def test_an_input_with_an_initialiser_keeps_its_type_and_takes_a_feed(fmt, rows):
    nodes = [node("Exp", "w", "k"), node("Gemm", "x k zero", "y", transB=1)]
    constants = {"w": normal(rows, 16), "zero": np.float32([0])}
    proto = with_listed_weights(nodes, constants, ["w"])
    written = checked(proto, FEEDS, fmt)
    assert written.graph.input == proto.graph.input
    feeds = FEEDS | {"w": normal(rows, 16)}
    expected = feeds["x"] @ np.exp(feeds["w"]).T
    assert relative_error(nc.onnx.load(written)(feeds)["y"], expected) < 0.02
    if fmt == "f16":
        assert relative_error(onnxruntime_session(written).run(None, feeds)[0], expected) < 0.002


def old_export(ir_version):
    nodes = [node("MatMul", "x u", "a"), node("MatMul", "a v", "b"), node("MatMul", "b w", "c")]
    constants = {"u": normal(16, 64), "v": normal(64, 64), "gain": np.float32(3)}
    constants["w"] = constants["v"].copy()
    return with_listed_weights([*nodes, node("Mul", "c gain", "y")], constants, None, ir_version)


def test_weights_that_are_all_listed_as_inputs_are_narrow_and_take_feeds():
    proto = old_export(4)
    written = checked(proto, FEEDS)
    assert [x.name for x in written.graph.input] == ["x", "u", "v", "gain", "w"]
    assert weight_types(written) == dict.fromkeys("uvw", "float16") | {"gain": "float32"}
    assert written.ByteSize() < 0.52 * proto.ByteSize()
    feeds = FEEDS | {"w": np.eye(64, dtype=np.float32)}
    expected = onnxruntime_session(proto).run(None, feeds)[0]
    assert relative_error(nc.onnx.load(written)(feeds)["y"], expected) < 0.002
    theirs = onnxruntime_session(written).run(None, feeds | {"w": np.float16(feeds["w"])})[0]
    assert relative_error(theirs, expected) < 0.002


def test_before_ir_4_an_initialiser_is_a_constant_as_in_onnxruntime():
    proto = old_export(3)
    assert not onnxruntime_session(proto).get_overridable_initializers()
    written = checked(proto, FEEDS)
    assert [x.name for x in written.graph.input] == ["x"]
    assert set(weight_types(written).values()) == {"float16"}


def test_external_data_comes_inside(tmp_path):
    nodes = [
        node("Constant", "", "bias", value=numpy_helper.from_array(normal(16))),
        node("Gemm", "x w bias", "a"),
        node("Shape", "a", "shape"),
        node("ConstantOfShape", "shape", "ones", value=numpy_helper.from_array(normal(1))),
        node("Add", "a ones", "y"),
    ]
    path = tmp_path / "model.onnx"
    options = {"size_threshold": 0, "convert_attribute": True}
    proto = model_of(nodes, X, weights={"w": normal(16, 16)})
    onnx.save(proto, path, save_as_external_data=True, **options)
    assert weight_types(checked(path, FEEDS, keep=("y",))) == {"w": "float16"}


def test_a_sparse_weight():
    proto = model_of([node("Add", "x w", "y")], X)
    values, at = numpy_helper.from_array(normal(2), "w"), numpy_helper.from_array(np.array([1, 7]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [16]))
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    assert np.count_nonzero(weights(checked(proto, FEEDS))["w"]) == 2
