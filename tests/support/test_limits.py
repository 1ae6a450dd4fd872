"""A few bytes that ask for too much are refused at once, in Python and by every command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx_models import graph_of, model_of, node

import narrowcast as nc
from narrowcast.cli import main
from narrowcast.frontends.onnx.read import binding, extent
from narrowcast.support import limits

X = {"x": ("float32", [2])}
FEEDS = {"x": np.array([1, 2], np.float32)}
HUGE = 2**33


@pytest.fixture(autouse=True)
def one_gigabyte_free(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "free_memory", lambda: 2**30)
    monkeypatch.setattr(limits, "_unspent", 0)


def one_node(op, weights, inputs="x", shape=(2,), opset=20, **attributes):
    """`weights` follow `inputs`, in order."""
    named = {f"w{at}": np.array(x) for at, x in enumerate(weights)}
    only = node(op, " ".join([*inputs.split(), *named]), "y", **attributes)
    return model_of([only], {"x": ("float32", shape)}, weights=named, opset=opset)


def declaring(dims):
    model = model_of([node("Add", "x w", "y")], X)
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=dims, raw_data=bytes(8))
    return model


def sparse(dims):
    model = model_of([node("Add", "x w", "y")], X)
    parts = numpy_helper.from_array(FEEDS["x"], "w"), numpy_helper.from_array(np.arange(2))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    return model


def with_functions(bodies, **attributes):
    """The graph calls F0. Each function maps `a` to `b`."""
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("my", 1)]
    functions = [
        helper.make_function("my", f"F{at}", ["a"], ["b"], body, opsets, list(attributes))
        for at, body in enumerate(bodies)
    ]
    return model_of([call(0, "x", "y", **attributes)], X, functions=functions)


def call(number, inputs, outputs, **attributes):
    return node(f"F{number}", inputs, outputs, domain="my", **attributes)


def chain(depth):
    return with_functions([*([call(at, "a", "b")] for at in range(1, depth)), [NEGATION]])


def doubling(depth):
    twice = ([call(at, "a", "t"), call(at, "t", "b")] for at in range(1, depth))
    return with_functions([*twice, [NEGATION]])


def doubling_a_graph(depth):
    """Each function makes one call, and passes on a graph that holds the one it got twice."""
    choice = node("If", "flag", "chosen")
    for name in ("then_branch", "else_branch"):
        choice.attribute.add(name=name, type=AttributeProto.GRAPH, ref_attr_name="g")
    larger = graph_of([choice], {}, ["chosen"])
    bodies = [*([call(at, "a", "b", g=larger)] for at in range(1, depth)), [choice, NEGATION]]
    return with_functions(bodies, g=graph_of([node("Neg", "a", "n")], {}, ["n"]))


NEGATION = node("Neg", "a", "b")


def branches(depth):
    """Built in place, since protobuf refuses to copy a deep message into another."""
    nodes = [node("ReduceMin", "x", "least"), node("Cast", "least", "flag", to=TensorProto.BOOL)]
    model = model_of(nodes, X, ["y0"])
    graph = model.graph
    for level in range(depth):
        other = graph_of([node("Abs", "x", "other")], {}, ["other"])
        graph.node.append(node("If", "flag", f"y{level}", else_branch=other))
        graph = graph.node[-1].attribute.add(name="then_branch", type=AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.append(node("Neg", "x", f"y{depth}"))
    return model


def loops(depth, trips=1, step=None):
    inner = step or node("Neg", "state", "next")
    carried = {"trip": ("int64", []), "go": (bool, []), "state": ("float32", None)}
    for level in reversed(range(depth)):
        body = graph_of([inner], carried, ["go", "next"])
        inner = node("Loop", *(("n  state", "next") if level else ("n  x", "y")), body=body)
    return model_of([inner], X, weights={"n": np.int64(trips), "zero": np.zeros(1, np.float32)})


GROWING = node("Concat", "state zero", "next", axis=0)


def long_shape():
    nodes = [node("ConstantOfShape", "n", "shape", value=numpy_helper.from_array(np.array([1])))]
    return model_of([*nodes, node("Reshape", "x shape", "y")], X, weights={"n": [10**7]})


def cycle():
    return model_of([node("Add", "x y", "z"), node("Neg", "z", "y")], X)


def long_sequence():
    nodes = [node("Expand", "x n", "rows"), node("SplitToSequence", "rows", "pieces")]
    return model_of([*nodes, node("SequenceLength", "pieces", "y")], X, weights={"n": [HUGE, 2]})


MEMORY, ELEMENTS = "bytes of memory are free", r"2\*\*48 elements"
MODELS = {
    "initializer": (lambda: declaring([HUGE]), "tensor 'w' is damaged"),
    "initializer past 64 bits": (lambda: declaring([2**62, 2**62, 0]), ELEMENTS),
    "initializer of huge rank": (lambda: declaring([2**62] * 100_000), "at most 64 axes"),
    "sparse": (lambda: sparse([HUGE]), f"sparse tensor 'w'.*{MEMORY}"),
    "ConstantOfShape": (lambda: one_node("ConstantOfShape", [[HUGE]], ""), MEMORY),
    "Expand": (lambda: one_node("Expand", [[HUGE, 2]]), MEMORY),
    "Expand past 64 bits": (lambda: one_node("Expand", [[2**62, 2**62, 2]]), ELEMENTS),
    "Range": (lambda: one_node("Range", [0, HUGE, 1], ""), MEMORY),
    "Tile": (lambda: one_node("Tile", [[HUGE]]), MEMORY),
    "Pad": (lambda: one_node("Pad", [[0, HUGE]]), MEMORY),
    "Pad by reflection": (lambda: one_node("Pad", [[0, HUGE]], mode="reflect"), MEMORY),
    "OneHot": (lambda: one_node("OneHot", [HUGE, FEEDS["x"]]), MEMORY),
    "Resize": (lambda: one_node("Upsample", [np.float32([HUGE])], opset=9), MEMORY),
    "HannWindow": (lambda: one_node("HannWindow", [HUGE], ""), MEMORY),
    "MelWeightMatrix": (lambda: one_node("MelWeightMatrix", [9, HUGE, 8, 0.0, 4.0], ""), MEMORY),
    "DFT": (lambda: one_node("DFT", [HUGE], shape=(1, 2, 1)), MEMORY),
    "AffineGrid": (lambda: one_node("AffineGrid", [[1, 1, HUGE, 1]], shape=(1, 2, 3)), MEMORY),
    "AveragePool": (
        lambda: one_node("AveragePool", [], shape=(1, 1, 2), kernel_shape=[2], pads=[0, HUGE]),
        MEMORY,
    ),
    "Split": (lambda: one_node("Split", [], num_outputs=HUGE), "num_outputs to be 1"),
    "rank": (lambda: one_node("Reshape", [[1] * 64 + [2]]), "at most 64 axes"),
    "long shape": (long_shape, "at most 1,048,576 numbers"),
    "long sequence": (long_sequence, "at most 10,000 tensors"),
    "cycle": (cycle, "Add at z reads 'y', which no earlier node defines"),
    "cycle of calls": (
        lambda: with_functions([[call(1, "a", "b")], [call(0, "a", "b")]]),
        "F0 calls itself",
    ),
    "deep calls": (lambda: chain(25), "at most 24 levels"),
    "very deep calls": (lambda: chain(2000), "at most 24 levels"),
    "deep branches": (lambda: branches(25), "at most 24 levels"),
    "deep loops": (lambda: loops(9), "at most 8 levels of loops"),
    "doubling calls": (lambda: doubling(24), "at most 1,000,000 nodes"),
    "doubling graphs": (lambda: doubling_a_graph(23), "at most (1,000,000 nodes|24 levels)"),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.thorough
def test_in_python(name, device):
    make, message = MODELS[name]
    proto = make()
    shape = [each.dim_value for each in proto.graph.input[0].type.tensor_type.shape.dim]
    with pytest.raises(nc.Error, match=message):
        nc.onnx.load(proto, device=device)({"x": np.ones(shape, np.float32)})


COMMANDS = [
    "verify --format bf16",
    "convert --format bf16 -o out.onnx",
    "sweep --formats bf16,f16",
    "run -o out.npz",
    "perf",
    "compile --target x86-64-v3 --emit object -o out.o",
]


def refusal(line, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(line.split())
    output, errors = capsys.readouterr()
    assert (exit_.value.code, output, len(errors.splitlines())) == (2, "", 1), errors
    assert not list(Path().glob("out.*"))
    return errors


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", ["sparse", "Pad by reflection", "Expand", "rank", "deep calls"])
def test_by_every_command(name, command, capsys):
    if name == "Expand" and command.startswith("compile"):
        name = "Expand past 64 bits"  # Another machine may have room for the results.
    make, message = MODELS[name]
    onnx.save(make(), "model.onnx")
    np.savez("in.npz", **FEEDS)
    assert message.split(".*")[-1].replace("\\", "") in refusal(
        f"{command} model.onnx --inputs in.npz", capsys
    )


@pytest.mark.parametrize(
    ("shape", "message"), [([HUGE], MEMORY), ([2**62, 4], "2**48"), ([1] * 65, "64 axes")]
)
@pytest.mark.parametrize("command", ["verify --format bf16", "sweep --formats bf16", "perf"])
def test_an_input_too_large_to_make_up(shape, message, command, capsys):
    onnx.save(one_node("Neg", [], shape=shape), "model.onnx")
    errors = refusal(f"{command} model.onnx", capsys)
    assert "input 'x'" in errors and message in errors


@pytest.mark.parametrize(
    ("op", "weights", "message"),
    [
        ("Det", [np.eye(2, dtype=np.int8)], "expected floats"),
        ("STFT", [np.ones((1, 8, 1), np.float32), 2.0, np.ones(4, np.float32)], "whole numbers"),
    ],
)
def test_an_operand_of_a_type_that_onnx_does_not_allow(op, weights, message):
    with pytest.raises(nc.Error, match=message):
        nc.onnx.load(one_node(op, weights, ""))(FEEDS)


def test_a_bool_where_a_count_belongs(device):
    boxes, scores = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), np.float32([[[0.1, 0.9]]])
    model = nc.onnx.load(one_node("NonMaxSuppression", [boxes, scores, [True]], ""), device=device)
    assert model(FEEDS)["y"].tolist() == [[0, 0, 1]]


def test_a_download_that_is_all_zeros():
    with open("model.onnx", "wb") as file:
        file.truncate(2**30)
    with pytest.raises(nc.Error, match="is damaged"):
        nc.onnx.load("model.onnx")


@pytest.mark.parametrize(
    ("make", "depth"), [(chain, 24), (branches, 24), pytest.param(loops, 8, marks=pytest.mark.slow)]
)
@pytest.mark.thorough
def test_the_deepest_nesting_runs(make, depth):
    model = nc.narrow(nc.onnx.load(make(depth)), "bf16")
    assert [each.tolist() for each in model(FEEDS).values()] == [[-1, -2]]


def test_a_proto_nested_past_pythons_stack():
    with pytest.raises(nc.Error, match="at most 24 levels"):
        nc.onnx.load(branches(2000))


def test_functions_whose_nodes_would_not_fit(monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 2**20)
    proto = doubling(3)
    proto.graph.node[0].name = "n" * 2**20
    with pytest.raises(nc.Error, match=f"the functions' nodes.*{MEMORY}"):
        nc.onnx.load(proto)


@pytest.mark.thorough
def test_a_graph_of_too_many_nodes():
    small = model_of([node("Neg", "x", "y")], X).SerializeToString()
    more = onnx.ModelProto(graph=onnx.GraphProto(node=[onnx.NodeProto()] * 1000))
    # Messages that follow one another are merged.
    proto = onnx.ModelProto.FromString(small + more.SerializeToString() * 1000)
    assert len(proto.graph.node) == extent.MOST_NODES + 1
    with pytest.raises(nc.Error, match="at most 1,000,000 nodes"):
        nc.onnx.load(proto)


@pytest.mark.slow
def test_a_loop_that_would_be_unrolled_for_ever():
    with pytest.raises(nc.Error, match="at most 10,000 trips"):
        nc.onnx.load(loops(1, 2**62, GROWING))(FEEDS)


def test_unrolled_loops_inside_one_another_share_one_limit(monkeypatch):
    monkeypatch.setattr(binding, "MOST_NODES", 200)
    assert nc.onnx.load(loops(2, 3, GROWING), device="reference")(FEEDS)["y"].shape == (11,)
    with pytest.raises(nc.Error, match="at most 200 nodes, once loops are unrolled"):
        nc.onnx.load(loops(2, 30, GROWING))(FEEDS)


def rows(x, count):
    return np.broadcast_to(x, (count, 2**20))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: [rows(x + at, 100) for at in range(3)], id="results together"),
        pytest.param(lambda x: np.cumsum(rows(x, 300), 1).sum(), id="arena"),
        pytest.param(lambda x: (x * np.cumsum(nc.arange(2**28), 0)).max(), id="weights"),
    ],
)
def test_what_linux_would_grant(function):
    with pytest.raises(MemoryError, match=MEMORY) as caught:
        nc.jit(function)(np.float32(1))
    assert isinstance(caught.value, nc.Error)


def test_small_requests_add_up(monkeypatch):
    taken = []
    monkeypatch.setattr(limits, "free_memory", lambda: 1000 - sum(taken))
    for _ in range(100):
        limits.require_memory(10, "a part")
        taken.append(10)
    with pytest.raises(nc.Error, match="10 bytes for a part; 0 bytes"):
        limits.require_memory(10, "a part")


MACHINE = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   90 kB\nSwapFree:  10 kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/one\n",
    "sys/fs/cgroup/jobs/one/memory.max": "max\n",
    "sys/fs/cgroup/jobs/one/memory.current": "100\n",
    "sys/fs/cgroup/jobs/memory.max": "5000\n",
    "sys/fs/cgroup/jobs/memory.current": "4000\n",
    "sys/fs/cgroup/jobs/memory.stat": "anon 3000\nfile 900\ninactive_file 300\nactive_file 20\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 300\n",
}


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, np.inf),
        (MACHINE, 102_400),
        (MACHINE | VERSION_2, 1320),
        (MACHINE | VERSION_1_IN_A_CONTAINER, 2300),
    ],
)
def test_free_memory_is_the_least_that_any_level_leaves(files, free, tmp_path, monkeypatch):
    monkeypatch.undo()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_SYSTEM", tmp_path)
    monkeypatch.setattr(limits, "_control_groups", limits._control_groups.__wrapped__)
    assert limits.free_memory() == free


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_results_that_this_machine_would_grant_one_by_one():
    """The address space is limited, so that a failure here cannot exhaust the machine."""
    script = """if True:
        import os, resource, numpy as np, narrowcast as nc
        resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        nc.jit(lambda x: [np.broadcast_to(x + at, half) for at in range(16)])(np.int8(1))
    """
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert MEMORY in finished.stderr
