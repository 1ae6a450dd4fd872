"""Which of the model's own submodules each node belongs to."""

import pytest
from onnx_models import model_of, node

import narrowcast as nc


def layer(name, scopes=None):
    only = node("Neg", "x", "y", name=name)
    if scopes:
        only.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    return nc.onnx.load(model_of([only], {"x": ("float32", [])})).source.body.nodes[0].source.layer


@pytest.mark.parametrize(
    ("name", "module", "path"),
    [
        ("/encoder/layer.2/output/Neg", "encoder.layer.2.output", "encoder/layer.2/output"),
        ("/block.0/layer.1/Neg_3", "block.0.layer.1", "block.0/layer.1"),
        ("/blocks.0/head/head.1/head.1.0/Neg", "blocks.0.head.1.0", "blocks.0/head.1.0"),
        ("/net/net/3d/Neg", "net.net.3d", "net/net/3d"),
        ("/0/Neg", "0", "0"),
        ("/Neg", "", ""),
        ("/Neg", "_empty_nn_module_stack_from_metadata_hook", ""),
    ],
)
def test_both_exporters_give_one_path(name, module, path):
    assert layer(name) == layer("node_neg", ["", module, "neg"]) == path


@pytest.mark.parametrize(("name", "scopes"), [("", None), ("Neg_4", None), ("node_neg", ["neg"])])
def test_a_node_that_does_not_say(name, scopes):
    assert layer(name, scopes) == ""
