"""Operands in 8 bits, as QuantizeLinear and DequantizeLinear nodes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import (
    file_of,
    narrowing_for,
    normal,
    operators,
    opset,
    subgraph,
    weight_types,
    weights,
)

import narrowcast as nc
from narrowcast.api.transformations.narrow import narrowed_by
from narrowcast.frontends.onnx.write import computing_ids, quantized_ids, quantized_values, write

FEEDS = {"x": normal(1, 4, 6, 6)}
NODES = [
    node("Conv", "x kernel bias", "features"),
    node("Relu", "features", "active"),
    node("Transpose", "w", "turned"),
    node("MatMul", "active turned", "mixed"),
    node("MatMul", "mixed active", "y"),
]
CONSTANTS = {"kernel": normal(3, 4, 3, 3) / 6, "bias": normal(3), "w": normal(4, 4)}


def calibrated(proto, feeds, fmt, operands, **options):
    model = nc.onnx.load(proto, device="reference")
    narrowing = narrowing_for(model, fmt, operands=operands, **options)
    samples = model(feeds, quantized_values(model, narrowing))
    scales = {
        name: np.abs(np.asarray(x)).max() / narrowing.operands.max for name, x in samples.items()
    }
    written = file_of(model, narrowing, scales=scales)
    onnx.checker.check_model(written, full_check=True)
    return model, narrowing, written


def network():
    return model_of(NODES, {"x": (np.float32, [1, 4, 6, 6])}, weights=CONSTANTS, opset=11)


@pytest.mark.parametrize("fmt", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("operands", ["e4m3fn", "e5m2"])
def test_products_are_as_accurate_as_narrow_says(fmt, operands):
    model, narrowing, written = calibrated(network(), FEEDS, fmt, operands)
    assert sorted(quantized_values(model, narrowing)) == ["active", "mixed", "x"]
    assert opset(written) == (22 if fmt == "bf16" else 19)
    assert operators(written).count("QuantizeLinear") == 3
    assert operators(written).count("DequantizeLinear") == 5
    types = weight_types(written)
    assert types["kernel_codes"] == types["turned_codes"] == f"float8_{operands}"
    assert types.keys().isdisjoint(["kernel", "w"])
    wide, y = model(FEEDS)["y"], nc.onnx.load(written, device="reference")(FEEDS)["y"]
    simulated = relative_error(narrowed_by(model, narrowing)(FEEDS)["y"], wide)
    assert simulated / 2 < relative_error(y, wide) < simulated * 2
    if fmt != "bf16":
        theirs = onnxruntime_session(written).run(None, FEEDS)[0]
        assert relative_error(theirs, y) < simulated


@pytest.mark.parametrize(("engine", "dtype"), [(None, "float32"), ("tensorrt", "bfloat16")])
def test_bf16_is_quantized_from_float32_unless_the_engine_has_no_need(engine, dtype):
    model = nc.onnx.load(network())
    narrowing = narrowing_for(model, "bf16", operands="e4m3fn", engine=engine)
    scales = dict.fromkeys(quantized_values(model, narrowing, engine), 0.1)
    written = file_of(model, narrowing, engine=engine, scales=scales)
    assert weight_types(written)["kernel_scale"] == dtype


def test_which_products_are_quantized():
    branch = subgraph([node("Neg", "x", "n"), node("MatMul", "n w", "p")], {}, {"p": (1, [4, 4])})
    nodes = [
        node("Gemm", "x w", "a"),
        node("Einsum", "a w", "b", equation="ij,jk->ik"),
        node("Einsum", "b w w", "c", equation="ij,jk,kl->il"),
        node("MatMul", "c w", "kept"),
        node("MatMul", "kept w", "unused"),
        node("If", "flag", "y", then_branch=branch, else_branch=branch),
    ]
    inputs = {"x": (np.float32, [4, 4]), "flag": (bool, [])}
    model = nc.onnx.load(model_of(nodes, inputs, ("kept", "y"), CONSTANTS))
    narrowing = narrowing_for(model, "f16", keep=["kept"], operands="e4m3fn")
    assert quantized_ids(model, narrowing) == {0, 1}
    assert quantized_ids(model, narrowing_for(model, "f16")) == set()
    assert computing_ids(model) == {0, 1, 2, 3, 4, 6, 7, 8, 9}


def test_the_given_scale_is_used_and_saturates():
    proto = model_of(
        [node("MatMul", "x w", "y")],
        {"x": (np.float32, [1, 4])},
        weights={"w": np.eye(4, dtype=np.float32) * 448},
    )
    model, x = nc.onnx.load(proto), np.float32([[0.3, -1.7, 1000, 0]])
    written = file_of(model, narrowing_for(model, "f16", operands="e4m3fn"), scales={"x": 0.25})
    codes = np.clip(x * 4, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(nc.onnx.load(written)({"x": x})["y"], codes / 4 * 448)


def test_a_kept_product_reads_the_original_weights():
    model, narrowing, written = calibrated(network(), FEEDS, "f16", "e4m3fn", keep=("Conv",))
    assert "x" not in quantized_values(model, narrowing)
    np.testing.assert_array_equal(weights(written)["kernel"], CONSTANTS["kernel"])


@pytest.mark.parametrize("scale", [0.0, 1e-12, 1e9])
def test_a_scale_that_f16_cannot_hold_gives_no_nan(scale):
    model = nc.onnx.load(
        model_of(NODES[:1], {"x": (np.float32, [1, 4, 6, 6])}, ("features",), CONSTANTS)
    )
    written = file_of(model, narrowing_for(model, "f16", operands="e5m2"), scales={"x": scale})
    assert np.isfinite(np.asarray(nc.onnx.load(written)(FEEDS)["features"])).all()


@pytest.mark.parametrize("scales", [{}, dict.fromkeys(["x", "active", "mixed"], np.inf)])
def test_scales_must_be_given_and_finite(scales):
    model = nc.onnx.load(network())
    with pytest.raises(nc.Error, match=r"expected a .*scale"):
        write(model, narrowing_for(model, "f16", operands="e4m3fn"), scales=scales)
