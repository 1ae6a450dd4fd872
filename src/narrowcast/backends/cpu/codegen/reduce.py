"""Reductions and running totals. They follow the written order, whatever the width of a vector."""

from narrowcast.backends.cpu.codegen.worker import Worker, prefetch_streams
from narrowcast.backends.cpu.schedule.kernels import PADDING, STRIP, ReduceKernel
from narrowcast.backends.llvm.builder import first_lanes
from narrowcast.backends.llvm.entry import KernelOperand
from narrowcast.backends.llvm.legalize import Element, legalize, register_type, to_memory
from narrowcast.backends.llvm.rows import RowEmitter, totals_at, vector_lanes
from narrowcast.backends.llvm.serial import identity_of
from narrowcast.backends.llvm.values import Value
from narrowcast.ir import order
from narrowcast.schedule.bodies import Instruction


def emit_reduce(entry: Worker, kernel: ReduceKernel) -> None:
    reduction = _Reduction(entry, kernel)
    operands, destination = entry.operands(kernel.body), entry.operand(kernel.accumulator)
    step = STRIP if kernel.across else 1
    with entry.rows(entry.shape[:-1]) as (indices, run), entry.builder.loop(0, run, step) as done:
        here = [*indices[:-1], indices[-1] + done]
        if kernel.across:
            reduction.across(operands, here, destination.at(here), (run - done).minimum(STRIP))
        else:
            total = reduction.along([operand.at(here) for operand in operands])
            destination.at(here).pointer.store(to_memory(total, kernel.accumulator))


class _Reduction:
    def __init__(self, entry: Worker, kernel: ReduceKernel) -> None:
        self.entry, self.builder, self.kernel = entry, entry.builder, kernel
        self.length, self.lanes = entry.shape[-1], vector_lanes(entry)
        self.identity = self.builder.constant(
            identity_of(kernel.combine, kernel.accumulator),
            register_type(kernel.accumulator),
            self.lanes,
        )

    def combine(self, total: Value, element: Element | Value) -> Value:
        accumulator = self.kernel.accumulator
        if isinstance(element, Value):
            element = Element(element, accumulator)
        return legalize(self.kernel.combine, [Element(total, accumulator), element], accumulator)

    def along(self, operands: list[KernelOperand]) -> Value:
        """One result, with its partial sums side by side in registers.

        The registers take turns by rotating, so the body is emitted once. The pairwise join adds
        partial sums half the circle apart, and so gives the same bits after any rotation.
        """
        builder, lanes = self.builder, self.lanes
        done, at_once = builder.constant(0), self.identity.spread(order.PARTIALS)
        if self.kernel.is_long:
            done = self.length & -order.PARTIALS
            at_once = self._along_at_once(operands, done)
        row = RowEmitter(self.entry, self.kernel.body, operands)
        partials = [
            builder.variable(at_once.shuffle(range(first, first + lanes)))
            for first in range(0, order.PARTIALS, lanes)
        ]

        def accumulate(start: Value, count: Value | None) -> None:
            oldest, *others = (partial.get() for partial in partials)
            updated = self.combine(oldest, row.evaluate(done + start, count))
            if count is not None:
                updated = first_lanes(count, lanes).select(updated, oldest)
            for partial, value in zip(partials, [*others, updated], strict=True):
                partial.set(value)

        builder.vector_loop(self.length - done, lanes, accumulate)
        vectors = [partial.get() for partial in partials]
        while half := len(vectors) // 2:
            vectors = list(map(self.combine, vectors[:half], vectors[half:]))
        (total,) = vectors
        while half := total.lanes // 2:
            total = self.combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total

    def _along_at_once(self, operands: list[KernelOperand], length: Value) -> Value:
        row = RowEmitter(self.entry, self.kernel.body, operands, lanes=order.PARTIALS)
        partials = self.builder.variable(self.identity.spread(order.PARTIALS))
        with self.builder.loop(0, length, order.PARTIALS) as start:
            partials.set(self.combine(partials.get(), row.evaluate(start, None)))
            prefetch_streams(row, start)
        return partials.get()

    def across(
        self, operands: list[KernelOperand], here: list[Value], into: KernelOperand, run: Value
    ) -> None:
        """A strip of results, one in each lane, with a row of scratch for each partial sum."""
        builder, lanes, accumulator = self.builder, self.lanes, self.kernel.accumulator
        count = 1 if order.is_sequential(accumulator) else order.PARTIALS
        scratch = builder.at(self.entry.scratch, self.identity.dtype)

        used = self.length.minimum(count)
        with builder.loop(0, used) as partial, builder.loop(0, run, lanes) as start:
            (scratch + partial * (STRIP + PADDING) + start).store(self.identity)
        with builder.loop(0, self.length) as index:
            moved = [operand.at([*here, index]) for operand in operands]
            row = RowEmitter(self.entry, self.kernel.body, moved, axis=-2)
            totals = scratch + (index & (count - 1)) * (STRIP + PADDING)

            def accumulate(start: Value, valid: Value | None) -> None:
                total = (totals + start).load(lanes)
                (totals + start).store(self.combine(total, row.evaluate(start, valid)))

            builder.vector_loop(run, lanes, accumulate)

        # A partial sum that got no element would be the identity, so it is left out.
        half = builder.variable(count // 2)
        with builder.repeat_while(lambda: half.get() > 0):
            pairs = half.get().minimum(used - half.get())
            with builder.loop(0, pairs) as partial, builder.loop(0, run, lanes) as start:
                low = scratch + partial * (STRIP + PADDING) + start
                high = low + half.get() * (STRIP + PADDING)
                low.store(self.combine(low.load(lanes), high.load(lanes)))
            half.set(half.get() >> 1)

        copy = (
            Instruction("product", accumulator, (), (), None),
            Instruction("store", accumulator, (0,), (), "next"),
        )
        RowEmitter(self.entry, copy, [into], total=totals_at(scratch, lanes)).run(run)
