"""The product kernel: a tile in shared memory, a smaller one in registers, and a fused tail.

A block decodes a few steps of `a` and `b` into shared memory, and its threads multiply them while
the next steps are on their way from global memory. One thread sees all the terms of a result, in
ascending order, so the bits are the CPU's. The totals change only once in a block of the written
order. They are on the stack, which leaves the registers to the partial sums, and lets the tail be
one loop.
"""

from collections.abc import Iterator

from narrowcast.backends.gpu.codegen.thread import Thread
from narrowcast.backends.gpu.codegen.units import emulate_unit
from narrowcast.backends.gpu.schedule.kernels import GpuDotKernel, Side, TileOperand
from narrowcast.backends.llvm.builder import Pointer, Variable
from narrowcast.backends.llvm.entry import KernelOperand, unravel
from narrowcast.backends.llvm.legalize import Element, from_memory, legalize, register_type
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.values import BIT, BYTE, F32, Like, Value
from narrowcast.ir import order

_PADDING = 4
"""Added to each step in shared memory, so that a line's steps are not all in one bank."""


def emit_dot(thread: Thread, kernel: GpuDotKernel) -> None:
    builder, tile = thread.builder, kernel.tile
    (*batch, rows, columns), (depth,) = thread.shape, thread.numbers(1)
    a, b = thread.operand(kernel.a.dtype), thread.operand(kernel.b.dtype)
    tail = thread.operands(kernel.body)
    grid = [*batch, (rows - 1) // tile.rows.size + 1, (columns - 1) // tile.columns.size + 1]
    *matrix, down, across = unravel(thread.block, grid)

    height = _Lines(tile.rows, down, thread.index // tile.columns.threads, rows)
    breadth = _Lines(tile.columns, across, thread.index % tile.columns.threads, columns)
    # Beyond the depth, a term is -0 * +0, which changes no sum.
    left = _Strip(thread, kernel, "a", kernel.a, a.at(matrix), height, depth, beyond=-0.0)
    right = _Strip(thread, kernel, "b", kernel.b, b.at(matrix), breadth, depth, beyond=0.0)
    if kernel.rule:
        initial = _initial(thread, kernel, matrix, height, breadth)
        totals = emulate_unit(builder, kernel, left, right, depth, initial)
    else:
        totals = _multiply(thread, kernel, left, right, depth)

    with builder.loop(0, tile.rows.each * tile.columns.each, kernel.lanes) as slot:
        row, column = height.at(slot // tile.columns.each), breadth.at(slot % tile.columns.each)
        with builder.when((row < rows) & (column < columns)):
            moved, total = [x.at([*matrix, row]) for x in tail], (totals + slot).load(kernel.lanes)
            line = RowEmitter(thread, kernel.body, moved, lanes=kernel.lanes, total=lambda _: total)
            line.evaluate(column, None)


class _Lines:
    """A thread's rows or columns. They come in runs, and the runs of all threads take turns."""

    def __init__(self, side: Side, tile: Value, thread: Value, count: Value) -> None:
        self.side, self.count = side, count
        self.first, self.own = tile * side.size, thread * side.run

    def at(self, number: Value) -> Value:
        run, turn = self.side.run, self.side.run * self.side.threads
        return self.first + self.own + number // run * turn + number % run


class _Strip:
    """The lines of one operand that a tile needs, on their way through shared memory.

    Lines and steps beyond the matrix read its last ones, so nothing branches or is out of bounds.
    """

    def __init__(
        self,
        thread: Thread,
        kernel: GpuDotKernel,
        name: str,
        factor: TileOperand,
        operand: KernelOperand,
        lines: _Lines,
        depth: Value,
        beyond: float,
    ) -> None:
        self.builder, self.factor, self.lines = thread.builder, factor, lines
        self.operand, self.depth, self.beyond = operand, depth, beyond
        self.steps, self.pitch = kernel.tile.depth, lines.side.size + _PADDING
        scalar = register_type(factor.dtype)
        scalar = BYTE if scalar == BIT else scalar  # LLVM would pack a vector of bits.
        self.shared = self.builder.shared(name, scalar, self.steps * self.pitch)
        vectors = lines.side.size * self.steps // factor.lanes
        self.takes_part = thread.index < vectors
        self.places = [
            self._place(thread.index + x) for x in range(0, vectors, kernel.tile.threads)
        ]
        self.fetched = [self.builder.variable(x) for x in self._load(depth.like(0))]

    def _place(self, vector: Value) -> tuple[Value, Value]:
        """The line and the step at which a vector of the strip begins."""
        start = vector * self.factor.lanes
        if self.factor.along_depth:
            return start // self.steps, start % self.steps
        return start % self.lines.side.size, start // self.lines.side.size

    def _load(self, first: Value) -> Iterator[Value]:
        *_, line_stride, step_stride = self.operand.strides
        lanes = self.factor.lanes
        lines, steps = (1, lanes) if self.factor.along_depth else (lanes, 1)
        for line, step in self.places:
            line = (self.lines.first + line).minimum(self.lines.count - lines)
            step = (first + step).minimum(self.depth - steps)
            line_offset = line if lines > 1 else line * line_stride
            step_offset = step if steps > 1 else step * step_stride
            yield (self.operand.pointer + line_offset + step_offset).load(lanes)

    def fetch(self, first: Value) -> None:
        """Start to read the steps from `first`, into registers."""
        for variable, codes in zip(self.fetched, self._load(first), strict=True):
            variable.set(codes)

    def share(self, first: Value) -> None:
        """Decode what was fetched into shared memory."""
        with self.builder.when(self.takes_part):
            for (line, step), codes in zip(self.places, self.fetched, strict=True):
                values = from_memory(codes.get(), self.factor.dtype).convert(self.shared.dtype)
                values = (first + step < self.depth).select(values, self.beyond)
                place = self.shared + step * self.pitch + line
                if self.factor.along_depth:
                    for lane, value in enumerate(values.split()):
                        place[lane * self.pitch] = value
                else:
                    for number, run in enumerate(values.split(_PADDING)):
                        place[number * _PADDING] = run

    def runs(self, step: Like) -> list[Value]:
        """This thread's values at a step."""
        side = self.lines.side
        start = self.shared + self.lines.own + step * self.pitch
        return [(start + x).load(side.run) for x in range(0, side.size, side.run * side.threads)]


def _initial(thread: Thread, kernel: GpuDotKernel, matrix: list[Value], *sides: _Lines) -> Value:
    """What the one total of this thread starts from."""
    if kernel.initial is None:
        return thread.builder.constant(0, F32)
    place = [(x.first + x.own).minimum(x.count - 1) for x in sides]
    codes = thread.operand(kernel.initial).at([*matrix, *place]).pointer.load()
    return from_memory(codes, kernel.initial)


def _multiply(thread: Thread, kernel: GpuDotKernel, a: _Strip, b: _Strip, depth: Value) -> Pointer:
    """The totals of this thread's results, row by row."""
    builder, tile, scalar = thread.builder, kernel.tile, register_type(kernel.accumulator)
    count, run = tile.rows.each * tile.columns.each, tile.columns.run
    totals = builder.stack(scalar, count)
    places = [totals + slot for slot in range(0, count, run)]
    is_sequential = order.is_sequential(kernel.accumulator)
    block = depth if is_sequential else order.PRODUCT_BLOCK
    with builder.loop(0, depth, block) as start:
        sums = [builder.variable(builder.constant(0, scalar, run)) for _ in places]
        with builder.loop(start, (start + block).minimum(depth), tile.depth) as first:
            a.share(first)
            b.share(first)
            builder.barrier()
            a.fetch(first + tile.depth)
            b.fetch(first + tile.depth)
            with builder.loop(0, tile.depth) as step:
                _add_terms(kernel, a.runs(step), b.runs(step), sums)
            builder.barrier()
        with builder.when(start > 0):
            for place, partial in zip(places, sums, strict=True):
                partial.set(place.load(run) + partial.get())
        for place, partial in zip(places, sums, strict=True):
            place.store(partial.get())
    return totals


def _add_terms(kernel: GpuDotKernel, a: list[Value], b: list[Value], sums: list[Variable]) -> None:
    """One step: every row's value times every run of columns."""
    pairs = [(x.spread(y.lanes), y) for run in a for x in run.split() for y in b]
    for (x, y), partial in zip(pairs, sums, strict=True):
        operands = [
            Element(x, kernel.a.dtype),
            Element(y, kernel.b.dtype),
            Element(partial.get(), kernel.accumulator),
        ]
        partial.set(legalize("fma", operands, kernel.accumulator))
