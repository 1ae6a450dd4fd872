"""Powers of two in the constants bring large values into range, and change no output."""

import pickle

import numpy as np
import onnx
import pytest
from faulty_models import F32, normal
from onnx import TensorProto, helper
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import assert_same_bits, rescalings, subgraph

import narrowcast as nc

WIDTH, WORDS = 16, 40
SEEN, UNSEEN = {"ids": np.arange(64) % 30}, {"ids": np.arange(WORDS)[::-1].copy()}
NORMS = ["rms", "layer", "LayerNormalization", "RMSNormalization", "SkipLayerNormalization"]


def norm(kind, x, y):
    if kind == "SkipLayerNormalization":
        return [node(kind, f"{x} {x} {y}.gain {y}.shift", y, domain="com.microsoft")]
    if kind.endswith("Normalization"):
        shift = f" {y}.shift" * (kind == "LayerNormalization")
        return [node(kind, f"{x} {y}.gain{shift}", y)]
    centring = [node("ReduceMean", f"{x} axes", f"{y}.mid"), node("Sub", f"{x} {y}.mid", f"{y}.x")]
    x = f"{y}.x" if kind == "layer" else x
    return [
        *(centring if kind == "layer" else []),
        node("Pow", f"{x} two", f"{y}.square"),
        node("ReduceMean", f"{y}.square axes", f"{y}.mean"),
        node("Add", f"{y}.mean epsilon", f"{y}.sum"),
        node("Sqrt", f"{y}.sum", f"{y}.root"),
        node("Div", f"one {y}.root", f"{y}.inverse"),
        node("Mul", f"{x} {y}.inverse", f"{y}.unit"),
        node("Mul", f"{y}.unit {y}.gain", y),
    ]


def decoder(kind, outputs=("logits", "present.0.value"), table=None):
    """Pre-norm, with a cache and a tied table. Its MLP writes about 100,000 into the stream."""
    nodes = [
        node("Gather", "table ids", "x0"),
        *norm(kind, "x0", "n0"),
        *(node("MatMul", f"n0 w{x}", x) for x in "qk"),
        node("MatMul", "n0 wv", "present.0.value"),
        node("Transpose", "k", "kt"),
        node("MatMul", "q kt", "scores"),
        node("Softmax", "scores", "p"),
        node("MatMul", "p present.0.value", "mixed"),
        node("Gemm", "mixed wo bo", "attended"),
        node("Add", "x0 attended", "x1"),
        *norm(kind, "x1", "n1"),
        node("MatMul", "n1 up", "u"),
        node("Sigmoid", "u", "gate"),
        node("Mul", "u gate", "active"),
        node("MatMul", "active down", "written"),
        node("Add", "x1 written", "x2"),
        *norm(kind, "x2", "n2"),
        node("Transpose", "table", "head"),
        node("MatMul", "n2 head", "logits"),
    ]
    sizes = {"wq": 0.1, "wk": 0.1, "wv": 0.25, "wo": 0.25, "up": 1, "down": 3000}
    weights = {x: F32(y) * normal(WIDTH, WIDTH, seed=at) for at, (x, y) in enumerate(sizes.items())}
    weights |= {"table": normal(WORDS, WIDTH, seed=9) if table is None else table}
    weights |= {f"n{at}.gain": np.full(WIDTH, 0.25 if at == 2 else 1, F32) for at in range(3)}
    weights |= {x: normal(WIDTH, seed=7) / 8 for x in ("bo", "n0.shift", "n1.shift", "n2.shift")}
    weights |= {"two": F32(2), "one": F32(1), "epsilon": F32(1e-5), "axes": [-1]}
    read = {name for each in nodes for name in each.input}
    weights = {name: x for name, x in weights.items() if name in read}
    proto = model_of(nodes, {"ids": (np.int64, ["n"])}, outputs, weights, opset=23)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto


def converted(proto, sample=SEEN, **options):
    conversion = nc.convert(nc.onnx.load(proto), sample, "f16", metric="l2", **options)
    assert conversion.report.passed
    return conversion


def assert_close(conversion, proto, sample):
    """By our own f16 arithmetic and by onnxruntime, against the original in onnxruntime."""
    expected = onnxruntime_session(proto).run(None, sample)
    theirs = onnxruntime_session(conversion.model.source.whole_proto()).run(None, sample)
    for outputs in (conversion.model(sample).values(), theirs):
        assert max(map(relative_error, outputs, expected)) < 0.005


@pytest.mark.parametrize("kind", NORMS)
def test_every_rescaling_keeps_every_bit(kind):
    proto = decoder(kind)
    model, session = nc.onnx.load(proto, device="reference"), onnxruntime_session(proto)
    scales = rescalings(model, SEEN)
    (stream,) = (x.constants for x in scales.freedoms if "table" in x.constants)
    assert {stream[x] for x in ("table", "wo", "bo of attended", "down")} == {1}
    assert stream["n2.gain of n2"] == -1
    assert [y for x, y in stream.items() if "epsilon" in x] == [2, 2, 2]
    assert not any("one of" in name for x in scales.freedoms for name in x.constants)

    total = scales.freedoms[0]
    for at, freedom in enumerate(scales.freedoms):
        total = total.plus(freedom, at % 3 + 1)
    rescaled = scales.writer(total.constants).program.original
    assert_same_bits(rescaled(UNSEEN), model(UNSEEN))
    theirs = onnxruntime_session(rescaled.source.whole_proto()).run(None, UNSEEN)
    assert max(map(relative_error, theirs, session.run(None, UNSEEN))) < 1e-6


