"""Tensors that hold sizes, as a model's arithmetic on its shapes does, and their values.

Invariant: a value is the interpreter's, for every size that passes the guards left on the way.
Integers are added, multiplied, divided, compared and moved as sizes. All else fixes them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowcast.formats import BOOL, INT64, DType, kind, storage
from narrowcast.formats.dtypes import integer_limits
from narrowcast.ir import BUNDLES, Graph, Node, constant, depends_on_sizes, make, placeholder
from narrowcast.ir.sizes import has_sizes, largest, smallest
from narrowcast.reference import interpret
from narrowcast.transforms.inline import inline

Values = NDArray[Any]
"""In stored form, or objects if a size is among them."""


def size_tensor(values: Values, dtype: DType = INT64) -> Node:
    """A node with these integers. It is a constant unless one of them varies."""
    if not has_sizes(tuple(values.flat)):
        return constant(values.astype(storage(dtype)), dtype)
    parts = [make("iota", start=value, length=1) for value in values.flat]
    node = make("concat", *parts, axis=0) if len(parts) > 1 else parts[0]
    node = node if node.shape == values.shape else make("reshape", node, shape=values.shape)
    return node if dtype == INT64 else make("cast", node, dtype=dtype)


def is_size_tensor(node: Node) -> bool:
    """Whether it is a constant, or has the form that `size_tensor` gives."""
    if node.op in ("cast", "reshape", "concat"):
        return kind(node.dtype) != "f" and all(
            x.op != "const" and is_size_tensor(x) for x in node.inputs
        )
    return node.op in ("const", "iota")


def as_objects(numbers: Sequence[Any], shape: tuple[int, ...] | None = None) -> Values:
    """`np.array` would ask each size for its number."""
    values = np.fromiter(numbers, object, len(numbers))
    return values if shape is None else values.reshape(shape)


def values_of(node: Node) -> Values:
    """The elements of a node that no input's values reach."""
    if node.op == "const":
        return node["value"].data  # type: ignore[no-any-return]
    graph = inline(Graph((), (node,)))
    if not any(map(depends_on_sizes, graph.nodes)) or any(x.op in BUNDLES for x in graph.nodes):
        return interpret(graph, [])[0]
    values: dict[Node, Values] = {}
    for each in graph.nodes:
        operands = [values[x] for x in each.inputs]
        found = _with_sizes(each, operands)
        values[each] = _interpreted(each, operands) if found is None else found
    return values[graph.outputs[0]]


def _interpreted(node: Node, operands: list[Values]) -> Values:
    if node.op == "const":
        return values_of(node)
    inputs = tuple(placeholder(*x.type) for x in node.inputs)
    arrays = [x.astype(storage(y.dtype)) for x, y in zip(operands, inputs, strict=True)]
    return interpret(Graph(inputs, (node.with_inputs(inputs),)), arrays)[0]


def _truncated(a: int, b: int) -> int:
    return 0 if not b else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncated,
    "remainder": lambda a, b: a - _truncated(a, b) * b if b else 0,
    "negate": operator.neg,
    "absolute": abs,
    "minimum": min,
    "maximum": max,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "select": lambda condition, a, b: a if condition else b,
    "cast": lambda x: x,
}
_TOTALS: dict[str, Callable[[Any], Any]] = {
    "add": sum,
    "multiply": math.prod,
    "minimum": lambda row: smallest(*row),
    "maximum": lambda row: largest(*row),
}


def _with_sizes(node: Node, operands: list[Values]) -> Values | None:
    """None if the interpreter must do it."""
    if node.op == "iota":
        return _settled([node["start"] + at for at in range(node["length"])], node)
    if kind(node.dtype) == "f" or not any(x.dtype == object for x in operands):
        return None
    arrays = [x.astype(object) for x in operands]
    if node.op in _ELEMENTWISE and node.attributes.keys() <= {"dtype"}:
        return _settled(list(map(_ELEMENTWISE[node.op], *(x.flat for x in arrays))), node)
    match node.op:
        case "reshape":
            moved = arrays[0]
        case "broadcast":
            moved = np.broadcast_to(arrays[0], tuple(map(int, node.shape)))
        case "transpose":
            moved = arrays[0].transpose(node["axes"])
        case "slice":
            moved = arrays[0][np.ix_(*(np.array(list(x), np.intp) for x in node["ranges"])) or ...]
        case "concat":
            moved = np.concatenate(arrays, node["axis"])
        case "take" if arrays[0].size:
            indices = operands[1].astype(np.int64).reshape(-1)
            moved = arrays[0].take(indices, node["axis"], mode="clip")
        case "reduce":
            rows = arrays[0].reshape(-1, arrays[0].shape[-1])
            return _settled([_TOTALS[node["combine"]](list(row)) for row in rows], node)
        case _:
            return None
    return _settled(list(moved.flat), node)


def _settled(numbers: list[Any], node: Node) -> Values | None:
    """None if one of them would wrap."""
    shape = tuple(map(int, node.shape))
    if node.dtype == BOOL:
        return np.array(list(map(bool, numbers)), storage(BOOL)).reshape(shape)
    lowest, highest = integer_limits(storage(node.dtype))
    if not all(lowest <= x <= highest for x in numbers):
        return None
    values = as_objects(numbers, shape)
    return values if has_sizes(tuple(numbers)) else values.astype(storage(node.dtype))
