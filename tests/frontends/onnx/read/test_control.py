"""If, Loop and Scan: compiled where their types allow it, and imported in line where not."""

import numpy as np
import pytest
from bits import assert_same_bits
from ml_dtypes import bfloat16
from onnx import TensorProto, helper
from onnx_models import assert_like_onnxruntime, graph_of, model_of, node, program_count

import narrowcast as nc

X = np.random.default_rng(0).uniform(1.1, 1.5, size=4).astype(np.float32)
ROWS = np.random.default_rng(1).normal(size=(4, 5)).astype(np.float32)
VECTOR, COUNT, FLAG = ("float32", [4]), ("int64", []), (bool, [])
WEIGHTS = {"hundred": np.float32(100), "first": [0], "one": [1], "huge": np.float32(1e9)}


def branching(if_true, if_false, condition=()):
    """Each branch computes `t` or `f` from `x`."""
    branches = {
        "then_branch": graph_of(if_true, {}, "t"),
        "else_branch": graph_of(if_false, {}, "f"),
    }
    inputs = {"x": VECTOR} | ({} if condition else {"flag": FLAG})
    return model_of([*condition, node("If", "flag", "y", **branches)], inputs, weights=WEIGHTS)


SQUARE, NEGATE = node("Mul", "x x", "t"), node("Neg", "x", "f")


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize(
    ("if_true", "programs"),
    [
        ([SQUARE], (1, 1)),
        ([node("Concat", "x x", "t", axis=0)], (2, 2)),
        ([node("Greater", "x hundred", "c"), node("Compress", "x c", "t")], (2, 3)),
    ],
    ids=["alike", "of two shapes", "with a split inside"],
)
def test_if(if_true, programs, flag, device):
    model, feeds = nc.onnx.load(branching(if_true, [NEGATE]), device=device), {"x": X, "flag": flag}
    assert_like_onnxruntime(model, feeds)
    assert program_count(model, feeds) == programs[flag]


def test_a_branch_that_is_invalid_matters_only_if_it_is_taken():
    model = nc.onnx.load(branching([node("Squeeze", "x first", "t")], [NEGATE]))
    assert_same_bits(model({"x": X, "flag": False})["y"], -X)
    with pytest.raises(nc.Error, match="Squeeze at t"):
        model({"x": X, "flag": True})


def test_a_condition_on_shapes_is_settled_at_import():
    condition = [node("Shape", "x", "shape"), node("Equal", "shape one", "flag")]
    model = nc.onnx.load(branching([node("Squeeze", "x first", "t")], [NEGATE], condition))
    assert_same_bits(model({"x": X})["y"], -X)
    assert program_count(model, {"x": X}) == 1


def test_narrow_keep_and_grad_reach_into_a_branch():
    model, feeds = nc.onnx.load(branching([SQUARE], [NEGATE])), {"x": X, "flag": True}
    assert_same_bits(nc.narrow(model, "bf16")(feeds)["y"], X.astype(bfloat16) * X.astype(bfloat16))
    assert_same_bits(nc.narrow(model, "bf16", keep="t")(feeds)["y"], X * X)
    gradient = nc.grad(lambda x, flag: model({"x": x, "flag": flag})["y"].sum())
    assert_same_bits(gradient(X, np.True_), 2 * X)
    assert_same_bits(gradient(X, np.False_), -np.ones(4))


def test_verify_finds_a_constant_that_is_clamped_in_a_branch():
    model = nc.onnx.load(branching([node("Div", "x huge", "t")], [NEGATE]))
    (finding,) = nc.verify(model, {"x": X, "flag": True}, "f16").findings
    assert (finding.node, finding.kind, finding.value) == ("t", "constant", 1e9)


MULTIPLY = [node("Mul", "old x", "new")]
GROW = [node("Concat", "old x", "new", axis=0)]
BY_TRIP = [
    node("Unsqueeze", "trip first", "start"),
    node("Add", "start one", "end"),
    node("Slice", "x start end", "factor"),
    node("Mul", "old factor", "new"),
]
ALWAYS = [node("Identity", "going", "again")]
UNTIL_LARGE = [node("Less", "sum hundred", "again")]


