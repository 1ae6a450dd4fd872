"""`compress`, judged by onnxruntime's runs of what it wrote."""

import itertools
import json
import pickle
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import tools
from compressible import samples, uneven
from onnx_models import graph_of, model_of, node, onnxruntime_session, relative_error
from weight_oracle import normal

import narrowcast as nc
from narrowcast.analysis.compression import menu
from narrowcast.analysis.compression.knapsack import cheapest
from narrowcast.analysis.report.conversion import Conversion
from narrowcast.cli import main
from narrowcast.errors import ArgumentError, OperandTypeError, ToleranceError, UnsupportedError

MODEL, SAMPLES = nc.onnx.load(uneven()), samples()


def error_in_onnxruntime(compression, feeds, original=None):
    protos = compression.model.source.whole_proto(), original or uneven()
    return relative_error(*(onnxruntime_session(x).run(None, feeds)[0] for x in protos))


def formats(compression):
    return {name: weight.format for name, weight in compression.weights.items()}


@pytest.fixture(scope="module")
def tolerated():
    return nc.compress(MODEL, iter(SAMPLES), metric="l2", tolerance=0.03)


def test_the_bits_go_to_the_weight_that_matters(tolerated):
    assert formats(tolerated) == {"loud": "int8:64", "quiet": "int4:64"}
    assert isinstance(tolerated, Conversion)
    assert max(error_in_onnxruntime(tolerated, x) for x in samples(seed=50)) < 0.03


def test_the_report_is_onnxruntimes_error_on_the_held_out_sample(tolerated, tmp_path):
    assert (tolerated.report.passed, tolerated.report.samples) == (True, 1)
    assert tolerated.report.error == pytest.approx(
        error_in_onnxruntime(tolerated, SAMPLES[1]), 1e-3
    )
    tolerated.model.save(tmp_path / "small.onnx")
    (chosen,) = (point for point in tolerated.curve if point.is_chosen)
    assert chosen.size == tolerated.size == (tmp_path / "small.onnx").stat().st_size
    assert all(x.error > 0.015 for x in tolerated.curve if x.size < chosen.size)
    assert str(pickle.loads(pickle.dumps(tolerated))) == str(tolerated)


def test_a_margin_is_not_bought_at_any_price():
    """8 bits meet this tolerance, but only float32 would meet half of it."""
    options = {"metric": "l2", "weights": "int8:64"}
    in_bytes = nc.compress(MODEL, SAMPLES, size="20 kB", **options)
    compression = nc.compress(MODEL, SAMPLES, tolerance=1.6 * in_bytes.curve[0].error, **options)
    assert compression.size == in_bytes.size
    assert compression.report.passed


def test_a_held_out_sample_has_no_say_in_the_file():
    others = [SAMPLES[0], {"x": normal(7, 16, 64)}, *SAMPLES[2:]]
    first, second = (nc.compress(MODEL, x, metric="l2", size="11 kB") for x in (SAMPLES, others))
    assert first.model.source.whole_proto() == second.model.source.whole_proto()
    assert first.size <= 11_000 and first.rounding == "calibrated"
    assert second.report.error > 1.3 * first.report.error


def test_a_held_out_sample_that_misses_is_not_passed_over():
    """Only that one reads the half of the weight that 4 bits spoil."""
    quiet = [{"x": x["x"] * (np.arange(64) < 32)} for x in SAMPLES]
    quiet[1] = SAMPLES[1]
    proto = uneven()
    loud = onnx.numpy_helper.to_array(proto.graph.initializer[0]).copy()
    loud[:32] = (loud[:32] < 0) / -8
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(loud, "loud"))
    options = {"metric": "l2", "tolerance": 0.03, "weights": ("int4:32", "int8:32")}
    compression = nc.compress(nc.onnx.load(proto), quiet, **options)
    assert error_in_onnxruntime(compression, quiet[1], proto) < 0.03
    assert "the held-out samples ruled out" in str(compression)


