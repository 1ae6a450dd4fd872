"""The weights of a model, and the nodes that read them.

Invariant: once all of a weight's readers take it in another form, nothing needs its constants. So a
constant that some other node reads too is no weight, since packing it would only add to the file.
"""

from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np

from narrowcast.api.program import Weight, WeightRole
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from narrowcast.frontends.onnx.read.nodes import Name
from narrowcast.frontends.onnx.write.element_types import local_name
from narrowcast.frontends.onnx.write.proto_graph import ProtoGraph, ProtoNode
from narrowcast.frontends.onnx.write.weights import Elements, extremes, values_of

LEAST = 1024
"""Fewer elements than this save less than the nodes that would unpack them take."""

_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
_ROWS_AT_A_TIME = 512


class Reader(NamedTuple):
    operation: ProtoNode
    role: WeightRole
    literal: Name
    matrix: Elements
    """A view of the literal, whose rows are output channels or a table's entries."""
    shape: tuple[int, ...]
    """Of its operand."""
    is_transposed: bool
    """Whether its operand is the transpose of `matrix`."""

    @property
    def at(self) -> int:
        return 0 if self.role == "table" else 1


class Found(NamedTuple):
    weight: Weight
    readers: list[Reader]


def find_weights(graph: ProtoGraph, allowed: Set[int]) -> dict[str, Found]:
    """By name, in the order of the graph. Only the `allowed` operations may read a packed one."""
    readers = [x for each in graph.operations if each.id in allowed for x in _reader(graph, each)]
    needed = needed_values(graph, readers) | graph.settings
    groups: list[list[Reader]] = []
    for reader in (x for x in readers if x.literal not in needed):
        if group := next((x for x in groups if _is_same(x[0].matrix, reader.matrix)), None):
            group.append(reader)
        elif _is_finite(reader.matrix):
            groups.append([reader])
    found: dict[str, Found] = {}
    for group in groups:
        first, name = group[0], local_name(group[0].literal)
        name = f"{name}#{first.operation.id}" if name in found else name
        fmt = graph.literals[first.literal].dtype
        assert isinstance(fmt, Format)
        rows, depth = first.matrix.shape
        roles = {x.operation.id: x.role for x in group}
        layer, copies = first.operation.node.source.layer, len({x.literal for x in group})
        found[name] = Found(Weight(name, layer, (rows, depth), roles, fmt, copies), group)
    return found


def needed_values(graph: ProtoGraph, packed: list[Reader]) -> set[Name]:
    """Those that the outputs depend on, once these readers no longer read their weights."""
    skipped = {x.operation: x.at for x in packed}
    needed = {name for scope in graph.main.nested() for name in scope.body.outputs}
    for operation in reversed(graph.operations):
        if not needed.isdisjoint(operation.results):
            inputs = enumerate(operation.node.inputs)
            needed.update(name for at, name in inputs if at != skipped.get(operation))
            needed.update(*(x.free for x in operation.node.bodies if not operation.subgraphs))
    return needed


def _reader(graph: ProtoGraph, operation: ProtoNode) -> Iterator[Reader]:
    op, inputs, attributes = (
        operation.proto.op_type,
        operation.node.inputs,
        operation.node.attributes,
    )
    roles: dict[str, WeightRole] = {
        **dict.fromkeys(("MatMul", "Gemm"), "factor"),
        "Gather": "table",
        "Conv": "filter",
    }
    if operation.domain or op not in roles or attributes.get("transA") or attributes.get("axis"):
        return
    role = roles[op]
    if not (origin := _origin(graph, inputs[0 if role == "table" else 1])):
        return
    literal, values = origin
    if values.size < LEAST or (values.ndim != 2 and role != "filter"):
        return
    is_transposed = role == "factor" and not attributes.get("transB")
    matrix = values.T if is_transposed else values.reshape(len(values), -1)
    yield Reader(operation, role, literal, matrix, values.shape, is_transposed)


def _origin(graph: ProtoGraph, name: Name) -> tuple[Name, Elements] | None:
    """The literal of which a value is a copy or a transpose, and the value as a view of it."""
    if graph.types.element(name) not in _FLOATS:
        return None
    if name in graph.literals:
        return name, values_of(graph.literals[name])
    writer = graph.writers.get(name)
    op = writer.proto.op_type if writer and not writer.domain else None
    if writer is None or op not in ("Transpose", "Identity", "Cast"):
        return None
    if not (origin := _origin(graph, writer.node.inputs[0])):
        return None
    if op == "Transpose":
        return origin[0], origin[1].transpose(writer.node.attributes.get("perm"))
    return origin if op == "Identity" or graph.is_exact(writer) else None


def _is_same(a: Elements, b: Elements) -> bool:
    starts = range(0, len(a), _ROWS_AT_A_TIME)
    pieces = (slice(1), *(slice(start, start + _ROWS_AT_A_TIME) for start in starts))
    return a.shape == b.shape and all(np.array_equal(a[rows], b[rows]) for rows in pieces)


def _is_finite(matrix: Elements) -> bool:
    """A table of masks has to stay as it is."""
    return not extremes(matrix.T if matrix.flags.f_contiguous else matrix).has_infinity
