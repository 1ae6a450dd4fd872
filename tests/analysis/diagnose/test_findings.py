"""`verify` names causes, and not symptoms."""

import inspect

import numpy as np
import pytest
from ml_dtypes import bfloat16
from onnx import helper
from onnx_models import graph_of, model_of, node

import narrowcast as nc

LARGE = np.full((2, 8), 888, np.float32)


def causes(report):
    return [(finding.op, finding.kind) for finding in report.findings]


def rms_norm(x):
    square = np.square(x)
    mean = np.mean(square, axis=-1, keepdims=True)
    return x / np.sqrt(mean + 1e-6)


def masked_softmax(scores, mask):
    masked = scores + mask
    return nc.softmax(masked)


def rotary(position):
    angle = position[:, None] * (10000 ** (-np.arange(32) / 32)).astype(np.float32)
    return np.cos(angle)


def test_an_overflow_that_a_division_hides():
    report = nc.verify(rms_norm, LARGE, "f16")
    (finding,) = report.findings
    assert (report.error, finding.op, finding.kind) == (1, "square", "overflow")
    assert finding.node == f"test_findings.py:{inspect.getsourcelines(rms_norm)[1] + 1}"
    assert (finding.value, finding.limit) == (888**2, 65504)
    assert all(part in finding.message for part in ("788544", "65504", "Keep it wide"))


@pytest.mark.parametrize("mask_is_constant", [False, True])
def test_a_mask_that_overflows_blames_the_add(mask_is_constant):
    scores, mask = np.float32([-16, -20]), np.float32([-65504, -65504])
    if mask_is_constant:
        report = nc.verify(lambda x: masked_softmax(x, mask), scores, "f16")
    else:
        report = nc.verify(masked_softmax, (scores, mask), "f16")
    assert (report.error, causes(report)) == (None, [("add", "overflow")])


def test_a_constant_that_rounds_to_zero():
    report = nc.verify(lambda x: x / (x + 1e-8), np.float32([0]), "f16")
    assert (report.error, causes(report)) == (None, [("add", "constant")])
    assert (report.findings[0].value, report.findings[0].limit) == (1e-8, 2**-24)


def test_a_number_passed_in_that_rounds_to_zero():
    report = nc.verify(lambda x, eps: x / (x + eps), (np.float32([0]), 1e-8), "f16")
    assert causes(report) == [("add", "underflow")]


def test_an_angle_that_is_too_coarse():
    report = nc.verify(rotary, np.arange(2000, dtype=np.float32), "f16", metric="l2")
    assert report.error == pytest.approx(0.064, abs=0.001)
    assert causes(report) == [("multiply", "precision")]
    assert (report.findings[0].value, report.findings[0].limit) == (1999, 1)


@pytest.mark.parametrize("divisor", [1e5, np.float32([1e5, 1])])
def test_a_clamped_constant_that_matters(divisor):
    assert causes(nc.verify(lambda x: x / divisor, np.float32([6e4, 1]), "f16")) == [
        ("divide", "constant")
    ]


def test_underflow():
    report = nc.verify(lambda x: np.log(np.exp(x)), np.float32([1, 2, -30]), "f16")
    assert causes(report) == [("exp", "underflow")]
    assert report.findings[0].value == pytest.approx(np.exp(-30))


def test_an_input_that_is_out_of_range():
    (finding,) = nc.verify(np.sqrt, np.float32([1e6]), "f16").findings
    assert finding.message.startswith("It reads a value of magnitude 1e+06")


def test_overflow_inside_a_narrow_accumulator():
    x = np.float32([6e4, 6e4, -6e4])
    report = nc.verify(np.sum, x, "f16", accumulate="f16")
    assert causes(report) == [("sum", "overflow")]
    assert "accumulate in a wider format" in report.findings[0].message


def test_saturation_does_not_hide_an_overflow():
    assert causes(nc.verify(rms_norm, LARGE, "f16", saturate=True)) == [("square", "overflow")]


