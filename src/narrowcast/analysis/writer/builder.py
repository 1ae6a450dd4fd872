"""Add nodes and initialisers to a model, under names that nothing else in it has."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper

from narrowcast.analysis.writer.weights import Values, tensor_of
from narrowcast.importer.functions import every_node


class Names:
    def __init__(self, nodes: Sequence[NodeProto], others: Iterable[str] = ()) -> None:
        self._taken = set(others)
        for node in every_node(nodes):
            self._taken.update((node.name, *node.input, *node.output))
            for graph in (x.g for x in node.attribute if x.type == AttributeProto.GRAPH):
                self._taken.update(x.name for x in (*graph.input, *graph.initializer))

    def fresh(self, hint: str) -> str:
        numbered = (f"{hint}_{number}" for number in itertools.count(2))
        name = next(x for x in itertools.chain([hint], numbered) if x not in self._taken)
        self._taken.add(name)
        return name


class Nodes:
    """The nodes of one graph or function, in order."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.written: list[NodeProto] = []

    def add(self, op: str, inputs: Sequence[str], output: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return the output's name."""
        output = output or self.names.fresh(f"{inputs[0]}_{op.lower()}")
        name = self.names.fresh(f"{output}/{op}")
        self.written.append(helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def constant(self, values: Values, hint: str) -> str:
        return self.add("Constant", [], self.names.fresh(hint), value=tensor_of(values))


class Initializers:
    """The main graph's initialisers, which its subgraphs can read too. Equal ones are shared."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph = graph
        self._by_contents: dict[tuple[object, ...], str] = {}

    def add(self, values: Values, name: str) -> str:
        self._graph.initializer.append(tensor_of(values, name))
        return name

    def shared(self, values: Values, name: str) -> str:
        """The name of an initialiser with these values, which is `name` if it is new."""
        contents = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        key = (values.dtype, values.shape, hashlib.sha256(contents.data).digest())
        if key not in self._by_contents:
            self._by_contents[key] = self.add(values, name)
        return self._by_contents[key]