def looping(step, test, inputs="limit go x", outputs="y"):
    """Carries `old` to `new`, and stacks each trip's `sum` if there is a second output."""
    nodes = [*step, node("ReduceSum", "new", "sum", keepdims=0), *test]
    carried = {"trip": COUNT, "going": FLAG, "old": ("float32", [None])}
    body = graph_of(nodes, carried, ["again", "new"])
    if len(outputs.split()) > 1:
        body.output.append(helper.make_tensor_value_info("sum", TensorProto.FLOAT, []))
    declared = {"limit": COUNT, "go": FLAG, "x": VECTOR}
    return model_of([node("Loop", inputs, outputs, body=body)], declared, outputs.split(), WEIGHTS)


@pytest.mark.parametrize("outputs", ["y", "y sums"])
@pytest.mark.parametrize(
    ("step", "test", "inputs"),
    [
        (MULTIPLY, ALWAYS, "limit go x"),
        (MULTIPLY, ALWAYS, "limit  x"),
        (MULTIPLY, UNTIL_LARGE, "limit go x"),
        (MULTIPLY, UNTIL_LARGE, "limit  x"),
        (MULTIPLY, UNTIL_LARGE, " go x"),
        (GROW, ALWAYS, "limit go x"),
        (GROW, UNTIL_LARGE, "limit go x"),
        (GROW, UNTIL_LARGE, " go x"),
    ],
)
def test_loop(step, test, inputs, outputs, device):
    model = nc.onnx.load(looping(step, test, inputs, outputs), device=device)
    for limit, go in [(2, True), (7, True), (0, True), (-1, True), (3, False)]:
        assert_like_onnxruntime(model, {"limit": limit, "go": go, "x": X * 4})


def test_a_loop_whose_shapes_follow_the_trip_is_unrolled():
    model = nc.onnx.load(looping(BY_TRIP, ALWAYS, outputs="y sums"))
    assert_like_onnxruntime(model, {"limit": 3, "go": True, "x": X})


@pytest.mark.parametrize(("outputs", "programs"), [("y", 1), ("y sums", 2)])
def test_a_long_loop_is_not_unrolled(outputs, programs):
    model = nc.onnx.load(looping([node("Add", "old x", "new")], UNTIL_LARGE, outputs=outputs))
    feeds = {"limit": 2**63 - 1, "go": True, "x": np.full(4, 2**-10, np.float32)}
    assert model(feeds)["y"].tolist() == [25] * 4
    assert program_count(model, feeds) == programs


def test_a_loop_that_needs_an_outer_size_is_not_unrolled():
    step = [node("Reshape", "old shape", "same"), node("Add", "same x", "new")]
    proto = looping(step, UNTIL_LARGE)
    proto.graph.input.append(helper.make_tensor_value_info("shape", TensorProto.INT64, [1]))
    model, feeds = nc.onnx.load(proto), {"limit": 9, "go": True, "x": X, "shape": [4]}
    assert_like_onnxruntime(model, feeds)
    assert program_count(model, feeds) == 2


@pytest.mark.parametrize("step", [MULTIPLY, BY_TRIP], ids=["compiled", "unrolled"])
def test_narrow_keep_and_grad_reach_into_a_loop(step):
    model, feeds = nc.onnx.load(looping(step, ALWAYS)), {"limit": 3, "go": True, "x": X}

    def written_out(x):
        first, second, third = [x] * 3 if step is MULTIPLY else x[:3]
        return x * first * second * third

    assert_same_bits(nc.narrow(model, "bf16")(feeds)["y"], written_out(X.astype(bfloat16)))
    assert_same_bits(nc.narrow(model, "bf16", keep="new")(feeds)["y"], written_out(X))
    gradient = nc.grad(lambda x: model(feeds | {"x": x})["y"].sum())(X)
    np.testing.assert_allclose(gradient, nc.grad(lambda x: written_out(x).sum())(X), rtol=1e-6)


