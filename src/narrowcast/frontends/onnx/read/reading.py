"""Read and check a model's graphs, before anything is known of its inputs.

The model's own functions must have been written out, and its nodes put in order.
"""

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

import narrowcast.frontends.onnx.operators  # noqa: F401  (fills the table of operators)
from narrowcast.errors import ModelError, UnsupportedError
from narrowcast.frontends.onnx.read import functions
from narrowcast.frontends.onnx.read.calls import operator_node
from narrowcast.frontends.onnx.read.expansion import StandardFunction
from narrowcast.frontends.onnx.read.external import ExternalData
from narrowcast.frontends.onnx.read.functions import (
    Opsets,
    domain_name,
    every_node,
    find_schema,
    opsets_of,
)
from narrowcast.frontends.onnx.read.inlining import Origin
from narrowcast.frontends.onnx.read.layers import layer_of
from narrowcast.frontends.onnx.read.nodes import ABSENT, Name, SourceBody, SourceNode, needed
from narrowcast.frontends.onnx.read.registry import OPERATORS, Definition, find_operator
from narrowcast.frontends.onnx.read.streams import counters_of
from narrowcast.frontends.onnx.read.tensors import (
    attribute_value,
    constant_of,
    declared_type,
    initializers,
)
from narrowcast.ir import Node, Source, TensorType
from narrowcast.ir.sizes import scoped_cache

OLDEST_OPSET = 7

VisibleNames = ChainMap[str, Name]


