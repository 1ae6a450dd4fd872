"""The kernels whose threads never meet: maps, scatters, and the passes of a sort."""

from narrowcast.backends.gpu.codegen.thread import Thread
from narrowcast.backends.gpu.schedule.kernels import GpuMapKernel, ScatterKernel
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.values import Value
from narrowcast.formats import INT64


def emit_map(thread: Thread, kernel: GpuMapKernel, count: Value | None = None) -> None:
    """A block takes a vector for each thread, or as a part of a kernel, `count` of them."""
    operands, shape = thread.operands(kernel.body), thread.shape
    with thread.item(shape) if count is None else thread.share(shape, count) as (*row, vector):
        moved = [operand.at(row) for operand in operands]
        RowEmitter(thread, kernel.body, moved, lanes=kernel.lanes).evaluate(
            vector * kernel.lanes, None
        )


def emit_scatter(thread: Thread, kernel: ScatterKernel) -> None:
    """An element has one thread, which sees its updates in the written order."""
    builder, (owners, *_, updates) = thread.builder, thread.shape
    of_index, operands = thread.operands(kernel.index), thread.operands(kernel.body)
    with thread.item(thread.shape[:-1]) as here:
        index = RowEmitter(thread, kernel.index, [x.at(here) for x in of_index], scalar=True)
        update = RowEmitter(thread, kernel.body, [x.at(here) for x in operands], scalar=True)
        with builder.loop(0, updates) as number:
            row = index.evaluate(number, None).value
            row = row.maximum(0).minimum(operands[-1].lookup_size - 1)
            with builder.when((row & (owners - 1)).equals(here[0])):
                update.evaluate(number, None)


def emit_merge(thread: Thread) -> None:
    """Each element finds its own place, by a binary search of the run that its run merges with."""
    builder, length, (run,) = thread.builder, thread.shape[-1], thread.numbers(1)
    halves = thread.operand(INT64), thread.operand(INT64)
    with thread.item(thread.shape) as (*row, position):
        source, into = (half.at(row).pointer for half in halves)
        start, key = position & -(run * 2), source[position]
        middle, end = (start + run).minimum(length), (start + run * 2).minimum(length)
        is_left = position < middle
        low = builder.variable(is_left.select(middle, start))
        high = builder.variable(is_left.select(end, middle))
        with builder.repeat_while(lambda: low.get() < high.get()):
            probe = (low.get() + high.get()) >> 1
            other = source[probe]
            goes_before = (other < key) | (other.equals(key) & ~is_left)  # The sort is stable.
            low.set(goes_before.select(probe + 1, low.get()))
            high.set(goes_before.select(high.get(), probe))
        place = position - middle + low.get()
        into[place], into[length + place] = key, source[length + position]