def test_cancellation_is_not_blamed_on_the_division_that_gives_inf():
    report = nc.verify(lambda x: 1 / (x - 1), np.float32([1.001, 3]), "bf16")
    assert (report.error, causes(report)) == (None, [("subtract", "precision")])


def test_rounding_that_adds_up():
    def creep(x):
        for _ in range(100):
            x = x + 0.001
        return x

    (finding,) = nc.verify(creep, np.float32([1]), "bf16").findings
    assert finding.kind == "precision"
    assert finding.message.startswith("Rounding adds up over")


def test_a_mask_does_not_stand_for_the_rounding_around_it():
    def creep(x):
        x = np.maximum(x + np.float32([0, -3.4e38]), 1)
        for _ in range(8):
            x = x + 0.003
        return x

    (finding,) = nc.verify(creep, np.float32([1.003, 1]), "bf16", tolerance=0.01).findings
    assert (finding.kind, finding.value < 2) == ("precision", True)


def test_harmless_infinities_before_the_cause_are_not_findings():
    def attention(scores, x):
        weights = nc.softmax(scores + np.float32([-1e9, 0]))
        gate = np.tanh(np.exp(-scores))
        floor = np.maximum(np.log(scores * 0), 1)
        return weights * gate * floor * rms_norm(x)[0, :2]

    report = nc.verify(attention, (np.float32([-30, -20]), LARGE), "f16")
    assert causes(report) == [("square", "overflow")]
    assert [note.split()[0] for note in report.notes] == ["add", "exp", "with"]


def test_a_program_that_passes_has_only_notes():
    x = np.float32([-1, 2])
    report = nc.verify(lambda x: nc.softmax(np.where(x > 0, x, -1e9)) * (x < 1e7), x, "f16")
    (note,) = report.notes
    assert (report.passed, report.findings) == (True, [])
    assert note.startswith("where at")
    assert "1e+09, which was clamped" in note


def test_independent_causes_are_all_found_and_their_remedy_works():
    sample = (LARGE, np.arange(2000, dtype=np.float32))

    def both(x, position):
        return rotary(position), rms_norm(x)

    report = nc.verify(both, sample, "f16")
    assert causes(report) == [("square", "overflow"), ("multiply", "precision")]
    keep = [name for finding in report.findings for name in finding.keep]
    assert nc.verify(both, sample, "f16", keep=keep).passed


def test_repeats_across_layers_are_grouped_in_the_text():
    def layers(x):
        return [rms_norm(x * factor) for factor in (1, 2, 3)]

    report = nc.verify(layers, LARGE, "f16")
    assert causes(report) == [("square", "overflow")] * 3
    assert str(report).count("overflow: square") == 1
    assert "Likewise at 2 more square" in str(report)


def test_a_metric_decides_what_is_damage():
    def second(narrow, wide):
        return float(np.abs(np.asarray(narrow[1]) - np.asarray(wide[1])).max())

    report = nc.verify(lambda x: (np.square(x), x * 100), LARGE, "f16", metric=second)
    assert causes(report) == [("multiply", "overflow")]


def test_a_branch():
    def choose(x):
        return nc.cond(x.max() > 0, rms_norm, lambda x: np.exp(-x), x)

    assert causes(nc.verify(choose, LARGE, "f16")) == [("square", "overflow")]
    assert causes(nc.verify(choose, -LARGE / 20, "f16")) == [("exp", "overflow")]


def test_a_scan():
    def norms(rows):
        return nc.scan(lambda total, row: (total + 1, rms_norm(row)), np.float32(0), rows)[1]

    assert causes(nc.verify(norms, LARGE * np.float32([[0.01], [1]]), "f16")) == [
        ("square", "overflow")
    ]


def test_an_overflow_late_in_a_long_loop():
    def grow(x):
        return nc.fori_loop(0, 1500, lambda _, x: np.abs(x) * 1.01, x)

    report = nc.verify(grow, np.float32([1, 2]), "f16")
    assert causes(report) == [("multiply", "overflow")]
    assert report.findings[0].value == pytest.approx(2 * 1.01**1500, rel=1e-3)
    assert "trips of a loop" in report.notes[0]


