"""The shapes that ONNX can infer for a model's values, without its weights or any annotation.

The nodes are first brought to a recent opset, since an old `Reshape` has no rank unless its whole
shape is a constant.
"""

from contextlib import suppress

import onnx
from onnx import GraphProto, NodeProto, TypeProto, helper

from narrowcast.frontends.onnx.read.functions import UnusedNames
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.write.builder import Nodes
from narrowcast.frontends.onnx.write.element_types import local_name, type_code
from narrowcast.frontends.onnx.write.proto_graph import SMALL, ProtoGraph, ProtoScope
from narrowcast.frontends.onnx.write.protos import copy_fields, set_versions
from narrowcast.frontends.onnx.write.upgrades import Upgrade
from narrowcast.frontends.onnx.write.weights import tensor_of, values_of

_RESHAPE_HAS_RANK = 14


def inferred_types(original: ProtoGraph) -> dict[Name, TypeProto]:
    """The types of the values that have a known rank."""
    opset, model = max(original.opset, _RESHAPE_HAS_RANK), onnx.ModelProto()
    _outline(original, original.main, model.graph, original.names(), opset)
    set_versions(model, opset)
    with suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return _found(original.main, model.graph)


def _outline(
    original: ProtoGraph, scope: ProtoScope, graph: GraphProto, names: UnusedNames, opset: int
) -> None:
    nodes, inputs = Nodes(names), set(map(local_name, scope.body.inputs))
    graph.input.extend(x for x in scope.proto.input if x.name in inputs)
    graph.output.extend(() if scope is original.main else scope.proto.output)
    for name, literal in scope.body.constants.items():
        if literal.size <= SMALL:
            graph.initializer.append(tensor_of(values_of(literal), local_name(name)))
        else:
            code = type_code(literal.dtype)
            graph.initializer.add(name=local_name(name), data_type=code, dims=literal.shape)
    for operation in scope.operations:
        node = NodeProto()
        copy_fields(operation.proto, node, but=("attribute",))
        for each in operation.proto.attribute:
            if inner := operation.subgraphs.get(each.name):
                _outline(
                    original,
                    inner,
                    node.attribute.add(name=each.name, type=each.type).g,
                    names,
                    opset,
                )
            else:
                node.attribute.append(each)
        Upgrade(nodes, node).between(operation.node.opset, opset)
    graph.node.extend(nodes.written)


def _found(scope: ProtoScope, graph: GraphProto) -> dict[Name, TypeProto]:
    typed = {x.name: x.type for x in (*graph.input, *graph.value_info, *graph.output)}
    protos = {name: node for node in graph.node for name in node.output}
    names = [*scope.body.inputs, *(name for x in scope.operations for name in x.results)]
    found = {name: typed.get(local_name(name), TypeProto()) for name in names}
    for name, literal in scope.body.constants.items():
        found[name] = helper.make_tensor_type_proto(type_code(literal.dtype), literal.shape)
    for operation in scope.operations:
        for attribute, inner in operation.subgraphs.items():
            node = protos[local_name(operation.results[0])]
            found |= _found(inner, helper.get_node_attr_value(node, attribute))
    return {name: x for name, x in found.items() if x.tensor_type.HasField("shape")}
