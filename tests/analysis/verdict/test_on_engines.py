"""`engine=` in `verify`, `sweep`, `convert` and `compress`."""

import compressible
import faulty_models
import numpy as np
import onnx
import pytest
from faulty_models import F32, normal
from onnx import TensorProto
from onnx_models import model_of, node, onnxruntime_session, relative_error

import narrowcast as nc

CPU, CUDA, TENSORRT = "onnxruntime-cpu", "onnxruntime-cuda", "tensorrt"
LARGE = {"x": 888 * normal(3, 8)}


def test_a_pass_for_the_cpu_provider_says_that_it_is_for_no_other():
    model = nc.onnx.load(faulty_models.rms_norm())
    report = nc.verify(model, LARGE, "f16", engine=CPU)
    assert report.passed and report.engine == report.to_json()["engine"] == CPU
    assert str(report).startswith("PASS in float16 on onnxruntime-cpu: ")
    assert "says nothing of a GPU" in report.assumptions
    assert any("65504" in x and x.endswith(f"do not show it on {CPU}") for x in report.notes)
    assert f'engine="{CPU}"' in report.next_step
    failed = nc.verify(model, LARGE, "f16", engine=CUDA)
    assert not failed.passed and (failed.findings[0].kind, failed.findings[0].node) == (
        "overflow",
        "square",
    )
    assert nc.verify(model, LARGE, "f16", engine=CUDA, keep=failed.keep).passed


@pytest.mark.thorough
def test_a_sweep_follows_the_engine():
    model = nc.onnx.load(faulty_models.rms_norm())
    assert nc.sweep(model, LARGE, ["f16"], engine=CPU)["f16"].passed
    reports = nc.sweep(model, LARGE, ["f16", "bf16"], engine=TENSORRT)
    assert [(x.passed, x.engine) for x in reports.values()] == [(False, TENSORRT), (True, TENSORRT)]


def test_what_no_wide_node_can_repair_is_the_engines():
    model, sample = nc.onnx.load(faulty_models.layers(1)), {"x0": normal(4, 32)}
    report = nc.verify(model, sample, engine=CUDA, tolerance=1e-5)
    (finding,) = report.findings
    assert not report.passed and finding.kind == "engine" and "tf32" in finding.message
    assert nc.verify(model, sample, engine=CPU).error == 0
    with pytest.raises(nc.ToleranceError, match="even with every node wide"):
        nc.convert(model, sample, "f16", engine=CUDA, tolerance=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fmt": "f16", "engine": "tvm"}, "expected an engine among onnxruntime-cpu, "),
        ({"fmt": "f16", "engine": ["tensorrt"]}, "expected an engine among"),
        ({"fmt": "bf16", "engine": CPU}, "cannot judge bfloat16 for onnxruntime-cpu"),
        ({"fmt": "e4m3fn", "engine": CUDA}, "does not compute in it. Use f16, or no engine"),
        ({"fmt": "f16", "engine": CPU, "accumulate": "h100"}, "a card that onnxruntime-cpu runs"),
        ({"engine": CPU, "accumulate": "h100"}, "a card that onnxruntime-cpu runs"),
        ({"fmt": "f16", "engine": TENSORRT, "accumulate": "mi300"}, "a card that tensorrt runs"),
    ],
)
def test_arithmetic_that_the_engine_lacks_is_refused(options, message):
    with pytest.raises(nc.Error, match=message):
        nc.verify(nc.onnx.load(faulty_models.rms_norm()), LARGE, **options)


def test_only_a_model_has_an_engine():
    with pytest.raises(TypeError, match=r"expected a model from narrowcast\.onnx\.load"):
        nc.verify(np.tanh, normal(4), "f16", engine=CUDA)


def test_an_operator_that_the_engine_lacks_is_noted():
    model = nc.onnx.load(model_of([node("Det", "x", "y")], {"x": (F32, [2, 2])}))
    (note,) = nc.verify(model, {"x": normal(2, 2)}, engine=TENSORRT).notes
    assert note == "tensorrt may not load this model: it is not known to have Det in float32"


def deep_and_shallow():
    nodes = [node("MatMul", "x long", "deep"), node("MatMul", "deep short", "y")]
    weights = {"long": abs(normal(8192, 16, seed=1)) / 64, "short": np.eye(16, dtype=F32)}
    return model_of(nodes, {"x": (F32, ["rows", 8192])}, weights=weights)


def test_convert_asks_tensorrt_for_float32_sums_only_where_they_matter():
    model, sample = nc.onnx.load(deep_and_shallow()), {"x": abs(normal(4, 8192))}
    conversion = nc.convert(model, sample, "f16", engine=TENSORRT, tolerance=0.002, metric="l2")
    assert not conversion.diagnosis.passed and conversion.report.passed
    assert (conversion.float32_sums, conversion.kept) == (["deep"], {})
    assert "float32 sums: 1 product, such as deep" in str(conversion)
    proto = conversion.model.source.whole_proto()
    onnx.checker.check_model(proto, full_check=True)
    graph = onnx.shape_inference.infer_shapes(proto).graph
    types = {x.name: x.type.tensor_type.elem_type for x in graph.value_info}
    sums = {x.name: types[x.output[0]] for x in graph.node if x.op_type == "MatMul"}
    assert sums == {"deep": TensorProto.FLOAT, "y": TensorProto.FLOAT16}
    assert {x.data_type for x in graph.initializer} == {TensorProto.FLOAT16}
    (found,) = onnxruntime_session(proto).run(None, sample)
    assert relative_error(found, model(sample)["y"]) < 0.002
    for_cuda = nc.convert(model, sample, "f16", engine=CUDA, tolerance=0.002, metric="l2")
    assert for_cuda.diagnosis.passed and not for_cuda.float32_sums


@pytest.mark.thorough
def test_convert_leaves_narrow_what_the_cpu_provider_widens():
    model, sample = nc.onnx.load(faulty_models.coarse_angle()), {"x": faulty_models.POSITIONS[:9]}
    for_all, for_cpu = (
        nc.convert(model, sample, "f16", tolerance=0.004, engine=x) for x in (None, CPU)
    )
    assert for_cpu.report.engine == CPU and for_cpu.diagnosis.error < for_all.diagnosis.error
    (found,) = onnxruntime_session(for_cpu.model.source.whole_proto()).run(None, sample)
    measured = nc.verify(model, sample, observed=[found]).observed.error
    assert measured == pytest.approx(for_cpu.report.error, rel=0.2)


@pytest.mark.thorough
def test_compress_is_judged_on_its_engine():
    model, samples = nc.onnx.load(compressible.uneven()), compressible.samples()
    small = nc.compress(model, samples, tolerance=0.2, fmt="f16", engine=TENSORRT)
    assert small.report.passed and "on tensorrt" in str(small)
    again = nc.verify(small.model, samples, reference=model, engine=TENSORRT, tolerance=0.2)
    assert again.passed and again.error >= small.report.error
