"""Writes an LLVM function as text: control flow, variables and memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from narrowcast.backends.llvm.values import (
    BIT,
    I32,
    I64,
    InstructionWriter,
    Like,
    Scalar,
    Value,
    type_text,
)
from narrowcast.targets import Target


class Builder(InstructionWriter):
    """One function, which returns nothing. Its parameters are 64-bit words, addresses included."""

    stack_space = 0
    """The address space of its variables."""

    def __init__(self, target: Target, name: str, parameter_count: int) -> None:
        super().__init__(target)
        self.name = name
        self.parameters = [Value(self, f"%p{index}", I64) for index in range(parameter_count)]
        self._stack_slots: list[str] = []
        self._subroutines: list[str] = []

    def definition(self) -> str:
        return "\n\n".join([self._function(self.head()), *self._subroutines])

    def _function(self, head: str) -> str:
        return "\n".join([head + " {", *self._stack_slots, *self._lines, "  ret void", "}"])

    def head(self) -> str:
        return f"define void @{self.name}({', '.join(x.typed for x in self.parameters)}) #0"

    def invoke(self, function: Value | Builder, *arguments: Like) -> None:
        """Call a function of this module, or the one at an address, with words as arguments."""
        callee = f"@{function.name}" if isinstance(function, Builder) else self.at(function).name
        self.statement(f"call void {callee}({', '.join(self.word(x).typed for x in arguments)})")

    # Memory.

    def at(self, address: Value, dtype: Scalar = I64) -> Pointer:
        return Pointer(self, self.named(f"inttoptr {address.typed} to ptr"), dtype)

    def stack(self, dtype: Scalar, count: int) -> Pointer:
        name = self._allocate(f"[{count} x {type_text(dtype)}], align 64")
        return Pointer(self, name, dtype, self.stack_space)

    def variable(self, initial: Like) -> Variable:
        value = self.word(initial)
        name = self._allocate(type_text(value.dtype, value.lanes))
        variable = Variable(f"{pointer_text(self.stack_space)} {name}", value)
        variable.set(value)
        return variable

    def _allocate(self, text: str) -> str:
        name = f"%s{next(self._numbers)}"
        space = f", addrspace({self.stack_space})" if self.stack_space else ""
        self._stack_slots.append(f"  {name} = alloca {text}{space}")
        return name

    # Control flow.

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self._enter_if(condition)
        yield
        self._jump(after, then=after)

    def either(
        self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        otherwise, after = self._enter_if(condition), self._new_label()
        if_true()
        self._jump(after, then=otherwise)
        if_false()
        self._jump(after, then=after)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = self._new_label()
        self._jump(head, then=head)
        after = self._enter_if(condition())
        yield
        self._jump(head, then=after)

    @contextmanager
    def loop(self, start: Like, stop: Like, step: Like = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def unrolled_loop(self, length: Value, times: int) -> Iterator[tuple[Value, int]]:
        """The body of a `for` over this is emitted `times` times in one loop, and once for the
        rest. It gets the step, and which of those copies it is."""
        whole = length & -times
        with self.loop(0, whole, times) as first:
            yield from ((first + copy, copy) for copy in range(times))
        if times > 1:
            with self.loop(whole, length) as step:
                yield step, 0

    @contextmanager
    def subroutine(self, *used: Value | Pointer) -> Iterator[None]:
        """Put code in a function of its own, where it has every register to itself.

        `used` is all that it reads from before. They keep their names, as its parameters.
        """
        name = f"@{self.name}.{next(self._numbers)}"
        signature = f"void {name}({', '.join(dict.fromkeys(each.typed for each in used))})"
        self.statement(f"call {signature}")
        outside = self._stack_slots, self._lines
        self._stack_slots, self._lines = [], []
        yield
        self._subroutines.append(self._function(f"define dso_local {signature} #0"))
        self._stack_slots, self._lines = outside

    def vector_loop(
        self, length: Value, lanes: int, body: Callable[[Value, Value | None], object]
    ) -> None:
        """Emit `body(position, count)` for the full vectors, with no count, then for the rest."""
        rest = length & (lanes - 1)
        full = length - rest
        with self.loop(0, full, lanes) as position:
            body(position, None)
        if lanes > 1:
            with self.when(rest > 0):
                body(full, rest)

    def _new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def _enter_if(self, condition: Value) -> str:
        inside, outside = self._new_label(), self._new_label()
        self.statement(f"br {condition.typed}, label %{inside}, label %{outside}")
        self._lines.append(f"{inside}:")
        return outside

    def _jump(self, label: str, then: str) -> None:
        self.statement(f"br label %{label}")
        self._lines.append(f"{then}:")


def module_text(*functions: Builder) -> str:
    declarations = {name: text for each in functions for name, text in each.declarations.items()}
    # Without the first attribute, LLVM splits 512-bit vectors on processors that it tunes for 256.
    attributes = 'attributes #0 = { "min-legal-vector-width"="512" nounwind }'
    parts = [function.definition() for function in functions]
    return "\n\n".join([*parts, "\n".join(declarations.values()), attributes]) + "\n"


@dataclass(frozen=True)
class Variable:
    """A mutable value. It lives on the stack until LLVM promotes it to a register."""

    address: str
    initial: Value

    def get(self) -> Value:
        builder, dtype, lanes = self.initial.builder, self.initial.dtype, self.initial.lanes
        return builder.emit(f"load {type_text(dtype, lanes)}, {self.address}", dtype, lanes)

    def set(self, value: Like) -> None:
        stored = self.initial.match(value)[1]
        stored.builder.statement(f"store {stored.typed}, {self.address}")


@dataclass(frozen=True)
class Pointer:
    """The address of elements of one type. With a `count`, only that many lanes touch memory."""

    builder: Builder
    name: str
    dtype: Scalar
    space: int = 0
    """Its address space. Only a GPU has several."""

    @property
    def typed(self) -> str:
        return f"{pointer_text(self.space)} {self.name}"

    def __add__(self, offset: Like) -> Self:
        index = self.builder.word(offset).typed
        text = f"getelementptr {type_text(self.dtype)}, {self.typed}, {index}"
        return replace(self, name=self.builder.named(text))

    def __getitem__(self, index: Like) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Like, value: Like) -> None:
        (self + index).store(self.builder.word(value))

    def of(self, dtype: Scalar) -> Self:
        return replace(self, dtype=dtype)

    def load(self, lanes: int = 1, count: Value | None = None) -> Value:
        if count is None:
            text = f"load {type_text(self.dtype, lanes)}, {self.typed}, align 1"
            return self.builder.emit(text, self.dtype, lanes)
        zeros = self.builder.constant(0, self.dtype, lanes)
        arguments: list[Value | str] = [f"ptr {self.name}", first_lanes(count, lanes), zeros]
        return self.builder.call(
            f"llvm.masked.load.{zeros.suffix}.p0", arguments, self.dtype, lanes
        )

    def store(self, value: Value, count: Value | None = None) -> None:
        assert value.dtype == self.dtype, (value.typed, self.dtype)
        if count is None:
            self.builder.statement(f"store {value.typed}, {self.typed}, align 1")
        else:
            mask = first_lanes(count, value.lanes)
            self.builder.perform(
                f"llvm.masked.store.{value.suffix}.p0", value, f"ptr {self.name}", mask
            )

    def prefetch(self) -> None:
        """Ask for this cache line. It need not exist."""
        self.builder.perform("llvm.prefetch.p0", f"ptr {self.name}", "i32 0", "i32 2", "i32 1")

    def gather(self, offsets: Value) -> Value:
        """The elements at `offsets`, every one of which must be in bounds."""
        lanes = offsets.lanes
        zeros, every = (
            self.builder.constant(0, self.dtype, lanes),
            self.builder.constant(1, BIT, offsets.lanes),
        )
        name = f"llvm.masked.gather.{zeros.suffix}.v{lanes}p0"
        return self.builder.call(name, [self._addresses(offsets), every, zeros], self.dtype, lanes)

    def scatter(self, offsets: Value, value: Value, count: Value | None) -> None:
        mask = (
            self.builder.constant(1, BIT, offsets.lanes)
            if count is None
            else first_lanes(count, value.lanes)
        )
        name = f"llvm.masked.scatter.{value.suffix}.v{value.lanes}p0"
        self.builder.perform(name, value, self._addresses(offsets), mask)

    def _addresses(self, offsets: Value) -> str:
        return f"<{offsets.lanes} x ptr> {(self + offsets).name}"

    # Words that threads share. Every such operation is sequentially consistent.

    def atomic_load(self) -> Value:
        return self.builder.emit(f"load atomic i64, ptr {self.name} seq_cst, align 8", I64)

    def atomic(self, op: str, operand: Like) -> Value:
        """Apply `add` or `xchg`, and return what was there before."""
        text = f"atomicrmw {op} ptr {self.name}, {self.builder.word(operand).typed} seq_cst"
        return self.builder.emit(text, I64)

    def replace_if(self, expected: Like, new: Like) -> Value:
        """Store `new` if `expected` is there, and return whether it was."""
        old, new = self.builder.word(expected), self.builder.word(new)
        pair = self.builder.named(
            f"cmpxchg ptr {self.name}, {old.typed}, {new.typed} seq_cst seq_cst"
        )
        return self.builder.emit(f"extractvalue {{i64, i1}} {pair}, 1", BIT)


def pointer_text(space: int) -> str:
    return f"ptr addrspace({space})" if space else "ptr"


def first_lanes(count: Value, lanes: int) -> Value:
    return count.builder.lane_numbers(lanes, I32) < count.convert(I32)