def test_calibration_is_kept_only_if_it_wins(monkeypatch):
    options = {"metric": "l2", "size": 11_000, "weights": "uint4:64"}
    won = nc.compress(MODEL, SAMPLES, **options)
    monkeypatch.setattr(
        menu, "calibrated", lambda matrix, fmt, _: menu.nearest(0.8 * matrix + 0.05, fmt)
    )
    lost = nc.compress(MODEL, SAMPLES, **options)
    assert (won.rounding, lost.rounding, won.size) == ("calibrated", "nearest", lost.size)
    unseen = samples(1, seed=50)[0]
    assert error_in_onnxruntime(won, unseen) < 0.7 * error_in_onnxruntime(lost, unseen)


def test_a_weight_that_no_format_suits_does_not_hold_back_the_others():
    """Its values are below what a scale can hold."""
    nodes = [node("MatMul", "x large", "h"), node("MatMul", "h tiny", "y")]
    weights = {"large": normal(0, 64, 256) * 1e3, "tiny": normal(1, 256, 4) * 1e-12}
    proto = model_of(nodes, {"x": ("float32", ["batch", 64])}, weights=weights)
    compression = nc.compress(nc.onnx.load(proto), SAMPLES, metric="l2", tolerance=0.3)
    assert formats(compression) == {"large": "int4:64", "tiny": "float32"}


def test_only_an_encoder_has_its_products_unpacked():
    def format_with(*outputs):
        nodes = [node("MatMul", "x w", "y"), node("Relu", "y", "present.0.key")]
        inputs, weights = {"x": ("float32", [1, 16, 64])}, {"w": normal(0, 64, 32)}
        model = nc.onnx.load(model_of(nodes, inputs, outputs, weights))
        given = [{"x": each["x"][None]} for each in SAMPLES[:2]]
        return formats(nc.compress(model, given, metric="l2", weights="int8"))["w"]

    assert (format_with("y"), format_with("y", "present.0.key")) == ("int8:channel", "int8:64")


def test_one_batch_is_cut_up_and_then_checked_whole():
    compression = nc.compress(MODEL, SAMPLES[0], metric="l2", tolerance=0.03)
    assert compression.report.samples == 2
    assert error_in_onnxruntime(compression, SAMPLES[0]) < 0.03


@pytest.mark.thorough
def test_activations_in_f16_get_their_repairs():
    proto = uneven(factor=3000)
    assert not nc.verify(nc.onnx.load(proto), SAMPLES, "f16").passed
    compression = nc.compress(nc.onnx.load(proto), SAMPLES, metric="l2", tolerance=0.03, fmt="f16")
    assert compression.kept or compression.rescaled
    assert str(compression.report).startswith("PASS in float16 with packed weights")
    assert formats(compression) == {"loud": "int8:64", "quiet": "int4:64"}
    assert error_in_onnxruntime(compression, SAMPLES[1], proto) < 0.03
    assert nc.verify(compression.model, SAMPLES, reference=nc.onnx.load(proto), metric="l2").passed


@pytest.mark.thorough
def test_for_tensorrt_it_says_that_tensorrt_has_not_run_it():
    options = {"metric": "l2", "tolerance": 0.08, "weights": ("nvfp4", "e4m3fn")}
    compression = nc.compress(MODEL, SAMPLES, engine="tensorrt", **options)
    assert formats(compression) == {"loud": "float8_e4m3fn", "quiet": "nvfp4"}
    assert "TensorRT itself has never run" in compression.report.assumptions


@pytest.mark.thorough
def test_a_branch_that_no_sample_takes():
    taken = graph_of([node("MatMul", "x both", "a")], {}, ["a"])
    other = graph_of([node("MatMul", "x both", "b"), node("MatMul", "b unseen", "c")], {}, ["c"])
    nodes = [node("If", "flag", "y", then_branch=taken, else_branch=other)]
    inputs = {"x": ("float32", [16, 64]), "flag": ("bool", [])}
    proto = model_of(
        nodes, inputs, weights={"both": normal(0, 64, 64), "unseen": normal(1, 64, 64)}
    )
    given = [x | {"flag": np.array(True)} for x in SAMPLES]
    compression = nc.compress(nc.onnx.load(proto), given, metric="l2", tolerance=0.03)
    assert list(compression.weights) == ["both"]
    assert [(x.kind, x.node) for x in compression.report.risks] == [("untested", "b")]
    assert "no sample reaches them: 1 weight, such as unseen" in str(compression)


