"""What the samples cannot show is reported, and `convert` repairs it unasked."""

import numpy as np
import onnx
import pytest
from faulty_models import F32, normal, with_head
from onnx import TensorProto, helper
from onnx_models import graph_of, model_of, node, relative_error

import narrowcast as nc

FREQUENCIES = (10000 ** (-np.arange(8) / 8)).astype(F32)
TO_FLOAT = {"to": TensorProto.FLOAT}


def risks(report):
    return [(risk.kind, risk.op) for risk in report.risks]


ORIGINS = {
    "an input": [node("Cast", "ids", "place", **TO_FLOAT)],
    "a shape": [
        node("Shape", "ids", "shape"),
        node("Squeeze", "shape", "length"),
        node("Range", "zero length one", "count"),
        node("Cast", "count", "place", **TO_FLOAT),
    ],
    "a range of floats": [
        node("Size", "ids", "length"),
        node("Cast", "length", "end", **TO_FLOAT),
        node("Range", "start end step", "place"),
    ],
    "a stored table": [node("Shape", "ids", "shape"), node("Slice", "table first shape", "place")],
    "a running count": [
        node("GreaterOrEqual", "ids zero", "is_real"),
        node("Cast", "is_real", "flags", **TO_FLOAT),
        node("CumSum", "flags zero", "place"),
    ],
}
USES = {
    "rotary": [node("Mul", "column frequencies", "angle"), node("Cos", "angle", "h")],
    "rotary by a product": [
        node("MatMul", "column row", "angle"),
        node("Concat", "angle angle", "both", axis=0),
        node("Sin", "both", "h"),
    ],
    "distances": [
        node("Slice", "place last_eight end_of_it", "recent"),
        node("Sub", "column recent", "apart"),
        node("Tanh", "apart", "h"),
    ],
    "a fraction": [
        node("Mul", "column frequencies", "turns"),
        node("Floor", "turns", "whole"),
        node("Sub", "turns whole", "h"),
    ],
    "a decay": [node("Pow", "rates column", "left"), node("Mul", "left row", "h")],
    "a bias": [
        node("Slice", "place last_eight end_of_it", "recent"),
        node("Mul", "recent slope", "bias"),
        node("Add", "row bias", "scores"),
        node("Softmax", "scores", "h"),
    ],
}
WEIGHTS = {
    "zero": 0,
    "one": 1,
    "start": F32(0),
    "step": F32(1),
    "slope": F32(0.5),
    "axes": [1],
    "last_eight": [-8],
    "end_of_it": [2**40],
    "frequencies": FREQUENCIES,
    "row": FREQUENCIES[None],
    "rates": np.full(8, 0.9997, F32),
    "table": np.arange(5000, dtype=F32),
    "first": [0],
}


@pytest.mark.parametrize("fmt", ["f16", "bf16"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("origin", ORIGINS)
def test_positions_stay_wide_for_lengths_that_no_sample_has(origin, use, fmt):
    nodes = [*ORIGINS[origin], node("Unsqueeze", "place axes", "column"), *USES[use]]
    model = nc.onnx.load(with_head(nodes, {"ids": (np.int64, ["length"])}, WEIGHTS))
    short, long = {"ids": np.arange(8)}, {"ids": np.arange(5000)}
    report = nc.verify(model, short, fmt)
    assert (report.passed, [risk.kind for risk in report.risks]) == (True, ["position"])
    assert "; 1 risk" in str(report).splitlines()[0]
    assert not nc.verify(model, long, fmt).passed
    assert nc.verify(model, long, fmt, keep=report.keep).passed
    conversion = nc.convert(model, short, fmt)
    assert {each.kind for each in conversion.kept.values()} - {"unsupported"} == {"position"}
    assert conversion.kept.keys().isdisjoint(["head", "y"])
    assert conversion.report.risks == nc.verify(conversion.model, short).risks == []
    assert nc.verify(conversion.model, long, reference=model).passed


def test_a_place_to_sample_at_stays_wide():
    nodes = [*ORIGINS["an input"], node("Mul", "place pitch", "along")]
    nodes += [node("Unsqueeze", "along axes", "column"), node("Mul", "column x_only", "grid")]
    nodes += [node("GridSample", "signal grid", "y")]
    weights = {"pitch": F32(1 / 5000), "axes": [0, 1, 3], "x_only": F32([1, 0])}
    inputs = {"ids": (np.int64, ["length"]), "signal": (F32, [1, 1, 1, "width"])}
    model = nc.onnx.load(model_of(nodes, inputs, weights=weights))
    short, long = ({"ids": np.arange(n), "signal": normal(1, 1, 1, n)} for n in (8, 5000))
    assert not nc.verify(model, long, "f16").passed
    assert nc.verify(nc.convert(model, short, "f16").model, long, reference=model).passed


def test_a_position_is_known_in_a_sample_of_one_token():
    nodes = [*ORIGINS["an input"], node("Unsqueeze", "place axes", "column"), *USES["rotary"]]
    model = nc.onnx.load(with_head(nodes, {"ids": (np.int64, ["length"])}, WEIGHTS))
    assert risks(nc.verify(model, {"ids": [0]}, "bf16")) == [("position", "Mul")]


def test_positions_in_a_function():
    def rotary(x, start):
        return x * np.cos((start + np.arange(len(x)))[:, None].astype(F32) * FREQUENCIES)

    report = nc.verify(rotary, (normal(4, 8), 2), "bf16")
    assert (report.passed, risks(report)) == (True, [("position", "multiply")])
    assert nc.verify(rotary, (normal(4, 8), 3000), "bf16", keep=report.keep).passed
    assert risks(nc.sweep(rotary, (normal(4, 8), 2), "bf16")["bf16"]) == risks(report)


def test_a_count_is_a_risk_only_where_it_could_overflow():
    nodes = [node("Cast", "mask", "flags", **TO_FLOAT), node("ReduceSum", "flags", "count")]
    nodes += [node("Div", "x count", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [2]), "mask": (np.int64, ["length"])}))
    short, long = ({"x": [3e4, 6e4], "mask": np.ones(n, int)} for n in (3, 70_000))
    assert risks(nc.verify(model, short, "bf16")) == []
    assert risks(nc.verify(model, short, "f16")) == [("position", "ReduceSum")]
    converted = nc.convert(model, short, "f16").model
    assert relative_error(converted(long)["y"], model(long)["y"]) < 1e-3