@pytest.mark.parametrize(
    "kind",
    [x if x == "RMSNormalization" else pytest.param(x, marks=pytest.mark.thorough) for x in NORMS],
)
def test_a_huge_stream_needs_no_wide_product(kind):
    conversion = converted(proto := decoder(kind))
    assert not conversion.diagnosis.passed
    assert conversion.wide_product_work == 0
    assert conversion.rescaled["table"] == conversion.rescaled["down"] < -4
    statistics = {f"n{at}.{x}" for at in range(3) for x in ("square", "mean", "sum", "root")}
    assert statistics <= conversion.kept.keys() if kind.islower() else not conversion.kept
    assert f"repair: rescale {len(conversion.rescaled)} constants" in str(conversion)
    assert "x headroom" in conversion.report.notes[-1]
    assert conversion.to_json()["rescaled"] == pickle.loads(pickle.dumps(conversion)).rescaled
    assert_close(conversion, proto, UNSEEN)


def branching(proto):
    """Only a branch that no sample takes reads the stream."""
    result = {"inner": (TensorProto.FLOAT, None)}
    branches = {
        f"{name}_branch": subgraph([node("Tanh", x, "inner")], {}, result)
        for name, x in (("then", "n2"), ("else", "x2"))
    }
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "flag"))
    proto.graph.node.append(node("If", "flag", "chosen", **branches))
    proto.graph.output.append(helper.make_empty_tensor_value_info("chosen"))
    return proto


def fed(proto):
    proto.graph.input.append(helper.make_tensor_value_info("bo", TensorProto.FLOAT, [WIDTH]))
    return proto


def extended(proto, *nodes):
    proto.graph.node.extend(nodes)
    proto.graph.output.append(helper.make_empty_tensor_value_info(nodes[-1].output[0]))
    return proto


@pytest.mark.parametrize(
    "change",
    [
        branching,
        fed,
        lambda x: extended(x, node("Identity", "x1", "hidden")),
        lambda x: extended(x, node("Tanh", "table", "squashed")),
        lambda x: extended(x, node("Cast", "x1", "whole", to=TensorProto.INT32)),
        lambda x: extended(x, node("Elu", "x1", "bent")),
    ],
)
def test_a_stream_whose_scale_shows_is_left_alone(change):
    model = nc.onnx.load(change(decoder("LayerNormalization")), device="reference")
    assert not any("table" in x.constants for x in rescalings(model, SEEN).freedoms)


def test_an_empty_cache_still_fixes_the_scale_of_what_joins_it():
    nodes = [node("MatMul", "x w", "new"), node("Concat", "past new", "all", axis=0)]
    inputs = {"x": (F32, [1, 16]), "past": (F32, ["n", 16])}
    weights = {"w": normal(16, 16), "out": normal(16, 16)}
    model = nc.onnx.load(model_of([*nodes, node("MatMul", "all out", "y")], inputs, ["y"], weights))
    assert rescalings(model, {"x": normal(1, 16), "past": normal(0, 16)}).freedoms == []


@pytest.mark.thorough
def test_a_faint_row_that_no_sample_reads_is_not_pushed_into_underflow():
    table = normal(WORDS, WIDTH, seed=9)
    table[-1] *= 2e-4
    conversion = converted(proto := decoder("RMSNormalization", table=table))
    assert conversion.rescaled == {}
    assert conversion.wide_product_work > 0
    assert_close(conversion, proto, {"ids": np.array([WORDS - 1])})


def product(large=7500, divisor=30000):
    nodes = [node("MatMul", "x large", "product"), node("Div", "product divisor", "y")]
    weights = {"large": np.full((8, 2), large, F32), "divisor": F32(divisor)}
    return model_of(nodes, {"x": (F32, ["n", 8])}, weights=weights)


@pytest.mark.parametrize(("rows", "exponent"), [(64, -5), (1, -7)])
def test_a_product_near_overflow_gets_more_room_from_fewer_rows(rows, exponent):
    conversion = converted(product(), {"x": np.ones((rows, 8), F32)})
    assert conversion.kept == {}
    assert conversion.rescaled == dict.fromkeys(["large of product", "divisor of y"], exponent)
    assert_close(conversion, product(), {"x": np.full((1, 8), 2**-exponent, F32)})


def test_wide_nodes_are_the_fallback_when_small_weights_matter():
    """One column comes near overflow, and the other would be lost at a smaller scale."""
    conversion = converted(product([7500, 1e-5], [30000, 1e-4]), {"x": np.ones((1, 8), F32)})
    assert (conversion.rescaled, list(conversion.kept)) == ({}, ["product", "y"])
    assert "rescaling was tried" in conversion.report.notes[-1]


def test_weights_in_other_files_and_nodes_in_functions(tmp_path):
    body = [node("MatMul", "a b", "product"), node("Div", "product c", "d"), node("Neg", "d", "e")]
    function = helper.make_function(
        "own", "Block", ["a", "b", "c"], ["e"], body, [helper.make_opsetid("", 18)]
    )
    nodes = [node("Block", "x large divisor", "h", domain="own"), node("MatMul", "h w", "y")]
    weights = {"large": 4000 * normal(96, 96), "divisor": F32(30000), "w": normal(96, 96, seed=1)}
    proto = model_of(nodes, {"x": (F32, [4, 96])}, ["y"], weights, functions=[function])
    sample = {"x": normal(4, 96, seed=2)}
    (expected,) = onnxruntime_session(proto).run(None, sample)
    for is_external in (False, True):
        onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=is_external)
        conversion = nc.convert(nc.onnx.load(tmp_path / "m.onnx"), sample, "f16", keep="Neg")
        assert "large" in conversion.rescaled
        assert [x.op for x in conversion.kept.values()] == ["Neg"]
        assert relative_error(conversion.model(sample)["y"], expected) < 0.002
