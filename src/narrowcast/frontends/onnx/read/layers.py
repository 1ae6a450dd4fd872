"""Which of a model's own submodules a node belongs to, as far as its exporter has said.

A path has `/` between levels, and a block's number attached to its list: `encoder/layer.2/output`.
Both of PyTorch's exporters give the same path for the same submodule.
"""

import itertools
import re

from onnx import NodeProto

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
"""The dynamo exporter's list of the modules around a node, each in full, and then its own name."""

_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
"""What it lists for a node that one of its own passes added."""


def layer_of(node: NodeProto) -> str:
    """The empty path if the node is in no submodule, or does not say."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES_KEY:
            modules = re.findall(r"'([^']*)'", str(entry.value))[:-1]
            innermost = next((x for x in reversed(modules) if x != _NO_MODULE), "")
            return re.sub(r"\.(?!\d+(\.|$))", "/", innermost)
    root, *levels = str(node.name).split("/")
    if root:  # The TorchScript exporter's names start with a slash.
        return ""
    # It gives a `Sequential` a level, and then names it again with each child: `head/head.0`.
    pairs = itertools.pairwise([*levels[:-1], ""])
    return "/".join(level for level, below in pairs if below.rpartition(".")[0] != level)