def test_a_while_loop_that_takes_more_trips_when_narrow():
    def count(x):
        return nc.while_loop(lambda state: state[0] < 1.5, step, (x, np.int32(0)))[1]

    def step(state):
        return state[0] + 0.011, state[1] + 1

    assert causes(nc.verify(count, np.float32(1), "bf16")) == [("add", "precision")]


def test_a_gradient():
    report = nc.verify(nc.grad(lambda x: np.sum(x**3)), LARGE, "f16")
    assert report.findings[0].kind == "overflow"


def norm_model(dtype, name="square"):
    nodes = [
        node("Mul", "x x", "square", name=name),
        node("ReduceMean", "square", "mean"),
        node("Sqrt", "mean", "root"),
        node("Div", "x root", "y"),
    ]
    return nc.onnx.load(model_of(nodes, {"x": (dtype, [2, 8])}))


def test_programs_that_are_narrow_already():
    half = LARGE.astype(np.float16)
    reports = [
        nc.verify(rms_norm, half),
        nc.verify(nc.narrow(rms_norm, "f16"), LARGE),
        nc.verify(norm_model("f2"), {"x": half}),
        nc.verify(nc.narrow(norm_model("f4"), "f16"), {"x": LARGE}),
    ]
    assert [(each.fmt, each.error) for each in reports] == [(np.float16, 1)] * 4
    assert list(map(causes, reports)) == [[(op, "overflow")] for op in ["square"] * 2 + ["Mul"] * 2]
    assert nc.verify(rms_norm, LARGE.astype(bfloat16)).passed


def test_a_narrow_output_that_overflows_is_not_excused_by_its_type():
    report = nc.verify(np.square, np.float16([888, 1]))
    assert (report.error, causes(report)) == (None, [("square", "overflow")])


def test_a_written_cast_is_the_cause_in_a_mixed_program():
    def mixed(x):
        return np.sqrt(np.square(x).astype(np.float16)).astype(np.float32)

    assert causes(nc.verify(mixed, LARGE)) == [("astype", "overflow")]


def test_a_loop_that_is_narrow_already():
    def creep(x):
        return nc.fori_loop(0, 300, lambda _, x: x + 0.001, x)

    assert causes(nc.verify(creep, np.ones(2, bfloat16))) == [("add", "precision")]


def test_a_model_that_is_split_and_has_a_branch():
    branches = {
        "then_branch": graph_of([node("Div", "shaped huge", "t")], {}, ["t"]),
        "else_branch": graph_of([node("Mul", "shaped shaped", "e")], {}, ["e"]),
    }
    nodes = [
        node("Reshape", "x shape", "shaped"),
        helper.make_node("If", ["flag"], ["y"], **branches),
    ]
    inputs = {"x": ("f4", [2, 8]), "shape": ("int64", [1]), "flag": ("bool", [])}
    model = nc.onnx.load(model_of(nodes, inputs, weights={"huge": np.float32(1e6)}))
    reports = [
        nc.verify(model, {"x": LARGE, "shape": [16], "flag": x}, "f16") for x in (True, False)
    ]
    assert list(map(causes, reports)) == [[("Div", "constant")], [("Mul", "overflow")]]


def test_names_stay_text():
    report = nc.verify(norm_model("f4", "[b]\x1b[31m\n"), {"x": LARGE}, "f16")
    assert r"1. overflow: Mul at [b]\x1b[31m\n" in str(report)
    assert report.findings[0].node == "[b]\x1b[31m\n"


def test_a_limit_that_rounds_to_a_pole():
    def loss(p):
        limited = np.minimum(p, 1 - 1e-6)
        return np.log1p(-limited)

    report = nc.verify(loss, np.float32([1, 0.5]), "bf16")
    (finding,) = report.findings
    assert (finding.op, finding.kind, finding.limit) == ("minimum", "constant", 1)
    assert "0.999999 rounds to 1" in finding.message
    assert nc.verify(loss, np.float32([1, 0.5]), "bf16", keep=finding.keep).passed


