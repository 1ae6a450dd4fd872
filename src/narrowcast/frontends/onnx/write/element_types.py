"""The element type of every value of a model.

Types are inferred one node at a time and without shapes. ONNX's inference over a whole model
copies its weights, believes stale annotations, and gives up after another runtime's operator.
"""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence

import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper

from narrowcast.errors import ModelError
from narrowcast.formats import DType, Format
from narrowcast.frontends.onnx.read.functions import domain_name, find_schema
from narrowcast.frontends.onnx.read.nodes import Name, SourceBody, SourceNode
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.frontends.onnx.write.weights import numpy_type

KnownTypes = MutableMapping[str, TypeProto]

FIXED_OUTPUTS = {
    "EmbedLayerNormalization": {1: TensorProto.INT32},
    "SkipLayerNormalization": {1: TensorProto.FLOAT, 2: TensorProto.FLOAT},
    "SkipSimplifiedLayerNormalization": {1: TensorProto.FLOAT, 2: TensorProto.FLOAT},
    "SimplifiedLayerNormalization": {1: TensorProto.FLOAT},
    "LayerNormalization": {1: TensorProto.FLOAT, 2: TensorProto.FLOAT},
}
"""onnxruntime's own operators have no schema. Their other outputs are like their float inputs."""


class Types:
    def __init__(self, model: onnx.ModelProto, body: SourceBody) -> None:
        self._types: dict[Name, TypeProto] = {}
        self._graph(model.graph, body, [_shapeless(x.type) for x in model.graph.input], {})

    def element(self, name: Name) -> DType | None:
        """None for a sequence, an optional, or a value that is absent."""
        code = self._types[name].tensor_type.elem_type if name in self._types else 0
        return element_type(code) if code else None

    def _graph(
        self, graph: GraphProto, body: SourceBody, inputs: Sequence[TypeProto], outer: KnownTypes
    ) -> list[TypeProto]:
        """The types of its outputs."""
        given = {x.name: each for x, each in zip(graph.input, inputs, strict=False)}
        known = ChainMap(given, outer)
        for name, literal in body.constants.items():
            known[local_name(name)] = _tensor(type_code(literal.dtype))
        for node, proto in with_protos(body, graph):
            outputs = self._outputs(node, proto, known)
            known.update((x, each) for x, each in zip(proto.output, outputs, strict=False) if x)
        names = (*body.inputs, *body.constants, *(y for x in body.nodes for y in x.outputs))
        self._types.update({name: known[local_name(name)] for name in names if name})
        return [known[x.name] for x in graph.output]

    def _outputs(self, node: SourceNode, proto: NodeProto, known: KnownTypes) -> list[TypeProto]:
        inputs = [known.get(name, TypeProto()) for name in proto.input]
        if node.bodies:
            for graph in (x for x in proto.attribute if x.type == AttributeProto.GRAPH):
                inner = node.attributes[graph.name]
                ends = self._graph(graph.g, inner, _entering(proto, inputs), known)
            return _leaving(proto, ends)
        if schema := find_schema(domain_name(proto.domain), proto.op_type, node.opset):
            return _by_schema(schema, proto, inputs)
        codes = [code for x in inputs if (code := x.tensor_type.elem_type)]
        like = next((x for x in codes if isinstance(element_type(x), Format)), TensorProto.FLOAT)
        fixed = FIXED_OUTPUTS.get(proto.op_type, {})
        return [_tensor(fixed.get(at, like)) for at in range(len(proto.output))]


def with_protos(body: SourceBody, graph: GraphProto) -> Iterator[tuple[SourceNode, NodeProto]]:
    """Each node that was read and gives anything, with the proto that it came from."""
    protos = {name: proto for proto in graph.node for name in proto.output}
    for node in body.nodes:
        if result := next(filter(None, node.outputs), None):
            yield node, protos[local_name(result)]


def local_name(name: Name) -> str:
    """A value's name in the file."""
    return name if isinstance(name, str) else name[1]


def type_code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(numpy_type(dtype))


def parameter_at(
    parameters: Sequence[onnx.defs.OpSchema.FormalParameter], at: int
) -> onnx.defs.OpSchema.FormalParameter:
    """The last parameter may be variadic."""
    return parameters[min(at, len(parameters) - 1)]


def _by_schema(
    schema: onnx.defs.OpSchema, node: NodeProto, inputs: list[TypeProto]
) -> list[TypeProto]:
    """Most outputs share a type variable with an input. For the rest, ONNX has a function."""
    given = {
        parameter_at(schema.inputs, at).type_str: each
        for at, each in enumerate(inputs)
        if node.input[at]
    }
    outputs = [parameter_at(schema.outputs, at) for at in range(len(node.output))]
    if all(x.type_str in given for x in outputs):
        return [given[x.type_str] for x in outputs]
    try:
        named = {name: each for name, each in zip(node.input, inputs, strict=True) if name}
        inferred = onnx.shape_inference.infer_node_outputs(schema, _light(node), named)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot tell the type of {node.output[0]!r}: {error}") from None
    return [
        given.get(x.type_str) or _shapeless(inferred.get(name, TypeProto()))
        for name, x in zip(node.output, outputs, strict=True)
    ]


def _light(node: NodeProto) -> NodeProto:
    """The node with one element in each tensor, since the real ones may be large or elsewhere."""
    copy = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for each in node.attribute:
        if each.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            code = each.t.data_type or each.sparse_tensor.values.data_type
            one = helper.make_tensor("", code, [1], [0])
            copy.attribute.append(helper.make_attribute("value", one))
        else:
            copy.attribute.append(each)
    return copy


def _entering(node: NodeProto, inputs: list[TypeProto]) -> list[TypeProto]:
    """The types of a subgraph's inputs."""
    if node.op_type == "Loop":
        return [_tensor(TensorProto.INT64), _tensor(TensorProto.BOOL), *inputs[2:]]
    return [
        x.sequence_type.elem_type
        if node.op_type == "SequenceMap" and x.HasField("sequence_type")
        else x
        for x in inputs
    ]


def _leaving(node: NodeProto, outputs: list[TypeProto]) -> list[TypeProto]:
    """The types of a node's outputs, given those of its subgraph's."""
    if node.op_type == "SequenceMap":
        return list(map(helper.make_sequence_type_proto, outputs))
    return outputs[1:] if node.op_type == "Loop" else outputs


def _tensor(code: int) -> TypeProto:
    return helper.make_tensor_type_proto(code, None)


def _shapeless(declared: TypeProto) -> TypeProto:
    return _tensor(declared.tensor_type.elem_type) if declared.HasField("tensor_type") else declared
