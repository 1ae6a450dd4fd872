"""What a call is, as far as its body shows. An operation declares the rest, as its `Trait`s."""

from functools import lru_cache

from narrowcast.formats import Format, kind
from narrowcast.ir import Composite, Graph, Node, Trait, subgraphs
from narrowcast.ir.contraction import matrix_sizes


@lru_cache(maxsize=2048)
def product_work(composite: Composite) -> int:
    """The multiply-adds in which an operation's own operands meet. A matrix product has some.

    A resize or a Fourier transform has none: it only happens to multiply by a matrix that it makes.
    """
    return _work(composite.body, set(composite.body.inputs))


def _work(graph: Graph, given: set[Node]) -> int:
    work = 0
    for node in graph.nodes:
        if node.op == "dot" and given.issuperset(node.inputs):
            work += node.size * matrix_sizes(node).depth
        for inner in subgraphs(node):
            pairs = zip(inner.inputs, node.inputs, strict=False)
            passed = {new for new, old in pairs if old in given or node.op != "call"}
            work += _work(inner, passed) * (node.attributes.get("trips") or 1)
        if not given.isdisjoint(node.inputs):
            given.add(node)
    return work


@lru_cache(maxsize=2048)
def primitives_in(composite: Composite) -> frozenset[str]:
    found, pending = set(), [composite.body]
    while pending:
        for node in pending.pop().nodes:
            found.add(node.op)
            pending += subgraphs(node)
    return frozenset(found)


def uses_unit(graph: Graph) -> bool:
    """Whether some product in it runs on a matrix unit."""
    return any("unit" in x.attributes or any(map(uses_unit, subgraphs(x))) for x in graph.nodes)


def is_elementwise(composite: Composite) -> bool:
    """Whether no element of its results is computed from several of one operand."""
    return primitives_in(composite).isdisjoint(("reduce", "dot", "cumulative", "sort", "loop"))


def rounds_number(composite: Composite, at: int) -> bool:
    """Whether it would round a Python number to its format. Arithmetic takes an integer whole."""
    body = composite.body
    is_whole = Trait.EXACT_INTEGERS in composite.traits and kind(body.inputs[at].dtype) in "iu"
    return not is_whole and any(kind(x.dtype) == "f" for x in body.outputs)


def only_moves(composite: Composite) -> bool:
    """A Python number among the data has to be rounded, so that is not only moving."""
    numbers = (weak for at, weak in enumerate(composite.weak) if at not in composite.indices)
    return composite.role == "move" and not any(numbers)


def computes(node: Node) -> bool:
    """Whether an operation has anything to do with floats but move them."""
    if node.op != "call":
        return node.op == "cast" and isinstance(node.dtype, Format)
    body = node["composite"].body
    has_floats = any(isinstance(x.dtype, Format) for x in (*body.inputs, *body.outputs))
    return has_floats and not only_moves(node["composite"])


def rounded_operands(node: Node) -> list[int]:
    """The positions of the operands that a narrow operation would round."""
    if node.op != "call":
        return [0]
    composite: Composite = node["composite"]
    return [
        at
        for at, x in enumerate(node.inputs)
        if at not in composite.indices
        and (rounds_number(composite, at) if composite.weak[at] else isinstance(x.dtype, Format))
    ]
