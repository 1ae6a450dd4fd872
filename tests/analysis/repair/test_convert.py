"""What `convert` keeps wide, and what it promises of the result."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from faulty_models import (
    F32,
    POSITIONS,
    coarse_angle,
    layers,
    masked_softmax,
    normal,
    rms_norm,
    tiny_constant,
    with_head,
)
from onnx import helper
from onnx_models import model_of, node, onnxruntime_session, relative_error

import narrowcast as nc


def converted(proto, inputs, fmt="f16", **options):
    conversion = nc.convert(nc.onnx.load(proto), inputs, fmt, **options)
    assert conversion.report.passed
    onnx.checker.check_model(conversion.model.source.whole_proto(), full_check=True)
    return conversion


def kinds(conversion):
    return {name: kept.kind for name, kept in conversion.kept.items()}


def error_on(sample, conversion, proto):
    (expected,) = onnxruntime_session(proto).run(None, sample)
    return relative_error(*conversion.model(sample).values(), expected)


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
def test_a_sound_model_keeps_nothing(fmt):
    sample = {"x0": normal(4, 32)}
    assert converted(layers(), sample, fmt).kept == {}
    conversion = converted(layers(), sample, fmt, metric="l2")
    assert conversion.kept == {}
    assert conversion.wide_product_work == 0
    assert conversion.report.error == pytest.approx(error_on(sample, conversion, layers()), 0.01)
    assert {x.data_type for x in conversion.model.source.whole_proto().graph.initializer} == {
        onnx.TensorProto.FLOAT16 if fmt == "f16" else onnx.TensorProto.BFLOAT16
    }


def test_an_overflow_that_a_division_hides():
    sample = {"x": np.full((2, 8), 888, F32)}
    conversion = converted(rms_norm(), sample)
    assert kinds(conversion) == dict.fromkeys(["square", "mean", "root"], "overflow")
    assert "gives 7.89e+05" in conversion.kept["square"].reason
    assert "reads 7.89e+05" in conversion.kept["root"].reason
    assert conversion.diagnosis.findings[0].node == "square"
    assert error_on(sample, conversion, rms_norm()) < 0.002


def test_headroom_saves_a_larger_input():
    conversion = converted(rms_norm(), {"x": np.full((2, 8), 200, F32)})
    assert conversion.diagnosis.passed
    assert set(kinds(conversion).values()) == {"headroom"}
    assert error_on({"x": np.full((2, 8), 300, F32)}, conversion, rms_norm()) < 0.002


def test_an_overflow_that_the_samples_survive_is_still_removed():
    nodes = [node("Mul", "x x", "square"), node("Tanh", "square", "h")]
    conversion = converted(with_head(nodes, {"x": (F32, [1, 8])}), {"x": 300 * normal(1, 8)})
    assert conversion.diagnosis.passed
    assert kinds(conversion) == {"square": "overflow", "h": "overflow"}


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
@pytest.mark.parametrize("mask", [-65504, -1e9, np.finfo(F32).min])
def test_a_harmless_mask_is_narrowed(mask, fmt):
    sample = {"scores": [[-16.0, -20]], "hidden": [[0.0, 1]]}
    assert converted(masked_softmax(mask), sample, fmt).kept == {}


def test_scores_that_overflow_are_not_taken_for_a_mask():
    nodes = [node("Mul", "x x", "square"), node("Neg", "square", "scores")]
    proto = with_head([*nodes, node("Softmax", "scores", "h")], {"x": (F32, [1, 8])})
    conversion = converted(proto, {"x": F32([[0, 1, 2, 1, 0, 1, 2, 900]])})
    assert conversion.diagnosis.passed
    assert list(conversion.kept) == ["square", "scores", "h"]


def test_a_mask_over_a_whole_row():
    sample = {"scores": [[-16.0, -20]], "hidden": [[1.0, 1]]}
    assert list(converted(masked_softmax(-65504), sample).kept) == ["masked", "h"]


def test_a_constant_that_rounds_to_zero():
    conversion = converted(tiny_constant(), {"x": np.arange(8, dtype=F32)[None]})
    assert kinds(conversion) == {"sum": "constant", "h": "constant"}


def test_an_underflow():
    conversion = converted(rms_norm(), {"x": 1e-5 * normal(2, 8)})
    assert {"square", "mean", "root"} <= conversion.kept.keys() <= {"square", "mean", "root", "h"}
    assert conversion.kept["square"].kind == "underflow"


def test_a_coarse_angle():
    conversion = converted(coarse_angle(), {"x": POSITIONS})
    assert kinds(conversion) == {"angle": "precision", "h": "precision"}
    assert error_on({"x": POSITIONS * F32(1.37)}, conversion, coarse_angle()) < 0.002


def test_a_coarse_angle_before_a_shape_that_depends_on_data():
    proto = coarse_angle()
    proto.graph.node[-1].output[0] = "all"
    proto.graph.node.extend(
        [
            node("Cast", "x", "flags", to=onnx.TensorProto.BOOL),
            node("Squeeze", "flags", "wanted"),
            node("Compress", "all wanted", "y", axis=0, name="chosen"),
        ]
    )
    assert list(converted(proto, {"x": POSITIONS}).kept) == ["angle", "h"]


def test_a_fault_inside_a_branch():
    def branch(nodes):
        result = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        return helper.make_graph(nodes, "branch", [], [result])

    length = branch([node("Mul", "x x", "square"), node("Sqrt", "square", "root")])
    choice = node(
        "If", "flag", "size", then_branch=length, else_branch=branch([node("Abs", "x", "abs")])
    )
    inputs = {"x": (F32, [1, 8]), "flag": (bool, [])}
    proto = with_head([choice, node("Div", "x size", "h")], inputs)
    conversion = converted(proto, {"x": 500 * normal(1, 8), "flag": True})
    assert kinds(conversion) == {"abs": "untested", "square": "overflow", "root": "overflow"}


def test_an_integer_output():
    nodes = [node("Relu", "x", "positive"), node("Add", "positive offset", "shifted")]
    nodes += [node("ArgMax", "shifted", "y", axis=1)]
    proto = model_of(nodes, {"x": (F32, [16, 8])}, weights={"offset": F32(4000)})
    x = np.random.default_rng(0).permuted(np.tile(np.arange(8, dtype=F32) / 8, (16, 1)), axis=1)
    assert list(converted(proto, {"x": x}).kept) == ["shifted", "y"]


def test_a_product_is_kept_only_if_nothing_else_helps():
    """The second product cancels a large offset, which its rounded weights no longer do."""
    weight = normal(8, 8)
    nodes = [
        node("MatMul", "x sound", "first"),
        node("Add", "first offset", "shifted"),
        node("MatMul", "shifted cancelling", "h"),
    ]
    weights = {
        "sound": normal(8, 8, seed=1),
        "offset": F32(500),
        "cancelling": weight - weight.mean(0),
    }
    conversion = converted(with_head(nodes, {"x": (F32, [4, 8])}, weights), {"x": normal(4, 8)})
    assert list(conversion.kept) == ["shifted", "h"]
    assert conversion.wide_product_work == 0.25


def test_a_product_near_overflow_that_is_declared_narrow():
    nodes = [node("MatMul", "x large", "product"), node("Div", "product divisor", "y")]
    weights = {"large": np.full((8, 8), 7500, np.float16), "divisor": np.float16(30000)}
    proto = model_of(nodes, {"x": (np.float16, [1, 8])}, weights=weights)
    sample = {"x": np.ones((1, 8), np.float16)}
    assert converted(proto, sample).model(sample)["y"].tolist() == [[2] * 8]


def test_the_error_leaves_a_margin():
    sample = {"x0": normal(16, 32)}
    plain = converted(layers(), sample, "bf16").report.error
    conversion = converted(layers(), sample, "bf16", tolerance=1.01 * plain)
    assert conversion.diagnosis.passed
    assert 0 < conversion.report.error <= 0.81 * plain


def test_the_hardest_sample_may_come_last_from_a_generator_that_reuses_its_array():
    def samples():
        x = np.empty_like(POSITIONS)
        for step in (1e-4, 1e-3, 1, 1e-4):
            x[...] = POSITIONS * step
            yield {"x": x}

    conversion = converted(coarse_angle(), samples())
    assert list(conversion.kept) == ["angle", "h"]
    assert conversion.report.samples == 4


@pytest.mark.thorough
def test_more_samples_take_no_more_memory():
    model = nc.onnx.load(layers(1))

    def peak(count):
        tracemalloc.start()
        try:
            nc.convert(model, ({"x0": normal(4096, 32, seed=at)} for at in range(count)), "f16")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(30) < peak(3) + 2 * 4096 * 32 * 4


def test_keep():
    conversion = converted(layers(), {"x0": normal(4, 32)}, keep=["p1"])
    assert kinds(conversion) == {"p1": "asked"}
    assert conversion.wide_product_work == pytest.approx(1 / 3)


def test_a_metric_decides():
    def largest(narrow, wide):
        return np.abs(np.asarray(narrow["y"]) - np.asarray(wide["y"])).max()

    sample = {"x": POSITIONS}
    assert converted(coarse_angle(), sample, metric=lambda narrow, wide: 0).kept == {}
    conversion = converted(coarse_angle(), sample, metric=largest)
    assert list(conversion.kept) == ["angle", "h"]
    wide = nc.onnx.load(coarse_angle())(sample)
    assert conversion.report.error == largest(conversion.model(sample), wide)


@pytest.mark.parametrize("operands", ["e4m3fn", "e5m2"])
def test_operands_are_calibrated_on_every_sample(operands):
    samples = [{"x0": scale * normal(16, 32, seed=7)} for scale in (1e-3, 1, 1e-2)]
    conversion = converted(layers(1), iter(samples), operands=operands, tolerance=0.2)
    assert conversion.kept == {}
    assert "QuantizeLinear" in [x.op_type for x in conversion.model.source.whole_proto().graph.node]
    assert 0.01 < error_on({"x0": 1.5 * normal(16, 32, seed=8)}, conversion, layers(1)) < 0.2


def test_operands_that_cost_too_much_leave_some_products_wide():
    sample = {"x0": normal(16, 32)}
    plain = converted(layers(), sample, operands="e4m3fn", metric="l2").report.error
    conversion = converted(layers(), sample, operands="e4m3fn", metric="l2", tolerance=plain)
    assert 0 < conversion.wide_product_work < 1


@pytest.mark.parametrize(
    "options", [{"tolerance": 1e-6}, {"tolerance": 0}, {"metric": lambda *_: 1}]
)
def test_a_tolerance_that_cannot_be_met(options):
    with pytest.raises(nc.ToleranceError, match="tolerance"):
        nc.convert(nc.onnx.load(layers()), {"x0": normal(4, 32)}, "f16", **options)


def test_a_model_that_must_stay_wide_says_so():
    nodes = [node("Add", "x epsilon", "sum"), node("Div", "x sum", "y")]
    proto = model_of(nodes, {"x": (F32, [4])}, weights={"epsilon": F32(1e-8)})
    conversion = converted(proto, {"x": np.arange(4, dtype=F32)})
    assert "nothing is computed in float16" in str(conversion)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": np.tanh}, "expected a model"),
        ({"inputs": []}, "at least one sample"),
        ({"inputs": {"other": 1}}, "missing input"),
        ({"fmt": "e5m4"}, "f16 and bf16"),
        ({"operands": "e3m4"}, "e4m3fn or e5m2"),
        ({"keep": "Conv"}, "matches nothing"),
        ({"tolerance": -1}, "tolerance"),
    ],
)
def test_bad_arguments(change, message):
    good = {"model": nc.onnx.load(layers(1)), "inputs": {"x0": normal(1, 32)}, "fmt": "f16"}
    with pytest.raises(nc.Error, match=message):
        nc.convert(**good | change)


def test_importing_it_does_not_import_onnx():
    code = "import sys, narrowcast.analysis.convert; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_large_table_is_not_left_wide_for_what_other_nodes_can_save():
    nodes = [node("Gather", "table ids", "rows"), node("Add", "rows bias", "t0")]
    nodes += [node("Mul", f"t{at} factor", f"t{at + 1}") for at in range(8)]
    weights = {"table": normal(1000, 8), "bias": normal(8, seed=1), "factor": F32(1.25)}
    proto = model_of(nodes, {"ids": (np.int64, [100])}, ["t8"], weights)
    conversion = converted(proto, {"ids": np.arange(100)}, "bf16", tolerance=0.0045, metric="l2")
    assert conversion.kept
    assert conversion.model.source.whole_proto().ByteSize() < 0.6 * proto.ByteSize()


def test_a_mean_of_large_values_stays_wide_until_it_is_small():
    conversion = converted(rms_norm(), {"x": F32([[300, 1, 2, 3, 4, 5, 6, 7]])})
    assert kinds(conversion) == {"square": "overflow", "mean": "overflow", "root": "headroom"}
    assert error_on({"x": np.full((1, 8), 300, F32)}, conversion, rms_norm()) < 0.002


def looked_up(table, nodes):
    nodes = [node("Gather", "table ids", "x"), *nodes]
    return with_head(nodes, {"ids": (np.int64, [100])}, {"table": table, "axes": [-1]})


def table_type(conversion):
    (table,) = (
        x for x in conversion.model.source.whole_proto().graph.initializer if x.name == "table"
    )
    return helper.tensor_dtype_to_np_dtype(table.data_type)


def test_a_table_is_narrow_if_its_reader_is_wide_only_for_range():
    proto = looked_up(300 * normal(100, 8), rms_norm().graph.node[:4])
    assert table_type(converted(proto, {"ids": np.arange(100)})) == np.float16
    assert table_type(converted(proto, {"ids": np.arange(100)}, keep="square")) == F32


@pytest.mark.parametrize("case", ["operands", "table"])
def test_the_written_model_has_the_error_of_its_trial(case):
    proto, sample, options = {
        "operands": (layers(), {"x0": normal(16, 32)}, {"operands": "e4m3fn", "tolerance": 0.5}),
        "table": (
            looked_up(300 * normal(100, 8), rms_norm().graph.node[:4]),
            {"ids": np.arange(100)},
            {},
        ),
    }[case]
    steps, errors = [], []

    def metric(narrow, wide):
        errors.append(max(relative_error(narrow[name], wide[name]) for name in wide))
        return errors[-1]

    conversion = converted(proto, sample, metric=metric, progress=steps.append, **options)
    assert errors[-2] == errors[-1] == conversion.report.error > 0
    assert sum(step.startswith("converting") for step in steps) == 1


def test_a_table_of_positions_stays_exact_where_no_sample_reads_it():
    nodes = [
        node("Gather", "table ids", "places"),
        node("Cast", "places", "whole", to=onnx.TensorProto.INT64),
        node("Gather", "x whole", "picked"),
        node("Neg", "picked", "y"),
    ]
    inputs = {"x": (F32, [1000]), "ids": (np.int64, [2])}
    proto = model_of(nodes, inputs, weights={"table": np.arange(1000, dtype=F32)})
    x = np.arange(1000, dtype=F32) % 7
    conversion = converted(proto, {"x": x, "ids": np.array([3, 200])}, "bf16")
    assert conversion.model({"x": x, "ids": np.array([257, 901])})["y"].tolist() == [-5, -5]


def test_a_table_stays_wide_if_rounding_it_would_miss_the_tolerance():
    nodes = [node("Mul", "x x", "square"), node("Cos", "square", "h")]
    conversion = converted(looked_up(300 * normal(100, 8), nodes), {"ids": np.arange(100)})
    assert list(conversion.kept) == ["square", "h"]
    assert table_type(conversion) == F32


def test_a_marker_that_the_format_lacks_is_still_found_by_onnxruntime(tmp_path):
    nodes = [node("Equal", "x marker", "missing"), node("Where", "missing zero x", "y")]
    proto = model_of(nodes, {"x": (F32, [4])}, weights={"marker": F32(-9999), "zero": F32(0)})
    feeds = {"x": F32([1, -9999, 2, 3])}
    conversion = nc.convert(nc.onnx.load(proto), feeds, "f16")
    assert {name: x.kind for name, x in conversion.kept.items()} == {"missing": "constant"}
    conversion.model.save(tmp_path / "out.onnx")
    session = onnxruntime_session(onnx.load(tmp_path / "out.onnx"))
    assert session.run(None, feeds)[0].tolist() == [1, 0, 2, 3]
