"""Operands in block formats: the bits of the trial, in a file that ONNX's own code reads alike."""

import numpy as np
import onnx
import pytest
from faulty_models import F32, layers, normal
from onnx.reference import ReferenceEvaluator
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import assert_same_bits, operators, opset, weight_types

import narrowcast as nc
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.frontends.onnx.write.legality import check_writable
from narrowcast.frontends.onnx.write.writer import ModelWriter
from narrowcast.transforms.precision.engines import ENGINES

FORMATS = ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4", "mxfp4:up", "mxint8", "nvfp4"]

NETWORK = model_of(
    [
        node("MatMul", "x w", "h"),
        node("Transpose", "h", "turned", perm=[0, 2, 1]),
        node("MatMul", "turned h", "gram"),
        node("Flatten", "h", "flat", axis=2),
        node("Gemm", "flat v bias", "y", transB=1, alpha=0.5),
        node("Gemm", "flat flat", "z", transA=1),
    ],
    {"x": (F32, [2, "rows", 70])},
    ["h", "gram", "y", "z"],
    {"w": normal(70, 40) / 8, "v": normal(6, 40, seed=1), "bias": normal(6, seed=2)},
    opset=11,
)
"""Ragged blocks along both axes, of weights and of activations, one of them of any length."""


def feeds(rows):
    x = normal(2, rows, 70, seed=rows) * np.exp2(np.linspace(-9, 2, 70), dtype=F32)
    x[0, 0] = 0
    return {"x": x}


def written(proto, sample, fmt, operands, device="reference"):
    """The file, and the simulation that its trials run."""
    model = nc.onnx.load(proto, device=device)
    writer = ModelWriter(model, narrowing_of(fmt, (), None, False, operands))
    writer.study([sample])
    overrides = writer.precisions({}) | dict.fromkeys(writer.unwritable)
    file = writer.write(overrides).original.source.whole_proto()
    onnx.checker.check_model(file, full_check=True)
    return file, model.narrowed(writer.narrowing.overridden(overrides))


@pytest.mark.parametrize(
    ("fmt", "operands"),
    [
        *zip(["f16", "bf16", "f32"], ["mxfp8_e4m3", "nvfp4", "mxfp4"], strict=True),
        *(pytest.param("f16", x, marks=pytest.mark.thorough) for x in FORMATS[1:]),
    ],
)
def test_the_file_has_the_bits_of_its_trial(fmt, operands):
    file, trial = written(NETWORK, feeds(3), fmt, operands)
    assert_same_bits(nc.onnx.load(file, device="reference")(feeds(35)), trial(feeds(35)))
    assert opset(file) == 24
    assert operators(file).count("QuantizeLinear") == 5
    assert weight_types(file).keys().isdisjoint(["w", "v"])


@pytest.mark.parametrize("operands", FORMATS)
@pytest.mark.thorough
def test_the_reference_evaluator_agrees(operands):
    file, trial = written(NETWORK, feeds(3), "f16", operands)
    with np.errstate(all="ignore"):
        theirs = ReferenceEvaluator(file).run(None, feeds(35))
    wide, ours = nc.onnx.load(NETWORK, device="reference")(feeds(35)), trial(feeds(35))
    for name, other in zip(ours, theirs, strict=True):
        assert relative_error(other, ours[name]) < relative_error(wide[name], ours[name]) / 20


@pytest.mark.thorough
@pytest.mark.parametrize("operands", ["mxfp8_e4m3", "mxfp4", "nvfp4"])
def test_compiled_files_have_those_bits_too(operands):
    file, trial = written(NETWORK, feeds(3), "f16", operands, "cpu")
    assert_same_bits(nc.onnx.load(file)(feeds(35)), trial(feeds(35)))


