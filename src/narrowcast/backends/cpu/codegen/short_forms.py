"""A chain of `+ - *` on 16-bit codes in few instructions, for vectors within its safe range.

The even and the odd codes of a vector are taken apart by a shift and a mask, so no value crosses a
lane. Whatever the range, nothing here traps: a stretch that is outside it is just done again.
"""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from narrowcast.backends.cpu.codegen.worker import prefetch_streams
from narrowcast.backends.cpu.schedule.short_forms import EXACT, SUMS, SafeRange, varying
from narrowcast.backends.llvm.builder import Variable
from narrowcast.backends.llvm.codes import bits_of, scale_and_add
from narrowcast.backends.llvm.legalize import to_memory
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.values import F32, I32, Scalar, Value, type_text
from narrowcast.formats import BFLOAT16, FLOAT32, Format
from narrowcast.formats.dtypes import UINT16, UINT32

_HARDWARE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "absolute": abs,
}
_SIGN, _EXPONENT, _UPPER_HALF = -(2**31), 0x7F800000, -(2**16)
_INT16 = np.dtype("int16")
_PIECES = 3
"""Of two registers each. They hide the wait for each step, and any more would be spilled."""
_STRETCH, _LONGEST_PENALTY = 1536, 16
"""How many elements share a check, and how many stretches at most then go without a try."""


def try_short_forms(
    row: RowEmitter, safe: SafeRange, length: Value, ordinary: Callable[[Value, Value], None]
) -> Value:
    """Evaluate whole vectors of `row`, which are two registers each, and return how far they went.

    `ordinary(first, last)` does a stretch again. Each failure in a row doubles what it takes on.
    """
    builder, lanes = row.builder, _PIECES * row.lanes
    whole, done, penalty = length - length % lanes, builder.variable(0), builder.variable(1)
    with builder.repeat_while(lambda: done.get() < whole):
        first, chain = done.get(), _Chain(row, safe)
        with builder.loop(first, (first + _STRETCH).minimum(whole), lanes) as start:
            chain.evaluate([start + offset for offset in range(0, lanes, row.lanes)])
            prefetch_streams(row, start, lanes)

        def again() -> None:
            done.set((first + penalty.get() * _STRETCH).minimum(whole))
            penalty.set((penalty.get() * 2).minimum(_LONGEST_PENALTY))
            ordinary(first, done.get())

        def onward() -> None:
            done.set(first + _STRETCH)
            penalty.set(1)

        builder.either(chain.has_strayed(), again, onward)
    return whole


class _Chain:
    """Its variables keep the extremes of the codes that it has met."""

    def __init__(self, row: RowEmitter, safe: SafeRange) -> None:
        self.row, self.safe, self.fmt = row, safe, safe.fmt

        def extreme(start: int, dtype: Scalar = UINT16) -> Variable:
            return row.builder.variable(row.builder.constant(start, dtype, row.lanes))

        self.largest, self.largest_product = extreme(0), extreme(0)
        self.least_positive, self.least_negative = extreme(0xFFFF), extreme(0, _INT16)

    def evaluate(self, starts: list[Value]) -> None:
        """Each step is done for all the pieces before the next, so that their waits overlap."""
        row, fmt = self.row, self.fmt
        pieces = [(start, dict[int, Value]()) for start in starts]

        def read(position: int, start: Value, values: dict[int, Value]) -> Value:
            if position not in values:
                values[position] = self._input(position, start)
            return values[position]

        *steps, store = (at for at in varying(row.body) if row.body[at].op != "load")
        for position in steps:
            op, _, reads, _, _ = row.body[position]
            for start, values in pieces:
                values[position] = _pinned(_HARDWARE[op](*(read(x, start, values) for x in reads)))
            for _, values in pieces if op not in EXACT else ():
                values[position] = _pinned(self._rounded(position, values[position]))
        for start, values in pieces:
            codes = _encoded(values[row.body[store].operands[0]], fmt)
            (row.operands[store].pointer + start).store(codes >> (16 - fmt.bits))
            if self.safe.shows_overflow:
                _note(self.largest, Value.maximum, codes + codes)

    def _input(self, position: int, start: Value) -> Value:
        row = self.row
        if position in row.uniform:
            codes = to_memory(row.uniform[position], self.fmt).spread(row.lanes)
        else:
            codes = (row.operands[position].pointer + start).load(row.lanes)
        codes <<= 16 - self.fmt.bits
        if not self.safe.shows_overflow:
            _note(self.largest, Value.maximum, codes + codes)  # Doubling drops the sign.
        _note(self.least_negative, Value.minimum, codes.bitcast(_INT16))
        if self.safe.low is not None:
            _note(self.least_positive, Value.minimum, codes - 1)  # Zero wraps around, and passes.
        return _decoded(codes, self.fmt)

    def _rounded(self, position: int, x: Value) -> Value:
        is_signed = position in self.safe.signed_zeros
        if self.row.body[position].op in SUMS or self.safe.low is not None:
            return (_split if is_signed else _split_losing_sign)(x, self.fmt)
        binade = bits_of(x) & _EXPONENT
        _note(self.largest_product, Value.maximum, binade.reinterpret(UINT16))
        rounded = _rounded_at(x, binade, self.fmt)
        return (bits_of(rounded) | (bits_of(x) & _SIGN)).bitcast(F32) if is_signed else rounded

    def has_strayed(self) -> Value:
        fmt, high, low, _ = self.safe

        def code_of(exponent: int, fmt: Format = fmt) -> int:
            return exponent + fmt.bias << 15 - fmt.exponent_bits

        least = 1 if low is None else code_of(low)
        limit = fmt.max_exponent + 1 if self.safe.shows_overflow else high
        strays = self.largest.get() >= 2 * code_of(limit)
        strays |= self.least_negative.get() < least - 2**15
        if low is None:
            return (strays | (self.largest_product.get() >= code_of(high, FLOAT32))).any()
        return (strays | (self.least_positive.get() < least - 1)).any()