def test_a_branch_inside_a_loop_reads_both_outer_graphs(device):
    branches = {
        "then_branch": graph_of([node("Mul", "old x", "t")], {}, "t"),
        "else_branch": graph_of([node("Sub", "old hundred", "f")], {}, "f"),
    }
    step = [
        node("ReduceMax", "old", "peak", keepdims=0),
        node("Less", "peak hundred", "small"),
        node("If", "small", "new", **branches),
    ]
    model = nc.onnx.load(looping(step, ALWAYS), device=device)
    assert_like_onnxruntime(model, {"limit": 20, "go": True, "x": X})


def scanning(step, **attributes):
    nodes = [*step, node("Add", "new row", "shown")]
    body = graph_of(nodes, {"old": VECTOR, "row": VECTOR}, ["new", "shown"])
    scan = node("Scan", "x rows", "y z", body=body, num_scan_inputs=1, **attributes)
    return model_of([scan], {"x": VECTOR, "rows": ("float32", [None, None])}, "yz", WEIGHTS)


DECAY = [node("Mul", "old row", "new")]
DROP_LARGE = [
    node("Less", "row hundred", "small"),
    node("Compress", "row small", "kept"),
    node("Mul", "old kept", "new"),
]


@pytest.mark.parametrize("step", [DECAY, DROP_LARGE], ids=["compiled", "unrolled"])
@pytest.mark.parametrize(("reading", "writing", "axis"), [(0, 0, 0), (1, 0, -1), (0, 1, 1)])
def test_scan(step, reading, writing, axis, device):
    proto = scanning(
        step,
        scan_input_axes=[1],
        scan_input_directions=[reading],
        scan_output_axes=[axis],
        scan_output_directions=[writing],
    )
    assert_like_onnxruntime(nc.onnx.load(proto, device=device), {"x": X, "rows": ROWS})


def test_narrow_and_grad_through_a_scan():
    model, rows = nc.onnx.load(scanning(DECAY)), ROWS.T
    expected = X.astype(bfloat16)
    for row in rows:
        expected = expected * row.astype(bfloat16)
    assert_same_bits(nc.narrow(model, "bf16")({"x": X, "rows": rows})["y"], expected)
    gradient = nc.grad(lambda rows: model({"x": X, "rows": rows})["y"].sum())(rows)
    np.testing.assert_allclose(gradient, X * rows.prod(0) / rows, rtol=1e-5)


def test_a_subgraph_with_too_few_inputs():
    body = graph_of(ALWAYS, {"going": FLAG}, ["again"])
    proto = model_of([node("Loop", "limit  x", "y", body=body)], {"limit": COUNT, "x": VECTOR})
    with pytest.raises(nc.Error, match="Loop at y: expected a subgraph with 3 inputs"):
        nc.onnx.load(proto)({"limit": 1, "x": X})


def test_randomly_damaged_loops_run_or_raise_our_errors():
    generator, refused = np.random.default_rng(0), 0
    protos = [looping(BY_TRIP, ALWAYS, outputs="y sums"), scanning(DECAY)]
    feeds = {"limit": 2, "go": True, "x": X, "rows": ROWS.T}
    for proto in protos:
        names = ["", *feeds, *WEIGHTS, "old", "new", "trip", "going", "row"]
        for _ in range(150):
            damaged = type(proto).FromString(proto.SerializeToString())
            outer = damaged.graph.node[0]
            victim = [outer, *outer.attribute[0].g.node][generator.integers(3)]
            # Without a limit, the loop would rightly run for ever.
            victim.input[generator.integers(victim is outer, len(victim.input))] = generator.choice(
                names
            )
            try:
                nc.onnx.load(damaged, device="reference")(feeds)
            except nc.Error:
                refused += 1
    assert 100 < refused < 300
