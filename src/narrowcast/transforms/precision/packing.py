"""Which operands of an operation are weights, and its body with those rounded to their format.

A weight is a fixed array that a product multiplies by something that is not fixed, or a fixed
matrix whose rows are looked up. That is read from the body, and so holds for every front end.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from narrowcast.formats import Format
from narrowcast.formats.weights import WeightFormat
from narrowcast.ir import Composite, Node, make, rewrite
from narrowcast.ir.contraction import windows_of
from narrowcast.ops.core import reshaped
from narrowcast.ops.moving.shapes import swapaxes
from narrowcast.ops.weights import round_weights
from narrowcast.trace import Tracer
from narrowcast.trace.operation import inside_body

SMALL = 64
"""An array of up to this many elements is no weight."""

_VIEWS = ("reshape", "transpose", "broadcast", "cast")


class Use(NamedTuple):
    operand: int
    """Of the operation."""
    side: int
    """Which input of the primitive it has become."""
    depth: int
    """The length of the rows along which its blocks lie."""


@lru_cache(maxsize=2048)
def weight_uses(composite: Composite, fixed: frozenset[int]) -> Mapping[Node, Use]:
    """The primitives that read a weight, given which operands are fixed."""
    inputs = ((at, composite.body.inputs[at]) for at in fixed)
    views = {
        x: at
        for at, x in inputs
        if isinstance(x.dtype, Format) and len(x.shape) > 1 and x.size > SMALL
    }
    uses = {}
    for node in composite.body.nodes:
        sides = [side for side, x in enumerate(node.inputs) if x in views]
        if len(sides) != 1:
            continue
        side, weight = sides[0], node.inputs[sides[0]]
        is_lookup = node.op == "take" and len(weight.shape) == 2 and node["axis"] == 0
        if node.op in _VIEWS:
            views[node] = views[weight]
        elif windows_of(node):
            if side == 0:
                uses[node] = Use(views[weight], side, weight.size // weight.shape[0])
        elif node.op == "dot" or is_lookup:
            uses[node] = Use(views[weight], side, weight.shape[-1 - side])
    return uses


@lru_cache(maxsize=2048)
def with_packed(composite: Composite, fmt: WeightFormat, weights: frozenset[int]) -> Composite:
    uses = weight_uses(composite, weights)

    def rule(node: Node, inputs: list[Node]) -> Node:
        if use := uses.get(node):
            with inside_body():
                inputs[use.side] = _rounded(inputs[use.side], node, use, fmt)
        return node.with_inputs(inputs)

    return replace(composite, body=rewrite(composite.body, rule))


def _rounded(weight: Node, reader: Node, use: Use, fmt: WeightFormat) -> Node:
    if weight.op == "broadcast" and weight.inputs[0].shape[-2:] == weight.shape[-2:]:
        once = _rounded(weight.inputs[0], reader, use, fmt)  # Not again for each of a batch.
        return make("broadcast", once, **weight.attributes)
    x = Tracer(weight)
    if use.side == 1:
        return swapaxes(round_weights(swapaxes(x, -1, -2), fmt), -1, -2).node
    rows = reshaped(x, (weight.size // use.depth, use.depth))
    return reshaped(round_weights(rows, fmt), weight.shape).node
