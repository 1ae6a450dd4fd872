"""A model as the writer sees it: each node that the importer read, with the proto it came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto

from narrowcast.formats import Format, widens
from narrowcast.frontends.onnx.read.functions import UnusedNames, domain_name, opsets_of
from narrowcast.frontends.onnx.read.nodes import ABSENT, Name, SourceBody, SourceNode
from narrowcast.frontends.onnx.read.registry import Structural, find_operator
from narrowcast.frontends.onnx.read.source_graph import SourceGraph
from narrowcast.frontends.onnx.write.builder import names_beside
from narrowcast.frontends.onnx.write.element_types import Types, local_name, type_code, with_protos
from narrowcast.frontends.onnx.write.protos import FIRST_IR_WITH_PLAIN_INITIALIZERS
from narrowcast.ir import Node

SMALL = 64
"""A constant of up to this many elements is no weight, and costs no space."""

NodeRole = Literal["compute", "move", "cast", "structure"]
"""A structure directs control or holds sequences."""


@dataclass(frozen=True, eq=False)
class ProtoNode:
    node: SourceNode
    proto: NodeProto
    role: NodeRole
    outputs: tuple[Name, ...]
    """In the proto's positions, so some may be absent."""
    subgraphs: Mapping[str, ProtoScope]

    @property
    def id(self) -> int:
        return self.node.source.id

    @property
    def domain(self) -> str:
        return domain_name(self.proto.domain)

    @property
    def reads_only_shape(self) -> bool:
        return self.proto.op_type in ("Shape", "Size")

    @property
    def data(self) -> list[Name]:
        """The inputs that it computes with or moves."""
        inputs = enumerate(self.node.inputs)
        return [name for at, name in inputs if name != ABSENT and at not in self.node.positions]

    @property
    def results(self) -> list[Name]:
        return [name for name in self.outputs if name != ABSENT]


@dataclass(frozen=True, eq=False)
class ProtoScope:
    """The main graph or a subgraph."""

    body: SourceBody
    proto: GraphProto
    operations: list[ProtoNode]

    @cached_property
    def constant_nodes(self) -> dict[str, NodeProto]:
        """By the names of their values."""
        return {x.output[0]: x for x in self.proto.node if x.op_type == "Constant"}

    def nested(self) -> Iterator[ProtoScope]:
        """Itself, and every graph inside it."""
        yield self
        for operation in self.operations:
            for inner in operation.subgraphs.values():
                yield from inner.nested()

    def flattened(self) -> Iterator[ProtoNode]:
        """Every operation, each after those that it contains."""
        for operation in self.operations:
            for inner in operation.subgraphs.values():
                yield from inner.flattened()
            yield operation


class ProtoGraph:
    def __init__(self, source: SourceGraph) -> None:
        self.source = source
        self.main = self._scope(source.body, source.bare.graph)
        self.operations = list(self.main.flattened())
        standard = [x.node.opset for x in self.operations if not x.domain]
        self.opset = max([opsets_of(source.bare).get("", 1), *standard])
        """The oldest that has every node. One that was in a function has that function's."""
        self.literals: dict[Name, Node] = {
            name: value for x in self.main.nested() for name, value in x.body.constants.items()
        }
        """The initialisers, and the values of Constant nodes."""
        self.types = Types(source.bare, source.body)
        self.computing = [x for x in self.operations if x.role == "compute" and self.has_floats(x)]
        self.writers = {name: x for x in self.operations for name in x.results}
        self._readers: dict[Name, list[ProtoNode]] = defaultdict(list)
        for operation in self.operations:
            for name in operation.node.inputs:
                self._readers[name].append(operation)
        self.read = set(self._readers).union(*(x.body.outputs for x in self.main.nested()))
        has_defaults = source.bare.ir_version >= FIRST_IR_WITH_PLAIN_INITIALIZERS
        self.defaults: set[Name] = set(source.optional_inputs if has_defaults else ())
        """The initialisers that are inputs too, which a caller may feed."""
        self.settings = self.defaults - self._listed_weights()
        """Those of them that were made inputs on purpose, and so keep their types."""

    def names(self) -> UnusedNames:
        values = (*self.main.body.inputs, *self.literals)
        return names_beside(self.main.proto.node, map(local_name, values))

    def readers(self, operation: ProtoNode) -> list[ProtoNode]:
        """The nodes that read the elements of its results."""
        found = (x for name in operation.results for x in self._readers.get(name, ()))
        return [x for x in dict.fromkeys(found) if not x.reads_only_shape]

    def annotations(self, scope: ProtoScope) -> Iterator[tuple[Name, ValueInfoProto]]:
        """What a graph declares of its nodes' results, unless a wrong type shows it to be stale."""
        results = {local_name(name): name for x in scope.operations for name in x.results}
        for value in scope.proto.value_info:
            dtype = self.types.element(name := results.get(value.name, ABSENT))
            if dtype is not None and type_code(dtype) == value.type.tensor_type.elem_type:
                yield name, value

    def float_data(self, operation: ProtoNode) -> list[Name]:
        """The second input of a CastLike only names a type."""
        return self.floats(operation.data[: 1 if operation.role == "cast" else None])

    def has_floats(self, operation: ProtoNode) -> bool:
        return bool(self.floats([*operation.data, *operation.results]))

    def is_exact(self, cast: ProtoNode) -> bool:
        """Whether a cast is from a float to one that holds all of its values."""
        source, result = map(self.types.element, (cast.data[0], *cast.results))
        return isinstance(source, Format) and isinstance(result, Format) and widens(source, result)

    def floats(self, names: list[Name]) -> list[Name]:
        return [name for name in names if isinstance(self.types.element(name), Format)]

    def _listed_weights(self) -> set[Name]:
        """Some exporters list every initialiser as an input. One or two may be meant as such."""
        weights = {name for name in self.defaults if self.literals[name].size > SMALL}
        lists_all = all(x.name in self.defaults for x in self.main.proto.initializer)
        return weights if lists_all and len(weights) > 2 else set()

    def _scope(self, body: SourceBody, graph: GraphProto) -> ProtoScope:
        operations = []
        for node, proto in with_protos(body, graph):
            subgraphs = {
                each.name: self._scope(node.attributes[each.name], each.g)
                for each in proto.attribute
                if each.type == AttributeProto.GRAPH and node.bodies
            }
            results = {local_name(name): name for name in node.outputs}
            outputs = tuple(results.get(name, ABSENT) for name in proto.output)
            operations.append(ProtoNode(node, proto, _role(node, proto), outputs, subgraphs))
        return ProtoScope(body, graph, operations)


def _role(node: SourceNode, proto: NodeProto) -> NodeRole:
    if definition := find_operator(domain_name(proto.domain), proto.op_type, node.opset):
        operator = definition(node.attributes)
        return "structure" if isinstance(operator, Structural) else operator.role
    return "compute"
