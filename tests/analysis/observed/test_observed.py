"""Whether rounding explains what an engine gave. The engines are onnxruntime, and NumPy."""

import json
import pickle

import numpy as np
import planted
import pytest
from faulty_models import F32, normal
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.analysis.report.page import write_page

CPU, CUDA, TENSORRT = "onnxruntime-cpu", "onnxruntime-cuda", "tensorrt"
WIDTH = 256
INNER = ["p0", "s0", "n0", "p1", "s1", "n1"]


def network(dtype):
    nodes, weights = [], {"gain": np.ones(WIDTH)}
    for at, (x, y) in enumerate([("x", "h"), ("h", "y")]):
        nodes += [
            node("MatMul", f"{x} w{at}", f"p{at}"),
            node("Add", f"p{at} b{at}", f"s{at}"),
            node("LayerNormalization", f"s{at} gain", f"n{at}", epsilon=1e-5),
            node("Tanh", f"n{at}", y),
        ]
        weights[f"w{at}"] = normal(WIDTH, WIDTH, seed=at + 1) / 160
        weights[f"b{at}"] = normal(WIDTH, seed=at + 3) / 100
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    return model_of(nodes, {"x": (dtype, ["rows", WIDTH])}, weights=weights)


@pytest.fixture(scope="module", params=[np.float16, pytest.param(F32, marks=pytest.mark.thorough)])
def case(request):
    proto = network(request.param)
    return proto, nc.onnx.load(proto), {"x": normal(8, WIDTH).astype(request.param)}


def test_true_outputs_are_explained(case):
    proto, model, sample = case
    report = nc.verify(model, sample, engine=CPU, observed=planted.in_onnxruntime(proto))
    assert report.explained is True and not report.findings and not report.is_contradicted
    assert "; rounding explains the observed values" in str(report).splitlines()[0]
    (value,) = report.observed.values
    assert 0 < value.distance < 1.2 * value.rounding < 12 * value.distance
    assert nc.verify(model, sample, engine=CPU).explained is None


@pytest.mark.parametrize(
    "fault",
    [
        lambda proto: planted.wrong_epsilon(proto, 1e-4, slice(1, 2)),
        lambda proto: planted.dropped_bias(proto, 0),
        lambda proto: planted.f16_accumulator(proto, slice(1, 2)),
    ],
)
def test_a_planted_fault_is_not_and_inner_values_place_it(case, fault):
    (_, model, sample), (faulty, spoiled) = case, fault(case[0])
    report = nc.verify(model, sample, engine=CPU, observed=planted.in_onnxruntime(faulty))
    assert report.passed and report.explained is False and report.is_contradicted
    assert "rounding does NOT explain" in str(report).splitlines()[0]
    values = planted.in_onnxruntime(planted.exposing(faulty, INNER[::-1]))(sample)
    report = nc.verify(model, sample, engine=CPU, observed=values)
    assert [x.name for x in report.observed.values] == [*INNER, "y"]
    assert [x.name for x in report.observed.values if not x.explained] == [spoiled]
    assert (report.findings[0].kind, report.findings[0].node) == ("unexplained", spoiled)


def test_the_report_as_data_and_as_a_page(case, tmp_path):
    proto, model, sample = case
    outputs = planted.in_onnxruntime(planted.f16_accumulator(proto)[0])(sample)
    report = nc.verify(model, sample, engine=CPU, observed=outputs)
    assert TENSORRT in report.observed.other_engines
    assert pickle.loads(pickle.dumps(report)) == report
    data = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert (data["explained"], data["observed"]["first"]) == (False, "y")
    write_page(report, tmp_path / "page.html", "model")
    assert "<td>NO</td>" in (tmp_path / "page.html").read_text()


@pytest.mark.thorough
def test_a_norm_that_is_folded_into_f16_weights_is_explained():
    nodes = [node("Conv", "x w b", "c"), node("BatchNormalization", "c g b b g", "y")]
    weights = {"w": normal(8, 8, 3, 3) / 6, "b": normal(8), "g": 1 + abs(normal(8, seed=1))}
    weights = {name: x.astype(np.float16) for name, x in weights.items()}
    proto = model_of(nodes, {"x": (np.float16, [1, 8, 8, 8])}, weights=weights)
    model, sample = nc.onnx.load(proto), {"x": normal(1, 8, 8, 8).astype(np.float16)}
    assert nc.verify(model, sample, engine=CPU, observed=planted.in_onnxruntime(proto)).explained


@pytest.mark.thorough
def test_an_inner_value_may_overflow_only_as_it_is_dumped():
    proto = model_of([node("Mul", "x x", "s"), node("Sqrt", "s", "y")], {"x": (np.float16, [64])})
    sample = {"x": (300 * normal(64)).astype(np.float16)}
    values = planted.in_onnxruntime(planted.exposing(proto, ["s"]))(sample)
    assert np.isinf(values["s"]).any() and np.isfinite(values["y"]).all()
    assert nc.verify(nc.onnx.load(proto), sample, engine=CPU, observed=values).explained


