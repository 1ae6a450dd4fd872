"""Evaluate a kernel's body along one run of its vector axis.

What is the same all along the run is computed once, as scalars. The rest is emitted for a whole
vector, or for the first `count` lanes of one; the other lanes never touch memory out of bounds.
"""

from collections.abc import Callable, Sequence

from narrowcast.backends.llvm.builder import Builder, Pointer, first_lanes
from narrowcast.backends.llvm.codes import finite_number
from narrowcast.backends.llvm.entry import Entry, KernelOperand
from narrowcast.backends.llvm.legalize import (
    Element,
    from_memory,
    legalize,
    memory_type,
    register_type,
    to_memory,
)
from narrowcast.backends.llvm.values import I64, Value, width
from narrowcast.formats import FLOAT64, DType, Format
from narrowcast.ir import ARITHMETIC
from narrowcast.schedule.bodies import Instruction, KernelBody
from narrowcast.targets import Target

_ROWS_AHEAD = 4
ANY_NAN = FLOAT64.mantissa_bits


class RowEmitter:
    def __init__(
        self,
        entry: Entry,
        body: KernelBody,
        operands: Sequence[KernelOperand],
        *,
        axis: int = -1,
        scalar: bool = False,
        vectors: int = 1,
        lanes: int | None = None,
        total: Callable[..., Value] | None = None,
        first_check: int = 0,
        total_nan_bits: int = ANY_NAN,
    ) -> None:
        """`operands` are at the start of the run.

        `total(start, *operands)` supplies the body's `product` or `running` instruction. A `scalar`
        row takes one element at a time, and reads memory afresh for each. Any other has `lanes`
        lanes, or by default as many as `vectors` registers.
        """
        self.entry, self.builder = entry, entry.builder
        self.body, self.axis, self.total, self.first_check = body, axis, total, first_check
        self.lanes = 1 if scalar else lanes or vector_lanes(entry) * vectors
        with_operand = [position for position, each in enumerate(body) if each.step]
        self.operands = dict(zip(with_operand, operands, strict=True))
        self.nan_bits = _nan_bits(body, total_nan_bits, self.builder.target)
        self.uniform: dict[int, Value] = {}
        start = self.builder.constant(0)
        for position, (op, _, reads, _, step) in enumerate(() if scalar else body):
            varies = step not in (None, "same") or op in ("product", "running", "store")
            if not varies and all(read in self.uniform for read in reads):
                self.uniform[position] = self._emit(position, self.uniform, start, None)

    def evaluate(self, start: Value, count: Value | None) -> Element:
        """The last instruction's value, for the vector at `start`."""
        values = dict(self.uniform)
        for position in range(len(self.body)):
            if position not in values:
                values[position] = self._emit(position, values, start, count)
        return Element(values[len(self.body) - 1].spread(self.lanes), self.body[-1].dtype)

    def run(self, length: Value) -> None:
        """Evaluate a body that ends in a store, all along the run."""
        self.builder.vector_loop(length, self.lanes, self.evaluate)

    def _emit(
        self, position: int, values: dict[int, Value], start: Value, count: Value | None
    ) -> Value:
        instruction = self.body[position]
        op, dtype, reads, attributes, _ = instruction
        inputs = [values[read] for read in reads]
        match op:
            case "literal":
                return _literal(self.builder, attributes[0][1], dtype)
            case "product" | "running":
                assert self.total is not None
                elements = [
                    Element(values[x].spread(self.lanes), self.body[x].dtype) for x in reads
                ]
                return self.total(start, *elements).convert(register_type(dtype))
            case "position":
                return self._offsets(instruction, self.operands[position], start, None)
            case "load":
                operand = self.operands[position]
                if attributes:  # A table, whose index is a code.
                    return from_memory(_entries(operand, inputs[0]), dtype)
                stored = self._load(instruction, operand, start, count, *inputs)
                return from_memory(stored, dtype)
            case "store":
                self._store(instruction, self.operands[position], start, count, *inputs)
                return inputs[0]
            case "check_index":
                return self._check_index(inputs[0], inputs[1], count)
        lanes = max(value.lanes for value in inputs)
        elements = [Element(values[read].spread(lanes), self.body[read].dtype) for read in reads]
        known = {"nan_bits": self.nan_bits[reads[0]]} if op == "cast" else {}
        return legalize(op, elements, dtype, **dict(attributes), **known)

    def _offsets(
        self, instruction: Instruction, operand: KernelOperand, start: Value, count: Value | None
    ) -> Value:
        """Each lane's offset. Lanes past `count` repeat the last one before it."""
        if instruction.step == "same":
            return operand.offset
        lanes = self.builder.lane_numbers(self.lanes)
        lanes = lanes if count is None else lanes.minimum(count - 1)
        if instruction.step == "next":
            return lanes + (operand.offset + start)
        stride = operand.strides[self.axis]
        return lanes * stride + (operand.offset + start * stride)

    def _load(
        self,
        instruction: Instruction,
        operand: KernelOperand,
        start: Value,
        count: Value | None,
        index: Value | None = None,
    ) -> Value:
        lookup = _lookup(operand, index)
        if instruction.step == "next" and lookup.lanes == 1:
            pointer = operand.pointer + lookup + start
            if self.axis == -2:  # A strip is too short for the hardware to see the next one coming.
                (pointer + operand.strides[-1] * _ROWS_AHEAD).prefetch()
            return pointer.load(self.lanes, count)
        if instruction.step == "second" and lookup.lanes == 1 and self.lanes > 1:
            return _every_second(operand.pointer + lookup + start * 2, self.lanes, count)
        offsets = self._offsets(instruction, operand, start, count) + lookup
        return operand.base[offsets] if offsets.lanes == 1 else operand.base.gather(offsets)

    def _store(
        self,
        instruction: Instruction,
        operand: KernelOperand,
        start: Value,
        count: Value | None,
        value: Value,
        index: Value | None = None,
    ) -> None:
        stored, lookup = to_memory(value, instruction.dtype), _lookup(operand, index)
        if stored.lanes == lookup.lanes == 1 and (instruction.step == "same" or self.lanes == 1):
            (operand.base + self._offsets(instruction, operand, start, None) + lookup).store(stored)
        elif instruction.step == "next" and lookup.lanes == 1:
            (operand.pointer + lookup + start).store(stored.spread(self.lanes), count)
        else:
            offsets = (self._offsets(instruction, operand, start, None) + lookup).spread(self.lanes)
            operand.base.scatter(offsets, stored.spread(self.lanes), count)

    def _check_index(self, index: Value, size: Value, count: Value | None) -> Value:
        outside = (index < -size) | (index >= size)
        if count is not None:
            outside &= first_lanes(count, self.lanes)
        with self.builder.when(outside.any()):
            self.entry.report(self.first_check, _first_marked(index, outside))
        return (index < 0).select(index + size, index)


