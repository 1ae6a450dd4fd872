"""A copy of a model in which some weights are packed. Every other node computes what it did."""

from collections.abc import Mapping

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from narrowcast.formats.weights import PackedWeight
from narrowcast.frontends.onnx.pack.finding import Found, needed_values
from narrowcast.frontends.onnx.pack.patterns import Unpacked
from narrowcast.frontends.onnx.read.tensors import tensor_constant
from narrowcast.frontends.onnx.write.builder import Initializers, Nodes
from narrowcast.frontends.onnx.write.element_types import local_name
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph, ProtoNode, ProtoScope
from narrowcast.frontends.onnx.write.protos import copy_fields, set_versions
from narrowcast.frontends.onnx.write.shapes import inferred_types
from narrowcast.frontends.onnx.write.storage import Storage
from narrowcast.frontends.onnx.write.upgrades import Upgrade
from narrowcast.frontends.onnx.write.weights import tensor_of, values_of

Packing = tuple[Found, PackedWeight, type[Unpacked]]


class Rewriter:
    def __init__(self, original: ProtoGraph, packings: Mapping[str, Packing], storage: Storage):
        self._original, self._storage, self._model = original, storage, ModelProto()
        self._opset = max([original.opset, *(pattern.opset for *_, pattern in packings.values())])
        self._main = Nodes(original.names())
        initializers = Initializers(self._model.graph, storage)
        self._readers = {
            reader.operation: (reader, written)
            for name, (found, packed, pattern) in packings.items()
            for written in [pattern(name, packed, self._main, initializers, self._opset)]
            for reader in found.readers
        }
        readers = [reader for reader, _ in self._readers.values()]
        self._needed = needed_values(original, readers) | original.settings
        inferred = inferred_types(original) if self._opset > original.opset else {}
        self._ranks = {name: len(x.tensor_type.shape.dim) for name, x in inferred.items()}

    def model(self) -> ModelProto:
        copy_fields(self._original.source.bare, self._model, but=("graph", "training_info"))
        self._graph(self._original.main, self._model.graph)
        set_versions(self._model, self._opset)
        return self._model

    def _graph(self, scope: ProtoScope, graph: GraphProto) -> None:
        rewritten = ("node", "initializer", "sparse_initializer", "input", "value_info")
        copy_fields(scope.proto, graph, but=rewritten)
        constants = {x: value for x, value in scope.body.constants.items() if x in self._needed}
        inputs = {
            *map(local_name, (*scope.body.inputs, *self._original.defaults & constants.keys()))
        }
        graph.input.extend(x for x in scope.proto.input if x.name in inputs)
        nodes = Nodes(self._main.names)
        for name, literal in constants.items():
            tensor, text = self._storage.store(values_of(literal)).tensor, local_name(name)
            if origin := scope.constant_nodes.get(text):
                nodes.written.append(NodeProto(op_type="Constant", name=origin.name, output=[text]))
                nodes.written[-1].attribute.add(name="value", type=AttributeProto.TENSOR, t=tensor)
            else:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = text
        for operation in scope.operations:
            if not self._needed.isdisjoint(operation.results):
                self._operation(operation, nodes)
        graph.node.extend(
            [*(self._main.written if scope is self._original.main else ()), *nodes.written]
        )
        annotations = self._original.annotations(scope)
        graph.value_info.extend(value for name, value in annotations if name in self._needed)

    def _operation(self, operation: ProtoNode, nodes: Nodes) -> None:
        node, inputs, types = self._copy(operation), operation.node.inputs, self._original.types
        if operation in self._readers:
            reader, written = self._readers[operation]
            dtype = types.element(inputs[reader.at])
            assert dtype is not None
            nodes.written += written.read_by(reader, node, dtype)
            return
        upgrade = Upgrade(nodes, node)
        if inputs and (first := types.element(inputs[0])) is not None:
            upgrade = Upgrade(nodes, node, first, self._ranks.get(inputs[0]))
        upgrade.between(operation.node.opset, self._opset)

    def _copy(self, operation: ProtoNode) -> NodeProto:
        node = NodeProto()
        copy_fields(operation.proto, node, but=("attribute",))
        for each in operation.proto.attribute:
            if inner := operation.subgraphs.get(each.name):
                self._graph(inner, node.attribute.add(name=each.name, type=each.type).g)
                continue
            node.attribute.append(each)
            if each.HasField("t"):  # Its bytes may be in another file.
                values = values_of(tensor_constant(each.t, self._original.source.external))
                node.attribute[-1].t.CopyFrom(tensor_of(values))
        return node
