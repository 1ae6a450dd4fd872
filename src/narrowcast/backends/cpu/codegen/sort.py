"""The sort kernel: a merge sort by vectors, of all of a row or of what may be among its first few.

An entry is a key with its position. No two are equal, so a sorting network keeps the order stable.
Keys that cannot be among the first are dropped a vector at a time, by comparing them with the last
one that is so far. A full sort is the case in which none is dropped.
"""

from narrowcast.backends.cpu.codegen.worker import Worker
from narrowcast.backends.cpu.schedule.kernels import PACKED_POSITION_BITS, SortKernel
from narrowcast.backends.llvm.builder import Pointer, first_lanes
from narrowcast.backends.llvm.legalize import register_type
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.values import F64, I64, Value
from narrowcast.formats import INT64

Entries = list[Value]
"""The keys and the positions, or one word with both. That is the bits of a positive float64, for
which most CPUs have a minimum and a maximum, as they do not for 64-bit integers."""

_SCANNED = 16
_LAST = 2**62
"""As a packed word or as a position, it comes after every entry."""
_PACKED_ZERO = 2**61 + 2 ** (31 + PACKED_POSITION_BITS)


def emit_sort(entry: Worker, kernel: SortKernel) -> None:
    builder, (count, capacity, room) = entry.builder, entry.numbers(3)
    operands, destination = entry.operands(kernel.body), entry.operand(INT64)
    work = None if kernel.in_scratch else entry.operand(INT64)
    with entry.rows(entry.shape[:-1]) as (indices, run), builder.loop(0, run) as done:
        here = [*indices[:-1], indices[-1] + done]
        keys = RowEmitter(entry, kernel.body, [x.at(here) for x in operands], lanes=_SCANNED)
        space = work.at(here).pointer if work else builder.at(entry.scratch)
        sorter = _Sorter(space, room, kernel)
        scanned, length = builder.variable(0), entry.shape[-1]
        with builder.repeat_while(lambda: scanned.get() < length):
            is_first = scanned.get().equals(0)

            def has_room() -> Value:
                return (scanned.get() < length) & (sorter.filled.get() < capacity)

            with builder.repeat_while(has_room):
                sorter.admit(keys, scanned.get(), length - scanned.get(), is_first)
                scanned.set(scanned.get() + _SCANNED)
            sorter.sort()
            sorter.keep(count)
        with builder.loop(0, count) as index:
            destination.at(here).pointer[index] = sorter.position_at(index)


