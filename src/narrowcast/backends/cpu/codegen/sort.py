"""The sort kernel: a stable bottom-up merge sort of each row, without data-dependent branches."""

from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.values import Value
from narrowcast.formats import INT64


def emit_sort(entry: Worker) -> None:
    """The work space is two halves that take turns, each with keys and then their positions."""
    builder, length = entry.builder, entry.shape[-1]
    work, destination = entry.operand(INT64), entry.operand(INT64)
    with entry.rows(entry.shape[:-1]) as (indices, run), builder.loop(0, run) as done:
        here = [*indices[:-1], indices[-1] + done]
        row, half, sorted_length = work.at(here).pointer, builder.variable(0), builder.variable(1)
        with builder.loop(0, length) as position:
            row[length + position] = position
        with builder.repeat_while(lambda: sorted_length.get() < length):
            other = length * 2 - half.get()
            with builder.loop(0, length, sorted_length.get() * 2) as start:
                _merge(row + half.get(), row + other, length, start, sorted_length.get())
            half.set(other)
            sorted_length.set(sorted_length.get() * 2)
        with builder.loop(0, length) as position:
            destination.at(here).pointer[position] = row[half.get() + length + position]


def _merge(source: Pointer, into: Pointer, length: Value, start: Value, run: Value) -> None:
    """Merge the two runs at `start`. The key past the end of a run is in bounds, and unused."""
    builder = source.builder
    middle, end = (start + run).minimum(length), (start + run * 2).minimum(length)
    left, right = builder.variable(start), builder.variable(middle)
    with builder.loop(start, end) as position:
        a, b = left.get(), right.get()
        from_left = (a < middle) & ((b >= end) | (source[a] <= source[b]))
        chosen = from_left.select(a, b)
        into[position], into[length + position] = source[chosen], source[length + chosen]
        left.set(from_left.select(a + 1, a))
        right.set(from_left.select(b, b + 1))
