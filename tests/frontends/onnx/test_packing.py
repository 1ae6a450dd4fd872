"""Files with packed weights, run by onnxruntime and by ONNX's own evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import graph_of, model_of, node, onnxruntime_session, relative_error
from weight_oracle import normal, rows_in

import narrowcast as nc
from narrowcast.analysis.compression.rounding import nearest
from narrowcast.api.program import program_of
from narrowcast.formats.weights import as_weight_format
from narrowcast.transforms.precision.engines import engine_named

IDS = {"ids": np.array([[3, 0, -1, 17]])}


def tied(depth, opset=11, weights=None):
    """One matrix as a table, as a transposed copy, and through a Transpose; and a Gemm's."""
    nodes = [
        node("Gather", "table ids", "rows"),
        node("MatMul", "rows copy", "first"),
        node("Transpose", "table", "turned"),
        node("MatMul", "rows turned", "second"),
        node("Add", "first second", "sum"),
        node("Flatten", "sum", "flat", axis=2),
        node("Gemm", "flat w bias", "scores", transB=1),
        node("Softmax", "scores", "y"),
    ]
    table, w = weights or (normal(0, 64, depth) / 8, normal(1, 20, 64) / 8)
    values = {"table": table, "copy": table.T.copy(), "w": w, "bias": normal(2, 20)}
    return model_of(nodes, {"ids": ("int64", ["batch", "n"])}, weights=values, opset=opset)


def packed(proto, fmt, engine=None):
    packer, fmt = (
        program_of(nc.onnx.load(proto)).packer(engine_named(engine), ()),
        as_weight_format(fmt),
    )
    offered = (x for x in packer.weights if packer.offers(x, fmt, is_family=False))
    codes = {x.name: nearest(np.float32(packer.matrix(x)), fmt) for x in offered}
    program, size = packer.write(codes)
    written = program.original.source.whole_proto()
    assert size == written.ByteSize()
    return program.original, written


def run(proto, feeds):
    return onnxruntime_session(proto).run(None, feeds)[0]


def operators(proto):
    return [each.op_type for each in proto.graph.node]


@pytest.mark.parametrize(
    ("fmt", "depth"),
    [
        *(("int4", 64), ("uint4", 96), ("int8:64", 64), ("uint8", 96), ("uint4:16", 48)),
        *(("int4:channel", 33), ("uint4", 75), ("uint8:7", 20), ("uint4:7", 21)),
    ],
)
def test_a_file_holds_the_simulated_weights(fmt, depth):
    table, w = normal(0, 64, depth) / 8, normal(1, 20, 64) / 8
    expected = run(tied(depth, weights=(rows_in(table, fmt), rows_in(w, fmt))), IDS)
    model, written = packed(tied(depth), fmt, "onnxruntime-cuda")
    assert relative_error(run(written, IDS), expected) < 1e-5
    assert relative_error(model(IDS)["y"], expected) < 1e-5
    simulated = nc.narrow(nc.onnx.load(tied(depth)), weights=fmt)
    assert relative_error(simulated(IDS)["y"], expected) < 1e-5


@pytest.mark.parametrize("fmt", ["uint4", "int8:64"])
def test_a_verdict_has_the_activations_that_onnxruntime_rounds(fmt):
    (model, written), (_, exact) = packed(tied(64), fmt), packed(tied(64), fmt, "onnxruntime-cuda")
    actual = run(written, IDS)
    assert relative_error(model(IDS)["y"], actual) < relative_error(run(exact, IDS), actual) / 100


def test_tied_weights_are_stored_once():
    _, written = packed(tied(128), "int4")
    codes = [x.dims for x in written.graph.initializer if np.prod(x.dims) > 64 * 4]
    assert codes == [[64, 4, 16], [20, 2, 16]]
    assert operators(written).count("MatMulNBits") == 3
    assert not {"MatMul", "Gemm", "Gather", "Transpose"} & {*operators(written)}


