"""Buffers, and views of them as index arithmetic: an offset and a stride for each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from narrowcast.formats import DType, storage
from narrowcast.ir import Node, Shape
from narrowcast.ir.sizes import length_of

Strides = tuple[int, ...]


class Panels(NamedTuple):
    """A matrix view of a weight, rearranged for a product as [columns / width, depth, width]."""

    offset: int
    shape: Shape
    strides: Strides
    width: int
    bits: int = 0
    """If set, codes have this many bits, and each 32-bit word holds several steps of one column.
    Step `i` of those is in byte `i % 4`, from bit `i // 4 * bits` up."""


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: DType
    size: int
    kind: Literal["input", "output", "weight", "temporary"] = "temporary"
    position: int = 0
    """Which of the program's inputs or outputs it is."""
    weight: Node | None = None
    """The constant expression that gives a weight's contents."""
    panels: Panels | None = None

    @property
    def nbytes(self) -> int:
        return self.size * storage(self.dtype).itemsize


class Access(NamedTuple):
    """Element `index` is at `offset + sum(index * strides)`. With no buffer, it is that number."""

    buffer: Buffer | None
    offset: int
    strides: Strides
    lookup: tuple[int, int] | None = None
    """The stride and size of one further axis, whose index is computed."""

    def transposed(self, axes: Sequence[int]) -> Access:
        return self._replace(strides=tuple(self.strides[axis] for axis in axes))

    def sliced(self, ranges: Sequence[range]) -> Access:
        pairs = list(zip(ranges, self.strides, strict=True))
        return self._replace(
            offset=self.offset + sum(picked.start * stride for picked, stride in pairs),
            strides=tuple(x.step * stride * (length_of(x) > 1) for x, stride in pairs),
        )

    def windowed(self, axis: int, step: int, dilation: int) -> Access:
        strides = [*self.strides, self.strides[axis] * dilation]
        strides[axis] *= step
        return self._replace(strides=tuple(strides))

    def stretched(self, old: Shape, new: Shape) -> Access:
        kept = (stride * (size != 1) for size, stride in zip(old, self.strides, strict=True))
        return self._replace(strides=(*[0] * (len(new) - len(old)), *kept))

    def reshaped(self, old: Shape, new: Shape) -> Access | None:
        """The same elements under another shape, or None if no strides describe that."""
        sizes, (steps,) = coalesce(old, [self.strides])
        runs = list(zip(sizes, steps, strict=True))
        strides: list[int] = []
        remaining, stride = 1, 0
        for size in reversed(new):
            if remaining == 1 and runs:
                remaining, stride = runs.pop()
            if remaining % size:
                return None
            strides.append(stride * (size != 1))
            remaining, stride = remaining // size, stride * size
        return self._replace(strides=tuple(reversed(strides)))


def row_major(shape: Shape) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) * (size != 1) for axis, size in enumerate(shape))


def whole(buffer: Buffer, shape: Shape) -> Access:
    return Access(buffer, 0, row_major(shape))


def coalesce(shape: Shape, strides: Sequence[Strides]) -> tuple[Shape, list[Strides]]:
    """The fewest axes, at least one, that visit the same elements in the same order."""
    sizes: list[int] = []
    columns: list[Strides] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        column = tuple(each[axis] for each in strides)
        if columns and columns[-1] == tuple(stride * size for stride in column):
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
    if not sizes:
        return (1,), [(0,) for _ in strides]
    return tuple(sizes), list(zip(*columns, strict=True))