class _Sorter:
    """Its space is two halves that take turns, each with `room` entries."""

    def __init__(self, space: Pointer, room: Value, kernel: SortKernel) -> None:
        self.builder, self.space, self.room = space.builder, space, room
        self.is_packed = kernel.is_packed
        self.words = 1 if kernel.is_packed else 2
        self.lanes = min(self.builder.target.vector_bytes // 2, 16) // self.words
        self.half, self.filled = self.builder.variable(0), self.builder.variable(0)
        key = self.builder.constant(0, register_type(kernel.body[-1].dtype))
        self.worst, self.keys = self.builder.variable(key), self.builder.stack(key.dtype, _SCANNED)

    def admit(self, row: RowEmitter, start: Value, left: Value, takes_all: Value) -> None:
        """Add those of one vector of keys that come before the worst that is kept."""
        builder, keys = self.builder, self.builder.variable(self.worst.get().spread(_SCANNED))
        chosen = builder.variable(builder.constant(0))

        def read(count: Value | None) -> None:
            keys.set(row.evaluate(start, count).value)
            bits = takes_all.select(
                chosen.initial.like(2**_SCANNED - 1), (keys.get() < self.worst.get()).as_bits()
            )
            chosen.set(bits if count is None else bits & first_lanes(count, _SCANNED).as_bits())

        builder.either(left >= _SCANNED, lambda: read(None), lambda: read(left))
        with builder.repeat_while(lambda: chosen.get().differs(0)):
            self.keys.store(keys.get())
            lane = (chosen.get() - 1 & ~chosen.get()).intrinsic("ctpop")
            key, position = self.keys[lane].convert(I64), start + lane
            packed = (key << PACKED_POSITION_BITS) + position + _PACKED_ZERO
            entry = [packed] if self.is_packed else [key, position]
            self._store(self.half.get() + self.filled.get(), entry)
            self.filled.set(self.filled.get() + 1)
            chosen.set(chosen.get() & chosen.get() - 1)

    def sort(self) -> None:
        builder, lanes, filled = self.builder, self.lanes, self.filled.get()
        last = [_LAST] if self.is_packed else [2**63 - 1, _LAST]
        self._store(self.half.get() + filled, [builder.constant(x, I64, lanes) for x in last])
        length, run = filled + (lanes - 1) & -lanes, builder.variable(lanes)
        with builder.loop(self.half.get(), self.half.get() + length, lanes) as start:
            self._store(start, _sorted(self._load(start, lanes)))
        with builder.repeat_while(lambda: run.get() < length):
            source, other = self.half.get(), self.room - self.half.get()
            with builder.loop(0, length, run.get() * 2) as start:
                middle, end = ((start + run.get() * x).minimum(length) for x in (1, 2))
                self._merge(source + start, source + middle, source + end, other + start)
            self.half.set(other)
            run.set(run.get() * 2)

    def keep(self, count: Value) -> None:
        self.filled.set(count)
        key, *_ = self._load(self.half.get() + count - 1)
        key = key - _PACKED_ZERO >> PACKED_POSITION_BITS if self.is_packed else key
        self.worst.set(key.convert(self.keys.dtype))

    def position_at(self, index: Value) -> Value:
        word = self._load(self.half.get() + index)[-1]
        return word & 2**PACKED_POSITION_BITS - 1 if self.is_packed else word

    def _merge(self, first: Value, middle: Value, end: Value, into: Value) -> None:
        """The larger half of two vectors waits, and meets the next from the run that is behind.

        The entry past the end of a run is in bounds, and unused.
        """
        builder, lanes = self.builder, self.lanes
        waiting = [builder.variable(x) for x in self._load(first, lanes)]
        left, right = builder.variable(first + lanes), builder.variable(middle)
        last = into + (end - first) - lanes
        with builder.loop(into, last, lanes) as place:
            a, b = left.get(), right.get()
            from_left = (a < middle) & ((b >= end) | _precedes(self._load(a), self._load(b)))
            pairs = zip(waiting, self._load(from_left.select(a, b), lanes), strict=True)
            both = [x.get().shuffle(range(2 * lanes), y) for x, y in pairs]
            halves = [x.split(lanes) for x in _merged(both, 2 * lanes)]
            self._store(place, [low for low, _ in halves])
            for variable, (_, high) in zip(waiting, halves, strict=True):
                variable.set(high)
            left.set(from_left.select(a + lanes, a))
            right.set(from_left.select(b, b + lanes))
        self._store(last, [x.get() for x in waiting])

    def _load(self, index: Value, lanes: int = 1) -> Entries:
        return [(self.space + index + self.room * (2 * x)).load(lanes) for x in range(self.words)]

    def _store(self, index: Value, entries: Entries) -> None:
        for number, words in enumerate(entries):
            (self.space + index + self.room * (2 * number)).store(words)


def _precedes(a: Entries, b: Entries) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] < b[1]))


def _sorted(entries: Entries) -> Entries:
    """Batcher's bitonic network."""
    for power in range(1, entries[0].lanes.bit_length()):
        entries = _merged(entries, 2**power)
    return entries


def _merged(entries: Entries, size: int) -> Entries:
    """Each `size` neighbouring lanes in order, given that their two halves are."""
    distances = (2**power for power in reversed(range(size.bit_length() - 2)))
    for flipped in (size - 1, *distances):
        entries = _exchanged(entries, flipped)
    return entries


def _exchanged(entries: Entries, flipped: int) -> Entries:
    """Put in order each two lanes whose numbers differ in just these bits."""
    lanes = range(entries[0].lanes)
    lower = [lane for lane in lanes if lane < lane ^ flipped]
    upper = [lane ^ flipped for lane in lower]
    a, b = ([x.shuffle(picks) for x in entries] for picks in (lower, upper))
    if len(entries) == 1:
        x, y = a[0].bitcast(F64), b[0].bitcast(F64)
        pairs = [((x < y).select(x, y).bitcast(I64), (x > y).select(x, y).bitcast(I64))]
    else:
        stays = _precedes(a, b)
        pairs = [(stays.select(x, y), stays.select(y, x)) for x, y in zip(a, b, strict=True)]
    return [low.shuffle([*map((lower + upper).index, lanes)], high) for low, high in pairs]
