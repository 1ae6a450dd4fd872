"""Insert nodes into a graph that has been written."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from onnx import GraphProto, NodeProto

from narrowcast.analysis.writer.builder import Names, Nodes


@contextmanager
def rebuilt(graph: GraphProto) -> Iterator[tuple[list[NodeProto], Nodes]]:
    """Copies of the graph's nodes, and the empty list that replaces them when the block ends."""
    taken = [value.name for value in (*graph.input, *graph.initializer)]
    nodes = Nodes(Names(graph.node, taken))
    yield list(map(copy.deepcopy, graph.node)), nodes
    del graph.node[:]
    graph.node.extend(nodes.written)
