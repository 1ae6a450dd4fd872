"""Rewrite a program that lengthens an input, so that it writes only the new rows. No bit changes.

Such an output is `concat(input, new)`, as a decoder's cache is. Whatever the program makes of the
whole of it element by element, such as a copy in a narrow format, grows by the new rows too. Each
becomes a *room*: a further input, which holds the old rows and has space after them.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from narrowcast.formats import DType
from narrowcast.ir import Graph, Node, Shape, is_widening, make, placeholder, replay
from narrowcast.ir.sizes import derived, has_sizes
from narrowcast.transforms.repeats import applied_to, only_array

LEAST_SPARE = 32


class Derivation(NamedTuple):
    """How the old rows of a room follow from the input's."""

    key: Hashable
    """Equal for equal steps, in any program."""
    steps: tuple[Node, ...]
    dtype: DType

    def graph(self, dtype: DType, shape: Shape) -> Graph:
        value = given = placeholder(dtype, shape)
        for step in self.steps:
            value = applied_to(step, value)
        return Graph((given,), (value,))


class Growth(NamedTuple):
    input: int
    output: int
    axis: int
    rooms: tuple[Derivation, ...]
    """The first is the output's own."""


def capacity(length: int) -> int:
    """The rows of a room that holds this many. Up to a quarter are spare, so it seldom moves."""
    step = max(LEAST_SPARE, 1 << length.bit_length() >> 3)
    return (length // step + 1) * step


def roomy(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], derived(capacity, shape[axis]), *shape[axis + 1 :])


def growing_inputs(graph: Graph) -> set[int]:
    """Those that `appending` can be asked for."""
    return {graph.inputs.index(past) for past, _, _ in _joins(graph)}


def appending(graph: Graph, inputs: Collection[int]) -> tuple[Graph, list[Growth]]:
    """The graph with a last input and a last output for each room, and without the growths' own.

    The input is the old rows. The output is a `concat` that is marked `in_place`.
    """
    joins = [x for x in _joins(graph) if graph.inputs.index(x[0]) in inputs]
    own = {position for _, _, position in joins}
    if not joins:
        return graph, []
    origins, steps = {join: join for _, join, _ in joins}, dict[Node, tuple[Node, ...]]()
    read_whole = set[Node]()
    for node in graph.nodes:
        if (array := only_array(node)) in origins and array and not node.loose:
            origins[node], steps[node] = origins[array], (*steps.get(array, ()), node)
        else:
            read_whole.update(_unwidened(x, origins) for x in node.inputs if x in origins)

    others = (x for at, x in enumerate(graph.outputs) if at not in own and x in origins)
    read_whole.update(_unwidened(x, origins) for x in others)

    growths, olds, news = [], list[Node](), dict[Node, int]()
    outputs: list[Node] = []
    for past, join, position in joins:
        entry = () if join.inputs[0] is past else join.inputs[:1]
        held = [x for x in origins if origins[x] is join and x in read_whole]
        held = list(dict.fromkeys([graph.outputs[position], *held]))
        news |= {x: len(olds) + at for at, x in enumerate(held) if x in read_whole}
        olds += [placeholder(x.dtype, past.shape) for x in held]
        outputs += held
        rooms = tuple(derivation_of((*entry, *steps.get(x, ())), x.dtype) for x in held)
        growths.append(Growth(graph.inputs.index(past), position, join["axis"], rooms))

    fresh: dict[Node, Node] = {}  # The new rows of each node that grows.
    grown: dict[int, Node] = {}
    places = {x: at for at, x in enumerate(outputs)}

    def rule(node: Node, operands: list[Node]) -> Node:
        if node not in origins:
            return node.with_inputs(operands)
        axis = origins[node]["axis"]
        if node is origins[node]:
            parts = operands[1:]
            fresh[node] = make("concat", *parts, axis=axis) if len(parts) > 1 else parts[0]
        else:
            fresh[node] = applied_to(node, fresh[only_array(node) or node])
        if (at := places.get(node)) is not None:
            parts = [olds[at], fresh[node]]
            grown[at] = make("concat", *parts, axis=axis, in_place=True, source=node.source)
        if node in news:
            return grown[news[node]]
        return node.with_inputs(operands)

    results = replay(graph, graph.inputs, rule)
    rooms_made = set(grown.values())
    rest = [_copied(x) if x in rooms_made else x for at, x in enumerate(results) if at not in own]
    return Graph(
        (*graph.inputs, *olds), (*rest, *map(grown.__getitem__, range(len(olds))))
    ), growths


def _joins(graph: Graph) -> Iterator[tuple[Node, Node, int]]:
    """Each input that only one `concat` reads, that node, and the position of its output.

    A narrowed program may round the input and widen the output. Doing both twice changes nothing.
    """
    reads = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
    seen = set[Node]()
    for position, output in enumerate(graph.outputs):
        join = output.inputs[0] if is_widening_cast(output) and not output.loose else output
        if join.op != "concat" or join in seen:
            continue
        past = first = join.inputs[0]
        if join is not output:
            past = first.inputs[0] if is_plain_cast(first) else first
        fits = (
            past.op == "input" and past.dtype == output.dtype and reads[past] == reads[first] == 1
        )
        if fits and has_sizes(past.shape[join["axis"]]) and 0 < past.size < join.size:
            seen.add(join)
            yield past, join, position


def is_plain_cast(node: Node) -> bool:
    return node.op == "cast" and node.attributes.keys() == {"dtype"} and not node.loose


def is_widening_cast(node: Node) -> bool:
    return node.op == "cast" and is_widening(node.inputs[0].dtype, **node.attributes)


def _unwidened(node: Node, growing: Collection[Node]) -> Node:
    while is_widening_cast(node) and node.inputs[0] in growing:
        node = node.inputs[0]
    return node


def _copied(output: Node) -> Node:
    """A result with memory of its own."""
    return make("reshape", output, shape=output.shape)


def derivation_of(steps: Sequence[Node], dtype: DType) -> Derivation:
    """Its steps are made again on one element, so that they hold no program and no size."""
    small = [applied_to(x, placeholder((only_array(x) or x).dtype, (1,))) for x in steps]
    keys = (
        step.key(tuple(x.op == "broadcast" and x.inputs[0].key(()) for x in step.inputs))
        for step in small
    )
    return Derivation(tuple(keys), tuple(small), dtype)
