"""Taps: extra outputs that observe the values of source operations.

A tap is added before fusion, so a statistic is computed while its value is still in cache, and
the value itself is never kept.
"""

from collections.abc import Callable, Sequence

from narrowcast.ir import Graph, Node, Source


def tap(
    graph: Graph, observe: Callable[[Source, Node], Sequence[Node]]
) -> tuple[Graph, list[Source]]:
    """`graph` with further outputs: whatever `observe` makes of each source operation's result.

    Also returns the source operation that each new output observes.
    """
    taps = [
        (source, observed)
        for node in graph.nodes
        if node.op == "result" and (source := node.inputs[0].source)
        for observed in observe(source, node)
    ]
    outputs = (*graph.outputs, *(observed for _, observed in taps))
    return Graph(graph.inputs, outputs), [source for source, _ in taps]
