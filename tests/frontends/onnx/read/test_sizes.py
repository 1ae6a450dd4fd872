"""A model's dynamic axes: one program for a range of sizes, with the bits of a program for each."""

import gc
import tracemalloc

import numpy as np
import pytest
from bits import assert_same_bits
from compilations import counted
from onnx import numpy_helper
from onnx_models import assert_like_onnxruntime, graph_of, model_of, node

import narrowcast as nc

X = {"x": ("float32", ["batch", "length", 6])}
NUMBERS = {f"i{n}": np.int64(n) for n in range(4)} | {
    f"v{n}": np.array([n]) for n in (-1, 0, 1, 2, 3)
}
WEIGHTS = NUMBERS | {"table": np.linspace(-1, 1, 600, dtype=np.float32).reshape(100, 6)}
LENGTH = [
    node("Shape", "x", "shape"),
    node("Gather", "shape i1", "n"),
    node("Unsqueeze", "n v0", "ns"),
]
ONE = numpy_helper.from_array(np.ones(1, np.int64))

GENERAL = {
    "heads": [
        node("Slice", "shape v0 v2", "leading"),
        node("Concat", "leading v2 v-1", "split", axis=0),
        node("Reshape", "x split", "heads"),
        node("Transpose", "heads", "y", perm=[0, 2, 1, 3]),
    ],
    "table": [
        node("Slice", "table v0 ns", "rows"),
        node("Exp", "rows", "e"),
        node("Add", "x e", "y"),
    ],
    "causal": [
        node("Range", "i0 n i1", "places"),
        node("Unsqueeze", "places v1", "column"),
        node("LessOrEqual", "places column", "visible"),
        node("Cast", "visible", "mask", to=1),
        node("MatMul", "mask x", "y"),
    ],
    "expand": [  # As TorchScript exports `expand(-1, n, -1)`.
        node("Concat", "v-1 ns v-1", "asked", axis=0),
        node("ConstantOfShape", "v3", "ones", value=ONE),
        node("Equal", "asked v-1", "kept"),
        node("Where", "kept ones asked", "sizes"),
        node("Slice", "x v0 v1 v1", "first"),
        node("Expand", "first sizes", "y"),
    ],
    "halves": [
        node("Div", "ns v2", "half"),
        node("Sub", "ns half", "rest"),
        node("Concat", "half rest", "parts", axis=0),
        node("Split", "x parts", "a b", axis=1),
        node("Concat", "b a", "y", axis=1),
    ],
    "a size as data": [
        node("Cast", "n", "count", to=1),
        node("Sqrt", "count", "root"),
        node("Div", "x root", "y"),
    ],
    "a size as the result": [node("ReduceProd", "shape", "y")],
}

FIXED = {
    "through floats": [
        node("Cast", "ns", "count", to=1),
        node("Sqrt", "count", "root"),
        node("Cast", "root", "end", to=7),
        node("Slice", "x v0 end v1", "y"),
    ],
    "a branch": [
        node("Mod", "n i2", "odd"),
        node("Cast", "odd", "flag", to=9),
        node(
            "If",
            "flag",
            "y",
            then_branch=graph_of([node("Neg", "x", "t")], {}, ["t"]),
            else_branch=graph_of([node("Concat", "x x", "e", axis=1)], {}, ["e"]),
        ),
    ],
    "split by data": [node("Relu", "x", "r"), node("NonZero", "r", "y")],
}


def feeds(batch, length):
    return {"x": np.random.default_rng(length).normal(size=(batch, length, 6)).astype(np.float32)}


def loaded(name):
    return nc.onnx.load(model_of([*LENGTH, *(GENERAL | FIXED)[name]], X, weights=WEIGHTS))


@pytest.mark.parametrize("name", GENERAL)
def test_new_lengths_compile_nothing(name):
    model = loaded(name)
    model(feeds(2, 20)), model(feeds(3, 23))
    with counted() as compiled:
        for shape in [(4, 37), (5, 99), (7, 50)]:
            assert_like_onnxruntime(model, feeds(*shape))
    assert not compiled


@pytest.mark.parametrize("name", GENERAL | FIXED)
@pytest.mark.parametrize("mode", ["default", "fast"])
def test_every_size_has_the_exact_bits(name, mode):
    model = loaded(name)
    general = nc.narrow(model, "bf16")
    for shape in [
        (2, 20),
        (2, 23),
        (2, 36),
        (1, 1),
        (3, 3),
        (2, 6),
        (0, 5),
        (2, 0),
        (3, 9),
        (2, 65),
    ]:
        if 0 in shape and name in ("heads", "expand"):  # ONNX gives these no meaning.
            continue
        with nc.math_mode(mode):
            exact = nc.narrow(model, "bf16")(feeds(*shape))
            assert_same_bits(general(feeds(*shape))["y"], exact["y"], shape)


def test_a_flag_that_chooses_a_shape_does_not_stop_it():
    """As in a merged decoder."""
    branches = {
        "then_branch": graph_of([node("Concat", "x x", "t", axis=1)], {}, ["t"]),
        "else_branch": graph_of([node("Neg", "x", "e")], {}, ["e"]),
    }
    proto = model_of([node("If", "flag", "y", **branches)], X | {"flag": ("bool", [1])})
    model = nc.onnx.load(proto)
    with counted() as compiled:
        for length in range(20, 32):
            assert_like_onnxruntime(model, feeds(2, length) | {"flag": np.array([length % 2 == 0])})
    assert len(compiled) == 4


def test_many_lengths_leave_memory_flat():
    model, sizes = loaded("heads"), []
    tracemalloc.start()
    try:
        for lengths in (range(20, 200), range(200, 380)):
            for length in lengths:
                model(feeds(1, length))
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50_000
