"""LLVM values with Python's operators, so that generated code reads like NumPy.

A `Value` is a scalar or a vector of one hardware type, given as a NumPy dtype. Python numbers take
the type of their partner, and scalars are spread over a vector partner's lanes. No instruction
carries a fast-math flag, so LLVM never fuses, reorders or drops a float operation.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast.targets import Target

Scalar = np.dtype[Any]
BIT, BYTE, I32, I64, U64 = map(np.dtype, ("bool", "uint8", "int32", "int64", "uint64"))
F32, F64 = np.dtype("float32"), np.dtype("float64")


def type_text(dtype: Scalar, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        element = f"i{width(dtype)}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def width(dtype: Scalar) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def literal_text(number: float, dtype: Scalar) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", number).hex()
    return str(int(number) % 2 ** width(dtype))


class InstructionWriter:
    """Straight-line code, which is all that a value needs. `Builder` adds memory and control."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def statement(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def named(self, text: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.statement(f"{name} = {text}")
        return name

    def emit(self, text: str, dtype: Scalar, lanes: int = 1) -> Value:
        return Value(self, self.named(text), dtype, lanes)

    def constant(self, number: float, dtype: Scalar = I64, lanes: int = 1) -> Value:
        text = literal_text(number, dtype)
        name = text if lanes == 1 else f"splat ({type_text(dtype)} {text})"
        return Value(self, name, dtype, lanes, number)

    def word(self, value: Like) -> Value:
        return value if isinstance(value, Value) else self.constant(value)

    def lane_numbers(self, lanes: int, dtype: Scalar = I64) -> Value:
        if lanes == 1:
            return self.constant(0, dtype)
        numbers = ", ".join(f"{type_text(dtype)} {lane}" for lane in range(lanes))
        return Value(self, f"<{numbers}>", dtype, lanes)

    def call(
        self, name: str, arguments: Sequence[Value | str], dtype: Scalar, lanes: int = 1
    ) -> Value:
        """Call an intrinsic that has a result. An argument may be LLVM text, `type value`."""
        return self.emit(self._call_text(name, arguments, type_text(dtype, lanes)), dtype, lanes)

    def perform(self, name: str, *arguments: Value | str) -> None:
        """Call an intrinsic that has no result."""
        self.statement(self._call_text(name, arguments, "void"))

    def _call_text(self, name: str, arguments: Sequence[Value | str], returned: str) -> str:
        texts = [x if isinstance(x, str) else x.typed for x in arguments]
        types = [x[: x.index(">") + 1] if x[0] == "<" else x.rpartition(" ")[0] for x in texts]
        self.declarations[name] = f"declare {returned} @{name}({', '.join(types)})"
        return f"call {returned} @{name}({', '.join(texts)})"


