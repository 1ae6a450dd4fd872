"""What every model that is written needs: parts of the original, and the right versions."""

from collections.abc import Container
from typing import Any

from onnx import GraphProto, ModelProto, ValueInfoProto, helper

from narrowcast.frontends.onnx.read.functions import domain_name, every_node, opsets_of

FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
"""Before it, each initialiser had to be listed as an input, and onnxruntime lets none be fed."""


def copy_fields(source: Any, target: Any, *, but: Container[str]) -> None:
    """Copy part of a protocol buffer, so that the weights in the rest are never duplicated."""
    for field, value in source.ListFields():
        if field.name in but:
            continue
        if hasattr(value, "extend"):
            getattr(target, field.name).extend(value)
        elif field.message_type:
            getattr(target, field.name).CopyFrom(value)
        else:
            setattr(target, field.name, value)


def annotate(graph: GraphProto, original: ValueInfoProto, name: str, code: int) -> None:
    """Declare that a value has the shape of `original`. Engines fuse some nodes only by that."""
    if all(name != output.name for output in graph.output):
        graph.value_info.append(original)
        graph.value_info[-1].name, graph.value_info[-1].type.tensor_type.elem_type = name, code


def set_versions(model: ModelProto, opset: int) -> None:
    """Import the standard `opset`, and every other domain that a node has."""
    used = {"", *(domain_name(node.domain) for node in every_node(model.graph.node))}
    for domain in sorted(used - opsets_of(model).keys()):
        model.opset_import.add(domain=domain, version=1)
    for entry in model.opset_import:
        entry.version = entry.version if domain_name(entry.domain) else opset
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed, FIRST_IR_WITH_PLAIN_INITIALIZERS)