def test_masks_widths_and_integer_data_are_no_positions():
    nodes = [
        node("Cast", "pixels", "values", **TO_FLOAT),
        node("MatMul", "values w", "scores"),
        node("Shape", "scores", "width", start=-1),
        node("Cast", "width", "size", **TO_FLOAT),
        node("Sqrt", "size", "root"),
        node("Div", "scores root", "scaled"),
        node("Cast", "mask", "flags", **TO_FLOAT),
        node("Mul", "flags fill", "bias"),
        node("Add", "scaled bias", "masked"),
        node("Softmax", "masked", "y"),
    ]
    inputs = {"pixels": (np.int32, [1, 8]), "mask": (np.int64, [8])}
    model = nc.onnx.load(model_of(nodes, inputs, weights={"w": normal(8, 8) / 9, "fill": F32(-99)}))
    assert nc.verify(model, {"pixels": [range(8)], "mask": [0] * 7 + [1]}, "f16").risks == []


def norm_nodes():
    return [
        node("Mul", "x x", "square"),
        node("Sqrt", "square", "root"),
        node("Div", "x root", "n"),
    ]


@pytest.mark.parametrize("alike", [True, False], ids=["compiled", "taken in line"])
def test_a_branch_that_no_sample_takes(alike):
    other = node("Neg", "x", "other") if alike else node("ReduceMax", "x", "other")
    branches = {
        "then_branch": graph_of(norm_nodes(), {}, ["n"]),
        "else_branch": graph_of([other], {}, ["other"]),
    }
    proto = model_of(
        [helper.make_node("If", ["flag"], ["y"], **branches)], {"x": (F32, [4]), "flag": (bool, [])}
    )
    model, x = nc.onnx.load(proto), np.full(4, 888, F32)
    seen, unseen = {"x": x, "flag": False}, {"x": x, "flag": True}
    report = nc.verify(model, seen, "f16")
    assert (report.passed, risks(report)) == (True, [("untested", "Mul")])
    assert report.risks[0].keep == ("square", "root", "n")
    assert nc.verify(model, [seen, unseen], "f16").risks == []
    conversion = nc.convert(model, seen, "f16")
    assert {name: x.kind for name, x in conversion.kept.items()} == dict.fromkeys(
        report.keep, "untested"
    )
    assert conversion.model(unseen)["y"].tolist() == [1] * 4
    assert nc.verify(conversion.model, seen).risks == []


def test_a_branch_or_a_loop_that_a_function_does_not_run():
    def program(x):
        x = nc.cond(x.sum() > 0, np.negative, np.exp, x)
        return nc.while_loop(lambda x: x.sum() > 0, np.log, x)

    report = nc.verify(program, F32([1, 2]), "f16")
    assert sorted(risks(report)) == [("untested", "exp"), ("untested", "log")]


