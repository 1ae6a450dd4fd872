"""Float arithmetic that rounds once, in any format, on hardware that has only two.

Computing in float32 or float64 and rounding again is right when the hardware has more than twice
the format's precision (Figueroa, 1995), down to the format's smallest values. Otherwise the
operation is done in float64 together with the sign of its error, which breaks a tie.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from narrowcast.backends.llvm import instructions
from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.codes import bits_of, decode, encode, is_native, scalar_of
from narrowcast.backends.llvm.rounding import RoundingRule, round_float
from narrowcast.backends.llvm.values import F64, I64, Value
from narrowcast.formats import FLOAT32, FLOAT64, Format


class Float(NamedTuple):
    """A value of a format, in a register."""

    value: Value
    fmt: Format


_HARDWARE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "fma": lambda a, b, c: a.intrinsic("fma", b, c),
}
_EXACT: dict[str, Callable[..., Value]] = {
    "negate": operator.neg,
    "absolute": abs,
    "minimum": lambda a, b: _extreme(a, b, is_maximum=False),
    "maximum": lambda a, b: _extreme(a, b, is_maximum=True),
    "remainder": lambda a, b: _remainder(a.convert(F64), b.convert(F64)).convert(a.dtype),
}


def float_arithmetic(op: str, operands: list[Float], fmt: Format, saturate: bool = False) -> Value:
    """`op` of the operands' exact values, rounded once to `fmt`."""
    target = operands[0].value.builder.target
    alike = all(fmt.holds(operand.fmt) for operand in operands)
    if op in _EXACT:
        value = _EXACT[op](*(x.value.convert(scalar_of(fmt.wide)) for x in operands))
        closed = op not in ("negate", "remainder") or (fmt.has_negative_zero and fmt.subnormals)
        closed &= op != "remainder" or fmt.has_nan
        if closed and not saturate:
            return value
        return round_float(value, RoundingRule(fmt, saturate=saturate))

    if alike and not saturate and op in instructions.ARITHMETIC and fmt in target.native_arithmetic:
        codes = [encode(x.value, fmt) for x in operands]
        return decode(instructions.operate(op, codes, fmt), fmt)

    for work in (FLOAT32, FLOAT64) if alike else ():
        emulated = op == "fma" and work == FLOAT32 and not target.has_fma
        if (work == fmt and is_native(fmt, target) and not emulated) or _can_round_twice(
            op, fmt, work
        ):
            value = _HARDWARE[op](*(x.value.convert(scalar_of(work)) for x in operands))
            rounding = RoundingRule(fmt, saturate=saturate, plain_nans=target.propagates_nan)
            return round_float(value, rounding)
    value, excess = _with_excess(op, operands)
    return round_float(value, RoundingRule(fmt, saturate=saturate, excess=excess))


def _extreme(a: Value, b: Value, is_maximum: bool) -> Value:
    """Beside a constant, one comparison gets NaN and the zeros right."""
    x, limit = (a, b) if b.number is not None else (b, a)
    if limit.number is None or math.isnan(limit.number):
        return a.maximum(b) if is_maximum else a.minimum(b)
    wins_ties = limit.number == 0 and (math.copysign(1, limit.number) > 0) == is_maximum
    lower, higher = (x, limit) if is_maximum else (limit, x)
    return (lower <= higher if wins_ties else lower < higher).select(limit, x)


def _can_round_twice(op: str, fmt: Format, work: Format) -> bool:
    spare = 0 if op == "multiply" else 2  # A product is exact with twice the precision.
    if op == "fma" or not work.holds(fmt) or work.precision < 2 * fmt.precision + spare:
        return False
    if op not in ("multiply", "divide"):
        return True  # A sum among the subnormals is exact, and a square root is never there.
    # Without a zero, a product that underflows must not reach the hardware's zero either.
    room_below = fmt.quantum_exponent - work.quantum_exponent
    return room_below >= 2 * fmt.precision and (fmt.zero or work == FLOAT64)


