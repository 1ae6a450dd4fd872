"""The derivatives of the linear primitives: views, `take`, sums and products.

Forward mode applies them to tangents, and reverse mode applies their transposes. It writes a
convolution out first, so only a product of matrices is transposed here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.formats import BFLOAT16, FLOAT32, promote, wide
from narrowcast.formats.format import TF32
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir import Node, Shape
from narrowcast.ir.sizes import length_of, span
from narrowcast.ops.core import convert, full, positions, primitive, reshaped, stretch, widen
from narrowcast.ops.moving.shapes import flipped, moveaxis, ravel, sliced, swapaxes, transpose
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.ops.reducing.units import on_unit
from narrowcast.trace import Tracer
from narrowcast.transforms.autodiff.changes import Changes, or_zeros, packed, total


def apply_linear(node: Node, operands: Sequence[Tracer], tangents: Changes) -> Tracer:
    if node.op == "dot":
        (a, b, *_), (da, db, *of_initial) = operands, tangents
        pairs = [(x, y) for x, y in [(da, b), (a, db)] if x is not None and y is not None]
        return total([*(_dot(node, x, y) for x, y in pairs), *packed(of_initial)])
    work = promote(*(wide(g.dtype) for g in packed(tangents)))
    arguments = [convert(g, work) for g in map(or_zeros, tangents, operands)]
    if node.op in ("take", "scatter"):
        arguments[1] = operands[1]
    if "accumulator" in node.attributes:
        return primitive(node.op, *arguments, combine="add", accumulator=work)
    return primitive(node.op, *arguments, **node.attributes)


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
            start = sum(before.shape[node["axis"]] for before in operands[:position])
            return sliced(g, node["axis"], span(x.shape[node["axis"]], start))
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
    if position == 2:  # The totals that it starts from.
        return g
    other = swapaxes(operands[1 - position], -1, -2)
    return _dot(node, other, g) if position else _dot(node, g, other)


def unbroadcast(g: Tracer, shape: Shape) -> Tracer:
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != g.shape[axis])
    return reshaped(sum_(g, axes) if axes else g, shape)


def _dot(origin: Node, a: Tracer, b: Tracer) -> Tracer:
    """A product in the derivative of `origin`. A unit reads both factors in the format it read."""
    attributes: dict[str, Any] = dict(origin.attributes)
    if (unit := attributes.get("unit")) is None:
        attributes["accumulator"] = promote(wide(a.dtype), wide(b.dtype))
        return primitive("dot", a, b, **attributes)
    fmt = origin.inputs[0].dtype
    if fmt.itemsize == 1:  # With no scale of its own, a derivative would vanish in 8 bits.
        unit, fmt = MatrixUnit(unit.name, instruction=unit.instruction, split=unit.split), BFLOAT16
    elif fmt == TF32:
        fmt = FLOAT32  # The unit has its own way from there.
    return widen(on_unit(unit, convert(a, fmt), convert(b, fmt), **attributes))


def _unslice(g: Tracer, axis: int, picked: range, size: int) -> Tracer:
    def resized(length: int) -> Shape:
        return (*g.shape[:axis], length, *g.shape[axis + 1 :])

    if picked == span(size):
        return g
    if picked.step < 0:
        g, picked = flipped(g, axis), picked[::-1]
    count = length_of(picked)
    if count > 1 and picked.step > 1:
        return _untake(g, positions(count) * picked.step + picked.start, axis, resized(size))
    before = picked[0] if picked else 0
    zeros = [full(resized(length), 0, g.dtype) for length in (before, size - before - count)]
    return primitive("concat", zeros[0], g, zeros[1], axis=axis)


def _untake(g: Tracer, indices: Tracer, axis: int, shape: Shape) -> Tracer:
    rest = (*shape[:axis], *shape[axis + 1 :])
    rows = moveaxis(reshaped(g, (*shape[:axis], indices.size, *shape[axis + 1 :])), axis, 0)
    zeros = full((shape[axis], *rest), 0, g.dtype)
    return moveaxis(primitive("scatter", zeros, ravel(indices), rows, combine="add"), 0, axis)
