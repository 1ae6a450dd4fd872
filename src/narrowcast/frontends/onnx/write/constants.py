"""The values of a model that depend on no input, and those that are only picked from them."""

from collections.abc import Iterable

import numpy as np

from narrowcast.formats import FLOAT32
from narrowcast.frontends.onnx.read.binding import Binder, evaluated, tensor
from narrowcast.frontends.onnx.read.nodes import Name, needed
from narrowcast.frontends.onnx.read.streams import is_random
from narrowcast.frontends.onnx.write.proto_graph import SMALL, ProtoGraph, ProtoNode
from narrowcast.frontends.onnx.write.weights import (
    Elements,
    Extremes,
    combined,
    extremes,
    values_of,
)
from narrowcast.transforms.precision.narrowing import Narrowing


class Constants:
    def __init__(self, original: ProtoGraph) -> None:
        self._original = original
        self.origins: dict[Name, frozenset[Name]] = {x: frozenset([x]) for x in original.literals}
        """For each constant, the literals that it follows from."""
        self.tables: dict[Name, frozenset[Name]] = dict(self.origins)
        """For each value whose elements are constants, the ones from which it picks them."""
        self._values = {name: values_of(literal) for name, literal in original.literals.items()}
        self._sizes: dict[Name, int] = {}
        self._extremes: dict[Name, Extremes] = {}
        folded_ids = Narrowing(FLOAT32).recipe(original.source.outline).constants
        for operation in original.operations:
            self._add(operation, operation.id in folded_ids)

    def _add(self, operation: ProtoNode, is_folded: bool) -> None:
        node, data, results = operation.node, operation.data, operation.results
        # A random operator may read no input, and must still draw anew in another runtime.
        is_folded = is_folded or operation.proto.op_type == "If"
        is_steady = is_folded and not is_random(operation.proto)
        if is_steady and node.reads <= self.origins.keys():
            self.origins |= dict.fromkeys(results, _union(self.origins[x] for x in node.reads))
            self.tables |= {name: frozenset([name]) for name in results}
            if operation.role == "cast" and self._original.is_exact(operation):
                self.tables[results[0]] = self.tables[data[0]]
        if operation.proto.op_type == "ConstantOfShape":
            filler = (-1, f"filler {node.source.id}")
            self._values[filler] = filler_of(operation)
            self.tables[results[0]] = frozenset([filler])
        elif operation.role == "move" and data and self.tables.keys() >= set(data):
            self.tables |= dict.fromkeys(results, _union(self.tables[name] for name in data))

    def is_fixed(self, name: Name) -> bool:
        """Whether a value is a constant that no caller can change."""
        origins = self.origins.get(name)
        return origins is not None and origins.isdisjoint(self._original.defaults)

    def value(self, name: Name) -> Elements:
        """A constant, computed in the model's own types. A large one is not kept."""
        if name in self._values:
            return self._values[name]
        nodes = needed([operation.node for operation in self._original.operations], [name])
        binder = Binder(self._original.literals, nodes)
        binder.run()
        value = values_of(evaluated(tensor(binder.values[name])))
        self._sizes[name] = value.size
        if value.size <= SMALL:
            self._values[name] = value
        return value

    def size(self, name: Name) -> int:
        return self._sizes[name] if name in self._sizes else self.value(name).size

    def growth(self, name: Name) -> float:
        """How many more bytes a constant takes in 16 bits than what it is computed from."""
        return 2 * self.size(name) - sum(self.value(x).nbytes for x in self.origins[name])

    def extremes(self, name: Name) -> Extremes:
        """Of all the elements that a table may have."""
        for each in self.tables[name] - self._extremes.keys():
            self._extremes[each] = extremes(self.value(each))
        return combined(self._extremes[each] for each in self.tables[name])


def filler_of(constant_of_shape: ProtoNode) -> Elements:
    value = constant_of_shape.node.attributes.get("value")
    return np.zeros(1, np.float32) if value is None else values_of(value.node)


def _union(sets: Iterable[frozenset[Name]]) -> frozenset[Name]:
    return frozenset[Name]().union(*sets)
