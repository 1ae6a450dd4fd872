"""The operators that onnxruntime's quantisers write, against onnxruntime."""

import numpy as np
import onnx
import other_tools
import pytest
from onnx_models import model_of, node, relative_error
from single_nodes import each
from typed_nodes import TypedCall

import narrowcast as nc

GENERATOR = np.random.default_rng(0)
F32 = np.float32


def normal(*shape):
    return GENERATOR.standard_normal(shape, F32)


def codes(dtype, *shape):
    return GENERATOR.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def call(op, *inputs, **attributes):
    return TypedCall(f"com.microsoft.{op}", *inputs, **attributes)


def softmax(*inputs, opset, axis):
    """Its attribute has the name of `TypedCall`'s own option."""
    result = call("QLinearSoftmax", *inputs, axis=axis)
    result.proto.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    return result


def calls_on(dtype):
    given, other, result = (F32(0.031), dtype(5)), (F32(0.017), dtype(90)), (F32(0.043), dtype(70))
    image, shares = codes(dtype, 2, 3, 7, 6), (F32(1 / 256), dtype(np.iinfo(dtype).min))
    halved = F32(2 / 255), dtype(3)  # Every sum with an odd code of half this scale is a tie.
    row, window = codes(dtype, 6), {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
    a, b, c = codes(dtype, 4, 9), codes(dtype, 5, 9), codes(np.int16, 5).astype(np.int32)
    by_column = abs(normal(5)) / 900, codes(dtype, 5) // 8
    return [
        call("QLinearAdd", image, *given, row, *other, *result),
        call("QLinearAdd", image, *halved, np.array(1, dtype), F32(1 / 255), dtype(0), *halved),
        call("QLinearMul", row, *given, image, *other, *result),
        call("QLinearSigmoid", image, *given, *shares),
        call("QLinearLeakyRelu", image, *other, *result, alpha=0.3),
        softmax(image, *given, *shares, axis=1, opset=13),
        softmax(image, *given, *shares, axis=2, opset=11),
        call("QLinearGlobalAveragePool", image, *given, *result),
        call("QLinearGlobalAveragePool", image, *given, *result, channels_last=1),
        call("QLinearAveragePool", image, *given, *result, **window),
        call("QLinearAveragePool", image, *given, *result, count_include_pad=1, **window),
        call("QLinearAveragePool", image, *given, *result, channels_last=1, ceil_mode=1, **window),
        call("QLinearConcat", *result, image, *given, image[:, :1], *other, axis=1),
        call("QLinearWhere", image > 50, image, *given, row, *other, *result),
        call("QGemm", a, *given, b, *by_column, c, *result, transB=1, alpha=0.5),
        call("QGemm", a.T, *given, b.T, *other, transA=1),
        call(
            "MatMulIntegerToFloat",
            a,
            b.T,
            given[0],
            by_column[0],
            given[1],
            by_column[1],
            normal(5),
        ),
    ]


@each(
    [
        *calls_on(np.uint8),
        *calls_on(np.int8),
        call(
            "DynamicQuantizeMatMul", normal(2, 4, 9), codes(np.uint8, 9, 5), F32(0.1), np.uint8(3)
        ),
        call("QuantizeLinear", normal(3, 4), F32(1e-4), np.uint16(30_000)),
        call("DequantizeLinear", codes(np.int16, 3, 4), normal(3), codes(np.int16, 3), axis=0),
    ]
)
def test_one_node(call, device):
    """onnxruntime's kernels multiply in another order, which can move a near tie by one code."""
    (actual,), (expected,) = call.run(device), call.expected()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    else:
        apart = abs(actual.astype(int) - expected)
        assert apart.max() <= 1 and apart.mean() < 0.02


def test_an_absent_zero_point_is_zero():
    """onnxruntime's schema allows this, and onnxruntime does not."""
    x = np.uint8([0, 7, 200])
    (total,) = call("QLinearAdd", x, F32(0.5), None, x, F32(1), None, F32(1.5)).run()
    np.testing.assert_array_equal(total, x, strict=True)


def recurrent():
    weights = {"w": normal(2, 24, 5) / 2, "r": normal(2, 24, 6) / 2, "b": normal(2, 48)}
    nodes = [node("LSTM", "x w r b", "y", direction="bidirectional", hidden_size=6)]
    return nodes, {"x": normal(7, 1, 5)}, weights


def attending():
    tables = {"words": normal(20, 8), "places": normal(9, 8), "kinds": normal(2, 8)}
    weights = tables | {"gamma": normal(8), "beta": normal(8), "w": normal(8, 24), "b": normal(24)}
    embedding = "ids kind words places kinds gamma beta mask"
    nodes = [
        node("EmbedLayerNormalization", embedding, "rows lengths", domain="com.microsoft"),
        node("Attention", "rows w b lengths", "y", domain="com.microsoft", num_heads=2),
    ]
    ids = np.arange(10, dtype=np.int32).reshape(2, 5)
    return nodes, {"ids": ids, "kind": ids % 2, "mask": np.int32(ids < 8)}, weights


def multiplying():
    return [node("MatMul", "x w", "y")], {"x": normal(2, 3, 75)}, {"w": normal(75, 7)}


TYPED = {"extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}


@pytest.mark.parametrize(
    ("make", "convert", "written"),
    [
        (recurrent, other_tools.quantized_dynamically(reduce_range=True), "DynamicQuantizeLSTM"),
        (
            recurrent,
            other_tools.quantized_dynamically(reduce_range=True, per_channel=True),
            "DynamicQuantizeLSTM",
        ),
        (attending, other_tools.quantized_dynamically("QUInt8", **TYPED), "QAttention"),
        (
            attending,
            other_tools.quantized_dynamically(per_channel=True, reduce_range=True, **TYPED),
            "QEmbedLayerNormalization",
        ),
        (multiplying, other_tools.with_coded_weights(0), "MatMulBnb4"),
        (multiplying, other_tools.with_coded_weights(1), "MatMulBnb4"),
    ],
)
def test_what_a_quantiser_wrote(make, convert, written, tmp_path):
    nodes, feeds, weights = make()
    proto = model_of(
        nodes, {name: (x.dtype, x.shape) for name, x in feeds.items()}, weights=weights
    )
    proto.opset_import.add(domain="com.microsoft", version=1)
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(proto, tmp_path / "wide.onnx")
    convert(tmp_path / "wide.onnx", path := tmp_path / "quantized.onnx", feeds)
    assert written in {each.op_type for each in onnx.load(path).graph.node}
    model, (expected,) = nc.onnx.load(path), other_tools.literally(path, feeds)
    assert relative_error(model(feeds)["y"], expected) < 1e-5
    assert 1e-4 < relative_error(nc.narrow(model, "bf16")(feeds)["y"], expected) < 0.1
