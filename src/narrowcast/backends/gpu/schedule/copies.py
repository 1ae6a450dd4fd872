"""Copies of a product's operands, for an engine that cannot read them where they are.

A copy is a map stage before the product. One of a weight is made once, by the weight store.
"""

import math

from narrowcast.formats import BOOL, DType
from narrowcast.ir import Node, Shape, Source, make
from narrowcast.ir.contraction import zero_padded
from narrowcast.schedule.access import Access, Buffer, row_major, whole
from narrowcast.schedule.stages import MapStage
from narrowcast.schedule.terms import Term, counting, literal, load


class Copies:
    def __init__(self, source: Source | None) -> None:
        self._source = source
        self.stages: list[MapStage] = []

    def of_matrices(self, access: Access, shape: Shape, dtype: DType, multiple: int = 1) -> Access:
        """A row-major copy. One matrix that the whole batch shares is copied once."""
        kept = shape if any(access.strides[:-2]) else shape[-2:]
        distinct = access._replace(strides=access.strides[-len(kept) :])
        return self.of(distinct, kept, dtype, multiple).stretched(kept, shape)

    def of(self, access: Access, shape: Shape, dtype: DType, multiple: int = 1) -> Access:
        """A row-major copy, in which zeros fill each row to a `multiple` of elements."""
        *leading, length = shape
        padded = (*leading, length + -length % multiple)
        if matrix := _as_constant(access, shape):
            matrix = matrix if matrix.dtype == dtype else make("cast", matrix, dtype=dtype)
            return whole(_weight(zero_padded(matrix, [(0, padded[-1] - length)], 1)), padded)
        value = load(access).cast(dtype)
        if padded != shape:
            column = counting(0, (*[0] * len(leading), 1))
            *strides, step = access.strides
            clamped = access._replace(strides=(*strides, 0), lookup=(step, length))
            is_inside = Term("less", BOOL, (column, counting(length, (0,) * len(shape))))
            choices = load(clamped, column).cast(dtype), literal(0, dtype)
            value = Term("select", dtype, (is_inside, *choices))
        destination = whole(Buffer(dtype, math.prod(padded)), padded)
        store = Term("store", dtype, (value,), access=destination, source=self._source)
        self.stages.append(MapStage(padded, store))
        return destination


def type_of(access: Access) -> DType:
    assert access.buffer is not None
    return access.buffer.dtype


def with_weight_in(access: Access, dtype: DType) -> Access:
    """If it reads a weight, the same elements of that weight in another type."""
    node = access.buffer.weight if access.buffer else None
    if node is None or node.dtype == dtype:
        return access
    return access._replace(buffer=_weight(make("cast", node, dtype=dtype)))


def _as_constant(access: Access, shape: Shape) -> Node | None:
    """The matrix that it reads, if that is all of a weight, as it is or transposed."""
    node = access.buffer.weight if access.buffer else None
    if node is None or len(shape) != 2 or node.size != math.prod(shape):
        return None
    if access.strides == row_major(shape):
        return make("reshape", node, shape=shape)
    if access.strides == row_major(shape[::-1])[::-1]:
        return make("transpose", make("reshape", node, shape=shape[::-1]), axes=(1, 0))
    return None


def _weight(node: Node) -> Buffer:
    return Buffer(node.dtype, node.size, "weight", weight=node)