W = normal(512, 24, seed=1)


def layer(x):
    return np.tanh(x @ W / 20)


def explained(observed, x, *arguments, f=layer, **options):
    return nc.verify(f, x, *arguments, observed=observed, **options).explained


@pytest.mark.thorough
def test_any_order_of_adding_is_explained_and_a_coarser_format_is_not():
    x = normal(6, 512)
    terms = x[:, :, None] * W
    for total in (np.cumsum(terms, axis=1)[:, -1], np.cumsum(terms[:, ::-1], axis=1)[:, -1], x @ W):
        assert explained(np.tanh(total / F32(20)), x)
    half = layer(x.astype(np.float16).astype(F32))
    assert not explained(half, x)
    assert explained(half.astype(np.float16), x)


@pytest.mark.thorough
def test_a_matrix_units_bias_is_explained():
    x, w = (abs(normal(*shape)).astype(np.float16) for shape in ((4, 4096), (4096, 8)))

    def product(x):
        return nc.matmul(x, w, dtype="f32")

    for card in ("v100", "h100"):
        assert explained(nc.matmul(x, w, accumulate=card, dtype="f32"), x, f=product)
    assert not explained(nc.matmul(x, w, accumulate="h100:f16", dtype="f32"), x, f=product)


@pytest.mark.thorough
def test_one_wrong_row_among_many_is_found():
    x = normal(400, 512)
    outputs = np.asarray(nc.narrow(layer, "f16")(x)).copy()
    assert explained(outputs, x, "f16")
    outputs[123] *= 1.005
    (value,) = nc.verify(layer, x, "f16", observed=outputs).observed.values
    assert value.distance < 1.3 * value.rounding and value.place == "it is worst in row 123"
    assert not value.explained


@pytest.mark.thorough
def test_a_single_number_raises_no_false_alarm():
    def score(x):
        return np.tanh(x @ W / 20).sum()

    samples = [(normal(512, seed=seed),) for seed in range(100)]
    outputs = [
        np.tanh((x.astype("f2") @ W.astype("f2")) / np.float16(20)).sum(dtype=F32).astype("f2")
        for (x,) in samples
    ]
    assert explained(outputs, samples, "f16", f=score)
    assert not explained([x + 0.25 for x in outputs], samples, "f16", f=score)


def test_an_overflow_explains_only_its_own_result():
    def norm(x):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True))

    x = 888 * normal(4, 64)
    overflowed = nc.verify(norm, x, "f16", observed=np.zeros_like(x))
    assert overflowed.explained and not overflowed.passed
    assert explained(norm(x), x, "f16", f=norm)
    assert not explained(norm(x) / 2, x, "f16", f=norm)
    assert not explained(np.full_like(x, np.nan), x, "f16", f=norm)


@pytest.mark.thorough
def test_labels_may_differ_only_at_near_ties():
    def label(x):
        return np.argmax(x @ W, axis=-1)

    x = normal(600, 512)
    rounded = np.argmax(np.asarray(nc.asarray(x, "bf16") @ nc.asarray(W, "bf16")).astype(F32), -1)
    assert (rounded != label(x)).any() and explained(rounded, x, "bf16", f=label)
    assert not explained(rounded, x, f=label)
    assert not explained(np.roll(rounded, 1), x, "bf16", f=label)


def test_outputs_that_miss_the_tolerance_contradict_a_pass():
    x = normal(6, 512)
    report = nc.verify(layer, x, tolerance=1e-5, observed=layer(x).astype(np.float16))
    assert report.passed and report.explained and report.is_contradicted
    assert "but they MISS the tolerance" in str(report)


def test_another_shape_is_not_explained():
    x = normal(6, 512)
    report = nc.verify(layer, x, observed=layer(x)[:5])
    assert "it has shape (5, 24), and the program gives (6, 24)" in report.findings[0].message


@pytest.mark.parametrize(
    ("observed", "message"),
    [
        ([{"y": np.ones(2)}], "for each of 2 samples; got 1"),
        ([{"y": np.ones(2)}] * 3, "for each of 2 samples; got more"),
        ([{"z": np.ones(2)}] * 2, r"such as \['y'\]; got \['z'\]"),
        ([[np.ones(2)] * 2] * 2, "expected 1 observed output for sample 1"),
        ([{}] * 2, "observed values for sample 1; got none"),
        ([{"y": "text"}] * 2, "expected an array as the observed y of sample 1"),
    ],
)
def test_what_cannot_be_compared(observed, message):
    model = nc.onnx.load(model_of([node("Tanh", "x", "y")], {"x": (F32, [2])}))
    with pytest.raises(nc.Error, match=message):
        nc.verify(model, [{"x": normal(2)}] * 2, observed=observed)
