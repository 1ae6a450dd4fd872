"""The legalizer: every elementwise primitive, on any element type, as hardware operations.

Narrow formats end here. Memory holds codes, registers hold values in float32 or float64, and an
operation is the hardware's operation followed by one rounding.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from narrowcast.backends.llvm import codes
from narrowcast.backends.llvm.arithmetic import Float, float_arithmetic
from narrowcast.backends.llvm.rounding import RoundingRule, round_float, round_integer
from narrowcast.backends.llvm.values import BIT, BYTE, Scalar, Value, width
from narrowcast.formats import DType, Format, storage, widens
from narrowcast.formats.dtypes import SUB_BYTE, bit_width, integer_limits
from narrowcast.ir import ARITHMETIC


class Element(NamedTuple):
    """A value in a register, with the element type that the graph gives it."""

    value: Value
    dtype: DType


def memory_type(dtype: DType) -> Scalar:
    return BYTE if storage(dtype) == BIT else storage(dtype)


def register_type(dtype: DType) -> Scalar:
    return codes.scalar_of(dtype.wide) if isinstance(dtype, Format) else SUB_BYTE.get(dtype, dtype)


def from_memory(stored: Value, dtype: DType) -> Value:
    if isinstance(dtype, Format):
        return codes.decode(stored, dtype)
    return stored.differs(0) if dtype == BIT else _wrapped(stored, dtype)


def to_memory(value: Value, dtype: DType) -> Value:
    if isinstance(dtype, Format):
        return codes.encode(value, dtype)
    stored = value.convert(memory_type(dtype))
    return stored & (2 ** bit_width(dtype) - 1) if dtype in SUB_BYTE else stored


def _wrapped(x: Value, dtype: DType) -> Value:
    """A sub-byte integer fills a byte in a register: its low bits, extended by its sign."""
    if dtype not in SUB_BYTE:
        return x
    spare = 8 - bit_width(dtype)
    return (x.convert(register_type(dtype)) << spare) >> spare


def legalize(op: str, operands: list[Element], result: DType, **attributes: Any) -> Value:
    """Emit a primitive whose result has the type `result`."""
    first = operands[0]
    if op == "cast":
        return _cast(*operands, **attributes)
    if op == "bitcast":
        return from_memory(to_memory(*first).bitcast(memory_type(result)), result)
    if op in ARITHMETIC and isinstance(result, Format):
        floats = [Float(value, fmt) for value, fmt in operands if isinstance(fmt, Format)]
        return float_arithmetic(op, floats, result, **attributes)
    values = [operand.value for operand in operands]
    if op in ARITHMETIC:  # An integer enters a wider accumulator here.
        values = [value.convert(register_type(result)) for value in values]
    return _wrapped(_DIRECT[op](*values), result)


def _cast(
    x: Element,
    noise: Element | None = None,
    *,
    dtype: DType,
    rounding: str = "nearest_even",
    saturate: bool = False,
    nan_bits: int | None = None,
) -> Value:
    """`nan_bits`, if known, is how many leading bits of its mantissa a NaN in `x` may use."""
    if not isinstance(dtype, Format):
        if dtype == BIT:
            return x.value.differs(0)
        if isinstance(x.dtype, Format):
            return _truncate(x.value, dtype)
        return _wrapped(x.value.convert(register_type(dtype)), dtype)
    if widens(x.dtype, dtype) and not saturate:
        return x.value.convert(register_type(dtype))
    is_plain = nan_bits is not None and nan_bits <= dtype.mantissa_bits
    how = RoundingRule(dtype, rounding, saturate, noise and noise.value, plain_nans=is_plain)
    return (round_float if isinstance(x.dtype, Format) else round_integer)(x.value, how)


def _truncate(x: Value, dtype: Scalar) -> Value:
    """Toward zero, saturating, with NaN as 0."""
    lowest, highest = integer_limits(dtype)
    # No NaN is converted: on PowerPC, qemu 7 and 8 would spoil the lanes beside it.
    converted = (x > float(lowest)).select(x, float(lowest)).convert(register_type(dtype))
    return (x >= float(highest + 1)).select(highest, x.is_nan().select(0, converted))


def _divide(a: Value, b: Value) -> Value:
    """The hardware traps on a zero divisor, and on the lowest integer over -1."""
    quotient = a // _safe_divisor(b)
    if a.dtype.kind == "i":
        quotient = b.equals(-1).select(-a, quotient)
    return b.equals(0).select(0, quotient)


def _safe_divisor(b: Value) -> Value:
    traps = b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0)
    return traps.select(1, b)


def _shift(shift: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def guarded(a: Value, count: Value) -> Value:
        last = width(a.dtype) - 1
        too_far = (count < 0) | (count > last)
        shifted = shift(a, too_far.select(last, count))
        return too_far.select(shift(shifted, a.like(1)), shifted)

    return guarded


_DIRECT: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "remainder": lambda a, b: a % _safe_divisor(b),
    "fma": lambda a, b, c: a * b + c,
    "negate": operator.neg,
    "absolute": abs,
    "minimum": lambda a, b: a.minimum(b),
    "maximum": lambda a, b: a.maximum(b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": _shift(operator.lshift),
    "shift_right": _shift(operator.rshift),
    "equal": lambda a, b: a.equals(b),
    "less": operator.lt,
    "less_equal": operator.le,
    "select": lambda mask, a, b: mask.select(a, b),
}
