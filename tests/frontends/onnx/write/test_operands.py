"""Operands in 8 bits, as QuantizeLinear and DequantizeLinear nodes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import (
    assert_same_bits,
    file_of,
    narrowing_for,
    normal,
    operators,
    opset,
    subgraph,
    weight_types,
    weights,
    write,
    writer_for,
)

import narrowcast as nc
from narrowcast.api.transformations.narrow import narrowing_of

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
    narrowing = narrowing_for(model, fmt, operands=operands, peaks=feeds, **options)
    written = file_of(model, narrowing)
    onnx.checker.check_model(written, full_check=True)
    return model, narrowing, written


def network():
    return model_of(NODES, {"x": (np.float32, [1, 4, 6, 6])}, weights=CONSTANTS, opset=11)


@pytest.mark.parametrize("fmt", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("operands", ["e4m3fn", "e5m2"])
def test_products_are_as_accurate_as_narrow_says(fmt, operands):
    model, narrowing, written = calibrated(network(), FEEDS, fmt, operands)
    assert_same_bits(
        nc.onnx.load(written, device="reference")(FEEDS), model.narrowed(narrowing)(FEEDS)
    )
    assert opset(written) == (22 if fmt == "bf16" else 19)
    assert operators(written).count("QuantizeLinear") == 3
    assert operators(written).count("DequantizeLinear") == 5
    types = weight_types(written)
    assert types["kernel_codes"] == types["turned_codes"] == f"float8_{operands}"
    assert types.keys().isdisjoint(["kernel", "w"])
    wide, y = model(FEEDS)["y"], nc.onnx.load(written, device="reference")(FEEDS)["y"]
    simulated = relative_error(nc.narrow(model, fmt, operands=operands)(FEEDS)["y"], wide)
    assert simulated / 2 < relative_error(y, wide) < simulated * 2
    if fmt != "bf16":
        theirs = onnxruntime_session(written).run(None, FEEDS)[0]
        assert relative_error(theirs, y) < simulated


@pytest.mark.parametrize(("engine", "dtype"), [(None, "float32"), ("tensorrt", "bfloat16")])
def test_bf16_is_quantized_from_float32_unless_the_engine_has_no_need(engine, dtype):
    model = nc.onnx.load(network())
    narrowing = narrowing_for(model, "bf16", operands="e4m3fn", engine=engine, peaks=20.0)
    written = file_of(model, narrowing, engine=engine)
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
    written = file_of(model, narrowing_for(model, "f16", ["kept"], operands="e4m3fn", peaks=9.0))
    quantized = {x.output[0] for x in written.graph.node if x.op_type == "DequantizeLinear"}
    products = [x for x in written.graph.node if x.op_type in ("Gemm", "Einsum", "MatMul")]
    assert [len(quantized.intersection(x.input)) for x in products] == [2, 2, 0, 0]
    assert writer_for(model, "f16").computing == {0, 1, 2, 3, 4, 6, 7, 8, 9}


def test_the_given_scale_is_used_and_saturates():
    proto = model_of(
        [node("MatMul", "x w", "y")],
        {"x": (np.float32, [1, 4])},
        weights={"w": np.eye(4, dtype=np.float32) * 448},
    )
    model, x = nc.onnx.load(proto), np.float32([[0.3, -1.7, 1000, 0]])
    written = file_of(model, narrowing_for(model, "f16", operands="e4m3fn", peaks=448 / 8))
    codes = np.clip(x * 4, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(nc.onnx.load(written)({"x": x})["y"], codes / 4 * 448)


def test_a_kept_product_reads_the_original_weights():
    *_, written = calibrated(network(), FEEDS, "f16", "e4m3fn", keep=("Conv",))
    assert operators(written).count("QuantizeLinear") == 2
    np.testing.assert_array_equal(weights(written)["kernel"], CONSTANTS["kernel"])


@pytest.mark.parametrize("peak", [0.0, 1e-8, 1e14])
def test_a_scale_that_f16_cannot_hold_gives_no_nan(peak):
    model = nc.onnx.load(
        model_of(NODES[:1], {"x": (np.float32, [1, 4, 6, 6])}, ("features",), CONSTANTS)
    )
    written = file_of(model, narrowing_for(model, "f16", operands="e5m2", peaks=peak))
    assert np.isfinite(np.asarray(nc.onnx.load(written)(FEEDS)["features"])).all()


def test_scales_must_be_given_and_finite():
    model = nc.onnx.load(network())
    with pytest.raises(nc.Error, match="expected a finite peak"):
        narrowing_for(model, "f16", operands="e4m3fn", peaks=np.inf)
    with pytest.raises(nc.Error, match="expected a scale"):
        write(model, narrowing_of("f16", (), None, False, "e4m3fn"))