def _note(extreme: Variable, choose: Callable[[Value, Value], Value], codes: Value) -> None:
    extreme.set(reduce(choose, codes.split(extreme.initial.lanes), extreme.get()))


def _pinned(x: Value) -> Value:
    """`x`, computed here. Short of registers, LLVM would finish one piece before the next."""
    builder, lanes = x.builder, x.builder.target.vector_bytes // x.dtype.itemsize
    if builder.target.control_register != "mxcsr" or builder.target.vector_bytes > 32:
        return x
    empty = f'call {type_text(x.dtype, lanes)} asm sideeffect "", "=x,0"'
    first, *rest = (builder.emit(f"{empty}({y.typed})", x.dtype, lanes) for y in x.split(lanes))
    return first.shuffle(range(x.lanes), *rest)


def _split(x: Value, fmt: Format) -> Value:
    """Veltkamp's splitting, whose leading part is `x` rounded to nearest even.

    It knows no subnormals, but a sum among those has nothing to round.
    """
    scaled = x * (_spare_factor(fmt) + 1)
    return scaled - (scaled - x)


def _split_losing_sign(x: Value, fmt: Format) -> Value:
    """The same in one step less, but -0 becomes +0. Only the first product is inexact."""
    return scale_and_add(x, _spare_factor(fmt), x * (1 - _spare_factor(fmt)))


def _rounded_at(x: Value, binade: Value, fmt: Format) -> Value:
    """Add and subtract a number whose last place is the format's step in this binade."""
    power = binade.maximum(fmt.min_exponent + FLOAT32.bias << FLOAT32.mantissa_bits).bitcast(F32)
    factor = 1.5 * _spare_factor(fmt)
    return scale_and_add(power, -factor, scale_and_add(power, factor, x))


def _spare_factor(fmt: Format) -> float:
    return 2.0 ** (FLOAT32.precision - fmt.precision)


def _decoded(codes: Value, fmt: Format) -> Value:
    """From codes at the top of their 16 bits, the even lanes' values and then the odd ones'."""
    spare = FLOAT32.exponent_bits - fmt.exponent_bits
    words = (codes if spare > 0 else _translated(codes, fmt, BFLOAT16)).reinterpret(I32)
    if spare <= 0:
        return (words << 16).shuffle(range(codes.lanes), words & _UPPER_HALF).bitcast(F32)
    fields = ((words << 16).shuffle(range(codes.lanes), words) >> spare) & (
        _SIGN | 0x7FFF0000 >> spare
    )
    return fields.bitcast(F32) * 2.0 ** (FLOAT32.bias - fmt.bias)


def _encoded(values: Value, fmt: Format) -> Value:
    spare = FLOAT32.exponent_bits - fmt.exponent_bits
    bits = bits_of(values)
    if spare > 0:
        bits = bits_of(values * 2.0 ** (fmt.bias - FLOAT32.bias)) << spare | (bits & _SIGN)
    even, odd = bits.bitcast(UINT32).split(values.lanes // 2)
    codes = (even >> 16 | odd).reinterpret(UINT16)  # Rounding has cleared the lower halves.
    return codes if spare > 0 else _translated(codes, BFLOAT16, fmt)


def _translated(codes: Value, source: Format, result: Format) -> Value:
    """Zeros, and values that are normal in both formats. All codes are at the top of 16 bits."""
    if (source.exponent_bits, source.bias) == (result.exponent_bits, result.bias):
        return codes
    magnitudes, more = codes & 0x7FFF, result.exponent_bits - source.exponent_bits
    moved = magnitudes >> more if more > 0 else magnitudes << -more
    moved += result.bias - source.bias << 15 - result.exponent_bits
    return magnitudes.equals(0).select(0, moved) | (codes & 0x8000)
