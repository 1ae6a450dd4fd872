"""Rewrite a program that replaces a few rows of an input, so that it writes only those.

Such an output is a `scatter` into an input, seen through views that undo each other, as a cache of
fixed size is. The program is then given memory that it may write to, with the input's values.

A narrowed program rounds that input and widens that output. Doing both twice changes nothing, so it
is given memory whose values have been rounded already, and scatters into that wide.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.formats import storage
from narrowcast.ir import VIEWS, Graph, Node, make, replay, retyped, rewrite
from narrowcast.ops.core import size_value, stretch
from narrowcast.ops.moving.indexing import checked, counting
from narrowcast.ops.moving.shapes import along
from narrowcast.schedule.access import Access, Strides, row_major
from narrowcast.trace import Tracer
from narrowcast.trace.operation import inside_body
from narrowcast.transforms.appending import (
    Derivation,
    derivation_of,
    is_plain_cast,
    is_widening_cast,
)

LEAST_BYTES = 2**18
"""A smaller array is copied in less time than it takes to keep track of."""

FEW = 16
"""At most one element in this many is replaced."""


class Revision(NamedTuple):
    input: int
    output: int
    rounding: Derivation | None = None
    """What the input's values must have been through."""


def revising(graph: Graph, strides: Sequence[Strides]) -> tuple[Graph, list[Revision]]:
    """Each revision's output is made in place. A last output for each lists what was written."""
    if not any(node.op == "scatter" for node in graph.nodes):
        return graph, []
    widened, roundings = _scattering_wide(graph)
    if roundings:
        revised, revisions = _in_place(widened, strides)
        if roundings.keys() <= {x.input for x in revisions}:
            return revised, [x._replace(rounding=roundings.get(x.input)) for x in revisions]
    return _in_place(graph, strides)


def _scattering_wide(graph: Graph) -> tuple[Graph, dict[int, Derivation]]:
    """The same graph, provided that the inputs at these positions have been rounded."""
    reads, entries, roundings = _reads(graph), set[Node](), dict[int, Derivation]()
    for output in filter(is_widening_cast, graph.outputs):
        scatter = _views(output.inputs[0])[0]
        if output.loose or scatter.op != "scatter" or scatter["combine"] != "set":
            continue
        entry, *before = _views(scatter.inputs[0])
        old = entry.inputs[0] if is_plain_cast(entry) else entry
        is_alone = all(reads[x] == 1 for x in (old, entry, *before))
        if old is not entry and old.op == "input" and old.type == output.type and is_alone:
            entries.add(entry)
            roundings[graph.inputs.index(old)] = derivation_of((entry, output), old.dtype)
    wide: dict[Node, Node] = {}

    def rule(node: Node, inputs: list[Node]) -> Node:
        first = wide.get(node.inputs[0]) if node.inputs else None
        if node in entries:
            wide[node] = inputs[0]
        elif first is None:
            return node.with_inputs(inputs)
        elif is_widening_cast(node) and node.dtype == first.dtype:
            return first
        elif node.op in VIEWS:
            wide[node] = retyped(node, first)
        elif node.op == "scatter" and _views(node.inputs[0])[0] in entries:
            wide[node] = retyped(node, first, inputs[1], make("cast", inputs[2], dtype=first.dtype))
        else:
            return node.with_inputs(inputs)
        return make("cast", wide[node], dtype=node.dtype)

    return rewrite(graph, rule) if entries else graph, roundings


def _reads(graph: Graph) -> Counter[Node]:
    return Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])


def _in_place(graph: Graph, strides: Sequence[Strides]) -> tuple[Graph, list[Revision]]:
    reads = _reads(graph)
    found: dict[Node, tuple[Revision, Strides]] = {}
    for position, output in enumerate(graph.outputs):
        scatter, *after = _views(output)
        if scatter.op != "scatter" or scatter in found:
            continue
        old, *before = _views(scatter.inputs[0])
        if (
            old.op != "input"
            or old.type != output.type
            or any(reads[x] > 1 for x in (old, *before))
        ):
            continue
        is_large = old.size * storage(old.dtype).itemsize >= LEAST_BYTES
        at, dense = graph.inputs.index(old), row_major(old.shape)
        if is_large and 0 < FEW * scatter.inputs[2].size <= old.size and strides[at] == dense:
            rows = _through(before, dense)
            if rows is not None and _through(after, rows) == dense:
                found[scatter] = Revision(at, position), rows
    if not found:
        return graph, []

    made: dict[Node, Node] = {}

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node not in found:
            return node.with_inputs(inputs)
        made[node] = make("scatter", *inputs, source=node.source, in_place=True, **node.attributes)
        return make("reshape", made[node], shape=node.shape)  # As another output, it is a copy.

    outputs = replay(graph, graph.inputs, rule)
    for scatter, (revision, rows) in found.items():
        outputs[revision.output] = made[scatter]
        outputs.append(_written(made[scatter], rows))
    return Graph(graph.inputs, tuple(outputs)), [revision for revision, _ in found.values()]


def _views(node: Node) -> list[Node]:
    """What `node` is a rearrangement of, and then each view on the way to it."""
    chain = [node]
    while chain[-1].op in ("reshape", "transpose"):
        chain.append(chain[-1].inputs[0])
    return chain[::-1]


def _through(views: Sequence[Node], strides: Strides) -> Strides | None:
    access: Access | None = Access(None, 0, strides)
    for view in views:
        if access and view.op == "transpose":
            access = access.transposed(view["axes"])
        elif access:
            access = access.reshaped(view.inputs[0].shape, view.shape)
    return access.strides if access else None


def _written(scatter: Node, strides: Strides) -> Node:
    """The position in memory of each element that it writes."""
    _, indices, updates = scatter.inputs
    with inside_body():
        rows = checked(Tracer(indices), scatter.shape[0], "clip")
        places = along(rows, 0, len(strides)) * size_value(strides[0])
        for axis in range(1, len(strides)):
            places = places + counting(updates.shape, axis) * size_value(strides[axis])
    return stretch(places, updates.shape).node