class GraphReader:
    def __init__(self, external: ExternalData | None, origins: Mapping[str, Origin]) -> None:
        self._external, self._origins = external, origins
        self._ids, self._scopes = itertools.count(), itertools.count()
        self._shared: dict[object, StandardFunction] = {}
        self._trips: list[Name] = []
        """Those of the repeated bodies around the node that is being read."""

    def main_graph(self, model: onnx.ModelProto) -> SourceBody:
        opsets = opsets_of(model)
        if missing := self._missing(model.graph.node, opsets):
            listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
            raise UnsupportedError(f"the model uses operators that are not supported: {listed}")
        return self._graph(model.graph, opsets, None)

    def _missing(self, nodes: Iterable[NodeProto], opsets: Opsets) -> Counter[str]:
        """How often each operator that we lack is used."""
        missing: Counter[str] = Counter()
        for node in every_node(nodes):
            origin = self._origins.get(node.name)
            name = f"{node.domain}.{node.op_type}" if domain_name(node.domain) else node.op_type
            if not _definition(node, origin.opsets if origin else opsets) and name != "Constant":
                later = OPERATORS.get((domain_name(node.domain), node.op_type))
                missing[f"{name} before opset {min(later)}" if later else str(name)] += 1
        return missing

    def _graph(
        self, graph: GraphProto, opsets: Opsets, outer: VisibleNames | None, holder: str = ""
    ) -> SourceBody:
        """`holder` is the type of the node that has a subgraph."""
        number = None if outer is None else next(self._scopes)
        constants = initializers(graph, self._external)
        inputs = [value.name for value in graph.input if value.name not in constants]
        names = {name: _name(name, number) for name in (*constants, *inputs)}
        scope = ChainMap(names) if outer is None else outer.new_child(names)
        known = {names[name]: value for name, value in constants.items()}
        trip = _trip(holder, [names[name] for name in inputs], number)
        self._trips.append(trip)
        nodes = self._nodes(graph.node, opsets, scope, number, known)
        self._trips.pop()
        outputs = _outputs([value.name for value in graph.output], scope)
        if outer is None:  # Any inner value may be asked for, so nothing is dead.
            return SourceBody(tuple(inputs), known, nodes, outputs)
        declared = tuple(map(declared_type, graph.output))
        given = tuple(map(names.__getitem__, inputs))
        return SourceBody(given, known, needed(nodes, outputs), outputs, declared, trip=trip)

    def _nodes(
        self,
        nodes: Iterable[NodeProto],
        opsets: Opsets,
        scope: VisibleNames,
        number: int | None,
        constants: dict[Name, Node],
    ) -> list[SourceNode]:
        """Also adds what the nodes define to `scope`, and to `constants` if it is one."""
        read = []
        for node in nodes:
            callers, own_opsets = self._origins.get(node.name, ((), opsets))
            source = _source(node, next(self._ids), callers)
            if undefined := [name for name in node.input if name and name not in scope]:
                raise ModelError(f"{source} reads {undefined[0]!r}, which no earlier node defines")
            inputs = tuple(scope[name] if name else ABSENT for name in node.input)
            outputs = tuple(_name(name, number) for name in node.output)
            if found := _definition(node, own_opsets):
                _check(node, source, own_opsets)
                if isinstance(found, OpSchema):
                    made = self._function_node(node, found, source, inputs, outputs, own_opsets)
                else:
                    made = self._node(node, found, source, inputs, outputs, opsets, scope)
                read.append(replace(made, opset=own_opsets.get(domain_name(node.domain), 1)))
            elif len(outputs) == 1:
                constants[outputs[0]] = constant_of(node, self._external)
            else:
                raise ModelError(f"{source} is not valid: it has {len(outputs)} outputs")
            for name, unique in zip(node.output, outputs, strict=True):
                if name in scope.maps[0]:
                    raise ModelError(f"{source} defines {name!r}, which is already defined")
                if name:
                    scope[name] = unique
        return read

    def _node(
        self,
        node: NodeProto,
        found: Definition,
        source: Source,
        inputs: tuple[Name, ...],
        outputs: tuple[Name, ...],
        opsets: Opsets,
        scope: VisibleNames,
    ) -> SourceNode:
        attributes: dict[str, Any] = {
            each.name: self._graph(each.g, opsets, scope, node.op_type)
            if each.type == AttributeProto.GRAPH
            else attribute_value(each, self._external)
            for each in node.attribute
        }
        result = operator_node(found(attributes), source, inputs, outputs, attributes)
        return replace(result, counters=counters_of(node, [x for x in self._trips if x != ABSENT]))

    def _function_node(
        self,
        node: NodeProto,
        schema: OpSchema,
        source: Source,
        inputs: tuple[Name, ...],
        outputs: tuple[Name, ...],
        opsets: Opsets,
    ) -> SourceNode:
        """Nodes that differ only in names share a body, so repeated layers are traced once."""
        call = _anonymous(node, inputs)
        key = (call.SerializeToString(), *opsets.items())
        if not (function := self._shared.get(key)):
            function = self._shared[key] = self._function(schema, call, opsets)
        given = tuple(name for name in outputs if name != ABSENT)
        return SourceNode(source, function.run, inputs, given, {}, function.positions)

    def _function(self, schema: OpSchema, call: NodeProto, opsets: Opsets) -> StandardFunction:
        @scoped_cache(16)
        def body_for(types: tuple[TensorType | None, ...]) -> SourceBody:
            opset = opsets.get(domain_name(call.domain), 1)
            function = functions.standard_function(schema, call, opset, types)
            attributes = [*functions.standard_defaults(schema), *call.attribute]
            # A reader of its own, since models are called from many threads.
            return GraphReader(self._external, {})._body(function, call, attributes, opsets)

        return StandardFunction(call.op_type, body_for, functions.integer_inputs(schema))

    def _body(
        self,
        function: FunctionProto,
        call: NodeProto,
        attributes: Iterable[AttributeProto],
        opsets: Opsets,
    ) -> SourceBody:
        opsets, number = {**opsets, **opsets_of(function)}, next(self._scopes)
        protos = functions.filled_in(function, attributes)
        if missing := self._missing(protos, opsets):
            raise UnsupportedError(f"{call.op_type} is made of {', '.join(missing)}: not supported")
        pairs = itertools.zip_longest(function.input, call.input)
        scope = ChainMap({name: (number, name) if given else ABSENT for name, given in pairs})
        inputs, constants = tuple(scope[name] for name in function.input), dict[Name, Node]()
        nodes = self._nodes(protos, opsets, scope, number, constants)
        wanted = zip(function.output, call.output, strict=False)
        outputs = _outputs([name for name, given in wanted if given], scope)
        reads_bits = any(node.op_type == "BitCast" for node in every_node(protos))
        return SourceBody(inputs, constants, needed(nodes, outputs), outputs, reads_bits=reads_bits)


