"""Let a product read a cache where it lies. No bit changes.

A decoder repeats each head of its keys by a broadcast and a reshape, transposes them, and perhaps
rounds or scales them. Taken as written, that is a copy several times the cache's size. Here the
arithmetic is done on the matrices themselves, and the product gets the repeats as an axis.
"""

import math
from typing import NamedTuple

from narrowcast.ir import ELEMENTWISE, Graph, Node, make, retyped, rewrite


class _Matrices(NamedTuple):
    """A node as the matrices of `base` in order, each of them `repeats` times."""

    base: Node
    repeats: int = 1
    is_transposed: bool = False
    is_copied: bool = False
    """Whether the node as it is written would need a copy that this form does not."""


def read_in_place(graph: Graph) -> Graph:
    forms: dict[Node, _Matrices] = {}

    def rule(node: Node, inputs: list[Node]) -> Node:
        new = node.with_inputs(inputs)
        if node.op == "dot" and "prologue" not in node.attributes and len(inputs) == 2:
            form = forms.get(inputs[1])
            return _product(new, form) if form and form.is_copied else new
        if len(node.shape) >= 2 and node.size and (form := _form(new, forms)):
            forms[new] = form
        return new

    return rewrite(graph, rule) if any(node.op == "dot" for node in graph.nodes) else graph


def only_array(node: Node) -> Node | None:
    """The operand of an elementwise node, if every other is one constant number."""
    arrays = {x for x in node.inputs if not _is_one_number(x)} if node.op in ELEMENTWISE else ()
    return next(iter(arrays)) if len(arrays) == 1 else None


def applied_to(node: Node, array: Node) -> Node:
    """What a node with an `only_array` does, to an array of any shape."""
    operands = (
        make("broadcast", *x.inputs, shape=array.shape) if _is_one_number(x) else array
        for x in node.inputs
    )
    return retyped(node, *operands)


def _is_one_number(node: Node) -> bool:
    return node.op == "broadcast" and node.inputs[0].op == "const" and not node.inputs[0].shape


def _form(node: Node, forms: dict[Node, _Matrices]) -> _Matrices | None:
    if node.op == "concat":
        return _Matrices(node) if node["axis"] == len(node.shape) - 2 else None
    if node.op == "broadcast":
        (x,), shape = node.inputs, node.shape
        if len(shape) < 4 or x.shape != (*shape[:-3], 1, *shape[-2:]):
            return None
        form = forms.get(x, _Matrices(x))
        return form._replace(repeats=form.repeats * shape[-3])
    array = only_array(node) or (node.inputs[0] if node.op in ("reshape", "transpose") else None)
    if array is None or array not in forms:
        return None
    form, rank = forms[array], len(node.shape)
    if node.op == "transpose":
        swaps = node["axes"] == (*range(rank - 2), rank - 1, rank - 2)
        return form._replace(is_transposed=not form.is_transposed) if swaps else None
    is_copied = form.is_copied or form.repeats > 1
    if node.op == "reshape":
        return form._replace(is_copied=is_copied) if node.shape[-2:] == array.shape[-2:] else None
    if node.loose:  # Whether it skips a rounding depends on where it stands.
        return None
    is_copied = is_copied or form.is_transposed
    return form._replace(base=applied_to(node, form.base), is_copied=is_copied)


def _product(dot: Node, form: _Matrices) -> Node:
    (a, _), base = dot.inputs, form.base
    count = math.prod(base.shape[:-2])
    b = make("reshape", base, shape=(count, 1, *base.shape[-2:]))
    b = make("transpose", b, axes=(0, 1, 3, 2)) if form.is_transposed else b
    # Without repeats, the product keeps its own axes, which `a` may not be able to merge.
    batch = (count, form.repeats) if form.repeats > 1 else a.shape[:-2]
    b = make("broadcast" if form.repeats > 1 else "reshape", b, shape=(*batch, *b.shape[-2:]))
    a = make("reshape", a, shape=(*batch, *a.shape[-2:]))
    return make("reshape", retyped(dot, a, b), shape=dot.shape)