def _with_excess(op: str, operands: list[Float]) -> tuple[Value, Value | None]:
    """The nearest float64 to the exact result, and a value with the sign of what it leaves out."""
    first, *rest = (operand.value.convert(F64) for operand in operands)
    a, *others = first.match(*rest)
    if op in ("multiply", "fma") and _product_is_exact(operands[0].fmt, operands[1].fmt):
        product = a * others[0]
        return (product, None) if op == "multiply" else _sum_and_error(product, others[1])
    if op in ("add", "subtract"):
        return _sum_and_error(a, others[0] if op == "add" else -others[0])
    nearest = _HARDWARE[op](a, *others)
    if op == "divide":
        excess = _product_plus(-nearest, others[0], a)
        return nearest, (others[0] < 0).select(-excess, excess)
    if op == "sqrt":
        return nearest, _product_plus(-nearest, nearest, a)
    return nearest, _product_plus(a, others[0], *others[1:], -nearest)


def _product_is_exact(a: Format, b: Format) -> bool:
    return (
        a.precision + b.precision <= FLOAT64.precision
        and a.quantum_exponent + b.quantum_exponent >= FLOAT64.quantum_exponent
        and a.max_exponent + b.max_exponent < FLOAT64.max_exponent
    )


def _sum_and_error(a: Value, b: Value) -> tuple[Value, Value]:
    """Dekker's exact sum. With the larger operand first, no step overflows unless the sum does."""
    total, a_is_larger = a + b, abs(a) >= abs(b)
    return total, a_is_larger.select(b, a) - (total - a_is_larger.select(a, b))


def _product_plus(a: Value, b: Value, *terms: Value) -> Value:
    """A value with the exact sign of `a * b + sum(terms)`.

    The product is scaled to about 1, so that nothing overflows or underflows. A term that is then
    beyond 2**300 or 2**-300 is held there, where it has the same effect on the sign.
    """
    (a, a_exponent), (b, b_exponent) = _split_exponent(a), _split_exponent(b)
    product = a * b
    parts = [a.intrinsic("fma", b, -product), product]
    for term in terms:
        term, exponent = _split_exponent(term)
        term = _with_exponent(term, (exponent - a_exponent - b_exponent).maximum(-300).minimum(300))
        for position, part in enumerate(parts):
            term, parts[position] = _sum_and_error(term, part)
        parts.append(term)
    leading = parts[0]
    for part in parts[1:]:  # They grow and do not overlap, so the last nonzero one has the sign.
        leading = part.equals(0).select(leading, part)
    return leading


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """A float64 as a significand in [1, 2), or 0, and an exponent."""
    subnormal = abs(x) < FLOAT64.smallest_normal
    bits = bits_of(subnormal.select(x * 2.0**64, x))
    exponent = ((bits >> 52) & 2047) - subnormal.select(bits.like(1023 + 64), 1023)
    significand = ((bits & ~(2047 << 52)) | (1023 << 52)).bitcast(F64)
    return x.equals(0).select(x, significand), exponent


def _with_exponent(significand: Value, exponent: Value) -> Value:
    half = exponent >> 1
    first, second = (((part + 1023) << 52).bitcast(F64) for part in (half, exponent - half))
    return significand * first * second


def _remainder(a: Value, b: Value) -> Value:
    """C's `fmod`, exactly: long division that takes up to 50 bits of the quotient at a time."""
    builder = a.builder
    a, b = a.match(b)
    valid = (abs(a) < math.inf) & (abs(b) > 0)
    divisor = valid.select(abs(b), 1)
    significand, exponent = _split_exponent(divisor)
    assert isinstance(builder, Builder)
    left = builder.variable(valid.select(abs(a), 0))
    with builder.repeat_while(lambda: (left.get() >= divisor).any()):
        current = left.get()
        scaled = _with_exponent(significand, exponent.maximum(_split_exponent(current)[1] - 50))
        quotient = (current / scaled).convert(I64).convert(F64)
        reduced = (-quotient).intrinsic("fma", scaled, current)
        reduced = (reduced < 0).select(reduced + scaled, reduced)  # The quotient was rounded up.
        left.set((current >= divisor).select(reduced, current))
    return valid.select(left.get().intrinsic("copysign", a), math.nan)
