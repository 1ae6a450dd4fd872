"""Look into ONNX's graphs, and find the function by which ONNX defines an operator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

from narrowcast.errors import ModelError
from narrowcast.formats import Format
from narrowcast.ir import TensorType
from narrowcast.ir.sizes import has_sizes

Opsets = Mapping[str, int]


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(proto: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_name(each.domain): each.version for each in proto.opset_import}


@lru_cache(maxsize=1024)
def find_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    is_valid = isinstance(domain, str) and isinstance(name, str) and 0 < opset < 2**31
    if is_valid and onnx.defs.has(name, opset, domain):
        return onnx.defs.get_schema(name, opset, domain)
    return None


def function_versions(schema: Any) -> list[int]:
    """The opsets for which ONNX has a body. Its type stubs leave out this part of `OpSchema`."""
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def standard_function(
    schema: Any, node: NodeProto, opset: int, types: Sequence[TensorType | None]
) -> FunctionProto:
    """ONNX's body for `node`, given the types of its inputs."""
    versions, function = function_versions(schema), FunctionProto()
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        function.ParseFromString(schema.get_function_with_opset_version(version))
    else:
        declared = [_type_proto(each).SerializeToString() for each in types]
        write = schema.get_context_dependent_function_with_opset_version
        try:
            function.ParseFromString(write(version, node.SerializeToString(), declared))
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ModelError(f"its inputs or attributes are not valid: {error}") from None
    if not function.node:
        given = ", ".join(str(each) for each in types if each)
        raise ModelError(f"ONNX does not define it for these attributes and the inputs {given}")
    return function


def _type_proto(declared: TensorType | None) -> onnx.TypeProto:
    if declared is None:
        return onnx.TypeProto()
    dtype = declared.dtype.dtype if isinstance(declared.dtype, Format) else declared.dtype
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    shape = [None if has_sizes(size) else size for size in declared.shape]
    return onnx.helper.make_tensor_type_proto(code, shape)


def standard_defaults(schema: OpSchema) -> list[AttributeProto]:
    return [each.default_value for each in schema.attributes.values() if each.default_value.name]


def integer_inputs(schema: OpSchema) -> frozenset[int]:
    """The inputs that can only be integers, which ONNX's functions take as shapes or indices."""
    return frozenset(
        at
        for at, parameter in enumerate(schema.inputs)
        if all(name.startswith("tensor(int") for name in parameter.types)
    )


def filled_in(function: FunctionProto, attributes: Iterable[AttributeProto]) -> Sequence[NodeProto]:
    """The function's nodes, with each reference to an attribute replaced by its last value."""
    values = {each.name: each for each in (*function.attribute_proto, *attributes)}
    copy = FunctionProto(node=function.node)
    for node in list(every_node(copy.node)):
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if value := values.get(attribute.ref_attr_name):
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return list(copy.node)


def every_node(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, each followed by those in its subgraphs, however deep those go."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        pending += [inner for graph in subgraphs_of(node) for inner in graph.node][::-1]


def subgraphs_of(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def given_to(graph: GraphProto) -> list[str]:
    """The names of its inputs and initialisers."""
    sparse = (each.values for each in graph.sparse_initializer)
    return [each.name for each in (*graph.input, *graph.initializer, *sparse)]


def defined_in(graph: GraphProto) -> list[str]:
    """The names of its own values, without those of its subgraphs."""
    computed = (name for node in graph.node for name in node.output if name)
    return list(dict.fromkeys([*given_to(graph), *computed]))


class UnusedNames:
    """Makes names that are not in use."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._counts = dict.fromkeys(taken, 1)
        """The names in use, and for each the last number that was added to it."""

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._counts:
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
        self._counts[name] = 1
        return name
