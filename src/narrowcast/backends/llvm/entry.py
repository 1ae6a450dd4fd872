"""The start of every kernel: reading its arguments, as `schedule.kernels` lays them out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from narrowcast.backends.llvm.builder import Builder, Pointer
from narrowcast.backends.llvm.legalize import memory_type
from narrowcast.backends.llvm.values import Value
from narrowcast.formats import DType
from narrowcast.schedule.kernels import Body, Frame


@dataclass(frozen=True)
class Operand:
    """An access at run time. `offset` counts elements from `base`, or is the number itself."""

    base: Pointer
    offset: Value
    strides: list[Value]
    lookup_stride: Value
    lookup_size: Value

    def at(self, indices: Sequence[Value]) -> Operand:
        """The operand moved to `indices` along its leading axes."""
        offset = self.offset
        for index, stride in zip(indices, self.strides, strict=False):
            offset += index * stride
        return replace(self, offset=offset)

    @property
    def pointer(self) -> Pointer:
        return self.base + self.offset


class Entry:
    def __init__(self, builder: Builder, rank: int) -> None:
        self.builder = builder
        self.address, frame, self.scratch, self._first_unit, end = builder.parameters
        self._arguments, self._frame = builder.at(self.address), builder.at(frame)
        self._positions = itertools.count()
        (unit,) = self.numbers(1)
        self.begin, self.end = self._first_unit * unit, end * unit
        self.shape = self.numbers(rank)

    def numbers(self, count: int) -> list[Value]:
        return [self._arguments[next(self._positions)] for _ in range(count)]

    def operand(self, dtype: DType, in_memory: bool = True) -> Operand:
        slot, offset, rewind, lookup_stride, lookup_size = self.numbers(5)
        start = slot.equals(Frame.LOCAL).select(self.scratch, self._frame[slot.maximum(0)])
        base = self.builder.at(start + offset - self._first_unit * rewind, memory_type(dtype))
        strides = self.numbers(len(self.shape))
        return Operand(
            base, offset.like(0) if in_memory else offset, strides, lookup_stride, lookup_size
        )

    def operands(self, body: Body) -> list[Operand]:
        return [self.operand(each.dtype, each.op != "position") for each in body if each.step]

    def report(self, check: int, detail: Value) -> None:
        """Stop the run with an error from this call, unless another thread was first."""
        with self.builder.when((self._frame + Frame.STATUS).replace_if(0, self.address + check)):
            self._frame[Frame.DETAIL] = detail

    def is_healthy(self) -> Value:
        return (self._frame + Frame.STATUS).atomic_load().equals(0)

    @contextmanager
    def rows(self, shape: Sequence[Value]) -> Iterator[tuple[list[Value], Value]]:
        """Loop over this call's items of `shape` in runs along its last axis.

        Gives the indices of the first item of each run, and the run's length.
        """
        builder = self.builder
        indices = [builder.variable(index) for index in unravel(self.begin, shape)]
        left = builder.variable(self.end - self.begin)
        with builder.repeat_while(lambda: left.get() > 0):
            current = [index.get() for index in indices]
            length = (shape[-1] - current[-1]).minimum(left.get())
            yield current, length
            left.set(left.get() - length)
            carry = length
            for index, value, size in reversed(list(zip(indices, current, shape, strict=True))):
                wraps = value + carry >= size
                index.set(wraps.select(0, value + carry))
                carry = wraps.convert(value.dtype)


def unravel(flat: Value, shape: Sequence[Value]) -> list[Value]:
    indices = []
    for size in reversed(shape[1:]):
        indices.append(flat % size)
        flat //= size
    return [flat, *reversed(indices)]
