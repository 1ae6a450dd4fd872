"""What each primitive does when some of its operands have a new leading axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from narrowcast.ir import ELEMENTWISE, Node
from narrowcast.ir.contraction import matrix_sizes
from narrowcast.ir.sizes import span
from narrowcast.ops.core import positions, primitive, reshaped, stretch
from narrowcast.ops.elementwise.arithmetic import clip
from narrowcast.ops.moving.shapes import moveaxis
from narrowcast.trace import Tracer

_UNCHANGED = ELEMENTWISE | {"check_index", "reduce", "cumulative", "sort", "dot"}
"""These work on each element or along the last axes, however many come before."""


class BatchValue(NamedTuple):
    tracer: Tracer
    batched: bool

    def whole(self, size: int) -> Tracer:
        """With the leading axis, along which a value that is not batched repeats."""
        return self.tracer if self.batched else stretch(self.tracer, (size, *self.tracer.shape))


def batch_primitive(node: Node, operands: Sequence[BatchValue], size: int) -> Tracer:
    if node.op == "take":
        return _take(node["axis"], *operands)
    if node.op == "dot" and shares_right_operand(node, operands):
        a, *initial = (_merged(x.whole(size)) for x in (operands[0], *operands[2:]))
        rows = primitive("dot", a, operands[1].tracer, *initial, **node.attributes)
        return reshaped(rows, (size, *node.shape))
    x, *others = (operand.whole(size) for operand in operands)
    attributes = dict(node.attributes)
    match node.op:
        case "reshape":
            attributes["shape"] = (size, *node.shape)
        case "broadcast":
            x, attributes["shape"] = aligned(x, len(node.shape)), (size, *node.shape)
        case "transpose":
            attributes["axes"] = (0, *(axis + 1 for axis in node["axes"]))
        case "slice":
            attributes["ranges"] = (span(size), *node["ranges"])
        case "window" | "concat":
            attributes["axis"] += 1
        case "scatter":
            parts = x, _into_all_rows(others[0], x.shape[1]), others[1]
            return reshaped(primitive("scatter", *map(_merged, parts), **attributes), x.shape)
        case _:
            assert node.op in _UNCHANGED, node
    return primitive(node.op, x, *others, **attributes)


def shares_right_operand(dot: Node, operands: Sequence[BatchValue]) -> bool:
    """Whether the rows, or the filters, of all elements can be those of one product."""
    return not operands[1].batched and not matrix_sizes(dot).batch


def aligned(x: Tracer, rank: int) -> Tracer:
    """A batched value with axes of size 1 after the first, so that each element has `rank`."""
    return reshaped(x, (x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:]))


def _take(axis: int, table: BatchValue, indices: BatchValue) -> Tracer:
    if not indices.batched:
        return primitive("take", table.tracer, indices.tracer, axis=axis + 1)
    if not table.batched:
        return moveaxis(primitive("take", table.tracer, indices.tracer, axis=axis), axis, 0)
    x, rank = moveaxis(table.tracer, axis + 1, 1), indices.tracer.ndim
    taken = primitive("take", _merged(x), _into_all_rows(indices.tracer, x.shape[1]), axis=0)
    return moveaxis(taken, range(1, rank), range(axis + 1, axis + rank))


def _into_all_rows(indices: Tracer, length: int) -> Tracer:
    """Indices into each element's own `length` rows, as indices into the rows of all elements."""
    starts = aligned(positions(indices.shape[0]), indices.ndim - 1) * length
    return clip(indices, 0, length - 1) + starts


def _merged(x: Tracer) -> Tracer:
    return reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