@pytest.mark.thorough
@pytest.mark.parametrize("operands", FORMATS)
def test_onnxruntime_runs_just_those_that_are_written_for_it(operands):
    """Its optimiser must neither drop the Relu nor round the bias, as it may before codes."""
    nodes = [node("Gemm", "x w bias", "h"), node("Relu", "h", "r"), node("MatMul", "r v", "y")]
    weights = {"w": normal(70, 40), "bias": normal(40, seed=1), "v": normal(40, 9, seed=2)}
    proto, sample = model_of(nodes, {"x": (F32, [5, 70])}, ["y"], weights), {"x": normal(5, 70)}
    file, trial = written(proto, sample, "f32", operands)
    narrowing = narrowing_of("f32", (), None, False, operands)
    if "fp4" in operands:
        with pytest.raises(Exception, match="implementation for QuantizeLinear"):
            onnxruntime_session(file)
        with pytest.raises(nc.Error, match="cannot run"):
            check_writable(narrowing, ENGINES["onnxruntime-cpu"])
    else:
        check_writable(narrowing, ENGINES["onnxruntime-cpu"])
        (theirs,) = onnxruntime_session(file).run(None, sample)
        assert relative_error(theirs, trial(sample)["y"]) < 1e-6


@pytest.mark.parametrize("operands", ["mxfp4", "nvfp4"])
def test_an_overflow_is_not_clamped_out_of_sight(operands):
    file, trial = written(NETWORK, feeds(3), "f16", operands)
    sample = feeds(3)
    sample["x"][1, 1, 5] = 1e5
    outputs = nc.onnx.load(file, device="reference")(sample)
    assert_same_bits(outputs, trial(sample))
    assert np.isnan(np.asarray(outputs["h"])).any(-1).tolist() == [[0, 0, 0], [0, 1, 0]]


def test_a_power_of_two_costs_nvfp4_no_accuracy():
    sample, model = feeds(35), nc.onnx.load(NETWORK, device="reference")
    usual, wide = nc.narrow(model, "f16", operands="nvfp4")(sample)["h"], model(sample)["h"]
    file, trial = written(NETWORK, sample, "f16", "nvfp4")
    assert relative_error(trial(sample)["h"], wide) < 1.1 * relative_error(usual, wide)
    types = weight_types(file)
    assert (types["w_codes"], types["w_scales"]) == ("float4_e2m1fn", "float8_e4m3fn")


def test_what_has_no_axis_for_blocks_stays_plain_and_is_named():
    nodes = [node("Conv", "x kernel", "c"), node("MatMul", "c vector", "y")]
    weights = {"kernel": normal(2, 3, 2), "vector": normal(7)}
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [1, 3, 8])}, weights=weights))
    conversion = nc.convert(model, {"x": normal(1, 3, 8)}, "f16", operands="mxfp4", tolerance=2)
    assert "QuantizeLinear" not in operators(conversion.model.source.whole_proto())
    assert conversion.report.notes == ["a file cannot give mxfp4 operands to 1 Conv, 1 MatMul"]


@pytest.mark.thorough
def test_convert_keeps_products_out_of_blocks_to_meet_the_tolerance():
    model, sample = nc.onnx.load(layers()), {"x0": normal(16, 32)}
    options = {"operands": "nvfp4", "metric": "l2"}
    whole = nc.convert(model, sample, "f16", tolerance=1, **options)
    assert whole.kept == {} and whole.report.error > 0.1
    assert "neither onnxruntime nor TensorRT runs it" in str(whole)
    part = nc.convert(model, sample, "f16", tolerance=whole.report.error, **options)
    assert 0 < part.wide_product_work < 1


@pytest.mark.parametrize(
    ("operands", "engine", "message"),
    [
        *(("mxfp4", engine, f"for {engine}, which cannot run.*or no engine") for engine in ENGINES),
        ("mxfp8_e4m3", "tensorrt", "or the engine onnxruntime-cpu"),
        ("mxfp6_e2m3", None, "opset 24 cannot express; expected one of mxfp8_e4m3"),
        ("nvfp4:up", None, "cannot express"),
    ],
)
def test_refusals(operands, engine, message):
    with pytest.raises(nc.Error, match=message):
        nc.convert(nc.onnx.load(NETWORK), feeds(3), "f16", operands=operands, engine=engine)
