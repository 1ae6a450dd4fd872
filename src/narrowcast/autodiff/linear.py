"""The derivatives of the primitives that are not elementwise.

Most are linear: forward mode applies them to tangents, and reverse mode applies their transposes.
The rest are rewritten in terms of those, as stand-ins that have the same derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.autodiff.common import Changes, or_zeros
from narrowcast.formats import INT64, DType, promote, wide
from narrowcast.ir import Node, Shape
from narrowcast.library.arithmetic import clip
from narrowcast.library.control import flipped
from narrowcast.library.core import convert, full, positions, primitive, reshaped, stretch, widen
from narrowcast.library.logic import where
from narrowcast.library.reductions import sum_
from narrowcast.library.shapes import moveaxis, ravel, swapaxes, transpose
from narrowcast.trace import Tracer


def apply_linear(node: Node, operands: Sequence[Tracer], tangents: Changes) -> Tracer:
    if node.op == "dot":
        (a, b), (da, db) = operands, tangents
        terms = [
            _dot(*pair)
            for pair in [(da, b), (a, db)]
            if pair[0] is not None and pair[1] is not None
        ]
        return terms[0] if len(terms) == 1 else terms[0] + terms[1]
    filled = or_zeros(tangents, operands)
    if node.op in ("take", "scatter"):
        filled[1] = operands[1]
    if "accumulator" in node.attributes:
        return primitive(node.op, *filled, combine="add", accumulator=filled[0].dtype)
    return primitive(node.op, *filled, **node.attributes)


def transpose_linear(node: Node, operands: Sequence[Tracer], position: int, g: Tracer) -> Tracer:
    """The cotangent of one operand, given `g`, the result's."""
    x = operands[position]
    match node.op:
        case "reshape":
            return reshaped(g, x.shape)
        case "transpose":
            return transpose(g, np.argsort(node["axes"]).tolist())
        case "broadcast":
            return unbroadcast(g, x.shape)
        case "slice":
            for axis, picked in enumerate(node["ranges"]):
                g = _unslice(g, axis, picked, x.shape[axis])
            return g
        case "window":
            axis = node["axis"]
            starts = reshaped(positions(g.shape[axis]) * node["step"], (g.shape[axis], 1))
            indices = starts + positions(node["size"]) * node["dilation"]
            return _untake(moveaxis(g, -1, axis + 1), indices, axis, x.shape)
        case "concat":
            start = sum(part.shape[node["axis"]] for part in operands[:position])
            return _cut(g, node["axis"], range(start, start + x.shape[node["axis"]]))
        case "take":
            return _untake(g, operands[1], node["axis"], x.shape)
        case "scatter":
            return primitive("take", g, operands[1], axis=0) if position else g
        case "reduce":
            return stretch(reshaped(g, (*g.shape, 1)), x.shape)
        case "cumulative":
            totals = primitive("cumulative", flipped(g, -1), combine="add", accumulator=g.dtype)
            return flipped(totals, -1)
    assert node.op == "dot", node
    other = swapaxes(operands[1 - position], -1, -2)
    return _dot(other, g) if position else _dot(g, other)


def unbroadcast(g: Tracer, shape: Shape) -> Tracer:
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != g.shape[axis])
    return reshaped(sum_(g, axes) if axes else g, shape)


def _dot(a: Tracer, b: Tracer) -> Tracer:
    accumulator: DType = promote(wide(a.dtype), wide(b.dtype))
    return primitive("dot", a, b, accumulator=accumulator)


def _cut(x: Tracer, axis: int, picked: range) -> Tracer:
    ranges = [range(size) for size in x.shape]
    ranges[axis] = picked
    return primitive("slice", x, ranges=tuple(ranges))


def _unslice(g: Tracer, axis: int, picked: range, size: int) -> Tracer:
    def resized(length: int) -> Shape:
        return (*g.shape[:axis], length, *g.shape[axis + 1 :])

    if picked == range(size):
        return g
    if picked.step < 0:
        g, picked = flipped(g, axis), picked[::-1]
    if len(picked) > 1 and picked.step > 1:
        return _untake(g, positions(len(picked)) * picked.step + picked.start, axis, resized(size))
    before = picked[0] if picked else 0
    zeros = [full(resized(length), 0, g.dtype) for length in (before, size - before - len(picked))]
    return primitive("concat", zeros[0], g, zeros[1], axis=axis)


