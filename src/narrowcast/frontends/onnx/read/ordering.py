"""Put a graph's nodes in an order of evaluation, which ONNX asks for and onnxruntime does not.

Invariant: a node moves only to come before one that reads it, so a graph that is in order stays as
it is. A value that no node defines is left for the reader to refuse.
"""

from collections import ChainMap
from collections.abc import Iterator

from onnx import GraphProto, NodeProto

from narrowcast.errors import ModelError
from narrowcast.frontends.onnx.read.functions import defined_in, given_to, subgraphs_of

Visible = ChainMap[str, None]


def is_in_order(graph: GraphProto) -> bool:
    return all(order == sorted(order) for _, order in _orders(graph, ChainMap()))


def put_in_order(graph: GraphProto) -> None:
    for each, order in list(_orders(graph, ChainMap())):
        # Sorting moves no contents, and a node keeps its `id` for as long as it is held.
        nodes = list(each.node)
        ranks = {id(nodes[at]): rank for rank, at in enumerate(order)}
        each.node.sort(key=lambda node: ranks[id(node)])


def _orders(graph: GraphProto, outer: Visible) -> Iterator[tuple[GraphProto, list[int]]]:
    """The graph and each one inside it, with the positions of its nodes in their new order."""
    nodes, visible = list(graph.node), outer.new_child(dict.fromkeys(given_to(graph)))
    writers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    order: dict[int, None] = {}
    for first in range(len(nodes)):
        waiting = {} if first in order else {first: _reads(nodes[first])}
        while waiting:
            at = next(reversed(waiting))
            name = next((x for x in waiting[at] if x in writers and x not in visible), None)
            if name is None:
                for inner in subgraphs_of(nodes[at]):
                    yield from _orders(inner, visible)
                visible.update(dict.fromkeys(nodes[at].output))
                order[waiting.popitem()[0]] = None
            elif writers[name] in waiting:
                raise _cycle(nodes, list(waiting), writers[name])
            else:
                waiting[writers[name]] = _reads(nodes[writers[name]])
    yield graph, list(order)


def _reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs read from outside."""
    yield from node.input
    for graph in subgraphs_of(node):
        own = set(defined_in(graph))
        yield from (name for inner in graph.node for name in _reads(inner) if name not in own)
        yield from (value.name for value in graph.output if value.name not in own)


def _cycle(nodes: list[NodeProto], waiting: list[int], start: int) -> ModelError:
    """Each of `waiting` reads the next, and the last reads `start`."""
    first, second = [*waiting[waiting.index(start) :], start][:2]
    node = nodes[first]
    name = next(x for x in _reads(node) if x and x in nodes[second].output)
    return ModelError(
        f"{node.op_type} at {node.name or node.output[0]} reads {name!r}, which no earlier node "
        "defines, nor could: the nodes form a cycle"
    )
