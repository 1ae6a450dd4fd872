"""Write a graph's nodes in the forms that were chosen. Each keeps its name and its metadata."""

from collections.abc import Mapping

from onnx import GraphProto, NodeProto, helper

from narrowcast.formats import FLOAT32, Format
from narrowcast.frontends.onnx.read.functions import UnusedNames
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.write.blocks import summed_axes
from narrowcast.frontends.onnx.write.builder import Nodes
from narrowcast.frontends.onnx.write.constants import filler_of
from narrowcast.frontends.onnx.write.element_types import local_name, type_code
from narrowcast.frontends.onnx.write.epsilons import must_not_be_zero
from narrowcast.frontends.onnx.write.forms import ValueForm, ValueForms
from narrowcast.frontends.onnx.write.proto_graph import ProtoNode, ProtoScope
from narrowcast.frontends.onnx.write.protos import annotate, copy_fields
from narrowcast.frontends.onnx.write.upgrades import Upgrade, add_upgraded
from narrowcast.frontends.onnx.write.values import ValueWriter
from narrowcast.frontends.onnx.write.weights import tensor_of

_OPTIONAL_SCALES = 13
"""The opset from which Resize needs no `scales` if it has `sizes`."""


class GraphWriter:
    def __init__(
        self, forms: ValueForms, names: UnusedNames, values: ValueWriter, ranks: Mapping[Name, int]
    ) -> None:
        """`ranks` has the rank of those values whose upgrade depends on it."""
        self._forms, self._values, self._ranks = forms, values, ranks
        self._nodes = Nodes(names)
        self._shields: dict[str, str] = {}

    def write(self, scope: ProtoScope, graph: GraphProto) -> None:
        forms, values, nodes = self._forms, self._values, self._nodes
        rewritten = ("node", "initializer", "sparse_initializer", "input", "value_info")
        copy_fields(scope.proto, graph, but=rewritten)
        inputs = {*map(local_name, scope.body.inputs)}
        inputs.update(map(local_name, forms.original.defaults & scope.body.constants.keys()))
        graph.input.extend(each for each in scope.proto.input if each.name in inputs)
        for name in scope.body.inputs:
            values.reserve(name, ValueForm.DECLARED)
            values.derive(nodes, name)
        for name in scope.body.constants:
            values.literal(nodes, name, scope.constant_nodes.get(local_name(name)))
        for value in graph.input:
            if scope is forms.original.main and values.is_stored_narrow(value.name):
                value.type.tensor_type.elem_type = type_code(forms.fmt)
        for operation in scope.operations:
            if operation in forms.takes:
                self._operation(operation)
            else:
                for name in operation.results:
                    values.literal(nodes, name)
        if scope is not forms.original.main:
            self._name_outputs(scope, graph)
        graph.node.extend(nodes.written)
        given = {name for node in nodes.written for name in node.output}
        for name, annotation in forms.original.annotations(scope):
            for written, dtype in values.types_of(name).items():
                if written in given:
                    annotate(graph, annotation, written, type_code(dtype))

    def _name_outputs(self, scope: ProtoScope, graph: GraphProto) -> None:
        """Each output of a subgraph must be a value of its own, defined in it."""
        free = {name for node in self._nodes.written for name in node.output}
        for name, output in zip(scope.body.outputs, graph.output, strict=True):
            written = self._values.read(name, ValueForm.DECLARED)
            output.name = written if written in free else self._nodes.add("Identity", [written])
            free.discard(written)

    def _operation(self, operation: ProtoNode) -> None:
        forms, values = self._forms, self._values
        taken = list(zip(operation.node.inputs, forms.takes[operation], strict=False))
        node = NodeProto(input=self._inputs(operation, taken))
        copy_fields(operation.proto, node, but=("input", "output", "attribute"))
        node.output.extend(values.reserve(x, forms.gives[operation]) for x in operation.outputs)
        self._attributes(operation, node)
        for at, (name, _) in enumerate(taken if operation in forms.shielded else ()):
            if name not in forms.constants.origins:
                node.input[at] = self._shielded(node.input[at])
        for at in self._left_out(operation):
            node.input[at] = ""
        first = values.dtype(*taken[0]) if taken else forms.fmt
        rank = self._ranks.get(operation.node.inputs[0]) if taken else None
        upgrade = Upgrade(self._nodes, node, first, rank)
        is_wide = operation in forms.blocked or operation in forms.summed_wide
        if is_wide and forms.fmt != FLOAT32:
            upgrade.follow(0, "Cast", to=type_code(forms.fmt))
        upgrade.between(operation.node.opset, forms.opset)
        for name in operation.results:
            values.derive(self._nodes, name)

    def _inputs(self, operation: ProtoNode, taken: list[tuple[Name, ValueForm]]) -> list[str]:
        values, nodes = self._values, self._nodes
        if operation in self._forms.summed_wide:
            floats = self._forms.original.floats(operation.data)
            read = ((name, values.read(name, form)) for name, form in taken)
            return [values.widened(nodes, x) if name in floats else x for name, x in read]
        if not (fmt := self._forms.blocked.get(operation)):
            return [values.read(name, form) for name, form in taken]
        factors = zip(operation.node.inputs, summed_axes(operation) or (), strict=False)
        return [
            *(values.in_blocks(nodes, name, fmt, axis) for name, axis in factors),
            *(values.widened(nodes, values.read(name, form)) for name, form in taken[2:]),
        ]

    def _left_out(self, operation: ProtoNode) -> list[int]:
        """A Resize's empty scales or sizes, where shape inference could not see that they are."""
        forms, is_inner = self._forms, not isinstance(operation.results[0], str)
        if operation.proto.op_type != "Resize" or not is_inner or forms.opset < _OPTIONAL_SCALES:
            return []
        inputs = enumerate(operation.node.inputs)
        return [
            at
            for at, x in inputs
            if at > 1 and forms.constants.is_fixed(x) and not forms.constants.size(x)
        ]

    def _shielded(self, value: str) -> str:
        """The same value, behind two nodes that copy nothing if it comes from a cast."""
        writer = next((x for x in reversed(self._nodes.written) if value in x.output), None)
        if writer and writer.op_type == "Identity":  # An engine drops it before it fuses.
            shielded = self._shielded(writer.input[0])
            return value if shielded == writer.input[0] else shielded
        if not writer or writer.op_type != "Cast":
            return value
        if value not in self._shields:
            raised = add_upgraded(self._nodes, "Unsqueeze", value, self._forms.opset, axes=[0])
            lowered = add_upgraded(self._nodes, "Squeeze", raised, self._forms.opset, axes=[0])
            self._shields[value] = lowered
        return self._shields[value]

    def _attributes(self, operation: ProtoNode, node: NodeProto) -> None:
        forms, form = self._forms, self._forms.gives[operation]
        changed: dict[str, object] = {}
        if operation.role == "cast":
            source = self._values.dtype(operation.node.inputs[0], forms.takes[operation][0])
            result = self._values.dtype(operation.results[0], form)
            if isinstance(source, Format) and source == result:
                node.op_type = "Identity"
                return
            node.op_type = "Cast"
            changed["to"] = type_code(result)
        elif node.op_type == "ConstantOfShape":  # The original's filler may be in another file.
            changed["value"] = tensor_of(self._values.conversion(form)(filler_of(operation)))
        elif self._has_tiny_floor(operation):
            changed["min"] = forms.fmt.smallest_positive
        for each in operation.proto.attribute:
            if inner := operation.subgraphs.get(each.name):
                graph = node.attribute.add(name=each.name, type=each.type).g
                GraphWriter(forms, self._nodes.names, self._values, self._ranks).write(inner, graph)
            elif each.name not in changed:
                node.attribute.append(each)
        node.attribute.extend(helper.make_attribute(*item) for item in changed.items())

    def _has_tiny_floor(self, operation: ProtoNode) -> bool:
        """Whether an old Clip, whose limits are attributes, has an epsilon that would be 0."""
        forms = self._forms
        if operation.proto.op_type != "Clip" or operation not in forms.narrowed:
            return False
        is_tiny = 0 < operation.node.attributes.get("min", 0) < forms.fmt.smallest_positive
        return is_tiny and must_not_be_zero(forms.original, forms.constants, operation)