@pytest.mark.thorough
def test_a_cluster_finds_the_same_file(tolerated):
    distributed = tools.module("distributed")
    options = {"processes": False, "n_workers": 1, "threads_per_worker": 1}
    with distributed.Client(dashboard_address=None, **options) as client:
        spread = nc.compress(MODEL, SAMPLES, metric="l2", tolerance=0.03, scheduler=client)
    assert spread.model.source.whole_proto() == tolerated.model.source.whole_proto()
    assert spread.curve == tolerated.curve


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 5000}, ToleranceError, r"in 5,000 bytes: the smallest file is [\d,]+ bytes"),
        ({"tolerance": 1e-7}, ToleranceError, r"at its finest, it is \S+ kB with error"),
        (
            {"tolerance": 0.01, "size": 11_000},
            ToleranceError,
            r"best in 11,000 bytes is \S+ kB with error",
        ),
        ({"size": "many"}, ArgumentError, "expected a size in bytes"),
        ({"size": 1.5}, ArgumentError, "expected a size in bytes"),
        ({"weights": ()}, ArgumentError, "at least one format"),
        ({"weights": "mxfp4"}, UnsupportedError, "onnxruntime-cpu has no fast product"),
        ({"weights": "uint4", "engine": "tensorrt"}, UnsupportedError, "tensorrt has no fast"),
        ({"keep": "MatMul"}, ArgumentError, "expected a model with weights"),
        ({"inputs": {"x": normal(0, 1, 64)}}, ArgumentError, "at least two samples"),
        ({"model": np.sum}, OperandTypeError, "expected a model from narrowcast.onnx.load"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        nc.compress(**{"model": MODEL, "inputs": SAMPLES, "metric": "l2"} | options)


def test_the_mix_is_the_best_of_all():
    generator = np.random.default_rng(0)
    for _ in range(20):
        sizes, costs = generator.integers(1, 50, (5, 3)).cumsum(1), generator.random((5, 3))
        menus = [
            list(zip(x, np.sort(y)[::-1], strict=True)) for x, y in zip(sizes, costs, strict=True)
        ]
        budget = int(generator.integers(sizes[:, 0].sum(), sizes[:, -1].sum()))
        totals = [np.sum(mix, axis=0) for mix in itertools.product(*menus)]
        size, cost = np.sum(
            [x[at] for x, at in zip(menus, cheapest(menus, budget), strict=True)], 0
        )
        assert size <= budget
        assert cost == pytest.approx(min(y for x, y in totals if x <= budget))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(uneven(), "model.onnx")
    np.savez("in.npz", **SAMPLES[0])

    def call(words):
        with pytest.raises(SystemExit) as exit_:
            main(f"{words} model.onnx --inputs in.npz --metric l2".split())
        return exit_.value.code, *capsys.readouterr()

    return call


def test_the_command_writes_the_file_and_its_page(command, tmp_path):
    status, output, _ = command("compress --size 14kB -o out.onnx --html page.html --json")
    result = json.loads(output)
    assert (status, result["size"]) == (0, (tmp_path / "out.onnx").stat().st_size)
    assert [x["format"].removeprefix("u")[:4] for x in result["weights"]] == ["int8", "int4"]
    page = (tmp_path / "page.html").read_text()
    chart = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    colours = [x.get("class") == "bad" for x in chart.iter("circle")]
    assert colours == [x["is_chosen"] for x in result["curve"]]


def test_the_command_writes_nothing_if_the_budget_cannot_be_met(command, tmp_path):
    status, _, errors = command("compress --size 1kB -o out.onnx --html page.html")
    assert (status, sorted(x.name for x in tmp_path.iterdir())) == (1, ["in.npz", "model.onnx"])
    assert "nothing written: cannot write the model in 1,000 bytes" in errors


@pytest.mark.thorough
def test_weights_on_the_command_line(command):
    status, output, _ = command("verify --weights int4 --tolerance 0.01")
    assert (status, output.split(":")[0]) == (1, "FAIL with int4")
    assert "next: narrowcast compress model.onnx --inputs in.npz --tolerance 0.01" in output
    rows = json.loads(command("sweep --weights int4,int8 --json")[1])["formats"]
    assert [x["weights"] for x in rows.values()] == ["int4:32", "int8:32"]
