"""The hardware's own instructions for narrow formats, where a target's record admits them.

Each takes or gives codes. So LLVM sees `bfloat` only in the one instruction that was asked for, and
it cancels the decoding and encoding between two of them, which keeps a chain in packed registers.
"""

from collections.abc import Callable

import numpy as np

from narrowcast.backends.llvm.values import F32, Value, type_text
from narrowcast.formats import BFLOAT16, FLOAT16, Format

ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "fma": "fma"}
"""What `Target.native_arithmetic` promises."""

_TYPES = {FLOAT16: ("half", "f16"), BFLOAT16: ("bfloat", "bf16")}
_HALF, _PAIR = np.dtype("float16"), np.dtype("uint16")


def convert(x: Value, fmt: Format) -> Value:
    """The code of `x` rounded to nearest even, in one of the two 16-bit formats."""
    if x.builder.target.fences_conversions:
        x = x.intrinsic("arithmetic.fence")
    return _code_of(f"fptrunc {x.typed} to {_type(fmt, x.lanes)}", x, fmt)


def operate(op: str, codes: list[Value], fmt: Format) -> Value:
    """The code of the result of `op`, rounded once."""
    first, *_ = codes = codes[0].match(*codes[1:])
    floats = _type(fmt, first.lanes)
    names = [first.builder.named(f"bitcast {code.typed} to {floats}") for code in codes]
    if op != "fma":
        return _code_of(f"{ARITHMETIC[op]} {floats} {', '.join(names)}", first, fmt)
    suffix = f"v{first.lanes}" * (first.lanes > 1) + _TYPES[fmt][1]
    arguments = ", ".join(f"{floats} {name}" for name in names)
    return _code_of(f"call {floats} @llvm.fma.{suffix}({arguments})", first, fmt)


def _type(fmt: Format, lanes: int) -> str:
    element = _TYPES[fmt][0]
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _code_of(instruction: str, like: Value, fmt: Format) -> Value:
    builder, lanes = like.builder, like.lanes
    result = f"{_type(fmt, lanes)} {builder.named(instruction)}"
    return builder.emit(f"bitcast {result} to {type_text(fmt.storage, lanes)}", fmt.storage, lanes)


# NVIDIA converts 8-bit formats two at a time, with the first operand in the high byte.


def convert_saturating(x: Value, fmt: Format) -> Value:
    """The code of the float32 `x`, rounded to nearest even. Overflow and Inf give the largest."""
    builder, name = x.builder, f"llvm.nvvm.ff.to.{_pair_name(fmt)}.rn"

    def both(low: Value, high: Value) -> Value:
        pair = builder.call(name, [high, low], _PAIR)
        return builder.emit(f"bitcast {pair.typed} to <2 x i8>", fmt.storage, 2)

    return _in_pairs(both, x)


def widen(code: Value, fmt: Format) -> Value:
    """The float32 value of a code, in a format that `convert_saturating` takes."""
    builder, name = code.builder, f"llvm.nvvm.{_pair_name(fmt)}.to.f16x2.rn"

    def both(low: Value, high: Value) -> Value:
        pair = builder.emit(f"bitcast {Value.joined([low, high]).typed} to i16", _PAIR)
        return builder.call(name, [pair], _HALF, 2)

    return _in_pairs(both, code).convert(F32)


def _pair_name(fmt: Format) -> str:
    return f"e{fmt.exponent_bits}m{fmt.mantissa_bits}x2"


def _in_pairs(both: Callable[[Value, Value], Value], x: Value) -> Value:
    """`both` of each two lanes. An odd last lane is its own partner."""
    lanes = x.split()
    pairs = map(both, lanes[::2], [*lanes[1::2], lanes[-1]])
    results = [lane for pair in pairs for lane in pair.split()][: x.lanes]
    return Value.joined(results) if x.lanes > 1 else results[0]
