"""How each engine rounds: the CPU provider against itself, and the others against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from faulty_models import F32, normal
from fused_layers import LAYERS, between_products, model_from
from onnx import TensorProto
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import assert_same_bits, file_of, narrowing_for

import narrowcast as nc
from narrowcast.analysis.run.runner import Run, Subject
from narrowcast.analysis.run.versions import NARROW
from narrowcast.api.program import program_of
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.frontends.onnx.write.engines import read_rows
from narrowcast.transforms.precision.engines import ENGINES, ONNXRUNTIME_CPU

CPU, CUDA, TENSORRT = ENGINES
F16 = np.float16


def on_engine(proto, feeds, engine, fmt=None, **options):
    """The output, once the whole program and its steps are seen to agree on it."""
    narrowing = None
    if fmt or options:
        narrowing = narrowing_of(
            fmt, **{"keep": (), "accumulate": None, "saturate": False} | options
        )
    run = Run(Subject(program_of(nc.onnx.load(proto)), narrowing, ENGINES[engine]), feeds)
    whole, stepped = run.narrow(), run.stepper.outputs(run.stepper.everywhere(NARROW))
    assert_same_bits({x: y.astype(whole[x].dtype) for x, y in stepped.items()}, whole)
    return np.asarray(whole["y"])


def test_each_engine_is_a_column_of_the_table():
    assert list(read_rows()["MatMul"]) == list(ENGINES)


def test_the_cpu_providers_kernels_are_those_of_its_registry():
    state = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")
    registered = {
        kernel.op_name
        for kernel in state.get_all_opkernel_def()
        if any("tensor(float16)" in types for types in kernel.type_constraints.values())
    }
    assert ONNXRUNTIME_CPU.native <= registered
    assert registered.isdisjoint(["Add", "Mul", "MatMul", "Gemm", "Conv", "Softmax"])


def chain(steps, dtype):
    """Each step rounds as IEEE says, so the bits of onnxruntime can be matched."""
    nodes, names = [], ["x", *(f"v{at}" for at in range(len(steps) - 1)), "y"]
    for step, x, y in zip(steps, names, names[1:], strict=False):
        op, others, attributes = {
            "third": ("Div", " three", {}),
            "half": ("Cast", "", {"to": TensorProto.FLOAT16}),
            "float": ("Cast", "", {"to": TensorProto.FLOAT}),
            "Reshape": ("Reshape", " shape", {}),
            "Max": ("Max", " three", {}),
        }.get(step, (step, "", {}))
        nodes.append(node(op, x + others, y, **attributes))
    weights = {"three": F16(3), "shape": [2, -1, 4]}
    return model_of(nodes, {"x": (dtype, ["rows", 8])}, weights=weights)


@pytest.mark.parametrize(
    ("steps", "dtype"),
    [
        ("Sqrt third Sqrt", F16),
        ("Sqrt Reshape third", F16),
        ("Sqrt Reshape Transpose third", F16),
        ("Sqrt Max third", F16),
        ("Sqrt Identity third float", F16),
        ("Sqrt Reshape float Sqrt", F16),
        ("third float half Sqrt", F16),
        ("half third float", F32),
        ("Sqrt half float Sqrt", F32),
        ("Sqrt half Reshape third float", F32),
    ],
)
def test_the_cpu_provider_rounds_exactly_where_it_does(steps, dtype):
    proto, feeds = chain(steps.split(), dtype), {"x": (40 * abs(normal(64, 8))).astype(dtype)}
    (expected,) = onnxruntime_session(proto).run(None, feeds)
    assert_same_bits({"y": on_engine(proto, feeds, CPU)}, {"y": expected})


def test_a_format_is_judged_as_the_file_that_would_be_written():
    text = "a = Mul input gain; b = Sqrt a; c = Transpose b; d = Flatten c; y = Div d three"
    proto = model_from(text)
    model, feeds = nc.onnx.load(proto), {"input": abs(normal(2, 16, 16))}
    (expected,) = onnxruntime_session(file_of(model, narrowing_for(model, "f16"))).run(None, feeds)
    assert_same_bits({"y": on_engine(proto, feeds, CPU, "f16")}, {"y": expected})
    assert (np.asarray(nc.narrow(model, "f16")(feeds)["y"]) != expected).mean() > 0.5


def dequantized(scales=(2, 64), reads=("x",), **attributes):
    codes = np.random.default_rng(0).integers(-8, 8, (64, 64)).astype(ml_dtypes.int4)
    nodes = [node("DequantizeLinear", "codes scales", "w", **attributes)]
    nodes += [node("MatMul", f"{x} w", y) for x, y in zip(reads, "yz", strict=False)]
    weights = {"codes": codes, "scales": 1 + abs(normal(*scales))}
    return model_of(nodes, {"x": (F32, [4, 64])}, "yz"[: len(reads)], weights, 21)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"axis": 0, "block_size": 32}, True),
        ({"scales": (64,), "axis": 1}, True),
        ({"scales": (64,), "axis": 0}, False),
        ({"scales": (8, 64), "axis": 0, "block_size": 8}, False),
        ({"axis": 0, "block_size": 32, "reads": "xx"}, False),
    ],
)
def test_the_cpu_provider_rounds_activations_where_it_fuses_a_product(options, is_fused):
    proto, feeds = dequantized(**options), {"x": normal(4, 64)}
    expected, *_ = onnxruntime_session(proto).run(None, feeds)
    assert relative_error(on_engine(proto, feeds, CPU), expected) < 1e-6
    assert (relative_error(nc.onnx.load(proto)(feeds)["y"], expected) > 1e-3) == is_fused


def to_tf32(x):
    """To nearest even at ten fraction bits."""
    bits = x.view(np.uint32)
    return ((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000).view(F32).astype(np.float64)


def product(weight, dtype=F32):
    inputs = {"x": (dtype, ["rows", len(weight)])}
    return model_of([node("MatMul", "x w", "y")], inputs, weights={"w": weight.astype(dtype)})


@pytest.mark.parametrize("engine", [CUDA, TENSORRT])
def test_a_gpu_rounds_float32_factors_to_tf32(engine):
    x, w = normal(4, 64), normal(64, 8, seed=1)
    for options in ({}, {"fmt": "f16", "keep": "MatMul"}):
        found = on_engine(product(w), {"x": x}, engine, **options)
        assert relative_error(found, to_tf32(x) @ to_tf32(w)) < 1e-6 < relative_error(found, x @ w)


@pytest.mark.thorough
def test_a_product_that_is_kept_wide_in_an_f16_file_is_in_tf32():
    nodes = [node("Sqrt", "x", "root"), node("MatMul", "root w", "p"), node("Cast", "p", "y", to=1)]
    x, w = abs(normal(4, 64)).astype(F16), normal(64, 8, seed=1).astype(F16)
    proto = model_of(nodes, {"x": (F16, [4, 64])}, weights={"w": w})
    found = on_engine(proto, {"x": x}, CUDA, "f16", keep=["Sqrt", "MatMul", "Cast"])
    assert relative_error(found, to_tf32(np.sqrt(x.astype(F32))) @ w.astype(float)) < 1e-6


@pytest.mark.thorough
def test_a_gpu_ignores_the_accuracy_level_and_a_cpu_brings_one():
    x, codes = normal(4, 32), np.random.default_rng(0).integers(256, size=(8, 1, 16), dtype="u1")
    sizes = {"K": 32, "N": 8, "block_size": 32, "domain": "com.microsoft"}
    step = node("MatMulNBits", "x codes scales", "y", accuracy_level=4, **sizes)
    proto = model_of(
        [step], {"x": (F32, [4, 32])}, weights={"codes": codes, "scales": np.ones(8, F32)}
    )
    proto.opset_import.add(domain="com.microsoft", version=1)
    w = np.stack([codes & 15, codes >> 4], -1).reshape(8, 32).T - 8.0
    assert relative_error(on_engine(proto, {"x": x}, CUDA), to_tf32(x) @ w) < 1e-6
    assert relative_error(on_engine(proto, {"x": x}, CPU), x @ w) > 1e-3

    plain = product(normal(32, 8, seed=2))
    scale = abs(x).max(axis=1, keepdims=True) / 127
    stored = nc.narrow(nc.onnx.load(plain), weights="int4:32")
    expected = stored({"x": np.rint(x / scale) * scale})["y"]
    assert relative_error(on_engine(plain, {"x": x}, CPU, weights="int4:32"), expected) < 1e-6


def test_tensorrt_adds_f16_products_in_f16_unless_it_is_asked():
    """Past 2,048, a run of eight terms of 1/16 no longer moves the total."""
    w, x = np.full((4096 + 8, 1), 1 / 16), np.ones((1, 4096 + 8), F32)
    w[:8] = 256
    assert on_engine(product(w), {"x": x}, TENSORRT, "f16") == 2048
    assert on_engine(product(w, F16), {"x": x.astype(F16)}, TENSORRT) == 2048
    assert on_engine(product(w), {"x": x}, TENSORRT, "f16", accumulate="h100") == 2048
    assert on_engine(product(w), {"x": x}, TENSORRT, "f16", accumulate="f32") == 2304
    assert on_engine(product(w), {"x": x}, TENSORRT, "bf16") == 2304
    assert on_engine(product(w), {"x": x}, CUDA, "f16") == 2304


FUSED_NORMS = ("layer norm", "layer norm that centres twice", "RMS norm", "RMS norm with casts")


@pytest.mark.parametrize("layer", [x for x in LAYERS if "norm" in x])
def test_only_a_norm_that_is_fused_survives_its_squares(layer):
    proto, feeds = between_products(layer), {"input": 300 * normal(1, 16, 16)}
    wide = nc.onnx.load(proto)(feeds)["y"]
    assert (relative_error(on_engine(proto, feeds, CUDA, "f16"), wide) < 0.01) == (
        layer in FUSED_NORMS
    )


@pytest.mark.thorough
def test_a_wide_node_undoes_a_fusion_and_tensorrt_promises_none():
    proto, feeds = between_products("RMS norm"), {"input": 300 * normal(1, 16, 16)}
    wide = nc.onnx.load(proto)(feeds)["y"]
    assert relative_error(on_engine(proto, feeds, CUDA, "f16", keep="Sqrt"), wide) > 0.5
    assert relative_error(on_engine(proto, feeds, TENSORRT, "f16"), wide) > 0.5


@pytest.mark.thorough
def test_a_scaled_product_rounds_once():
    proto = model_from("scores = MatMul input input; y = Mul scores half")
    feeds = {"input": np.full((1, 16, 16), 75, F32)}
    assert (on_engine(proto, feeds, CUDA, "f16") == F16(45000)).all()
    assert np.isinf(on_engine(proto, feeds, TENSORRT, "f16")).all()
