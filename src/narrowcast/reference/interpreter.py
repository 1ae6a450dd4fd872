"""The interpreter: the definition of what a graph computes, and the compiler's oracle."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.formats import Data, storage
from narrowcast.formats.rounding import decode, encode, round_to
from narrowcast.ir import BUNDLES, ELEMENTWISE, Graph, Node, index_error
from narrowcast.ir.contraction import (
    Decoding,
    decoding_of,
    factor_types,
    matrix_sizes,
    rule_of,
    windows_of,
)
from narrowcast.ir.primitives import result_types
from narrowcast.reference.accumulation import convolve, cumulative, dot, reduce, scatter
from narrowcast.reference.elementwise import elementwise
from narrowcast.reference.units import unit_dot
from narrowcast.support.limits import require_numbers


def interpret(graph: Graph, arguments: Sequence[Data]) -> list[Data]:
    """Run `graph`. Arguments and results are in stored form; the results are new arrays."""
    pairs = zip(arguments, graph.inputs, strict=True)
    with np.errstate(all="ignore"):
        outputs = _evaluate(graph, [decode(argument, node.dtype) for argument, node in pairs])
    require_numbers(sum(x.size for x in outputs), "the interpreter's results")
    return [
        np.array(encode(output, node.dtype), order="C")
        for output, node in zip(outputs, graph.outputs, strict=True)
    ]


def _evaluate(graph: Graph, arguments: Sequence[Data]) -> list[Data]:
    values: dict[Node, Any] = dict(zip(graph.inputs, arguments, strict=True))
    last_reader: dict[Node, Node | None] = {
        operand: node for node in graph.nodes for operand in node.inputs
    }
    last_reader.update(dict.fromkeys(graph.outputs))
    for node in graph.nodes:
        if node.op == "input":
            continue
        if node.op not in ("broadcast", "call", "cond"):  # These make no array of their own.
            require_numbers(_largest(node), node.source or node)
        rule = elementwise if node.op in ELEMENTWISE else _RULES[node.op]
        value = rule(node, *(values[operand] for operand in node.inputs))
        values[node] = value if node.op in BUNDLES else np.asarray(value)
        for operand in node.inputs:
            if last_reader[operand] is node:
                values.pop(operand, None)
    return [values[output] for output in graph.outputs]


def _largest(node: Node) -> int:
    """The elements of the largest array that a node reads or makes."""
    if node.op == "loop":
        return sum(math.prod(shape) for _, shape in result_types(node))
    if windows := windows_of(node):
        batch, _, depth, columns = matrix_sizes(node)
        copies = (*batch, depth, columns), windows.padded(node.inputs[1].shape)
        return max(node.size, node.inputs[0].size, *map(math.prod, copies))
    return max(each.size for each in (node, *node.inputs))


def _zero_bits(node: Node, *leading: int) -> Data:
    return np.array(decode(np.zeros((*leading, *node.shape), storage(node.dtype)), node.dtype))


def _slice(node: Node, x: Data) -> Data:
    for axis, picked in enumerate(node["ranges"]):
        if picked != range(x.shape[axis]):
            x = x.take(np.array(picked, np.intp), axis)
    return x


def _window(node: Node, x: Data) -> Data:
    axis, starts = node["axis"], np.arange(node.shape[node["axis"]]) * node["step"]
    picked = x.take(np.add.outer(starts, np.arange(node["size"]) * node["dilation"]), axis)
    return np.asarray(np.moveaxis(picked, axis + 1, -1))


def _check_index(node: Node, indices: Data) -> Data:
    outside = (indices < -node["size"]) | (indices >= node["size"])
    if outside.any():
        raise index_error(node, indices[outside][0])
    return np.where(indices < 0, indices + node["size"], indices)


def _take(node: Node, x: Data, indices: Data) -> Data:
    return np.take(x, indices, node["axis"], mode="clip") if x.size else _zero_bits(node)


def _dot(node: Node, *operands: Data) -> Data:
    if decoding := decoding_of(node):
        operands = _decoded(decoding, *operands)
    precisions = (node.mode.precision(dtype, node.dtype) for dtype in factor_types(node))
    a, b = (round_to(x, fmt) if fmt else x for x, fmt in zip(operands[:2], precisions, strict=True))
    multiply = partial(dot, accumulator=node.dtype)
    if rule := rule_of(node):
        length = node["unit"].slice_length(matrix_sizes(node).depth, node.inputs[0].dtype)
        initial = operands[2] if operands[2:] else None
        multiply = partial(unit_dot, initial=initial, rule=rule, slice_length=length)
    windows = windows_of(node)
    return convolve(a, b, windows, multiply) if windows else multiply(a, b)


def _decoded(decoding: Decoding, a: Data, b: Data, *parameters: Data) -> tuple[Data, Data]:
    of_a, of_b = decoding.parameters(parameters)
    blocks = np.arange(len(b)) // decoding.size
    if decoding.a:
        (a,) = _evaluate(decoding.a, [a, *(x[:, blocks] for x in of_a)])
    return a, _evaluate(decoding.b, [b, *(x[blocks] for x in of_b)])[0]


def _loop(node: Node, go: Data, *operands: Data) -> list[Data]:
    body, count, trips = node["body"], node["carries"], node["trips"]
    end = count + node["scanned"]
    carried, scanned, invariant = list(operands[:count]), operands[count:end], operands[end:]
    stacks = [_zero_bits(row, trips) for row in body.outputs[count + 1 :]]
    for trip in itertools.count() if trips is None else range(trips):
        if not go:
            break
        rows = [operand[trip, ...] for operand in scanned]
        go, *outputs = _evaluate(body, [np.array(trip, np.int64), *carried, *rows, *invariant])
        carried = outputs[:count]
        for stack, row in zip(stacks, outputs[count:], strict=True):
            stack[trip] = row
    return carried + stacks


_RULES: dict[str, Callable[..., Any]] = {
    "const": lambda node: decode(node["value"].data, node.dtype),
    "iota": lambda node: node["start"] + np.arange(node["length"], dtype=np.int64),
    "reshape": lambda node, x: x.reshape(node.shape),
    "transpose": lambda node, x: x.transpose(node["axes"]),
    "broadcast": lambda node, x: np.broadcast_to(x, node.shape),
    "slice": _slice,
    "concat": lambda node, *parts: np.concatenate(parts, node["axis"]),
    "check_index": _check_index,
    "window": _window,
    "take": _take,
    "scatter": lambda node, *operands: scatter(node["combine"], node.dtype, *operands),
    "sort": lambda node, keys: np.argsort(keys, kind="stable").astype(np.int64),
    "cumulative": lambda node, x: cumulative(x, **node.attributes),
    "reduce": lambda node, x: reduce(x, **node.attributes),
    "dot": _dot,
    "call": lambda node, *operands: _evaluate(node["composite"].body, operands),
    "cond": lambda node, flag, *rest: _evaluate(node["if_true" if flag else "if_false"], rest),
    "loop": _loop,
    "result": lambda node, bundle: bundle[node["index"]],
}
