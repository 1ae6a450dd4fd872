"""StableHLO tensors with the operators of `Value`, so that the one legalizer can work on them.

XLA rewrites float arithmetic: it divides by multiplying, regroups constants, drops `+ 0` and pairs
of casts, and fuses a product into a sum. Invariant: every operation that rounds is fenced here, so
that no such rewrite finds its pattern.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.values import BIT, I64, Like, Scalar, Value
from narrowcast.backends.stablehlo.fma import fused_multiply_add
from narrowcast.backends.stablehlo.syntax import is_float, listed, number_literal, tensor_type
from narrowcast.formats import FLOAT32, as_dtype, kind, widens
from narrowcast.ir import Shape
from narrowcast.targets import Target

Type = tuple[Scalar, Shape]

_MACHINE = Target(
    name="stablehlo",
    triple="",
    cpu="",
    features="",
    vector_bytes=0,
    tile_rows=0,
    interleave=0,
    has_fma=False,
    native_formats=(FLOAT32,),
    control_register=None,
    propagates_nan=False,
)
"""What the legalizer may assume of whatever runs the text."""

_LONGEST_INLINE = 6


class HloFunction:
    """One function of a module. It stands where the legalizer expects a `Builder`."""

    target = _MACHINE

    def __init__(self, types: Sequence[Type], caller: HloFunction | None = None) -> None:
        self.callees: dict[Hashable, tuple[str, Type] | None] = caller.callees if caller else {}
        self.definitions: list[str] = caller.definitions if caller else []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._indent = "  "
        self.parameters = self.fresh(types)

    def definition(self, head: str, results: Sequence[HloTensor]) -> str:
        parameters = ", ".join(f"{x.name}: {x.type}" for x in self.parameters)
        first = f"func.func {head}({parameters}) -> ({_types(results)}) {{"
        return "\n".join([first, *self._lines, f"  func.return{_typed(results)}", "}"])

    # Operations.

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def fresh(self, types: Sequence[Type]) -> list[HloTensor]:
        builder = cast(Builder, self)
        return [
            HloTensor(builder, f"%{next(self._numbers)}", dtype, shape=shape)
            for dtype, shape in types
        ]

    def emit(self, text: str, dtype: Scalar, shape: Shape) -> HloTensor:
        """An operation whose text ends with the type of its result."""
        (result,) = self.fresh([(dtype, shape)])
        self.line(f"{result.name} = {text} {result.type}")
        return result

    def literal(self, text: str, dtype: Scalar, shape: Shape) -> HloTensor:
        return self.emit(f"stablehlo.constant dense<{text}> :", dtype, shape)

    def constant(self, number: float, dtype: Scalar = I64, shape: Shape = ()) -> HloTensor:
        return self.literal(number_literal(number, dtype), dtype, shape)

    def iota(self, shape: Shape, axis: int) -> HloTensor:
        return self.emit(f"stablehlo.iota dim = {axis} :", I64, shape)

    def opaque(self, *tensors: HloTensor) -> list[HloTensor]:
        """The same values, with their origin hidden from the optimizer."""
        results = self.fresh([x.signature for x in tensors])
        self.line(f"{_names(results)} = stablehlo.optimization_barrier{_typed(tensors)}")
        return results

    def outlined(
        self, name: str, key: Hashable, body: Callable[..., HloTensor], *operands: HloTensor
    ) -> HloTensor:
        """`body(*operands)`. A long one is written once for each key, as a private function."""
        key = (name, key, *(x.signature for x in operands))
        if key not in self.callees:
            callee = HloFunction([x.signature for x in operands], self)
            result = body(*callee.parameters)
            self.callees[key] = None
            if len(callee._lines) > _LONGEST_INLINE:
                symbol = f"@{name}_{len(self.definitions)}"
                self.definitions.append(callee.definition(f"private {symbol}", [result]))
                self.callees[key] = symbol, result.signature
        if (found := self.callees[key]) is None:
            return body(*operands)
        call = f"func.call {found[0]}({_names(operands)}) : ({_types(operands)}) ->"
        return self.emit(call, *found[1])

    # Control flow.

    def with_regions(
        self,
        op: str,
        operands: Sequence[HloTensor],
        regions: Sequence[Callable[..., Sequence[HloTensor]]],
        parameters: Sequence[Type],
        results: Sequence[Type],
        attributes: str = "",
    ) -> list[HloTensor]:
        """An operation in MLIR's generic form. Each region takes parameters of the same types."""
        outputs = self.fresh(results)
        opening = f'{_names(outputs)} = "stablehlo.{op}"({_names(operands)}) ({{'
        for region in regions:
            given = self.fresh(parameters)
            block = f" ^bb({', '.join(f'{x.name}: {x.type}' for x in given)}):" if given else ""
            self.line(opening + block)
            self._indent += "  "
            self.line(f"stablehlo.return{_typed(region(*given))}")
            self._indent = self._indent[:-2]
            opening = "}, {"
        self.line(f"}}){attributes} : ({_types(operands)}) -> ({_types(outputs)})")
        return outputs

    def repeat_while(
        self,
        condition: Callable[..., HloTensor],
        step: Callable[..., Sequence[HloTensor]],
        *initial: HloTensor,
    ) -> list[HloTensor]:
        types = [x.signature for x in initial]
        regions = [lambda *state: [condition(*state)], step]
        return self.with_regions("while", initial, regions, types, types)

    def fold(
        self,
        count: int,
        step: Callable[..., Sequence[HloTensor]],
        *initial: HloTensor,
        start: int = 0,
    ) -> list[HloTensor]:
        """The state after `state = step(index, *state)` for each index from `start` to `count`."""
        if start >= count:
            return list(initial)
        return self.repeat_while(
            lambda index, *_: index < count,
            lambda index, *state: [index + 1, *step(index, *state)],
            self.constant(start),
            *initial,
        )[1:]


