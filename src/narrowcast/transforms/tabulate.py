"""Look up a costly function of one narrow value, such as a GELU written as five operations.

A format of 16 bits has few enough values to try them all. The table is the same nodes applied to
every code, which the weight store evaluates once, so no bit changes.
"""

from narrowcast.formats import FLOAT64, INT64, Format, wide
from narrowcast.ir import (
    ELEMENTWISE,
    VIEWS,
    Graph,
    Node,
    ancestors,
    is_widening,
    make,
    rewrite,
    with_subgraphs,
)
from narrowcast.ir.rewrite import retyped
from narrowcast.ir.sizes import typical
from narrowcast.ir.tables import TABLE_BITS, every_code
from narrowcast.targets import host

LEAST_SIZE = 2**14
"""A smaller array would not repay the making of a table."""
COST_OF_LANE = 3
"""A lookup goes lane by lane, and each takes as long as this many vector instructions."""


def tabulate(graph: Graph) -> Graph:
    """For a program that this machine is to run."""
    arguments = _arguments(graph)
    read_outside = set(graph.outputs)
    for node in reversed(graph.nodes):
        is_inside = arguments.get(node, node) is not node
        if not is_inside or (node in read_outside and _is_widened(node)):
            read_outside.update(node.inputs)
    tables = {
        node: table
        for node, argument in arguments.items()
        if node in read_outside and not _is_widened(node) and (table := _table(node, argument))
    }
    if not tables and not any(node.op in ("cond", "loop") for node in graph.nodes):
        return graph
    new: dict[Node, Node] = {node: node for node in graph.inputs}

    def rule(node: Node, inputs: list[Node]) -> Node:
        if node in tables:
            new[node] = _looked_up(tables[node], new[arguments[node]], node)
        else:
            new[node] = with_subgraphs(node, inputs, tabulate)
        return new[node]

    return rewrite(graph, rule)


def _arguments(graph: Graph) -> dict[Node, Node]:
    """For each node that has one, the earliest narrow array that it is a function of."""
    arguments: dict[Node, Node] = {}
    uniform: set[Node] = set()
    for node in graph.nodes:
        read = node.inputs[1:] if _reads_table(node) else node.inputs
        is_function = (node.op in ELEMENTWISE and not node.loose) or _reads_table(node)
        is_scalar = node.op == "const" and typical(node.size) == 1
        if is_scalar or ((is_function or node.op in VIEWS) and uniform.issuperset(node.inputs)):
            uniform.add(node)
            continue
        found = {arguments.get(operand) for operand in read if operand not in uniform}
        if is_function and len(found) == 1 and (argument := found.pop()):
            arguments[node] = argument
        elif _is_tabulable(node):
            arguments[node] = node
    return arguments


def _is_tabulable(node: Node) -> bool:
    is_narrow = isinstance(node.dtype, Format) and node.dtype.bits <= TABLE_BITS
    return is_narrow and node.op != "result" and typical(node.size) >= LEAST_SIZE


def _reads_table(node: Node) -> bool:
    """Whether it looks up a vector that is made from constants alone."""
    if node.op != "take" or len(node.inputs[0].shape) != 1:
        return False
    parts = ancestors([node.inputs[0]], stop=lambda x: x.op not in ELEMENTWISE | VIEWS)
    return all(x.op in ELEMENTWISE | VIEWS or x.op == "const" for x in parts)


def _is_widened(node: Node) -> bool:
    return node.op == "cast" and is_widening(node.inputs[0].dtype, **node.attributes)


def _table(result: Node, argument: Node) -> Node | None:
    """`result` for every code of `argument`, if looking it up would be faster."""
    assert isinstance(argument.dtype, Format)
    tables = set[Node]()

    def ends(node: Node) -> bool:
        return node is argument or node in tables

    for node in ancestors([result], stop=ends):
        if node is not argument and node.op == "take":
            tables.add(node.inputs[0])
    nodes = [node for node in ancestors([result], stop=ends) if not ends(node)]
    if sum(map(_cost, nodes)) < _lookup_cost():
        return None
    codes = every_code(argument.dtype)
    values = {argument: codes} | {table: table for table in tables}
    for node in nodes:
        operands = [values[operand] for operand in node.inputs]
        if node.op == "const":
            values[node] = make("broadcast", make("reshape", node, shape=()), shape=codes.shape)
        else:
            values[node] = operands[0] if node.op in VIEWS else retyped(node, *operands)
    return values[result]


def _cost(node: Node) -> int:
    """Roughly how many vector instructions it takes."""
    if node.op == "take":
        return _lookup_cost()
    if node.op not in ELEMENTWISE or node.op == "bitcast" or _is_widened(node):
        return 0
    cost = 8 if node.op in ("divide", "sqrt", "remainder") else 1
    rounds = node.op not in ("select", "minimum", "maximum", "negate", "absolute")
    cost += 4 * (rounds and isinstance(node.dtype, Format) and node.dtype != wide(node.dtype))
    return cost * (2 if node.dtype == FLOAT64 else 1)


def _lookup_cost() -> int:
    return COST_OF_LANE * max(host().vector_bytes // 4, 8)


def _looked_up(table: Node, argument: Node, result: Node) -> Node:
    assert isinstance(argument.dtype, Format)
    code = make("bitcast", argument, dtype=argument.dtype.storage, source=result.source)
    index = make("cast", code, dtype=INT64, source=result.source)
    return make("take", table, index, axis=0, source=result.source)
