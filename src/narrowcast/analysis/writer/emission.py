"""Write a graph's nodes in the types of a plan. Each keeps its name and its metadata."""

from collections.abc import Mapping

from onnx import GraphProto, NodeProto, helper

from narrowcast.analysis.writer.builder import Names, Nodes
from narrowcast.analysis.writer.constants import filler_of
from narrowcast.analysis.writer.element_types import local_name, type_code
from narrowcast.analysis.writer.operations import Operation, Scope
from narrowcast.analysis.writer.plan import Form, Plan
from narrowcast.analysis.writer.protos import copy_fields
from narrowcast.analysis.writer.upgrades import Upgrade
from narrowcast.analysis.writer.values import ValueWriter
from narrowcast.analysis.writer.weights import rounded, tensor_of
from narrowcast.importer.nodes import Name


class GraphWriter:
    def __init__(
        self, plan: Plan, names: Names, values: ValueWriter, ranks: Mapping[Name, int]
    ) -> None:
        """`ranks` has the rank of those values of the main graph whose upgrade depends on it."""
        self._plan, self._values, self._ranks = plan, values, ranks
        self._nodes = Nodes(names)
        self._widened: dict[str, str] = {}

    def write(self, scope: Scope, graph: GraphProto) -> None:
        plan, values, nodes = self._plan, self._values, self._nodes
        rewritten = ("node", "initializer", "sparse_initializer", "input", "value_info")
        copy_fields(scope.proto, graph, but=rewritten)
        inputs = {*map(local_name, scope.body.inputs)}
        inputs.update(map(local_name, plan.settings & scope.body.constants.keys()))
        graph.input.extend(each for each in scope.proto.input if each.name in inputs)
        for name in scope.body.inputs:
            values.reserve(name, Form.DECLARED)
            values.derive(nodes, name)
        origins = {x.output[0]: x for x in scope.proto.node if x.op_type == "Constant"}
        for name in scope.body.constants:
            values.literal(nodes, name, origins.get(local_name(name)))
        for operation in scope.operations:
            if operation in plan.takes:
                self._operation(operation)
            else:
                for name in operation.results:
                    values.literal(nodes, name)
        if scope is not plan.program.main:
            self._name_outputs(scope, graph)
        graph.node.extend(nodes.written)

    def _name_outputs(self, scope: Scope, graph: GraphProto) -> None:
        """Each output of a subgraph must be a value of its own, defined in it."""
        free = {name for node in self._nodes.written for name in node.output}
        for name, output in zip(scope.body.outputs, graph.output, strict=True):
            written = self._values.read(name, Form.DECLARED)
            output.name = written if written in free else self._nodes.add("Identity", [written])
            free.discard(written)

    def _operation(self, operation: Operation) -> None:
        plan, values = self._plan, self._values
        taken = list(zip(operation.node.inputs, plan.takes[operation], strict=False))
        node = NodeProto(input=[values.read(name, form) for name, form in taken])
        copy_fields(operation.proto, node, but=("input", "output", "attribute"))
        node.output.extend(values.reserve(x, plan.gives[operation]) for x in operation.outputs)
        self._attributes(operation, node)
        if operation.role == "function" and operation in plan.narrowed:
            self._call_wide(operation, node, taken)
        else:
            first = values.dtype(*taken[0]) if taken else plan.fmt
            rank = self._ranks.get(operation.node.inputs[0]) if taken else None
            upgrade = Upgrade(self._nodes, node, first, rank)
            upgrade.between(operation.node.opset, plan.opset)
        for name in operation.results:
            values.derive(self._nodes, name)

    def _attributes(self, operation: Operation, node: NodeProto) -> None:
        plan, form = self._plan, self._plan.gives[operation]
        changed: dict[str, object] = {}
        if operation.role == "cast":
            if plan.is_copy(operation):
                node.op_type = "Identity"
                return
            node.op_type = "Cast"
            changed["to"] = type_code(self._values.dtype(operation.results[0], form))
        elif node.op_type == "ConstantOfShape" and form != Form.DECLARED:
            filler = rounded(filler_of(operation), plan.fmt, clamp=form == Form.CLAMPED)
            changed["value"] = tensor_of(filler)
        for each in operation.proto.attribute:
            if inner := operation.subgraphs.get(each.name):
                graph = node.attribute.add(name=each.name, type=each.type).g
                GraphWriter(plan, self._nodes.names, self._values, self._ranks).write(inner, graph)
            elif each.name not in changed:
                node.attribute.append(each)
        node.attribute.extend(helper.make_attribute(*item) for item in changed.items())

    def _call_wide(
        self, operation: Operation, node: NodeProto, taken: list[tuple[Name, Form]]
    ) -> None:
        """A function is one operation: its body is wide, between rounded operands and results."""
        plan, nodes = self._plan, self._nodes
        for at, (name, form) in enumerate(taken):
            if form != Form.DECLARED:
                narrow, to = node.input[at], type_code(self._values.dtype(name, Form.DECLARED))
                if narrow not in self._widened:
                    self._widened[narrow] = nodes.add("Cast", [narrow], to=to)
                node.input[at] = self._widened[narrow]
        nodes.written.append(node)
        for at, name in enumerate(operation.outputs):
            if plan.rounding_of(name) != Form.DECLARED:
                narrow, node.output[at] = node.output[at], nodes.names.fresh(node.output[at])
                nodes.add("Cast", [node.output[at]], narrow, to=type_code(plan.fmt))