def _untake(g: Tracer, indices: Tracer, axis: int, shape: Shape) -> Tracer:
    rest = (*shape[:axis], *shape[axis + 1 :])
    rows = moveaxis(reshaped(g, (*shape[:axis], indices.size, *shape[axis + 1 :])), axis, 0)
    zeros = full((shape[axis], *rest), 0, g.dtype)
    return moveaxis(primitive("scatter", zeros, ravel(indices), rows, combine="add"), 0, axis)


# Stand-ins. Each has the derivatives of its primitive, of every order.


def stand_in(node: Node) -> Callable[..., Tracer] | None:
    combine = node.attributes.get("combine", "add")
    if combine == "add":
        return None
    function = {"reduce": _reduce, "cumulative": _cumulative, "scatter": _scatter}[node.op]
    return lambda *operands: convert(function(combine, *map(widen, operands)), wide(node.dtype))


def _reduce(combine: str, x: Tracer) -> Tracer:
    if combine == "multiply":
        x = primitive("concat", full((*x.shape[:-1], 1), 1, x.dtype), x, axis=x.ndim - 1)
        while half := x.shape[-1] // 2:
            products = _cut(x, -1, range(half)) * _cut(x, -1, range(half, 2 * half))
            x = primitive(
                "concat", products, _cut(x, -1, range(2 * half, x.shape[-1])), axis=x.ndim - 1
            )
        return reshaped(x, x.shape[:-1])
    extreme = primitive("reduce", x, combine=combine, accumulator=x.dtype)
    chosen = _attains(x, reshaped(extreme, (*extreme.shape, 1)))
    return sum_(where(chosen, x, 0), -1) / sum_(chosen, -1)


def _attains(x: Tracer, extreme: Tracer) -> Tracer:
    result: Tracer = (x == extreme) | (x != x)
    return result


def _cumulative(combine: str, x: Tracer) -> Tracer:
    """Running totals by doubling the distance, so no step divides by an element."""
    length, distance = x.shape[-1], 1
    while distance < length:
        later = primitive(
            combine, _cut(x, -1, range(length - distance)), _cut(x, -1, range(distance, length))
        )
        x = primitive("concat", _cut(x, -1, range(distance)), later, axis=x.ndim - 1)
        distance *= 2
    return x


def _scatter(combine: str, x: Tracer, indices: Tracer, updates: Tracer) -> Tracer:
    count, indices = indices.size, clip(indices, 0, x.shape[0] - 1)

    def take(table: Tracer, rows: Tracer) -> Tracer:
        return primitive("take", table, rows, axis=0)

    def scatter(combine: str, into: Tracer, rows: Tracer, at: Tracer = indices) -> Tracer:
        return primitive("scatter", into, at, rows, combine=combine)

    def per_row(flags: Tracer) -> Tracer:
        return reshaped(flags, (flags.size, *[1] * (x.ndim - 1)))

    if combine == "set":
        last = scatter("set", full(x.shape[:1], -1, INT64), positions(count))
        return where(per_row(last >= 0), take(updates, last), x)
    if combine == "multiply":  # Sorted by row, the updates of each row are a running product.
        order = primitive("sort", indices)
        indices, updates = take(indices, order), take(updates, order)
        for power in range(count.bit_length()):
            earlier = positions(count) - 2**power
            same_row = (earlier >= 0) & (take(indices, earlier) == indices)
            updates = updates * where(per_row(same_row), take(updates, earlier), 1)
        return x * scatter("set", full(x.shape, 1, x.dtype), updates, indices)
    extreme = scatter(combine, x, updates)
    old, new = _attains(x, extreme), _attains(updates, take(extreme, indices))
    ties = scatter("add", convert(old, x.dtype), convert(new, x.dtype))
    return scatter("add", where(old, x, 0), where(new, updates, 0)) / ties
