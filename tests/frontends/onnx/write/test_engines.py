"""What each engine keeps wide, and what it refuses."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import model_of, node, onnxruntime_session
from written_models import (
    checked,
    file_of,
    narrowing_for,
    normal,
    operators,
    opset,
    unwritable,
    write,
)

import narrowcast as nc
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.formats import BFLOAT16, FLOAT16
from narrowcast.frontends.onnx.write.legality import check_writable
from narrowcast.transforms.precision.engines import engine_named

CPU, CUDA, TENSORRT = "onnxruntime-cpu", "onnxruntime-cuda", "tensorrt"
X = {"x": (np.float32, [1, 4, 4, 4])}
FEEDS = {"x": np.abs(normal(1, 4, 4, 4))}


@pytest.mark.parametrize(
    ("step", "fmt", "lacking"),
    [
        (node("Relu", "x", "y"), BFLOAT16, []),
        (node("Log", "x", "y"), FLOAT16, []),
        (node("Log", "x", "y"), BFLOAT16, [CUDA]),
        (node("Clip", "x", "y"), BFLOAT16, [CUDA]),
        (node("MaxPool", "x", "y", kernel_shape=[2, 2]), BFLOAT16, [CUDA]),
        (node("ConvTranspose", "x x", "y"), BFLOAT16, [CUDA, TENSORRT]),
        (node("DeformConv", "x x x", "y"), BFLOAT16, [TENSORRT]),
        (node("GridSample", "x x", "y"), FLOAT16, [CUDA]),
    ],
    ids=lambda x: getattr(x, "op_type", str(x)),
)
def test_the_default_keeps_what_any_engine_lacks(step, fmt, lacking):
    model = nc.onnx.load(model_of([step], X, opset=19))
    for engine in (CUDA, TENSORRT):
        reason = f"{engine} has no {step.op_type} in {fmt}"
        assert unwritable(model, fmt, engine) == ({0: reason} if engine in lacking else {})
    assert unwritable(model, fmt) == (unwritable(model, fmt, lacking[0]) if lacking else {})


def test_an_engine_without_an_operator_has_no_say_unless_it_is_chosen():
    model = nc.onnx.load(model_of([node("Det", "x", "y")], X))
    assert unwritable(model, FLOAT16) == {}
    assert unwritable(model, FLOAT16, TENSORRT) == {0: "tensorrt has no Det in float16"}


def test_writing_what_the_engine_lacks_is_refused():
    model = nc.onnx.load(model_of([node("Log", "x", "y")], X))
    with pytest.raises(nc.Error, match=r"Log.*onnxruntime-cuda has no Log in bfloat16. Keep it"):
        write(model, narrowing_of("bf16", (), None, False))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize(("op", "at"), [("ScatterND", [[0]]), ("ScatterElements", [[[[1]]]])])
def test_a_scatter_runs_in_f16(op, at, reduction):
    updates = normal(1, 4, 4, 4) if op == "ScatterND" else normal(1, 1, 1, 1)
    nodes = [node("Neg", "x", "a"), node(op, "a at updates", "y", axis=1, reduction=reduction)]
    if op == "ScatterND":
        del nodes[1].attribute[0]
    proto = model_of(nodes, X, weights={"at": np.array(at), "updates": updates})
    checked(proto, FEEDS)
    model = nc.onnx.load(proto)
    assert unwritable(model, FLOAT16, CUDA) == {}
    runs = reduction == "none" or (op == "ScatterElements" and reduction in ("max", "min"))
    assert bool(unwritable(model, FLOAT16)) != runs
    if not runs:
        for_cuda = file_of(model, narrowing_for(model, "f16", engine=CUDA), engine=CUDA)
        with pytest.raises(Exception, match="MLFloat16"):
            onnxruntime_session(for_cuda).run(None, FEEDS)


@pytest.mark.parametrize(("engine", "casts"), [(None, 4), (TENSORRT, 2)])
def test_a_move_that_an_engine_lacks_is_wide(engine, casts):
    nodes = [node("Neg", "x", "a"), node("DepthToSpace", "a", "b", blocksize=2)]
    proto = model_of([*nodes, node("Abs", "b", "y")], X)
    assert operators(checked(proto, FEEDS, "bf16", engine=engine)).count("Cast") == casts


def test_a_cast_to_8_bits_reads_float32():
    """The CUDA provider loads one from bf16, and then cannot run it."""
    nodes = [node("Neg", "x", "a"), node("Cast", "a", "y", to=TensorProto.FLOAT8E4M3FN)]
    written = checked(model_of(nodes, X, opset=19), FEEDS, "bf16")
    assert operators(written) == ["Cast", "Neg", "Cast", "Unsqueeze", "Squeeze", "Cast"]


@pytest.mark.parametrize(("engine", "expected"), [(CPU, 11), (CUDA, 12), (None, 12)])
def test_the_opset_rises_to_where_the_engine_has_the_operator(engine, expected):
    proto = model_of([node("Clip", "x", "y")], X, opset=11)
    assert opset(checked(proto, FEEDS, engine=engine)) == expected


def test_the_opset_does_not_rise_to_where_a_wide_node_is_lost():
    """Sin has bf16 from opset 22, where onnxruntime has no GlobalLpPool in any type."""
    proto = model_of([node("GlobalLpPool", "x", "a"), node("Sin", "a", "y")], X)
    assert unwritable(nc.onnx.load(proto), BFLOAT16).keys() == {0, 1}
    onnxruntime_session(checked(proto, FEEDS, "bf16")).run(None, FEEDS)
    assert opset(checked(proto, FEEDS, "bf16", engine=TENSORRT)) == 22


@pytest.mark.parametrize(
    ("fmt", "operands", "engine", "message"),
    [
        ("f16", None, "cuda", "among onnxruntime-cpu, onnxruntime-cuda, tensorrt; got 'cuda'"),
        ("bf16", None, CPU, "Use f16, or the engine onnxruntime-cuda or tensorrt"),
        ("f16", "e5m2", TENSORRT, "Use operands in e4m3fn, or the engine onnxruntime-cpu or"),
    ],
)
def test_what_an_engine_lacks_altogether(fmt, operands, engine, message):
    narrowing = narrowing_of(fmt, (), None, False, operands)
    check_writable(narrowing)
    with pytest.raises(nc.Error, match=message):
        check_writable(narrowing, engine_named(engine))


@pytest.mark.parametrize("engine", [None, CPU, CUDA, TENSORRT])
def test_a_function_with_float32_constants_stays_wide(engine):
    normalizing = node("MeanVarianceNormalization", "x", "y")
    proto = model_of([normalizing], {"x": (np.float32, [2, 2, 2, 2])})
    assert unwritable(nc.onnx.load(proto), FLOAT16, engine).keys() == {0}
    model = nc.onnx.load(proto)
    written = file_of(model, narrowing_for(model, "f16", engine=engine), engine)
    assert operators(written) == ["MeanVarianceNormalization"]