def _arithmetic(floats: str, signed: str, unsigned: str = "") -> Callable[[Value, Like], Value]:
    def method(self: Value, other: Like) -> Value:
        a, b = self.match(other)
        op = (
            floats if a.dtype.kind == "f" else signed if a.dtype.kind == "i" else unsigned or signed
        )
        dtype = BIT if "cmp" in op else a.dtype
        return a.builder.emit(f"{op} {a.typed}, {b.name}", dtype, a.lanes)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    builder: InstructionWriter
    name: str
    dtype: Scalar
    lanes: int = 1
    number: float | None = None
    """Its value in every lane, if it is a constant."""

    @property
    def typed(self) -> str:
        return f"{type_text(self.dtype, self.lanes)} {self.name}"

    @property
    def suffix(self) -> str:
        """Its type, as the names of intrinsics spell it."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{width(self.dtype)}"
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def like(self, number: float) -> Value:
        return self.builder.constant(number, self.dtype, self.lanes)

    def match(self, *others: Like) -> list[Value]:
        """This value and the others, in its type and with one number of lanes."""
        values = [self, *(x if isinstance(x, Value) else self.like(x) for x in others)]
        assert all(value.dtype == self.dtype for value in values), [x.typed for x in values]
        lanes = max(value.lanes for value in values)
        return [value.spread(lanes) for value in values]

    __add__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "")
    __floordiv__ = _arithmetic("", "sdiv", "udiv")  # Toward zero.
    __mod__ = _arithmetic("", "srem", "urem")
    __and__ = _arithmetic("", "and")
    __or__ = _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    equals = _arithmetic("fcmp oeq", "icmp eq")
    is_unordered = _arithmetic("fcmp uno", "")
    differs = _arithmetic("fcmp une", "icmp ne")

    def __rsub__(self, number: float) -> Value:
        return self.like(number) - self

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.builder.emit(f"fneg {self.typed}", self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth value; use Builder.when or select")

    def is_nan(self) -> Value:
        return self.differs(self)

    def minimum(self, other: Like) -> Value:
        return self.intrinsic({"f": "minimum", "i": "smin"}.get(self.dtype.kind, "umin"), other)

    def maximum(self, other: Like) -> Value:
        return self.intrinsic({"f": "maximum", "i": "smax"}.get(self.dtype.kind, "umax"), other)

    def leading_zeros(self) -> Value:
        false = self.builder.constant(0, BIT)
        return self.builder.call(f"llvm.ctlz.{self.suffix}", [self, false], self.dtype, self.lanes)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.builder.call(f"llvm.vector.reduce.or.{self.suffix}", [self], BIT)

    def as_bits(self) -> Value:
        """A mask as one word, with its first lane in the lowest bit."""
        packed = self.builder.named(f"bitcast {self.typed} to i{self.lanes}")
        return self.builder.emit(f"zext i{self.lanes} {packed} to i64", I64)

    def intrinsic(self, name: str, *others: Like) -> Value:
        operands = self.match(*others)
        first = operands[0]
        return self.builder.call(f"llvm.{name}.{first.suffix}", operands, first.dtype, first.lanes)

    def select(self, if_true: Like, if_false: Like) -> Value:
        """This mask's choice between two values, of which one may be a Python number."""
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        _, a, b = typed.spread(max(self.lanes, typed.lanes)).match(if_true, if_false)
        return self.builder.emit(f"select {self.typed}, {a.typed}, {b.typed}", a.dtype, a.lanes)

    def convert(self, dtype: Scalar) -> Value:
        """The hardware's conversion. A float must be in range of an integer that it becomes."""
        old, grows = self.dtype, width(dtype) > width(self.dtype)
        if old.kind == "f" and dtype.kind == "f":
            op = "fpext" if grows else "fptrunc"
        elif old.kind == "f":
            return self._cast("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        elif dtype.kind == "f":
            return self._cast("sitofp" if old.kind == "i" else "uitofp", dtype)
        else:
            op = ("sext" if old.kind == "i" else "zext") if grows else "trunc"
        return self.bitcast(dtype) if width(dtype) == width(old) else self._cast(op, dtype)

    def bitcast(self, dtype: Scalar) -> Value:
        if (dtype.kind == "f") == (self.dtype.kind == "f"):
            return (
                self if dtype == self.dtype else Value(self.builder, self.name, dtype, self.lanes)
            )
        return self._cast("bitcast", dtype)

    def reinterpret(self, dtype: Scalar) -> Value:
        """The same bytes, as lanes of another width."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.builder.emit(f"bitcast {self.typed} to {type_text(dtype, lanes)}", dtype, lanes)

    def _cast(self, op: str, dtype: Scalar) -> Value:
        text = f"{op} {self.typed} to {type_text(dtype, self.lanes)}"
        return self.builder.emit(text, dtype, self.lanes)

    # Lanes.

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if self.number is not None:
            return self.builder.constant(self.number, self.dtype, lanes)
        vector = type_text(self.dtype, lanes)
        text = f"insertelement {vector} poison, {self.typed}, i32 0"
        return self.builder.emit(text, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes at `picks`, counting on into `other`. One pick gives a scalar."""
        if len(picks) == 1:
            return self.builder.emit(f"extractelement {self.typed}, i32 {picks[0]}", self.dtype)
        second = self if other is None else other
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        text = f"shufflevector {self.typed}, {second.typed}, {mask}"
        return self.builder.emit(text, self.dtype, len(picks))

    def split(self, lanes: int = 1) -> list[Value]:
        """Its lanes in order, as scalars or as shorter vectors."""
        if self.lanes <= lanes:
            return [self]
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    @staticmethod
    def joined(scalars: Sequence[Value]) -> Value:
        vector = scalars[0].like(0).spread(len(scalars))
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {vector.typed}, {scalar.typed}, i32 {lane}"
            vector = vector.builder.emit(text, vector.dtype, vector.lanes)
        return vector


Like = Value | float
