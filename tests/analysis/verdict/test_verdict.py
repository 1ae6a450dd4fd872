"""What `verify` measures: the outputs' errors, and the table of operations."""

import gc
import json
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx_models import model_of, node, relative_error

import narrowcast as nc
from narrowcast.analysis.measure.logits import may_be_logits

X, Y = np.random.default_rng(0).normal(size=(2, 20, 30)).astype(np.float32)


def chain(x, y):
    product = x * y
    return (product + x) / y


def rounded(*arrays):
    return [x.astype(bfloat16) for x in arrays]


def test_the_error_is_the_largest_over_samples():
    samples = [(X, Y), (Y, X)]
    errors = [relative_error(chain(*rounded(x, y)), chain(x, y)) for x, y in samples]
    report = nc.verify(chain, iter(samples), "bf16", metric="l2")
    assert report.error == pytest.approx(max(errors))
    assert (report.passed, report.tolerance, report.samples) == (True, 0.05, 2)
    assert (report.findings, report.notes) == ([], [])
    assert not nc.verify(chain, samples[0], "bf16", tolerance=min(errors) / 2).passed
    assert nc.verify(chain, samples, "bf16", metric=lambda narrow, wide: 0.5).error == 0.5


def test_largest_error_cosine_and_top1():
    x = np.float32([[1, 1.001, 0], [3, 2, 1], [0, 5, 1], [7, 0, 7.01]])
    narrow, wide = (x.astype(bfloat16) * bfloat16(2)).astype("f8"), x.astype("f8") * 2
    agreement = nc.verify(lambda x: {"logits": x * 2}, x, "bf16").agreement["logits"]
    cosine = (narrow * wide).sum() / np.linalg.norm(narrow) / np.linalg.norm(wide)
    assert agreement.largest_error == np.abs(narrow - wide).max()
    assert 1 - agreement.cosine == pytest.approx(1 - cosine)
    assert agreement.top1 == 0.5


def test_hidden_states_are_not_logits():
    shapes = [(1, 1000), (2, 9, 50257), (2, 384), (2, 9, 384), (5,), (4, 1)]
    assert [may_be_logits("y", np.full(shape, 2.0)) for shape in shapes] == [True] * 2 + [False] * 4


def test_other_types_count_changed_elements():
    report = nc.verify(lambda x: {"above": x > 1}, np.float32([0, 1.001, 2, 3]), "bf16")
    assert report.outputs == {"above": 0.25}
    assert [(each.op, each.kind) for each in report.findings] == [("greater", "precision")]


def test_what_cannot_be_compared_does_not_pass():
    report = nc.verify(np.sqrt, np.float32([4, -1]), "f16")
    assert (report.error, report.notes[0].split(" in ")[0]) == (0, "output 0 has Inf or NaN")
    with pytest.raises(ValueError, match="for sample 2, even the wide run"):
        nc.verify(np.sqrt, [np.float32([4]), np.float32([-1])], "f16")


def test_an_output_that_changes_shape_fails():
    nodes = [node("Sub", "x one", "d"), node("Unique", "d", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": ("f4", [3])}, weights={"one": np.float32(1)}))
    report = nc.verify(model, {"x": np.float32([1.001, 1.002, 3])}, "bf16")
    assert (report.error, report.findings[0].node) == (1, "d")


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_errors_of_extreme_float64_values(scale):
    x = X.astype("f8")
    error = nc.verify(lambda x: x * x, x, "e11m7").error
    scaled = nc.verify(lambda x: x * x, x * 2.0 ** round(np.log2(scale) / 2), "e11m7").error
    assert scaled == pytest.approx(error)


def test_own_error_is_apart_from_inherited_error():
    _, add, divide = nc.verify(chain, (X, Y), "bf16").operations
    x, y, product, total = rounded(X, Y, X * Y, X * Y + X)
    assert add.own_error == pytest.approx(relative_error(product + x, X * Y + X))
    assert add.inherited_error == pytest.approx(relative_error(x * y, X * Y))
    assert add.total_error == pytest.approx(relative_error(x * y + x, X * Y + X))
    assert divide.own_error == pytest.approx(relative_error(total / y, chain(X, Y)))


def test_ranges_cover_every_sample():
    samples = [np.float32([0, 0.5, 3]), np.float32([100, 1, 2])]
    square, kept = nc.verify(lambda x: -np.square(x), samples, "f16", keep="negative").operations
    assert (square.peak, square.smallest, square.operand_peak) == (10_000, 0.25, 100)
    assert square.headroom == 6.5504
    assert (kept.fmt, kept.headroom, kept.own_error) == (None, None, 0)


@pytest.mark.parametrize(
    "options", [{}, {"accumulate": "bf16"}, {"operands": "e4m3fn"}, {"operands": "mxfp4"}]
)
def test_one_operation_at_a_time_gives_the_error_of_the_fused_program(options):
    options = options | {"tolerance": 1, "metric": "l2"}
    report = nc.verify(lambda x: np.tanh(x @ Y.T * 0.1).T + 1, X, "bf16", **options)
    assert report.operations[-1].total_error == pytest.approx(report.error, rel=1e-9)


@pytest.mark.thorough
def test_samples_are_not_held():
    alive = []

    def samples():
        for _ in range(10):
            gc.collect()
            assert sum(reference() is not None for reference in alive) <= 2
            alive.append(weakref.ref(sample := X.copy()))
            yield sample

    assert nc.verify(np.square, samples(), "f16").samples == 10


def test_the_worst_sample_survives_a_buffer_that_is_filled_again():
    def samples():
        buffer = np.empty(3, np.float32)
        for value in (1, 888, 2):
            buffer[:] = value
            yield buffer

    (finding,) = nc.verify(np.square, samples(), "f16").findings
    assert (finding.kind, finding.value) == ("overflow", 888**2)


def test_json_is_strict():
    report = nc.verify(lambda x: np.exp(x) + np.log(x), np.float32([50, 0]), "e4m3fn")
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["error"] is None


def test_the_report_states_its_assumptions():
    text = nc.verify(np.dot, (X, Y.T), "f16", accumulate="bf16", operands="e5m2").assumptions
    assert "add up in bfloat16" in text
    assert "float8_e5m2 operands" in text


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ([], {"fmt": "bf16"}),
        (X, {"fmt": "bf16", "tolerance": -1}),
        (X, {"fmt": "bf16", "tolerance": np.nan}),
        (X, {"fmt": "bf16", "metric": lambda narrow, wide: "small"}),
        (X, {}),
        (X.astype(bfloat16), {"keep": "absolute"}),
    ],
)
def test_refusals(inputs, options):
    with pytest.raises(nc.Error, match="expected"):
        nc.verify(np.abs, inputs, **options)
