"""Move the bias of a narrow convolution into its product, for a method that adds it.

A layer adds its bias to the float32 sums, and rounds once. A library may be unable to write those
sums for narrow operands, and yet able to add the bias itself. Otherwise it would need both operands
copied to float32.
"""

from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32, DType
from narrowcast.ir import Graph, Node, is_widening, make, rewrite
from narrowcast.ir.contraction import windows_of


def with_biases(
    graph: Graph, results: Mapping[Node, DType], is_taken: Callable[[Node, DType], bool]
) -> Graph:
    """`results` has the type to which a node is rounded next, if that is all that reads it.

    `is_taken` says whether a convolution's method would add a bias of a type, and round to it.
    """
    reads = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node.op == "add" and results.get(node, FLOAT32) != FLOAT32:
            for at, dot in enumerate(node.inputs):
                is_alone = windows_of(dot) and reads[dot] == 1
                bias = _per_channel(inputs[1 - at], results[node]) if is_alone else None
                if bias and is_taken(dot, bias.dtype):
                    return inputs[at].with_inputs([*inputs[at].inputs, bias])
        return node.with_inputs(inputs)

    return rewrite(graph, rule)


def _per_channel(node: Node, dtype: DType) -> Node | None:
    """The vector of a narrow type that `node` spreads over the channels of an image, if it does."""
    shape = node.shape
    while node.op == "broadcast" or _widens(node):
        node = node.inputs[0]
    spread = (*[1] * (len(shape) - len(node.shape)), *node.shape)
    if len(shape) < 3 or spread != (1, shape[1], *[1] * (len(shape) - 2)):
        return None
    while node.op == "reshape" or _widens(node):
        node = node.inputs[0]
    if _is_widened_constant(node, dtype):
        node = make("cast", node, dtype=dtype)
    return make("reshape", node, shape=shape[1:2]) if node.dtype == dtype else None


def _is_widened_constant(node: Node, dtype: DType) -> bool:
    """The cast of a short constant has been folded by now."""
    if node.op != "const" or node.dtype != FLOAT32 or dtype not in (BFLOAT16, FLOAT16):
        return False
    values = node["value"].data.view(np.float32)
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype).astype(np.float32), values)


def _widens(node: Node) -> bool:
    is_to_sums = node.op == "cast" and node.dtype == FLOAT32
    return is_to_sums and is_widening(node.inputs[0].dtype, **node.attributes)
