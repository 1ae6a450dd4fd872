"""A block reduction in the written order.

The partial sums of a result are spread over threads and their lanes. They meet in shared memory,
where one thread for each result joins them pairwise.
"""

from collections.abc import Callable

from narrowcast.backends.gpu.codegen.thread import Thread
from narrowcast.backends.gpu.schedule.kernels import THREADS, GpuReduceKernel
from narrowcast.backends.llvm.entry import KernelOperand
from narrowcast.backends.llvm.legalize import (
    Element,
    from_memory,
    legalize,
    register_type,
    to_memory,
)
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.serial import identity_of
from narrowcast.backends.llvm.values import Value


def emit_reduce(thread: Thread, kernel: GpuReduceKernel) -> None:
    builder, kept, accumulator = thread.builder, thread.shape[:-1], kernel.accumulator
    operands, destination = thread.operands(kernel.body), thread.operand(accumulator)
    if kernel.partials == 1:
        with thread.item(kept) as here:
            total = _partial_sums(thread, kernel, operands, here, builder.constant(0))
            destination.at(here).pointer.store(to_memory(total, accumulator))
        return

    pitch = kernel.partials + 1  # So that the threads which join read different banks.
    sums = builder.shared("sums", register_type(accumulator), kernel.results * pitch)
    if kernel.across:
        side = THREADS // kernel.partials
        result, partial = thread.index % side * kernel.lanes, thread.index // side
    else:
        side = kernel.partials // kernel.lanes
        result, partial = thread.index // side, thread.index % side * kernel.lanes
    first = thread.block * kernel.results
    with thread.item(kept, first + result) as here:
        own = sums + result * pitch + partial
        for lane, total in enumerate(
            _partial_sums(thread, kernel, operands, here, partial).split()
        ):
            own[lane * pitch if kernel.across else lane] = total
    builder.barrier()
    with (
        builder.when(thread.index < kernel.results),
        thread.item(kept, first + thread.index) as here,
    ):
        row = sums + thread.index * pitch
        values = [row[at] for at in range(kernel.partials)]
        destination.at(here).pointer.store(_joined(kernel, values))


def emit_reduce_part(thread: Thread, kernel: GpuReduceKernel, count: Value) -> None:
    """As a part of a kernel, in which a block has `count` results. A thread has one lane."""
    kept = thread.shape[:-1]
    operands, destination = thread.operands(kernel.body), thread.operand(kernel.accumulator)
    sums = thread.operand(kernel.accumulator)
    with thread.share([*kept, count.like(kernel.partials)], count * kernel.partials) as indices:
        total = _partial_sums(thread, kernel, operands, indices[:-1], indices[-1])
        sums.at(indices).pointer.store(to_memory(total, kernel.accumulator))
    thread.builder.barrier()
    with thread.share(kept, count) as here:
        row = sums.at(here).pointer
        values = [from_memory(row[at], kernel.accumulator) for at in range(kernel.partials)]
        destination.at(here).pointer.store(_joined(kernel, values))


def _joined(kernel: GpuReduceKernel, sums: list[Value]) -> Value:
    """The result of its partial sums, as it is stored."""
    left = [Element(value, kernel.accumulator) for value in sums]
    while half := len(left) // 2:
        left = [_combine(kernel, a, b) for a, b in zip(left[:half], left[half:], strict=True)]
    return to_memory(*left[0])


def _partial_sums(
    thread: Thread,
    kernel: GpuReduceKernel,
    operands: list[KernelOperand],
    here: list[Value],
    first: Value,
) -> Value:
    """This thread's, which begin with element `first` of the result at `here`."""
    builder, accumulator = thread.builder, kernel.accumulator
    element_at = _reader(thread, kernel, operands, here)
    identity = identity_of(kernel.combine, accumulator)
    total = builder.variable(builder.constant(identity, register_type(accumulator), kernel.lanes))
    with builder.loop(first, thread.shape[-1], kernel.partials) as index:
        total.set(_combine(kernel, Element(total.get(), accumulator), element_at(index)).value)
    return total.get()


def _reader(
    thread: Thread, kernel: GpuReduceKernel, operands: list[KernelOperand], here: list[Value]
) -> Callable[[Value], Element]:
    """Gives the vector at an index of the reduced axis."""

    def row_at(indices: list[Value], axis: int) -> RowEmitter:
        moved = [operand.at(indices) for operand in operands]
        return RowEmitter(thread, kernel.body, moved, axis=axis, lanes=kernel.lanes)

    if kernel.across:
        return lambda index: row_at([*here, index], -2).evaluate(index.like(0), None)
    row = row_at(here, -1)
    return lambda index: row.evaluate(index, None)


def _combine(kernel: GpuReduceKernel, total: Element, element: Element) -> Element:
    return Element(legalize(kernel.combine, [total, element], total.dtype), total.dtype)
