"""The start of every CPU kernel: its arguments, as `cpu/schedule/kernels.py` lays them out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from narrowcast.backends.cpu.schedule.kernels import Frame
from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.entry import Entry, KernelOperand, unravel
from narrowcast.backends.llvm.legalize import memory_type
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.values import BYTE, Value
from narrowcast.formats import DType
from narrowcast.schedule.bodies import KernelBody

CACHE_LINE = 64
_BYTES_AHEAD = 4096


class Worker(Entry):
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

    def operand(self, dtype: DType, in_memory: bool = True) -> KernelOperand:
        slot, offset, rewind, lookup_stride, lookup_size = self.numbers(5)
        start = slot.equals(Frame.LOCAL).select(self.scratch, self._frame[slot.maximum(0)])
        base = self.builder.at(start + offset - self._first_unit * rewind, memory_type(dtype))
        strides = self.numbers(len(self.shape))
        return KernelOperand(
            base, offset.like(0) if in_memory else offset, strides, lookup_stride, lookup_size
        )

    def operands(self, body: KernelBody) -> list[KernelOperand]:
        return [self.operand(each.dtype, each.op != "position") for each in body if each.step]

    def report(self, check: int, detail: Value) -> None:
        with self.builder.when((self._frame + Frame.STATUS).replace_if(0, self.address + check)):
            self._frame[Frame.DETAIL] = detail

    def is_healthy(self) -> Value:
        return (self._frame + Frame.STATUS).atomic_load().equals(0)

    def rows(self, shape: Sequence[Value]) -> AbstractContextManager[tuple[list[Value], Value]]:
        return runs(self.builder, shape, self.begin, self.end - self.begin)


@contextmanager
def runs(
    builder: Builder, shape: Sequence[Value], first: Value, count: Value
) -> Iterator[tuple[list[Value], Value]]:
    """Loop over `count` elements of `shape` from the `first`, in runs along its last axis."""
    indices = [builder.variable(index) for index in unravel(first, shape)]
    left = builder.variable(count)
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


def run_repeatably(row_of: Callable[[int], RowEmitter], length: Value, lanes: int) -> None:
    """Evaluate a row that reads nothing that it writes, two vectors at a time.

    The last two overlap those before them, since most CPUs cannot mask narrow lanes in memory.
    """
    double, single = row_of(2 * lanes), row_of(lanes)
    builder = double.builder

    def overlapping() -> None:
        with builder.loop(0, length, double.lanes) as start:
            double.evaluate(start.minimum(length - double.lanes), None)

    def masked() -> None:
        with builder.loop(0, length, lanes) as start:
            single.evaluate(start, (length - start).minimum(lanes))

    builder.either(length >= double.lanes, overlapping, masked)


def prefetch_streams(row: RowEmitter, start: Value, lanes: int | None = None) -> None:
    """For each array that `row` reads in order, ask for `lanes` further on, or one vector's worth.

    The hardware falls behind on several streams.
    """
    if len(row.operands) == 1:  # The hardware follows a lone stream better without help.
        return
    for position, operand in row.operands.items():
        op, _, index, _, step = row.body[position]
        if op == "load" and step == "next" and not index:
            here = (operand.pointer + start).of(BYTE)
            for line in range(0, (lanes or row.lanes) * operand.base.dtype.itemsize, CACHE_LINE):
                (here + (_BYTES_AHEAD + line)).prefetch()
