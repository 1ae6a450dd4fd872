"""A program as the tables of words that the native runner and the kernels read.

The same tables serve this process, where an address is a number, and an object file, where it is
a symbol.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, Self, TypeVar

from narrowcast.backends.cpu.codegen.runner import INSTRUCTION_WORDS, Opcode
from narrowcast.backends.cpu.schedule.kernels import Call, CpuKernel, Frame
from narrowcast.backends.cpu.schedule.launches import CpuLaunch, CpuStep
from narrowcast.backends.cpu.schedule.program import CpuProgram
from narrowcast.formats import storage
from narrowcast.ir import Node
from narrowcast.schedule.access import Access, Buffer
from narrowcast.schedule.stages import LoopStep


class _Offsettable(Protocol):
    def __add__(self, offset: int, /) -> Self: ...


Address = TypeVar("Address", bound=_Offsettable)


@dataclass(frozen=True)
class Symbol:
    """The address `offset` bytes after a function or a constant of the module."""

    name: str
    offset: int = 0

    def __add__(self, offset: int) -> Symbol:
        return Symbol(self.name, self.offset + offset)

    def __str__(self) -> str:
        """An LLVM constant of type `i64`."""
        start = f"ptrtoint (ptr @{self.name} to i64)"
        return f"add (i64 {start}, i64 {self.offset})" if self.offset else start


class Tables:
    """Arrays of 64-bit words, which only their module sees."""

    def __init__(self) -> None:
        self.definitions: list[str] = []

    def place(self, words: Sequence[Symbol | int]) -> Symbol:
        name = f"table.{len(self.definitions)}"
        contents = ", ".join(f"i64 {word}" for word in words)
        self.definitions.append(f"@{name} = private constant [{len(words)} x i64] [{contents}]")
        return Symbol(name)


@dataclass
class Linker(Generic[Address]):
    program: CpuProgram
    kernels: Mapping[CpuKernel, Address]
    weights: Mapping[Buffer, Address]
    place: Callable[[Sequence[Address | int]], Address]
    """Stores a table, and gives its address."""
    checks: dict[Address, Node] = field(default_factory=dict)
    """The `check_index` node that each value of `Frame.STATUS` stands for."""

    def assemble(self, steps: Sequence[CpuStep]) -> Address:
        """The address of the instructions that run `steps`."""
        instructions: list[list[Address | int]] = []

        def add(*words: Address | int) -> list[Address | int]:
            instructions.append([*words] + [0] * (INSTRUCTION_WORDS - len(words)))
            return instructions[-1]

        def add_steps(steps: Sequence[CpuStep]) -> None:
            for step in steps:
                if isinstance(step, CpuLaunch):
                    pairs = [word for call in step.calls for word in self._link(call, step)]
                    sizes = (step.units, step.chunk, step.threads, len(step.calls))
                    add(Opcode.LAUNCH, *sizes, self.place(pairs))
                    continue
                start = len(instructions)
                skip = add(Opcode.JUMP_UNLESS, 0, self.program.offsets[step.flag])
                add_steps(step.body if isinstance(step, LoopStep) else step.if_true)
                leave = add(Opcode.JUMP, start)
                skip[1] = len(instructions)
                if not isinstance(step, LoopStep):
                    add_steps(step.if_false)
                    leave[1] = len(instructions)

        add_steps(steps)
        add(Opcode.HALT)
        return self.place([word for instruction in instructions for word in instruction])

    def _link(self, call: Call, launch: CpuLaunch) -> tuple[Address, Address]:
        """The addresses of a call's kernel and of its arguments."""
        words: list[Address | int] = [call.items // launch.units, *call.numbers]
        for operand in call.operands:
            words += self._locate(operand, launch)
            words += [*(operand.lookup or (0, 0)), *operand.strides]
        arguments = self.place(words)
        for number, check in enumerate(call.checks):
            self.checks[arguments + number] = check
        return self.kernels[call.kernel], arguments

    def _locate(self, operand: Access, launch: CpuLaunch) -> tuple[int, Address | int, int]:
        """An operand's slot, offset and rewind."""
        buffer = operand.buffer
        if buffer is None:
            return Frame.ABSOLUTE, operand.offset, 0
        offset = operand.offset * storage(buffer.dtype).itemsize
        if buffer in launch.local:
            return Frame.LOCAL, launch.local[buffer] + offset, buffer.nbytes // launch.units
        if buffer.kind == "temporary":
            return Frame.ARENA, self.program.offsets[buffer] + offset, 0
        if buffer.kind == "weight":
            return Frame.ABSOLUTE, self.weights[buffer] + offset, 0
        before = self.program.input_count if buffer.kind == "output" else 0
        return Frame.ARRAYS + before + buffer.position, offset, 0
