"""Rewrite a model that has 16-bit floats in float32, so that it can be narrowed afresh.

Three things keep their types, with casts around them: the model's inputs and outputs, a `BitCast`,
and a quantized operator, whose scales were calibrated as they are. A value that touches one of them
keeps its name in 16 bits, and has another in float32.
"""

from functools import partial

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

from narrowcast.formats import BFLOAT16, FLOAT16, Format
from narrowcast.frontends.onnx.read.functions import every_node
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.read.tensors import tensor_constant
from narrowcast.frontends.onnx.write.builder import Nodes
from narrowcast.frontends.onnx.write.element_types import local_name, type_code
from narrowcast.frontends.onnx.write.legality import TYPE_ATTRIBUTES, is_quantized
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph, ProtoNode, ProtoScope
from narrowcast.frontends.onnx.write.protos import annotate, copy_fields, set_versions
from narrowcast.frontends.onnx.write.storage import Storage
from narrowcast.frontends.onnx.write.upgrades import Upgrade
from narrowcast.frontends.onnx.write.weights import tensor_of, values_of

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = (*TYPE_ATTRIBUTES, "to", "stash_type")


def has_halves(original: ProtoGraph) -> bool:
    attributes = (x for node in every_node(original.main.proto.node) for x in node.attribute)
    return bool(_halves(original)) or any(map(_names_half, attributes))


class Widener:
    def __init__(self, original: ProtoGraph, storage: Storage) -> None:
        self._original, self._storage, self._names = original, storage, original.names()
        self._pinned = {x for x in original.operations if _is_pinned(original, x)}
        halves, main = _halves(original), original.main.body
        read = set(main.outputs).union(*(x.node.inputs for x in self._pinned))
        given = original.defaults.union(main.inputs, *(x.results for x in self._pinned))
        self._given_half = halves.keys() & (given | (read & original.literals.keys()))
        self._edges = {name: fmt for name, fmt in halves.items() if name in given or name in read}
        self._wide_names = {x: self._names.fresh(f"{local_name(x)}_float32") for x in self._edges}
        others = (x for x in original.operations if x not in self._pinned)
        self._read_wide = {name for x in others for name in x.node.reads.union(*_ends(x))}

    def model(self) -> ModelProto:
        model = ModelProto()
        copy_fields(self._original.source.bare, model, but=("graph", "training_info"))
        self._graph(self._original.main, model.graph)
        set_versions(model, self._original.opset)
        return model

    def _graph(self, scope: ProtoScope, graph: GraphProto) -> None:
        rewritten = ("node", "initializer", "sparse_initializer", "value_info")
        copy_fields(scope.proto, graph, but=rewritten)
        nodes, is_main = Nodes(self._names), scope is self._original.main
        defined = {local_name(name): name for name in (*scope.body.inputs, *scope.body.constants)}
        if is_main:
            del graph.input[:]
            inputs = self._original.defaults.union(scope.body.inputs)
            graph.input.extend(x for x in scope.proto.input if x.name in inputs)
        for value in graph.input:
            if (name := defined[value.name]) not in self._given_half:
                value.name = self._wide(name)
                _widen_type(value.type)
        for name, literal in scope.body.constants.items():
            is_widened = literal.dtype in (FLOAT16, BFLOAT16) and name not in self._given_half
            convert = partial(np.asarray, dtype=np.float32 if is_widened else None)
            tensor, text = self._storage.store(values_of(literal), convert).tensor, local_name(name)
            if origin := scope.constant_nodes.get(text):
                nodes.written.append(NodeProto(op_type="Constant", name=origin.name, output=[text]))
                nodes.written[-1].attribute.add(name="value", type=AttributeProto.TENSOR, t=tensor)
            else:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = text
        for name in defined.values():
            self._cast(nodes, name)
        for operation in scope.operations:
            upgrade = Upgrade(nodes, self._node(operation))
            upgrade.between(operation.node.opset, self._original.opset)
            for name in operation.results:
                self._cast(nodes, name)
        for name, value in () if is_main else zip(scope.body.outputs, graph.output, strict=True):
            value.name = self._wide(name)
            _widen_type(value.type)
        graph.node.extend(nodes.written)
        for name, annotation in self._original.annotations(scope):
            code = annotation.type.tensor_type.elem_type
            if name in self._given_half or code not in _HALVES:
                annotate(graph, annotation, local_name(name), code)
            else:
                annotate(graph, annotation, self._wide(name), TensorProto.FLOAT)

    def _node(self, operation: ProtoNode) -> NodeProto:
        node = NodeProto()
        copy_fields(operation.proto, node, but=("attribute",))
        node.name = operation.node.source.name  # One that has none is known by its position.
        if operation in self._pinned:
            node.attribute.extend(operation.proto.attribute)
            return node
        node.input[:] = map(self._wide, operation.node.inputs)
        node.output[:] = map(self._wide, operation.outputs)
        for original in operation.proto.attribute:
            if inner := operation.subgraphs.get(original.name):
                self._graph(inner, node.attribute.add(name=original.name, type=original.type).g)
            else:
                node.attribute.append(original)
                self._widen_attribute(node.attribute[-1])
        return node

    def _widen_attribute(self, attribute: AttributeProto) -> None:
        if _names_half(attribute):
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("tp"):
            _widen_type(attribute.tp)
        elif attribute.HasField("t"):
            values = values_of(tensor_constant(attribute.t, self._original.source.external))
            is_half = attribute.t.data_type in _HALVES
            attribute.t.CopyFrom(tensor_of(values.astype(np.float32) if is_half else values))

    def _wide(self, name: Name) -> str:
        return self._wide_names.get(name, local_name(name))

    def _cast(self, nodes: Nodes, name: Name) -> None:
        """Give a value that has just been defined its other type, if anything reads that."""
        if name in self._given_half:
            if name in self._read_wide:
                nodes.add("Cast", [local_name(name)], self._wide(name), to=TensorProto.FLOAT)
        elif fmt := self._edges.get(name):
            nodes.add("Cast", [self._wide(name)], local_name(name), to=type_code(fmt))


def _is_pinned(original: ProtoGraph, operation: ProtoNode) -> bool:
    """The graphs that FlexAttention takes are read only with its function, so they are left too."""
    return operation.proto.op_type in ("BitCast", "FlexAttention") or is_quantized(
        original, operation
    )


def _halves(original: ProtoGraph) -> dict[Name, Format]:
    inputs = (name for scope in original.main.nested() for name in scope.body.inputs)
    results = (name for operation in original.operations for name in operation.results)
    types = {name: original.types.element(name) for name in (*inputs, *original.literals, *results)}
    return {name: x for name, x in types.items() if isinstance(x, Format) and x.bits == 16}


def _ends(operation: ProtoNode) -> list[tuple[Name, ...]]:
    return [inner.body.outputs for inner in operation.subgraphs.values()]


def _names_half(attribute: AttributeProto) -> bool:
    return attribute.name in _TYPE_ATTRIBUTES and attribute.i in _HALVES


def _widen_type(declared: TypeProto) -> None:
    if (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        _widen_type(getattr(declared, kind).elem_type)
    elif declared.tensor_type.elem_type in _HALVES:
        declared.tensor_type.elem_type = TensorProto.FLOAT
