"""Stop a loop that does not end. Rounding can stall the very sum that its condition waits for."""

from narrowcast.ir import Graph, Node, Source, make, placeholder, replay, rewrite, with_subgraphs
from narrowcast.ops.core import full

TRIP_LIMIT = Source(-2, "the limit on a loop's trips", "")
"""The `source` of the `IndexRangeError` that ends the run."""


def limited(graph: Graph, most_trips: int) -> Graph:
    """`graph`, in which a loop that decides its own end fails after `most_trips` trips."""

    def rule(node: Node, inputs: list[Node]) -> Node:
        node = with_subgraphs(node, inputs, lambda inner: limited(inner, most_trips))
        if node.op != "loop" or (node["trips"] is not None and node["trips"] <= most_trips):
            return node
        return with_subgraphs(node, inputs, checked)

    def checked(body: Graph) -> Graph:
        inputs = tuple(placeholder(*x.type) for x in body.inputs)
        go, *rest = replay(body, inputs)
        trip = make("check_index", inputs[0], size=most_trips, source=TRIP_LIMIT)
        is_checked = make("less_equal", full((), 0, trip.dtype).node, trip)
        return Graph(inputs, (make("and", go, is_checked), *rest))

    return rewrite(graph, rule)
