"""What tells one draw of a random node from another: its name, the call, and the trips around it.

Invariant: none of these depends on where the node stands in its graph, so a model that has been
converted draws what its original draws, given the same seed.
"""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from narrowcast.frontends.onnx.read.functions import UnusedNames, domain_name, every_node
from narrowcast.frontends.onnx.read.nodes import SEED, Name

_ALWAYS_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def is_random(node: NodeProto) -> bool:
    """Whether it may draw. A Dropout does only if its third input says that it trains."""
    may_train = node.op_type == "Dropout" and any(node.input[2:])
    return not domain_name(node.domain) and (may_train or node.op_type in _ALWAYS_RANDOM)


def counters_of(node: NodeProto, trips: Sequence[Name]) -> tuple[Name, ...]:
    """The values that a node's draws change with. A seed of its own replaces the call's."""
    if not is_random(node):
        return ()
    return (*trips,) if any(each.name == "seed" for each in node.attribute) else (SEED, *trips)


def nameless_draws(graph: GraphProto) -> list[NodeProto]:
    """The random nodes that have no name, or that of an earlier one."""
    nodes = list(filter(is_random, every_node(graph.node)))
    owners = {node.name: node for node in reversed(nodes) if node.name}
    return [node for node in nodes if owners.get(node.name) is not node]


def name_draws(graph: GraphProto) -> None:
    """Name each after its result. A converter may rename that value, but keeps a node's name."""
    names = UnusedNames(node.name for node in every_node(graph.node))
    for node in nameless_draws(graph):
        node.name = names.fresh(node.name or f"{node.op_type}#{next(iter(node.output), '')}")
