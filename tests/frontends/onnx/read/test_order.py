"""Nodes that are out of order, as onnxruntime's float16 tool leaves them."""

import random

import numpy as np
import onnx
import other_tools
import pytest
from onnx_models import graph_of, model_of, node

import narrowcast as nc

X = {"x": ("float32", [2])}
FEEDS = {"x": np.float32([1, -2])}


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_a_graph_and_its_subgraphs(seed):
    def shuffled(*nodes):
        return random.Random(seed).sample(nodes, len(nodes))

    inner = graph_of(shuffled(node("Neg", "double", "n"), node("Add", "n n", "m")), {}, ["m"])
    nested = node("If", "yes", "i", then_branch=inner, else_branch=inner)
    taken = graph_of(shuffled(nested, node("Add", "i size", "j")), {}, ["j"])
    nodes = shuffled(
        node("Add", "x x", "double"),
        node("Abs", "x", "size"),
        node("Exp", "x", "power"),
        node("If", "yes", "y", then_branch=taken, else_branch=graph_of([], {}, ["power"])),
    )
    proto = model_of(nodes, X, weights={"yes": True})
    model = nc.onnx.load(proto)
    assert model(FEEDS)["y"].tolist() == [-3, 10]
    assert model.source.bare.graph.node[-1].op_type == "If"
    assert model.source.whole_proto() == proto


@pytest.mark.parametrize(
    "options", [{"keep_io_types": True}, {"op_block_list": ["Exp"]}, {"node_block_list": ["n"]}]
)
def test_what_the_float16_tool_writes(options, tmp_path):
    proto = model_of([node("Neg", "x", "n"), node("Exp", "n", "e"), node("Abs", "e", "y")], X)
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    onnx.save(proto, path := tmp_path / "model.onnx")
    other_tools.to_float16(**options)(path, path, FEEDS)
    with pytest.raises(onnx.checker.ValidationError, match="topologically sorted"):
        onnx.checker.check_model(path)
    np.testing.assert_allclose(nc.onnx.load(path)(FEEDS)["y"], np.exp(-FEEDS["x"]), 2**-11)


def test_a_long_chain_backward():
    nodes = [node("Neg", f"v{at}", f"v{at + 1}") for at in reversed(range(3001))]
    model = nc.onnx.load(model_of(nodes, {"v0": X["x"]}, ["v3001"]), device="reference")
    assert model({"v0": FEEDS["x"]})["v3001"].tolist() == [-1, 2]


def test_a_cycle_through_a_subgraph_names_a_node_on_it():
    branch = graph_of([node("Neg", "b", "n")], {}, ["n"])
    nodes = [
        node("Neg", "a", "y"),
        node("If", "x", "a", then_branch=branch, else_branch=branch),
        node("Abs", "a", "b"),
    ]
    with pytest.raises(nc.Error, match=r"If at a reads 'b'.*cycle"):
        nc.onnx.load(model_of(nodes, X))
