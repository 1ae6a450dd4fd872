"""Write a model's own functions out in line, as engines do: each inner node is an operation.

Invariant: whatever a body defines gets a name that nothing else in the model has, so a body can
neither read nor hide a value around its call. The model must have passed `check_extent`.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from narrowcast.errors import ModelError
from narrowcast.frontends.onnx.read.functions import (
    Opsets,
    UnusedNames,
    defined_in,
    domain_name,
    every_node,
    opsets_of,
    subgraphs_of,
)
from narrowcast.frontends.onnx.read.layers import layer_of
from narrowcast.frontends.onnx.read.registry import find_operator
from narrowcast.ir import Source
from narrowcast.support.limits import require_memory


class Origin(NamedTuple):
    """Where a node was written, which its place in the graph no longer tells."""

    callers: tuple[Source, ...]
    opsets: Opsets


class OwnFunctions:
    def __init__(self, model: ModelProto) -> None:
        self._by_name: dict[tuple[str, str, str], FunctionProto] = {
            (domain_name(x.domain), x.name, x.overload): x for x in model.functions
        }

    def called_by(self, node: NodeProto, opsets: Opsets) -> FunctionProto | None:
        """As in onnxruntime, an operator comes before a function of the same name."""
        domain = domain_name(node.domain)
        function = self._by_name.get((domain, node.op_type, node.overload))
        if function is None or find_operator(domain, node.op_type, opsets.get(domain, 1)):
            return None
        return function


def inline_functions(model: ModelProto) -> dict[str, Origin]:
    """Change `model` in place. Gives the origin of each node that came from a body, by its name."""
    if not model.functions:
        return {}
    inliner, main = _Inliner(model), GraphProto()
    inliner.write(model.graph.node, _FunctionCall(Origin((), opsets_of(model))), main)
    model.graph.ClearField("node")
    model.graph.node.extend([*inliner.shared.node, *main.node])
    model.ClearField("functions")
    imported = opsets_of(model)
    for origin in inliner.origins.values():
        for domain in sorted(origin.opsets.keys() - imported.keys()):
            imported[domain] = origin.opsets[domain]
            model.opset_import.add(domain=domain, version=imported[domain])
    return inliner.origins


@dataclass(frozen=True)
class _FunctionCall:
    """One call of a function. The main graph is the call with no callers."""

    origin: Origin
    values: ChainMap[str, str] = field(default_factory=ChainMap)
    """From the names in the body to those in the model."""
    attributes: Mapping[str, tuple[AttributeProto, _FunctionCall]] = field(default_factory=dict)
    """Each with the call in which it was written, whose values a graph in it reads."""

    def qualified(self, name: str) -> str:
        callers = self.origin.callers
        return f"{callers[-1].name}/{name}" if callers else name

    def resolved(self, attribute: AttributeProto) -> tuple[AttributeProto, _FunctionCall] | None:
        """None for a reference to an attribute that this call was not given."""
        if attribute.ref_attr_name and self.origin.callers:
            return self.attributes.get(attribute.ref_attr_name)
        return attribute, self


class _Inliner:
    def __init__(self, model: ModelProto) -> None:
        self.origins: dict[str, Origin] = {}
        self.shared = GraphProto()
        """Each constant of a body, once for all of its calls, since it may be a weight."""
        self._functions = OwnFunctions(model)
        self._constants: dict[tuple[int, str], str] = {}
        self._positions = itertools.count()
        nodes = list(every_node(model.graph.node))
        graphs = [model.graph, *(graph for node in nodes for graph in subgraphs_of(node))]
        self._node_names = UnusedNames(node.name for node in nodes)
        self._value_names = UnusedNames(name for graph in graphs for name in defined_in(graph))

    def write(self, nodes: Iterable[NodeProto], call: _FunctionCall, graph: GraphProto) -> None:
        for node in nodes:
            position = next(self._positions)
            name = str(node.name) or f"{node.op_type}#{position}"
            if function := self._functions.called_by(node, call.origin.opsets):
                self._expand(node, name, function, call, graph)
            else:
                self._copy(node, name, call, graph)

    def _copy(self, node: NodeProto, name: str, call: _FunctionCall, graph: GraphProto) -> None:
        # A few bytes can ask for a million copies of a long name or attribute.
        require_memory(4 * (node.ByteSize() + len(call.qualified(name))), "the functions' nodes")
        copy = graph.node.add()
        copy.CopyFrom(node)
        if call.origin.callers:
            copy.name = self._node_names.fresh(call.qualified(name))
            self.origins[copy.name] = call.origin
            copy.input[:] = [self._value(each, call) for each in node.input]
            copy.output[:] = [self._value(each, call) for each in node.output]
        if not any(each.ref_attr_name or each.HasField("g") for each in node.attribute):
            return
        copy.ClearField("attribute")
        for each in node.attribute:
            if resolved := call.resolved(each):
                self._attribute(*resolved, copy.attribute.add())
                copy.attribute[-1].name = each.name

    def _attribute(
        self, attribute: AttributeProto, call: _FunctionCall, copy: AttributeProto
    ) -> None:
        require_memory(attribute.ByteSize(), "the functions' attributes")
        copy.CopyFrom(attribute)
        if not attribute.HasField("g"):
            return
        graph = copy.g
        if call.origin.callers:
            own = {x: self._value_names.fresh(call.qualified(x)) for x in defined_in(graph)}
            call = replace(call, values=call.values.new_child(own))
            tensors = (*graph.initializer, *(each.values for each in graph.sparse_initializer))
            for each in (*graph.input, *graph.output, *graph.value_info, *tensors):
                each.name = self._value(each.name, call)
        graph.ClearField("node")
        self.write(attribute.g.node, call, graph)

    def _expand(
        self,
        node: NodeProto,
        name: str,
        function: FunctionProto,
        outer: _FunctionCall,
        graph: GraphProto,
    ) -> None:
        call = self._enter(node, name, function, outer)
        self._share_constants(function, call)
        computed = {each for inner in function.node for each in inner.output}
        copies = []
        for formal, actual in zip(function.output, node.output, strict=False):
            if actual and formal in computed and formal not in call.values:
                call.values[formal] = self._value(actual, outer)
            elif actual:  # It has a name already, as an input, a constant or an earlier output.
                copies.append((formal, self._value(actual, outer)))
        self.write((each for each in function.node if not _is_constant(each)), call, graph)
        for formal, actual in copies:
            self._copy(NodeProto(op_type="Identity", input=[formal]), "Identity", call, graph)
            graph.node[-1].output.append(actual)

    def _enter(
        self, node: NodeProto, name: str, function: FunctionProto, outer: _FunctionCall
    ) -> _FunctionCall:
        layer = "/".join([*(x.layer for x in outer.origin.callers[-1:]), layer_of(node) or name])
        caller = Source(-1, node.op_type, outer.qualified(name), outer.origin.callers, layer)
        if len(node.input) > len(function.input) or any(node.output[len(function.output) :]):
            raise ModelError(
                f"{caller}: expected at most {len(function.input)} inputs and "
                f"{len(function.output)} outputs; got {len(node.input)} and {len(node.output)}"
            )
        if again := [x for each in function.node for x in each.output if x in function.input]:
            raise ModelError(f"{caller} defines {again[0]!r}, which is already defined")
        actuals = itertools.chain((self._value(x, outer) for x in node.input), itertools.repeat(""))
        call = _FunctionCall(
            Origin((*caller.callers, caller), {**outer.origin.opsets, **opsets_of(function)}),
            ChainMap(dict(zip(function.input, actuals, strict=False))),
        )
        defaults = {each.name: (each, call) for each in function.attribute_proto}
        given = {each.name: found for each in node.attribute if (found := outer.resolved(each))}
        return replace(call, attributes=defaults | given)

    def _share_constants(self, function: FunctionProto, call: _FunctionCall) -> None:
        for node in filter(_is_constant, function.node):
            name = node.output[0]
            if (id(function), name) not in self._constants:
                self._copy(node, str(node.name) or name, call, self.shared)
                self._constants[id(function), name] = self._value(name, call)
            call.values[name] = self._constants[id(function), name]

    def _value(self, name: str, call: _FunctionCall) -> str:
        if not (name and call.origin.callers):
            return name
        if name not in call.values:
            call.values.maps[-1][name] = self._value_names.fresh(call.qualified(name))
        return call.values[name]


def _is_constant(node: NodeProto) -> bool:
    """Whether it gives the same value in every call."""
    is_constant = (domain_name(node.domain), node.op_type, len(node.output)) == ("", "Constant", 1)
    return is_constant and not any(each.ref_attr_name for each in node.attribute)