def _literal(builder: Builder, bits: int, dtype: DType) -> Value:
    """A finite float is a constant whose number later choices can read."""
    if isinstance(dtype, Format) and (number := finite_number(bits, dtype)) is not None:
        return builder.constant(number, register_type(dtype))
    return from_memory(builder.constant(bits, memory_type(dtype)), dtype)


def _nan_bits(body: KernelBody, total_nan_bits: int, target: Target) -> list[int]:
    """For each instruction, within how many leading bits of the mantissa any NaN is marked.

    A cast to a format that has those bits needs no guard for NaN.
    """
    if not target.propagates_nan:
        return [ANY_NAN] * len(body)
    bits: list[int] = []
    for op, dtype, reads, attributes, _ in body:
        own = dtype.mantissa_bits if isinstance(dtype, Format) else 0
        if op in ARITHMETIC or op in ("cast", "select"):
            own = min(own, max(bits[read] for read in reads))
        elif op == "literal" and isinstance(dtype, Format):
            own *= finite_number(attributes[0][1], dtype) is None
        bits.append(max(min(own, total_nan_bits) if op == "product" else own, 1))
    return bits


def totals_at(pointer: Pointer, lanes: int) -> Callable[[Value], Value]:
    """A row's `total` that reads scratch, where whole vectors are always in bounds."""
    return lambda start: (pointer + start).load(lanes)


def vector_lanes(entry: Entry) -> int:
    """As many lanes as a register has float32s. Wider types take two registers."""
    return entry.builder.target.vector_bytes // 4


def _first_marked(values: Value, marks: Value) -> Value:
    """The first of `values` whose lane is marked. One must be."""
    if values.lanes == 1:
        return values
    first = values.shuffle([values.lanes - 1])
    for lane in reversed(range(values.lanes - 1)):
        first = marks.shuffle([lane]).select(values.shuffle([lane]), first)
    return first


def _every_second(pointer: Pointer, lanes: int, count: Value | None) -> Value:
    """The element after the last one wanted may not exist, so it is never read."""
    if count is not None:
        return pointer.load(2 * lanes, count * 2 - 1).shuffle(range(0, 2 * lanes, 2))
    picks = [*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)]
    return pointer.load(lanes).shuffle(picks, (pointer + (lanes - 1)).load(lanes))


def _entries(table: KernelOperand, codes: Value) -> Value:
    """Arithmetic on 64-bit lanes, as other lookups need, would take longer than the loads."""
    last = (table.lookup_size - 1).minimum(2 ** width(codes.dtype) - 1).convert(codes.dtype)
    indices = codes.minimum(last)
    entries = [table.pointer[index.convert(I64)] for index in indices.split()]
    return Value.joined(entries) if codes.lanes > 1 else entries[0]


def _lookup(operand: KernelOperand, index: Value | None) -> Value:
    if index is None:
        return operand.offset.like(0)
    return index.maximum(0).minimum(operand.lookup_size - 1) * operand.lookup_stride
