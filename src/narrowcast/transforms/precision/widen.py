"""A program that is already narrow, as its wide self: what `verify` compares it with."""

from dataclasses import replace

from narrowcast.formats import FLOAT32, DType, Format
from narrowcast.ir import (
    Graph,
    Node,
    Rewritten,
    Trait,
    make,
    placeholder,
    replay,
    results,
    subgraphs,
    with_subgraphs,
)
from narrowcast.ir.traits import uses_unit


def widen(graph: Graph) -> Graph:
    """`graph` with float32 for every narrower float, apart from its inputs and outputs."""
    outputs = replay(graph, [in_type(x, wide_type(x.dtype)) for x in graph.inputs], _rule)
    return Graph(graph.inputs, tuple(map(in_type, outputs, (x.dtype for x in graph.outputs))))


def wide_type(dtype: DType) -> DType:
    return dtype.wide if isinstance(dtype, Format) else dtype


def is_narrow(node: Node) -> bool:
    """Whether an operation reads or gives a float that is narrower than float32."""
    inner = (x for graph in subgraphs(node) for x in graph.outputs)
    return any(x.dtype != wide_type(x.dtype) for x in (node, *node.inputs, *inner))


def is_quantizer(node: Node) -> bool:
    """A cast to under 16 bits, or with a mode of rounding, is what a program computes."""
    if node.op != "call" or node["composite"].role != "cast":
        return False
    return any(
        isinstance(x.dtype, Format)
        and (x.dtype.bits < 16 or x.attributes.get("rounding", "nearest_even") != "nearest_even")
        for x in node["composite"].body.outputs
    )


def narrow_formats(graph: Graph) -> set[Format]:
    """The formats narrower than float32 that the source operations of `graph` give."""
    found = {
        x.dtype for x in graph.nodes if isinstance(x.dtype, Format) and x.dtype != x.dtype.wide
    }
    for node in graph.nodes:
        for inner in subgraphs(node) if node.op in ("cond", "loop") else ():
            found |= narrow_formats(inner)
    return found


def _rule(node: Node, inputs: list[Node]) -> Rewritten:
    if node.op == "const":
        return in_type(node, wide_type(node.dtype))
    if node.op == "call":
        return widened_call(node, inputs)
    if node.op in ("cond", "loop"):
        return with_subgraphs(node, inputs, wide_throughout)
    if node.op == "cast" and isinstance(node.dtype, Format):
        return in_type(inputs[0], node.dtype.wide)
    if "unit" in node.attributes:
        return _without_unit(node, *inputs)
    return make(node.op, *inputs, source=node.source, **node.attributes)


def _without_unit(dot: Node, a: Node, b: Node, *initial: Node) -> Node:
    prologue = {"prologue": dot["prologue"]} if "prologue" in dot.attributes else {}
    product = make("dot", a, b, accumulator=FLOAT32, **prologue)
    return make("add", *initial, product) if initial else product


def widened_call(call: Node, inputs: list[Node]) -> tuple[Node, ...]:
    composite = call["composite"]
    inputs = [
        in_type(new, wide_type(old.dtype)) if _is_float(old) else new
        for new, old in zip(inputs, call.inputs, strict=True)
    ]
    first, *others = composite.body.outputs
    is_plain_cast = composite.role == "cast" and first.op in ("cast", "input") and not others
    if is_plain_cast and isinstance(first.dtype, Format):
        return (in_type(inputs[0], first.dtype.wide),)
    if Trait.READS_FORMAT in composite.traits:
        inputs = [in_type(new, old.dtype) for new, old in zip(inputs, call.inputs, strict=True)]
    if uses_unit(composite.body):  # Traced again, it would be in tf32, if the card has that.
        retraced = replace(composite, body=wide_throughout(composite.body))
    else:
        retraced = composite.retrace(tuple(x.dtype for x in inputs))
    values = results(make("call", *inputs, composite=retraced, source=call.source))
    return tuple(in_type(x, wide_type(x.dtype)) for x in values)


def wide_throughout(graph: Graph) -> Graph:
    inputs = tuple(placeholder(wide_type(x.dtype), x.shape) for x in graph.inputs)
    return Graph(inputs, tuple(replay(graph, inputs, _rule)))


def in_type(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else make("cast", x, dtype=dtype)


def _is_float(x: Node) -> bool:
    return isinstance(x.dtype, Format)
