"""Sequences and optionals inside a graph."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_like_onnxruntime, graph_of, model_of, node

import narrowcast as nc

X = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
INPUTS = {"x": ("float32", [5, 3]), "at": ("int64", [])}
WEIGHTS = {"two": 2, "sizes": [1, 2], "last": -1}
ROWS = node("SplitToSequence", "x", "rows", keepdims=0)
STACK = node("ConcatFromSequence", "changed", "y", axis=-1, new_axis=1)


def appending():
    nodes = [
        node("Identity", "going", "again"),
        node("Gather", "x trip", "row"),
        node("SequenceInsert", "old row", "new"),
    ]
    body = graph_of(nodes, {"trip": ("int64", []), "going": (bool, [])}, ["again", "new"])
    body.input.append(helper.make_tensor_sequence_value_info("old", TensorProto.FLOAT, None))
    return [
        node("SequenceEmpty", "", "none"),
        node("Loop", "two  none", "changed", body=body),
        STACK,
    ]


def mapping():
    nodes = [node("Greater", "row other", "larger"), node("Compress", "row larger", "kept")]
    body = graph_of(nodes, {"row": ("float32", [3]), "other": ("float32", [3])}, ["kept"])
    body.output[0].CopyFrom(helper.make_tensor_value_info("kept", TensorProto.FLOAT, [None]))
    return [
        ROWS,
        node("SequenceAt", "rows at", "chosen"),
        node("SequenceMap", "rows chosen", "changed", body=body),
        node("ConcatFromSequence", "changed", "y", axis=0),
    ]


GRAPHS = {
    "element": [ROWS, node("SequenceAt", "rows at", "y")],
    "uneven": [node("SplitToSequence", "x two", "parts"), node("SequenceAt", "parts at", "y")],
    "sizes": [
        node("SplitToSequence", "x sizes", "parts", axis=1),
        node("SequenceAt", "parts last", "y"),
    ],
    "length": [ROWS, node("Identity", "rows", "same"), node("SequenceLength", "same", "y")],
    "erase": [ROWS, node("SequenceErase", "rows at", "changed"), STACK],
    "erase the last": [ROWS, node("SequenceErase", "rows", "changed"), STACK],
    "insert": [
        node("Neg", "x", "negated"),
        node("SequenceConstruct", "x x", "pair"),
        node("SequenceInsert", "pair negated at", "changed"),
        STACK,
    ],
    "loop": appending(),
    "map": mapping(),
    "optional": [node("Optional", "x", "maybe"), node("OptionalGetElement", "maybe", "y")],
    "empty optional": [
        node("Optional", "", "maybe", type=helper.make_tensor_type_proto(TensorProto.FLOAT, [])),
        node("OptionalHasElement", "maybe", "y"),
    ],
}


@pytest.mark.parametrize("name", GRAPHS)
def test_like_onnxruntime(name, device):
    model = nc.onnx.load(model_of(GRAPHS[name], INPUTS, weights=WEIGHTS), device=device)
    for at in (0, 2, -1):
        assert_like_onnxruntime(model, {"x": X, "at": at})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (GRAPHS["element"], "index 7 is out of range in SequenceAt at y"),
        (GRAPHS["uneven"], "SequenceAt at y: expected a position in a sequence of 3"),
        ([ROWS, node("Neg", "rows", "y")], "Neg at y: expected a tensor; got a sequence"),
        ([node("SequenceAt", "x at", "y")], "SequenceAt at y: expected a sequence"),
        ([node("SequenceConstruct", "x", "y")], "expected output 'y' to be a tensor"),
    ],
)
def test_misuse(nodes, message):
    with pytest.raises(nc.Error, match=message):
        nc.onnx.load(model_of(nodes, INPUTS, weights=WEIGHTS))({"x": X, "at": 7})