def test_what_another_node_reads_or_is_a_mask_is_no_weight():
    nodes = [
        node("MatMul", "x shared", "a"),
        node("Add", "a shared", "b"),
        node("Gather", "masks ids", "c"),
        node("MatMul", "b own", "d"),
        node("Add", "c d", "y"),
    ]
    weights = {name: normal(at, 32, 32) for at, name in enumerate(("shared", "masks", "own"))}
    weights["masks"][0, 1] = -np.inf
    inputs = {"x": ("float32", [32, 32]), "ids": ("int64", [32])}
    program = program_of(nc.onnx.load(model_of(nodes, inputs, weights=weights)))
    assert [x.name for x in program.packer(None, ()).weights] == ["own"]
    assert not program.packer(None, ("d",)).weights


def test_onnxruntime_unpacks_a_filter_as_it_loads(tmp_path):
    def convolution(filters):
        inputs = {"x": ("float32", [1, 7, 5, 5])}
        return model_of([node("Conv", "x w", "y")], inputs, weights={"w": filters}, opset=9)

    filters, feeds = normal(0, 20, 7, 3, 3), {"x": normal(1, 1, 7, 5, 5)}
    _, written = packed(convolution(filters), "uint4")
    expected = convolution(rows_in(filters.reshape(20, -1), "uint4").reshape(filters.shape))
    np.testing.assert_array_equal(run(written, feeds), run(expected, feeds))
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(written.SerializeToString(), options)
    assert operators(onnx.load(tmp_path / "folded.onnx")) == ["Conv"]


def test_a_weight_is_packed_for_the_branches_that_read_it():
    def branches(w):
        taken = graph_of([node("MatMul", "x w", "a")], {}, ["a"])
        other = graph_of([node("Gemm", "x own", "b", alpha=2.0)], {}, ["b"], {"own": w})
        nodes = [node("If", "flag", "y", then_branch=taken, else_branch=other)]
        return model_of(nodes, {"x": ("float32", [2, 64]), "flag": ("bool", [])}, weights={"w": w})

    w = normal(0, 64, 32)
    _, written = packed(branches(w), "int8", "onnxruntime-cuda")
    assert written.ByteSize() < w.nbytes / 2
    for flag in (True, False):
        feeds = {"x": normal(1, 2, 64), "flag": np.array(flag)}
        assert (
            relative_error(run(written, feeds), run(branches(rows_in(w.T, "int8").T), feeds)) < 1e-6
        )


@pytest.mark.parametrize(
    ("fmt", "opset", "layouts"),
    [
        ("int4:64", 21, [{"axis": 0, "block_size": 64}, {"axis": 1, "block_size": 64}]),
        ("int8:channel", 21, [{"axis": 1}, {"axis": 0}]),
        ("e4m3fn", 21, [{"axis": 1}, {"axis": 0}]),
        ("nvfp4", 23, [{}, {"axis": -1, "block_size": 16}] * 2),
    ],
)
def test_the_patterns_for_tensorrt(fmt, opset, layouts):
    nodes = [
        node("MatMul", "x a", "h"),
        node("Unsqueeze", "h", "raised", axes=[0]),
        node("Flatten", "raised", "flat", axis=2),
        node("Gemm", "flat b", "y", transB=1),
    ]
    weights, feeds = {"a": normal(0, 128, 64), "b": normal(1, 32, 64)}, {"x": normal(2, 3, 128)}
    proto = model_of(nodes, {"x": ("float32", [3, 128])}, weights=weights, opset=11)
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [3, 32]))
    model, written = packed(proto, fmt, "tensorrt")
    onnx.checker.check_model(written, full_check=True)
    found = [x for x in written.graph.node if x.op_type == "DequantizeLinear"]
    assert [{y.name: y.i for y in x.attribute} for x in found] == layouts
    assert {len(x.input) for x in found} == {2}
    assert [(x.domain, x.version) for x in written.opset_import] == [("", opset)]
    simulated = nc.narrow(nc.onnx.load(proto), weights=fmt)(feeds)["y"]
    assert relative_error(ReferenceEvaluator(written).run(None, feeds)[0], simulated) < 1e-6
    assert relative_error(model(feeds)["y"], simulated) < 1e-6
