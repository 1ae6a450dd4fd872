"""Which operation computed each element of an output that is put together from several values.

Boxes that are joined with their scores, or logits with a mask's fill, are different things in one
array. To tell them apart, the operations that only move data run again, on labels.
"""

import itertools
from collections.abc import Sequence

from narrowcast.formats import BOOL, FLOAT32, Format
from narrowcast.ir import BUNDLES, Composite, Graph, Node, make, results
from narrowcast.ir.traits import is_elementwise, primitives_in
from narrowcast.ops.core import full

MOST_PARTS = 64
"""Labels repeat after so many, since each part is a pass over the output."""

_JOINING = {"concat", "scatter", "select"}
_ONLY_CHOOSING = {"input", "const", "broadcast", "cast", "select"}

PartLabel = int | Node
"""One for all of a value's elements, or an array of them."""


def labelled(graph: Graph, constants: set[Node]) -> list[Node | None]:
    """For each output of several parts, a value of its shape that holds their labels."""
    fresh = itertools.cycle(range(1, MOST_PARTS + 1))
    labels: dict[Node, Sequence[PartLabel]] = {}
    given = {*graph.inputs, *constants}
    """What no operation has computed, and so shares nobody's rounding noise."""
    for node in graph.nodes:
        if node.op == "result":
            labels[node] = [labels[node.inputs[0]][node["index"]]]
            given.update([node] if node.inputs[0] in given else [])
        elif node.op == "cast":
            labels[node] = labels[node.inputs[0]]
        elif node.op == "call" and (found := _of_call(node, labels, given)):
            labels[node] = found
        else:
            labels[node] = [next(fresh) for _ in (results(node) if node.op in BUNDLES else [node])]
    found_labels = (labels[x][0] if isinstance(x.dtype, Format) else 0 for x in graph.outputs)
    return [label if isinstance(label, Node) else None for label in found_labels]


def _of_call(
    call: Node, labels: dict[Node, Sequence[PartLabel]], given: set[Node]
) -> Sequence[PartLabel] | None:
    composite: Composite = call["composite"]
    outputs, primitives = composite.body.outputs, primitives_in(composite)
    data = {
        at: labels[x][0]
        for at, x in enumerate(call.inputs)
        if at not in composite.indices and x.dtype != BOOL
    }
    if not data or not isinstance(outputs[0].dtype, Format) or "sort" in primitives:
        return None
    computed = [at for at in data if call.inputs[at] not in given and call.inputs[at].size > 1]
    is_fill = primitives <= _ONLY_CHOOSING and "select" in primitives and len(computed) < 2
    if composite.role != "move" and not is_fill:
        mixed = [x for x in data.values() if isinstance(x, Node)]
        is_map = len(mixed) == 1 >= len(computed) and is_elementwise(composite)
        return mixed if is_map and [x.shape for x in outputs] == [mixed[0].shape] else None
    if not computed and composite.role == "move" and len(data) == 1:
        given.add(call)
    joins = len(set(data.values())) > 1 and not primitives.isdisjoint(_JOINING)
    if not (joins or any(isinstance(x, Node) for x in data.values())):
        return [next(iter(data.values()))] * len(outputs)
    operands = list(call.inputs)
    for at, label in data.items():
        dtype = operands[at].dtype if composite.weak[at] else FLOAT32
        operands[at] = (
            label if isinstance(label, Node) else full(operands[at].shape, label, dtype).node
        )
    retraced = composite.retrace(tuple(x.dtype for x in operands))
    return results(make("call", *operands, composite=retraced, source=call.source))