def _definition(node: NodeProto, opsets: Opsets) -> Definition | OpSchema | None:
    """Our own operator, or else ONNX's schema if that has a function."""
    if domain := domain_name(node.domain):
        opset = opsets.get(domain, 1)  # onnxruntime's optimiser does not list its own domain.
    else:
        opset = _standard_opset(node.op_type, opsets.get(domain, 0))
    if found := find_operator(domain, node.op_type, opset):
        return found
    schema = find_schema(domain, node.op_type, opset)
    return schema if schema and functions.function_versions(schema) else None


def _source(node: NodeProto, position: int, callers: tuple[Source, ...]) -> Source:
    name = str(node.name) or f"{node.op_type}#{position}"
    layer = callers[-1].layer if callers else layer_of(node)
    return Source(position, node.op_type, name, callers, layer)


def _trip(holder: str, inputs: Sequence[Name], scope: int | None) -> Name:
    """No value of the model has an empty name, so that is free for a trip that has none."""
    if scope is None or holder == "If":
        return ABSENT
    return inputs[0] if holder == "Loop" and inputs else (scope, "")


def _name(name: str, scope: int | None) -> Name:
    return name if scope is None or not name else (scope, name)


def _outputs(names: Sequence[str], scope: VisibleNames) -> tuple[Name, ...]:
    if undefined := [name for name in names if name not in scope]:
        raise ModelError(f"the output {undefined[0]!r} is defined by no node")
    return tuple(scope[name] for name in names)


def _standard_opset(name: str, opset: int) -> int:
    """An older opset will do for an operator that was then what it is in our oldest."""
    newest = onnx.defs.onnx_opset_version()
    if OLDEST_OPSET <= opset <= newest:
        return opset
    then, later = find_schema("", name, opset), find_schema("", name, OLDEST_OPSET)
    if opset < OLDEST_OPSET and then and later and then.since_version == later.since_version:
        return OLDEST_OPSET
    if name == "Constant":
        return opset
    raise UnsupportedError(f"expected an ONNX opset from {OLDEST_OPSET} to {newest}; got {opset}")


def _check(node: NodeProto, source: Source, opsets: Opsets) -> None:
    """Check a node against its schema. Other runtimes' operators have none."""
    domain = domain_name(node.domain)
    schema = find_schema(domain, node.op_type, opsets.get(domain, 0))
    if schema is None or schema.deprecated:
        return
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {domain: opsets[domain]}
    held = (AttributeProto.GRAPH, AttributeProto.TENSOR)
    try:
        if node.domain != domain or any(each.type in held for each in node.attribute):
            node = _without_contents(node, domain)
        onnx.checker.check_node(node, context)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"{source} is not valid: {str(error).splitlines()[0]}") from None


def _without_contents(node: NodeProto, domain: str) -> NodeProto:
    """The checker would look for a subgraph's outer values, and for a tensor's file."""
    copy = NodeProto(op_type=node.op_type, domain=domain, input=node.input, output=node.output)
    for each in node.attribute:
        if each.type == AttributeProto.GRAPH:
            copy.attribute.add(name=each.name, type=each.type, g=GraphProto(name="subgraph"))
        elif each.type == AttributeProto.TENSOR:
            empty = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=[0])
            copy.attribute.add(name=each.name, type=each.type, t=empty)
        else:
            copy.attribute.append(each)
    return copy


def _anonymous(node: NodeProto, inputs: Sequence[Name]) -> NodeProto:
    """The node without its own names. It keeps only which inputs and outputs are there."""
    return NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        overload=node.overload,
        attribute=node.attribute,
        input=[f"input{at}" if name != ABSENT else "" for at, name in enumerate(inputs)],
        output=[f"output{at}" if name else "" for at, name in enumerate(node.output)],
    )
