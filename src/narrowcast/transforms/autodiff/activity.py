"""Which values depend on which inputs, as far as derivatives can tell.

A dependence is a bit mask over a graph's inputs. It stops at comparisons, at casts to integers,
and at partial derivatives that are zero. It goes on through the bits of a float, so that making a
float from them again is an error, and not a silent zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import compress
from operator import or_
from typing import NamedTuple

from narrowcast.errors import UnsupportedError
from narrowcast.formats import BOOL, kind
from narrowcast.ir import Graph, Node
from narrowcast.transforms.autodiff.custom import custom_rule_of
from narrowcast.transforms.autodiff.elementwise import derivative_of
from narrowcast.transforms.autodiff.steps import ResultSlot, slot, steps


class Flow(NamedTuple):
    """Which operands and results of a node have derivatives that matter."""

    operands: list[bool]
    results: list[bool]


def flows(graph: Graph, active: Sequence[bool], wanted: Sequence[bool]) -> dict[Node, Flow]:
    """The nodes on a path from an active input to a wanted output."""
    masks = _masks(graph, active)
    needed = set(map(slot, compress(graph.outputs, wanted)))
    found = {}
    for node in reversed(steps(graph)):
        reached = [(node, index) in needed for index in range(len(_reads(node)))]
        through = flow(node, [masks[slot(x)] > 0 for x in node.inputs], reached)
        if any(through.results):
            found[node] = through
            needed.update(map(slot, compress(node.inputs, through.operands)))
    return found


def flow(node: Node, active: Sequence[bool], wanted: Sequence[bool]) -> Flow:
    """The active operands that reach a wanted result, and the wanted results that they reach."""
    reads = _reads(node)
    reached = reduce(or_, compress(reads, wanted), 0)
    return Flow(
        [flag and bool(reached >> position & 1) for position, flag in enumerate(active)],
        [flag and _union(active, mask) > 0 for flag, mask in zip(wanted, reads, strict=True)],
    )


def carried_on_the_way(loop: Node, active: Sequence[bool], wanted: Sequence[bool]) -> list[bool]:
    """The carried values of a loop that depend on an active operand and reach a wanted result.

    One may be on the way even if its first value is not active and its last is not wanted.
    """
    depend = flow(loop, active, [True] * len(wanted)).results
    reach = flow(loop, [True] * len(active), wanted).operands
    return [depend[at] and reach[1 + at] for at in range(loop["carries"])]


def refuse_bits(node: Node, active: Sequence[bool]) -> None:
    """A float that is made from the bits of one being differentiated has no derivative to give."""
    if node.op == "bitcast" or any(kind(x.dtype) != "f" for x in compress(node.inputs, active)):
        raise UnsupportedError(
            "expected an operation with a derivative; got one that makes a float from the bits or "
            "integer codes of another. Use custom_vjp to give it one, or stop_gradient"
        )


def _masks(graph: Graph, of_inputs: Sequence[int]) -> dict[ResultSlot, int]:
    """The mask of every value in `graph`, given those of its inputs."""
    found = dict(zip(map(slot, graph.inputs), of_inputs, strict=True))
    for node in steps(graph):
        masks = [found[slot(operand)] for operand in node.inputs]
        found |= {(node, index): _union(masks, reads) for index, reads in enumerate(_reads(node))}
    return found


def _union(masks: Sequence[int], chosen: int) -> int:
    return reduce(or_, (mask for at, mask in enumerate(masks) if chosen >> at & 1), 0)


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
    found = _masks(graph, [1 << position for position in range(len(graph.inputs))])
    return [found[slot(output)] for output in graph.outputs]


def _loop_reads(body: Graph, carries: int) -> list[int]:
    """The body's inputs line up with the loop's operands; its outputs are `go` and the results."""
    once, masks = _graph_reads(body)[1:], [0, *(2 << at for at in range(len(body.inputs) - 1))]
    while True:
        after = [_union(masks, reads) for reads in once]
        carried = list(map(or_, masks[1 : carries + 1], after))
        if carried == masks[1 : carries + 1]:
            return carried + after[carries:]
        masks[1 : carries + 1] = carried