def _names(tensors: Sequence[HloTensor]) -> str:
    return ", ".join(x.name for x in tensors)


def _types(tensors: Sequence[HloTensor]) -> str:
    return ", ".join(x.type for x in tensors)


def _typed(tensors: Sequence[HloTensor]) -> str:
    return f" {_names(tensors)} : {_types(tensors)}" if tensors else ""


def _operator(op: str) -> Callable[[Any, Like], HloTensor]:
    return lambda self, other: self.elementwise(op, other)


def _comparison(direction: str) -> Callable[[Any, Like], HloTensor]:
    def method(self: HloTensor, other: Like) -> HloTensor:
        a, b = self.match(other)
        text = f"stablehlo.compare {direction}, {a.name}, {b.name} : ({a.type}, {b.type}) ->"
        return self.function.emit(text, BIT, self.shape)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class HloTensor(Value):
    """The operands of an elementwise operation have one shape: nothing broadcasts."""

    shape: Shape = ()

    @property
    def function(self) -> HloFunction:
        return cast(HloFunction, self.builder)

    @property
    def signature(self) -> Type:
        return self.dtype, self.shape

    @property
    def type(self) -> str:
        return tensor_type(self.dtype, self.shape)

    def like(self, number: float) -> HloTensor:
        return self.function.constant(number, self.dtype, self.shape)

    def match(self, *others: Like) -> list[Any]:
        tensors = [self, *(x if isinstance(x, Value) else self.like(x) for x in others)]
        assert all(isinstance(x, HloTensor) and x.signature == self.signature for x in tensors)
        return tensors

    def apply(
        self,
        op: str,
        *others: HloTensor,
        attributes: str = "",
        dtype: Scalar | None = None,
        shape: Shape | None = None,
    ) -> HloTensor:
        """An operation on this tensor and others. Its result is by default of this one's type."""
        operands = [self, *others]
        text = f"stablehlo.{op} {_names(operands)}{attributes} : ({_types(operands)}) ->"
        return self.function.emit(
            text, self.dtype if dtype is None else dtype, self.shape if shape is None else shape
        )

    # Elementwise operations.

    def elementwise(self, op: str, *others: Like) -> HloTensor:
        operands = self.match(*others)
        rounds = is_float(self.dtype) and op in ("add", "subtract", "multiply", "divide", "sqrt")
        if rounds:
            operands = self.function.opaque(*operands)
        result = self.function.emit(f"stablehlo.{op} {_names(operands)} :", *self.signature)
        if rounds and self.dtype.itemsize < 4:  # XLA works in float32, and would stay there.
            (result,) = self.function.opaque(result)
        if rounds and op in ("multiply", "divide"):
            # The barriers are gone when LLVM fuses a product into a sum, but a choice stops that.
            return result.is_nan().select(math.nan, result)
        if is_float(self.dtype) and op in ("minimum", "maximum"):
            # Beside a large sum, XLA hands these to a library that prefers a number to a NaN.
            either: HloTensor = operands[0].is_nan() | operands[1].is_nan()
            return either.select(math.nan, result)
        return result

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __truediv__ = __floordiv__ = _operator("divide")
    __mod__ = _operator("remainder")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shift_left")
    __lt__ = _comparison("LT")
    __le__ = _comparison("LE")
    __gt__ = _comparison("GT")
    __ge__ = _comparison("GE")
    equals = _comparison("EQ")
    differs = _comparison("NE")

    def __rshift__(self, count: Like) -> HloTensor:
        fill = "arithmetic" if kind(self.dtype) == "i" else "logical"
        return self.elementwise(f"shift_right_{fill}", count)

    def __neg__(self) -> HloTensor:
        return self.elementwise("negate")

    def __invert__(self) -> HloTensor:
        return self.elementwise("not")

    def __abs__(self) -> HloTensor:
        return self if self.dtype.kind == "u" else self.elementwise("abs")

    def minimum(self, other: Like) -> HloTensor:
        return self.elementwise("minimum", other)

    def maximum(self, other: Like) -> HloTensor:
        return self.elementwise("maximum", other)

    def is_nan(self) -> HloTensor:
        return self.differs(self)

    def leading_zeros(self) -> HloTensor:
        return self.elementwise("count_leading_zeros")

    def intrinsic(self, name: str, *others: Like) -> HloTensor:
        if name == "fmuladd":
            return self * others[0] + others[1]
        if name == "fma":
            body = cast(Callable[..., HloTensor], fused_multiply_add)
            return self.function.outlined("fma_f64", None, body, *self.match(*others))
        return self.elementwise(name, *others)

    def select(self, if_true: Like, if_false: Like) -> HloTensor:
        typed = if_true if isinstance(if_true, HloTensor) else if_false
        assert isinstance(typed, HloTensor)
        _, a, b = typed.match(if_true, if_false)
        text = f"stablehlo.select {self.name}, {a.name}, {b.name} : {self.type},"
        return self.function.emit(text, *typed.signature)

    def convert(self, dtype: Scalar) -> HloTensor:
        """StableHLO's conversion, which rounds to nearest even. A value must be in range."""
        if dtype == self.dtype:
            return self
        if {dtype.kind, self.dtype.kind} == {"i", "u"} and dtype.itemsize == self.dtype.itemsize:
            return self.bitcast(dtype)
        result = self.apply("convert", dtype=dtype)
        rounds = is_float(dtype) and not widens(as_dtype(self.dtype), as_dtype(dtype))
        return self.function.opaque(result)[0] if rounds else result

    def bitcast(self, dtype: Scalar) -> HloTensor:
        return self if dtype == self.dtype else self.apply("bitcast_convert", dtype=dtype)

    # Moving data.

    def reshape(self, *shape: int) -> HloTensor:
        return self if shape == self.shape else self.apply("reshape", shape=shape)

    def broadcast(self, shape: Shape) -> HloTensor:
        if shape == self.shape:
            return self
        axes = listed(range(len(shape) - len(self.shape), len(shape)))
        return self.apply("broadcast_in_dim", attributes=f", dims = {axes}", shape=shape)

    def transpose(self, axes: Sequence[int]) -> HloTensor:
        shape = tuple(self.shape[axis] for axis in axes)
        return self.apply("transpose", attributes=f", dims = {listed(axes)}", shape=shape)

    def slice(self, ranges: Sequence[range]) -> HloTensor:
        """The elements in these ranges, which ascend and are not empty."""
        bounds = listed(f"{each[0]}:{each[-1] + 1}:{each.step}" for each in ranges)
        return self.apply("slice", attributes=f" {bounds}", shape=tuple(map(len, ranges)))

    def row(self, index: HloTensor, axis: int = 0) -> HloTensor:
        """What lies at `index` along `axis`. StableHLO clamps the index."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        shape = (*before, 1, *after)
        starts, sizes = self._starts(index, axis), f", sizes = {listed(shape)}"
        picked = self.apply("dynamic_slice", *starts, attributes=sizes, shape=shape)
        return picked.reshape(*before, *after)

    def with_row(self, index: HloTensor, row: HloTensor, axis: int = 0) -> HloTensor:
        update = row.reshape(*row.shape[:axis], 1, *row.shape[axis:])
        return self.apply("dynamic_update_slice", update, *self._starts(index, axis))

    def _starts(self, index: HloTensor, axis: int) -> list[HloTensor]:
        zero = index.like(0)
        return [index if each == axis else zero for each in range(len(self.shape))]
