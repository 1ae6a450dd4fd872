"""Which runs of a random node draw the same numbers, and which draw anew."""

import threading

import numpy as np
import pytest
from bits import assert_same_bits
from onnx_models import graph_of, model_of, node, program_count, relative_error

import narrowcast as nc
from narrowcast.api.compiling import programs
from narrowcast.api.compiling.draws import same_draws
from narrowcast.api.program import program_of
from narrowcast.frontends.onnx.feeds import conform_feeds

X = {"x": ("float32", [64])}
FEEDS = {"x": np.ones(64, np.float32)}
WEIGHTS = {"three": np.int64(3), "half": np.float32(0.5), "yes": True, "no": False}
TRIP = {"trip": ("int64", []), "go": (bool, [])}
NOISES = {
    "normal": lambda **more: node("RandomNormalLike", "x", "noise", **more),
    "uniform": lambda **more: node("RandomUniform", "", "noise", shape=[64], **more),
    "bernoulli": lambda **more: node("Bernoulli", "halves", "noise", **more),
    "dropout": lambda **more: node("Dropout", "x half yes", "noise", **more),
}


def load(nodes, outputs=("y",), device=None):
    weights = WEIGHTS | {"halves": FEEDS["x"] / 2}
    return nc.onnx.load(model_of(nodes, X, outputs, weights), device=device)


def noisy(device=None):
    return load([NOISES["normal"](), node("Mul", "x noise", "y")], device=device)


def distinct(*arrays):
    """How many different rows of 64 they have."""
    return len(np.unique(np.concatenate([np.asarray(x).reshape(-1, 64) for x in arrays]), axis=0))


@pytest.mark.parametrize("kind", NOISES)
def test_each_call_draws_anew_without_compiling(kind, device, monkeypatch):
    model = load([NOISES[kind]()], ["noise"], device)
    first = model(FEEDS)["noise"]
    monkeypatch.delattr(programs, "compile_graph")
    monkeypatch.delattr(programs, "compile_reusing")
    assert distinct(first, *(model(FEEDS)["noise"] for _ in range(3))) == 4
    assert distinct(*(model(FEEDS, seed=seed)["noise"] for seed in (-1, 5, np.int8(5)))) == 2


def looped(noise):
    return [node("Loop", "three yes", "y", body=graph_of([noise], TRIP, ["go", "noise"]))]


def unrolled(noise):
    """What it carries grows, so it cannot be one compiled loop."""
    nodes = [noise, node("Concat", "old noise", "new", axis=0)]
    body = graph_of(nodes, TRIP | {"old": ("float32", None)}, ["go", "new", "noise"])
    return [node("Loop", "three yes x", "all y", body=body)]


def scanned(noise):
    body = graph_of([noise], {"row": ("float32", [])}, ["noise"])
    rows = node("Constant", "", "rows", value_floats=[0.0] * 3)
    return [rows, node("Scan", "rows", "y", body=body, num_scan_inputs=1)]


def mapped(noise):
    return [
        node("SequenceConstruct", "x x x", "each"),
        node("SequenceMap", "each", "rows", body=graph_of([noise], {"row": X["x"]}, ["noise"])),
        node("ConcatFromSequence", "rows", "y", axis=0, new_axis=1),
    ]


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("repeated", [looped, unrolled, scanned, mapped])
def test_each_trip_draws_anew(repeated, kind):
    model = load(repeated(NOISES[kind]()))
    assert distinct(model(FEEDS)["y"], model(FEEDS)["y"]) == 6
    assert_same_bits(model(FEEDS, seed=1)["y"], load(looped(NOISES[kind]()))(FEEDS, seed=1)["y"])


def test_a_node_with_a_seed_changes_only_with_the_trip():
    model = load(looped(NOISES["normal"](seed=1.0)))
    assert distinct(model(FEEDS)["y"], model(FEEDS, seed=2)["y"]) == 3


def test_nested_loops_and_namesakes_in_other_bodies(device):
    (inner,) = looped(NOISES["normal"]())
    nodes = [node("Loop", "three yes", x, body=graph_of([inner], TRIP, ["go", "y"])) for x in "ab"]
    assert distinct(*load(nodes, "ab", device)(FEEDS).values()) == 18


