"""Which values depend on which inputs, as far as derivatives can tell.

A dependence is a bit mask over a graph's inputs. It stops at comparisons, at casts to integers,
and at partial derivatives that are zero. It goes on through the bits of a float, so that making a
float from them again is an error, and not a silent zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import or_

from narrowcast.autodiff.common import derivative_of
from narrowcast.autodiff.custom import custom_rule_of
from narrowcast.formats import BOOL, kind
from narrowcast.ir import BUNDLES, Graph, Node


def dependences(graph: Graph, masks: Sequence[int]) -> dict[Node, int]:
    """The mask of every value in `graph`, given those of its inputs."""
    found = dict(zip(graph.inputs, masks, strict=True))
    bundles: dict[Node, list[int]] = {}
    for node in graph.nodes:
        if node.op == "result":
            found[node] = bundles[node.inputs[0]][node["index"]]
        elif node.op != "input":
            bundles[node] = result_masks(node, [found[operand] for operand in node.inputs])
            if node.op not in BUNDLES:
                found[node] = bundles[node][0]
    return found


def result_masks(node: Node, masks: Sequence[int]) -> list[int]:
    """The mask of each result of `node`, given those of its operands."""
    return [_union(masks, reads) for reads in _reads(node)]


def _union(masks: Sequence[int], chosen: int) -> int:
    return reduce(or_, (mask for at, mask in enumerate(masks) if chosen >> at & 1), 0)


def reached_operands(node: Node, wanted: Sequence[bool]) -> list[bool]:
    """Which operands the wanted results depend on."""
    reads = reduce(or_, (mask for mask, flag in zip(_reads(node), wanted, strict=True) if flag), 0)
    return [bool(reads >> position & 1) for position in range(len(node.inputs))]


def _reads(node: Node) -> Sequence[int]:
    """For each result of `node`, a mask over its operands."""
    if node.op == "cast" and kind(node.dtype) != "f":
        return [node.dtype != BOOL and kind(node.inputs[0].dtype) != "f"]
    if custom_rule_of(node):  # Its operands are the arguments, and then its results.
        count = len(node["composite"].body.outputs)
        return [2 ** (len(node.inputs) - count) - 1] * count
    if derivative := derivative_of(node):
        return [sum(1 << at for at, rule in enumerate(rules) if rule) for rules in derivative]
    if node.op == "call":
        return _graph_reads(node["composite"].body)
    if node.op == "cond":
        pairs = zip(_graph_reads(node["if_true"]), _graph_reads(node["if_false"]), strict=True)
        return [(either | other) << 1 for either, other in pairs]
    if node.op == "loop":
        return _loop_reads(node["body"], node["carries"])
    return [0 if node.dtype == BOOL or node.op == "sort" else 2 ** len(node.inputs) - 1]


@lru_cache(maxsize=2048)
def _graph_reads(graph: Graph) -> list[int]:
    found = dependences(graph, [1 << position for position in range(len(graph.inputs))])
    return [found[output] for output in graph.outputs]


def _loop_reads(body: Graph, carries: int) -> list[int]:
    """The body's inputs line up with the loop's operands, and its outputs with `go` and the results."""
    once, masks = _graph_reads(body)[1:], [0, *(2 << at for at in range(len(body.inputs) - 1))]
    while True:
        after = [_union(masks, reads) for reads in once]
        carried = list(map(or_, masks[1 : carries + 1], after))
        if carried == masks[1 : carries + 1]:
            return carried + after[carries:]
        masks[1 : carries + 1] = carried