def test_a_codebook_is_searched_in_the_format():
    book = nc.asarray(500 + normal(64, 4) / 2)

    def nearest(x):
        return book[np.argmin(np.sum((x[:, None] - book) ** 2, -1), 1)]

    x = 500 + normal(200, 4, seed=1) / 2
    report = nc.verify(nearest, x, "f16")
    half = np.asarray(book, np.float16)
    chosen = np.argmin(np.sum((np.float16(x)[:, None] - half) ** 2, -1, dtype=F32), 1)
    assert report.agreement["output 0"].largest_error == abs(book[chosen] - nearest(x)).max() > 1
    assert risks(report) == [("index", "argmin")]
    assert nc.verify(nearest, x, "f16", keep=report.risks[0].keep).error == 0


def test_a_network_that_only_chooses_is_narrowed_and_its_figure_is_true():
    nodes = [node("MatMul", "x w1", "p1"), node("Relu", "p1", "r"), node("MatMul", "r w2", "p2")]
    nodes += [node("ArgMax", "p2", "top", axis=1, keepdims=0), node("Gather", "table top", "rows")]
    nodes += [node("MatMul", "rows w3", "y")]
    shapes = {"w1": (64, 64), "w2": (64, 16), "table": (16, 8), "w3": (8, 8)}
    weights = {name: normal(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}
    model, sample = (
        nc.onnx.load(model_of(nodes, {"x": (F32, [4, 64])}, weights=weights)),
        {"x": normal(4, 64, seed=9)},
    )

    def wide_share(conversion):
        stored = {x.name: x for x in conversion.model.source.whole_proto().graph.initializer}
        wide = [x for x in ("w1", "w2", "w3") if stored[x].data_type == TensorProto.FLOAT]
        return sum(weights[x].size for x in wide) / sum(weights[x].size for x in ("w1", "w2", "w3"))

    conversion = nc.convert(model, sample, "f16")
    assert conversion.wide_product_work == wide_share(conversion) == 0
    assert risks(conversion.report) == [("index", "ArgMax")]
    conversion = nc.convert(model, sample, "f16", keep=conversion.report.keep)
    assert conversion.wide_product_work == pytest.approx(wide_share(conversion))
    assert conversion.wide_product_work > 0.98
    assert conversion.report.risks == []


def test_the_arithmetic_that_makes_an_index_stays_wide():
    nodes = [node("Mul", "x size", "place"), node("Cast", "place", "at", to=TensorProto.INT64)]
    nodes += [node("Gather", "table at", "rows"), node("Neg", "rows", "y")]
    weights = {"size": F32(1000), "table": normal(1000)}
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [1])}, weights=weights))
    conversion = nc.convert(model, {"x": [0.5]}, "bf16")
    assert {name: each.kind for name, each in conversion.kept.items()} == {"place": "index"}
    assert relative_error(conversion.model({"x": [0.7775]})["y"], -weights["table"][777]) < 0.005


def test_an_index_that_rounding_takes_out_of_range_is_a_failure():
    table = nc.asarray(normal(1000))
    report = nc.verify(lambda x: table[(x * 1000).astype(np.int64)], F32([0.9995]), "bf16")
    assert (report.error, report.findings[0].op) == (None, "multiply")
    assert "an impossible index" in str(report).splitlines()[0]


def test_a_model_that_is_one_function_is_converted_inside():
    body = [*norm_nodes(), node("MatMul", "n w", "y")]
    function = helper.make_function(
        "own", "Linear", ["x", "w"], ["y"], body, [helper.make_opsetid("", 18)]
    )
    call = helper.make_node("Linear", ["x", "w"], ["y"], "net", domain="own")
    model = nc.onnx.load(
        model_of([call], {"x": (F32, [2, 32])}, weights={"w": normal(32, 8)}, functions=[function])
    )
    sample = {"x": 888 * normal(2, 32)}
    assert nc.verify(model, sample, "f16").findings[0].node == "net/square"
    assert nc.verify(model, sample, "f32", operands="mxfp4").error > 0.02
    conversion = nc.convert(model, sample, "f16")
    assert (list(conversion.kept), conversion.wide_product_work) == (["net/square", "net/root"], 0)
    proto = conversion.model.source.whole_proto()
    assert [x.data_type for x in proto.graph.initializer] == [TensorProto.FLOAT16]
    onnx.checker.check_model(proto, full_check=True)


def test_the_work_in_a_loop_counts_once_for_each_trip():
    body = graph_of(
        [node("Identity", "go", "again"), node("MatMul", "h small", "next")],
        {"trip": (np.int64, []), "go": (bool, []), "h": (F32, [1, 8])},
        ["again", "next"],
    )
    nodes = [
        node("MatMul", "x small", "first"),
        helper.make_node("Loop", ["trips", "", "first"], ["y"], body=body),
    ]
    weights = {"small": np.eye(8, dtype=F32), "trips": 999}
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [1, 8])}, weights=weights))
    assert nc.convert(model, {"x": normal(1, 8)}, "f16", keep="first").wide_product_work == 0.001
