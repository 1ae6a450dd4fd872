"""An ONNX model before its shapes are bound: checked once, and then imported for each shape."""

from collections import Counter
from typing import Any, NamedTuple

import onnx

import narrowcast.importer.operators  # noqa: F401  (fills the table of operators)
from narrowcast.errors import ModelError, UnsupportedError
from narrowcast.formats import DType
from narrowcast.importer.registry import Operator, find_operator
from narrowcast.importer.tensors import attribute_value, constant_of, element_type, tensor_constant
from narrowcast.ir import Node, Outline, Shape, Source, Step
from narrowcast.trace import Tracer


class ValueType(NamedTuple):
    """A declared type. A dynamic dimension is its name or None; an unknown rank is no shape."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        fixed = all(size == given for size, given in pairs if isinstance(size, int))
        return fixed and len(self.shape) == len(shape)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if x is None else x for x in self.shape]
        return f"{self.dtype}[{', '.join(map(str, sizes))}]"


class SourceNode(NamedTuple):
    source: Source
    operation: Operator
    inputs: list[tuple[str, str]]
    """The parameter that each input goes to, and the input's name."""
    attributes: dict[str, Any]
    outputs: tuple[str, ...]


class SourceGraph:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto, graph = proto, proto.graph
        if not graph.output:
            raise ModelError("expected an ONNX model with outputs; got one without")
        self._opsets = {_domain(each.domain): each.version for each in proto.opset_import}
        self._check_operators()
        self.constants: dict[str, Node] = {x.name: tensor_constant(x) for x in graph.initializer}
        declared = {value.name: _value_type(value) for value in graph.input}
        self.inputs = {name: x for name, x in declared.items() if name not in self.constants}
        self.optional_inputs = {name: x for name, x in declared.items() if name in self.constants}
        self.outputs = [value.name for value in graph.output]
        self.nodes: list[SourceNode] = []
        self._read_nodes()

    @property
    def outline(self) -> Outline:
        steps = []
        for node in self.nodes:
            is_data = node.operation.operands - node.operation.indices
            data = tuple(name for parameter, name in node.inputs if parameter in is_data)
            positions = tuple(name for parameter, name in node.inputs if parameter not in is_data)
            steps.append(Step(node.source, data, positions, node.outputs))
        return Outline(steps, list(self.inputs), self.outputs)

    def _operation(self, node: onnx.NodeProto) -> Operator | None:
        domain = _domain(node.domain)
        return find_operator(domain, node.op_type, self._opsets.get(domain, 0))

    def _check_operators(self) -> None:
        opset, newest = self._opsets.get("", 0), onnx.defs.onnx_opset_version()
        if not 7 <= opset <= newest and any(not _domain(x.domain) for x in self.proto.graph.node):
            raise UnsupportedError(f"expected an ONNX opset from 7 to {newest}; got {opset}")
        missing = Counter(
            f"{node.domain}.{node.op_type}" if _domain(node.domain) else str(node.op_type)
            for node in self.proto.graph.node
            if not _is_constant(node) and not self._operation(node)
        )
        if missing:
            listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
            raise UnsupportedError(f"the model uses operators that are not supported: {listed}")

    def _read_nodes(self) -> None:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
        defined = {*self.constants, *self.inputs}
        for position, node in enumerate(self.proto.graph.node):
            source = Source(position, node.op_type, str(node.name) or f"{node.op_type}#{position}")
            if undefined := [name for name in node.input if name and name not in defined]:
                raise ModelError(f"{source} reads {undefined[0]!r}, which no earlier node defines")
            if repeated := defined.intersection(node.output):
                raise ModelError(f"{source} defines {min(repeated)!r}, which is already defined")
            try:
                onnx.checker.check_node(node, context)
            except (onnx.checker.ValidationError, ValueError) as error:
                raise ModelError(f"{source} is not valid: {str(error).splitlines()[0]}") from None
            defined.update(name for name in node.output if name)
            if operation := self._operation(node):
                self.nodes.append(_source_node(node, source, operation))
            else:
                self.constants[node.output[0]] = constant_of(node)
        if undefined := [name for name in self.outputs if name not in defined]:
            raise ModelError(f"the model's output {undefined[0]!r} is defined by no node")


def _source_node(node: onnx.NodeProto, source: Source, operation: Operator) -> SourceNode:
    parameters = list(operation.positional)
    if parameters and parameters[-1] in operation.sequences:
        parameters += parameters[-1:] * len(node.input)
    if len(node.input) > len(parameters):
        raise UnsupportedError(f"{source}: expected {parameters}; got {len(node.input)} inputs")
    inputs = [(key, name) for key, name in zip(parameters, node.input, strict=False) if name]
    attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    for name in operation.operands.intersection(attributes):
        if isinstance(attributes[name], onnx.TensorProto):
            attributes[name] = Tracer(tensor_constant(attributes[name]))
    if "output_count" in operation.parameters:
        attributes["output_count"] = len(node.output)
    return SourceNode(source, operation, inputs, attributes, tuple(node.output))


def _value_type(value: onnx.ValueInfoProto) -> ValueType:
    if not value.type.HasField("tensor_type"):
        kind = value.type.WhichOneof("value")
        raise UnsupportedError(f"expected input {value.name!r} to be a tensor; got {kind}")
    tensor = value.type.tensor_type
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return ValueType(element_type(tensor.elem_type), shape)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Exporters also write -1, "?" and "None" for a size that is free."""
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    name = str(dimension.dim_param)
    return name if name.isidentifier() and name != "None" else None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and not _domain(node.domain)