def stalling(t):
    return nc.while_loop(lambda t: t < 10, lambda t: t + 0.01, t)


def test_a_loop_that_stalls_is_stopped():
    report = nc.verify(stalling, np.float32(0), "bf16")
    assert (report.error, causes(report)) == (None, [("add", "precision")])
    assert str(report).startswith("FAIL in bfloat16: a loop that does not end")
    assert nc.verify(stalling, np.float32(0), "bf16", keep=report.keep).passed
    assert causes(nc.verify(stalling, bfloat16(0))) == [("add", "precision")]
    verdicts = nc.sweep(stalling, np.float32(0), ["bf16", "e8m20"])
    assert [each.passed for each in verdicts.values()] == [False, True]


@pytest.mark.parametrize("grows", [False, True], ids=["compiled", "unrolled"])
def test_a_loop_that_stalls_in_a_model_is_repaired(grows):
    nodes = [node("Add", "t step", "later"), node("Less", "later end", "again")]
    nodes += [
        node("Concat", "list list_end", "longer", axis=0)
        if grows
        else node("Identity", "list", "longer")
    ]
    inputs = {"trip": ("i8", []), "go": ("bool", []), "t": ("f4", []), "list": ("i8", None)}
    body = graph_of(nodes, inputs, ["again", "later", "longer"])
    loop = helper.make_node("Loop", ["", "yes", "x", "list_end"], ["y", "z"], body=body)
    weights = {"step": np.float32(0.9), "end": np.float32(264), "yes": True, "list_end": [0]}
    model = nc.onnx.load(model_of([loop], {"x": ("f4", [])}, weights=weights))
    assert causes(nc.verify(model, {"x": 256.0}, "bf16")) == [("Add", "precision")]
    assert nc.convert(model, {"x": 256.0}, "bf16").model({"x": 256.0})["y"].item() > 263


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.thorough
def test_only_the_guilty_are_named_and_their_remedy_works(seed):
    """Faults of three kinds hide among many sound nodes, and overflows that do no harm."""
    generator = np.random.default_rng(seed)
    faults = dict(zip(generator.choice(40, 3, replace=False), "abc", strict=True))
    nodes = []
    for at in range(40):
        x, u, v, y = f"x{at}", f"u{at}", f"v{at}", f"x{at + 1}"
        nodes += {
            "a": [node("Mul", f"{x} huge", u), node("Div", f"{u} huge", y)],
            "b": [node("Add", f"{x} offset", u), node("Sub", f"{u} offset", y)],
            "c": [node("Mul", f"{x} tiny", u), node("Div", f"{u} tiny", y)],
            None: [node("Mul", f"{x} huge", u), node("Tanh", u, v), node("Mul", f"{x} {v}", y)],
        }[faults.get(at)]
    weights = {"huge": np.float32(2**15), "offset": np.float32(2000), "tiny": np.float32(2**-24)}
    model = nc.onnx.load(model_of(nodes, {"x0": ("f4", [64])}, ["x40"], weights))
    sample = {"x0": generator.uniform(1, 3, 64)}
    report = nc.verify(model, sample, "f16")
    assert {each.node for each in report.findings} == {f"u{at}" for at in faults}
    assert set(report.keep) == {name for at in faults for name in (f"u{at}", f"x{at + 1}")}
    assert nc.verify(model, sample, "f16", keep=report.keep).passed


def test_samples_that_fail_for_different_reasons():
    def both(x, y):
        square = x * x
        shifted = y + 2000
        return np.sqrt(square), shifted - 2000

    samples = [(np.float32([888]), np.float32([5])), (np.float32([1]), np.float32([0.4]))]
    report = nc.verify(both, samples, "f16")
    assert causes(report) == [("multiply", "overflow"), ("add", "precision")]
    assert nc.verify(both, samples, "f16", keep=report.keep).passed