def test_draws_on_both_sides_of_a_split(device):
    nodes = [
        node("Dropout", "halves half yes", "before"),
        node("NonZero", "x", "where"),
        node("RandomUniformLike", "where", "after", dtype=1),
        node("Add", "before after", "y"),
    ]
    model = load(nodes, device=device)
    assert program_count(model, FEEDS) == 2
    first = model(FEEDS, ["y", "after"], seed=3)
    assert_same_bits(first["y"], model(FEEDS, "before", seed=3)["before"] + first["after"])
    assert distinct(first["after"], model(FEEDS, "after")["after"]) == 2


class Interpreting:
    """An evaluator that runs each graph as it is."""

    given = array = staticmethod(lambda x: x)

    def run(self, graph, arguments):
        traced = programs.Traced(graph, None)
        return programs.Programs().get(None, arguments, "reference", lambda: traced)(arguments)


def test_same_draws_covers_every_way_to_run_and_only_its_own_thread():
    model, elsewhere = noisy(), []

    def every_way():
        (stage,) = model.stages(conform_feeds(model.source, FEEDS), ("y",))
        (stepped,) = program_of(model).bound(FEEDS).run(Interpreting())
        (staged,) = stage.compiled()(stage.arguments)
        return noisy()(FEEDS)["y"], staged.data.view(np.float32), stepped.data.view(np.float32)

    with same_draws(4):
        inside = every_way()
        thread = threading.Thread(target=lambda: elsewhere.append(model(FEEDS)["y"]))
        thread.start()
        thread.join()
    assert distinct(*inside, model(FEEDS, seed=4)["y"]) == 1
    assert distinct(*inside, *elsewhere, *every_way()) == 5


@pytest.mark.parametrize("name", ["", "named"])
def test_a_converted_model_draws_what_its_original_draws(name):
    nodes = [
        node("RandomNormal", "", "unused", name="", shape=[64]),
        node("RandomNormal", "", "a", name="", shape=[64]),
        node("Mul", "x a", "b", name=""),
        node("RandomUniformLike", "b", "z", name=name),
        node("Add", "b z", "y", name=""),
    ]
    model, moved = load(nodes, "yz"), load(nodes[:0:-1], "yz")
    with same_draws(0):
        converted = nc.convert(model, [FEEDS], "f16").model
    saved = nc.onnx.load(converted.source.whole_proto())
    for output, expected in model(FEEDS, seed=9).items():
        assert_same_bits(moved(FEEDS, seed=9)[output], expected)
        assert relative_error(saved(FEEDS, seed=9)[output], expected) < 2e-3


def test_what_is_computed_from_noise_alone_is_narrowed():
    model = load([NOISES["uniform"](low=300.0, high=400.0), node("Mul", "noise noise", "y")])
    assert np.isinf(nc.narrow(model, "f16")(FEEDS)["y"]).all()


def test_a_traced_call_takes_a_seed():
    model, x = noisy(), FEEDS["x"]
    for f in (lambda x, n: model({"x": x}, seed=n)["y"], lambda x, n: model(FEEDS, seed=n)["y"]):
        for seed in (1, -2):
            assert_same_bits(nc.jit(f)(x, seed), model(FEEDS, seed=seed)["y"])
    gradient = nc.grad(lambda x: model({"x": x}, seed=1)["y"].sum())(x)
    assert_same_bits(gradient, model(FEEDS, seed=1)["y"])
    assert distinct(nc.vmap(lambda n: model(FEEDS, seed=n)["y"])(np.arange(3))) == 3


@pytest.mark.parametrize("feeds", [lambda x: {"x": x}, lambda x: FEEDS])
def test_a_traced_call_without_a_seed_is_refused(feeds):
    model = noisy()
    model(FEEDS)
    with same_draws(0), pytest.raises(nc.Error, match=r"model\(feeds, seed=n\)"):
        nc.jit(lambda x: x + model(feeds(x))["y"])(FEEDS["x"])


@pytest.mark.parametrize("seed", [0.5, "one", [1, 2]])
def test_a_seed_that_is_not_an_integer(seed):
    with pytest.raises(nc.Error, match="expected one integer as the seed"):
        noisy()(FEEDS, seed=seed)


@pytest.mark.parametrize("inputs", ["x", "x half no"])
def test_a_dropout_that_is_not_training_needs_no_seed(inputs):
    model = load([node("Dropout", inputs, "y")])
    assert_same_bits(nc.jit(lambda x: model({"x": x})["y"])(FEEDS["x"]), FEEDS["x"])
    assert "seed" not in model.lower(FEEDS).header


def test_a_lowered_program_takes_the_seed_as_an_input():
    assert "uint64_t in_seed" in noisy().lower(FEEDS).header
