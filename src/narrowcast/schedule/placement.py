"""The rules of fusion: which nodes get a buffer. Every other node is computed where it is read."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from narrowcast.formats import FLOAT32, INT64, wide
from narrowcast.ir import BUNDLES, ELEMENTWISE, VIEWS, Graph, Node, depends_on_sizes, is_widening
from narrowcast.ir.primitives import is_in_place
from narrowcast.ir.sizes import largest, length_of, smallest

KERNEL_LIMIT = 400
"""The most operations in one kernel. LLVM's time grows faster than a kernel's size."""

MOST_GENERATIONS = 4
"""Each weight is computed from the start, so a long line of them would take quadratic time."""

_OWN_KERNEL = BUNDLES | {"dot", "reduce", "cumulative", "sort", "scatter", "concat", "check_index"}
_FOLDABLE = ELEMENTWISE | VIEWS | {"concat", "take", "dot", "reduce"}


class _Reader(NamedTuple):
    """Where a node would be computed: in which node's kernel, and through which view."""

    kernel: Node
    view: object = None


def is_free(node: Node) -> bool:
    """Whether reading through `node` costs no more than reading a copy of it would."""
    if node.op == "cast":
        operand = node.inputs[0]
        is_number = operand.size == 1 and (operand.op == "input" or operand.dtype == INT64)
        return is_number or is_widening(operand.dtype, **node.attributes)
    return node.op in VIEWS or node.op in ("input", "const", "iota", "result")


def find_weights(graph: Graph) -> set[Node]:
    """The arrays that depend on constants alone, and are worth computing once and keeping.

    An array larger than the data that it is made from, such as a broadcast sum, is not. Nor is one
    that changes with the sizes.
    """
    footprints: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op == "const":
            footprints[node] = node.size
        elif node.op in _FOLDABLE and all(operand in footprints for operand in node.inputs):
            if depends_on_sizes(node):
                continue
            footprint = sum(footprints[operand] for operand in node.inputs)
            if is_free(node) or node.size <= footprint:
                footprints[node] = min(footprint, node.size)
    generations = _generations(graph, footprints)
    return {x for x in footprints if not is_free(x) and generations[x] <= MOST_GENERATIONS}


def _generations(graph: Graph, constants: Collection[Node]) -> dict[Node, int]:
    """For each constant, the most weights that the program reads along one path to it."""
    read = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node not in constants or (node in read and is_free(node)):
            read.update(node.inputs)
    generations: dict[Node, int] = {}
    for node in constants:
        earlier = max(map(generations.__getitem__, node.inputs), default=0)
        generations[node] = earlier + (node in read and not is_free(node))
    return generations


def find_buffered(nodes: list[Node], outputs: tuple[Node, ...], weights: set[Node]) -> set[Node]:
    """The nodes that are stored rather than fused into their reader.

    A node that costs anything is stored if it would otherwise be computed more than once: by two
    kernels, through two views, or under a broadcast. It is also stored if its reader needs memory,
    or if its reader's kernel is full.
    """
    buffered = set(outputs)
    readers: dict[Node, _Reader | None] = {}  # None: this node must be in memory.
    sizes: Counter[Node] = Counter()
    for node in reversed(nodes):
        if node in weights:
            continue
        reader = readers.get(node)
        costly = not is_free(node) and (reader is None or sizes[reader.kernel] >= KERNEL_LIMIT)
        if costly or node.op in _OWN_KERNEL or node in buffered:
            buffered.add(node)
            reader = _Reader(node)
        if reader:
            sizes[reader.kernel] += not is_free(node)
        for position, operand in enumerate(node.inputs):
            new = _reader_of_operand(node, position, reader)
            readers[operand] = new if readers.get(operand, new) == new else None
    return buffered


def find_nested(nodes: list[Node], outputs: tuple[Node, ...], weights: set[Node]) -> set[Node]:
    """The concatenations that are written straight into another, as padding two axes makes."""
    computed = [node for node in nodes if node not in weights]
    reads = Counter([*outputs, *(operand for node in computed for operand in node.inputs)])
    joins = {x for x in computed if x.op == "concat" and x.size and not is_in_place(x)}
    return {part for join in joins for part in join.inputs if part in joins and reads[part] == 1}


def find_packed(nodes: list[Node], outputs: tuple[Node, ...], dots: Iterable[Node]) -> set[Node]:
    """The roundings of arguments, such as a module's weights, that only one of `dots` reads."""
    reads = Counter([*outputs, *(operand for node in nodes for operand in node.inputs)])
    found = set()
    for x in (factor for dot in dots for factor in dot.inputs):
        while reads[x] == 1 and x.op in ("transpose", "reshape", "cast") and is_free(x):
            x = x.inputs[0]
        if reads[x] == 1 and _rounds_an_argument(x):
            found.add(x)
    return found


def _rounds_an_argument(node: Node) -> bool:
    if node.op != "cast" or node.loose or node.attributes.get("saturate"):
        return False
    given = node.inputs[0].inputs[0] if node.inputs[0].op == "transpose" else node.inputs[0]
    is_nearest = node.attributes.get("rounding", "nearest_even") == "nearest_even"
    return is_nearest and given.op == "input" and given.dtype == wide(node.dtype) == FLOAT32


def find_wanted(nodes: list[Node], outputs: tuple[Node, ...]) -> dict[Node, int]:
    """For each sort, how many of its first positions are read."""
    wanted = {node: node.shape[-1] if node in outputs else 1 for node in nodes if node.op == "sort"}
    for node in nodes if wanted else ():
        for sort in wanted.keys() & node.inputs:
            end = sort.shape[-1]
            if node.op == "slice" and (picked := node["ranges"][-1]).step == 1:
                end = smallest(end, picked.start + length_of(picked))
            wanted[sort] = largest(wanted[sort], end)
    return wanted


def _reader_of_operand(node: Node, position: int, reader: _Reader | None) -> _Reader | None:
    operand = node.inputs[position]
    needs_memory = node.op in BUNDLES or node.op == "dot" or (node.op, position) == ("take", 0)
    # A scalar is computed once for each row, outside the vector loop, so repeating it is free.
    repeats = node.op in ("broadcast", "window") and 1 < operand.size < node.size
    if reader is None or needs_memory or repeats:
        return None
    if operand.size > 1 and (node.op in VIEWS or node.op in ("take", "concat", "scatter")):
        return _Reader(reader.kernel, (node, position))
    return reader
