"""Add nodes and initialisers to a model, under names that nothing else in it has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper

from narrowcast.frontends.onnx.read.functions import UnusedNames, every_node
from narrowcast.frontends.onnx.write.storage import Recoding, Storage
from narrowcast.frontends.onnx.write.weights import Elements, tensor_of


def names_beside(nodes: Sequence[NodeProto], others: Iterable[str] = ()) -> UnusedNames:
    taken = set(others)
    for node in every_node(nodes):
        taken.update((node.name, *node.input, *node.output))
        for graph in (x.g for x in node.attribute if x.type == AttributeProto.GRAPH):
            taken.update(x.name for x in (*graph.input, *graph.initializer))
    return UnusedNames(taken)


class Nodes:
    """The nodes of one graph, in order."""

    def __init__(self, names: UnusedNames) -> None:
        self.names = names
        self.written: list[NodeProto] = []

    def add(self, op: str, inputs: Sequence[str], output: str = "", **attributes: Any) -> str:
        """Add a node with one output, and return the output's name."""
        output = output or self.names.fresh(f"{inputs[0]}_{op.lower()}")
        name = self.names.fresh(f"{output}/{op}")
        self.written.append(helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def constant(self, values: Elements, hint: str) -> str:
        return self.add("Constant", [], self.names.fresh(hint), value=tensor_of(values))


class Initializers:
    """The main graph's initialisers, which its subgraphs can read too. Equal ones are shared."""

    def __init__(self, graph: GraphProto, storage: Storage) -> None:
        self._graph, self._storage = graph, storage
        self._by_contents: dict[object, str] = {}

    def add(
        self, values: Elements, name: str, convert: Recoding = np.asarray, *, is_shared: bool = True
    ) -> str:
        """The name of an initialiser that has `convert(values)`, which is `name` if it is new."""
        tensor, contents = self._storage.store(values, convert)
        if is_shared and self._by_contents.setdefault(contents, name) != name:
            return self._by_contents[contents]
        self._graph.initializer.append(tensor)
        self._graph.initializer[-1].name = name
        return name
