"""A program linked to its kernels and weights, as the words that the native runner reads."""

import ctypes
import time
from collections.abc import Mapping, Sequence

import numpy as np

from narrowcast.codegen.runner import INSTRUCTION_WORDS, Opcode
from narrowcast.formats import Data, storage
from narrowcast.ir import Node, index_error
from narrowcast.runtime.loader import Library
from narrowcast.runtime.memory import address_of, allocate, keep_workspace, workspace
from narrowcast.runtime.pool import ThreadPool, thread_count
from narrowcast.schedule.access import Access, Buffer
from narrowcast.schedule.calls import Call
from narrowcast.schedule.kernels import Frame, Kernel
from narrowcast.schedule.launches import Launch, Step
from narrowcast.schedule.program import Program
from narrowcast.schedule.stages import Loop


class Executable:
    """Takes and returns arrays in stored form. Any number of threads may call it at once."""

    def __init__(
        self,
        program: Program,
        kernels: Mapping[Kernel, Library],
        weights: Mapping[Buffer, Data],
        pool: ThreadPool,
    ) -> None:
        self.program, self._kernels, self._weights, self._pool = program, kernels, weights, pool
        self._outputs = [(shape, storage(dtype)) for dtype, shape in program.outputs]
        self._scratch_bytes = max((launch.scratch_bytes for launch in program.launches), default=0)
        self._most_threads = max((launch.threads for launch in program.launches), default=1)
        self._frame_type = ctypes.c_int64 * (
            Frame.ARRAYS + program.input_count + len(self._outputs)
        )
        self._tables: list[Data] = []
        self._checks: dict[int, Node] = {}
        self._entry = self._assemble(program.steps)

    def __call__(self, arguments: Sequence[Data]) -> list[Data]:
        return self._run(arguments, [self._entry])[0]

    def profile(self, arguments: Sequence[Data]) -> list[tuple[Step, float]]:
        """Run the steps one at a time, and give the seconds that each took."""
        kept = len(self._tables)
        entries = [self._assemble([step]) for step in self.program.steps]
        seconds = self._run(arguments, entries)[1]
        del self._tables[kept:]
        return list(zip(self.program.steps, seconds, strict=True))

    def _run(self, arguments: Sequence[Data], entries: list[int]) -> tuple[list[Data], list[float]]:
        threads = min(thread_count(), self._most_threads)
        outputs = [allocate(shape, dtype) for shape, dtype in self._outputs]
        memory, arena = workspace(self.program.arena_bytes + threads * self._scratch_bytes)
        scratch = arena + self.program.arena_bytes
        header = (0, 0, threads, scratch, self._scratch_bytes, 0, 0, arena)  # See `Frame`.
        frame = self._frame_type(*header, *map(address_of, arguments), *(at for _, at in outputs))
        seconds = []
        for entry in entries:
            start = time.perf_counter()
            frame[Frame.RESUME] = 0
            while frame[Frame.RESUME] >= 0:
                self._pool.run(entry, frame, threads)
            seconds.append(time.perf_counter() - start)
        keep_workspace(memory, arena)
        if frame[Frame.STATUS]:
            raise index_error(self._checks[frame[Frame.STATUS]], frame[Frame.DETAIL])
        return [output for output, _ in outputs], seconds

    def _assemble(self, steps: Sequence[Step]) -> int:
        instructions: list[list[int]] = []

        def add(*words: int) -> list[int]:
            instructions.append([*words, *[0] * (INSTRUCTION_WORDS - len(words))])
            return instructions[-1]

        def add_steps(steps: Sequence[Step]) -> None:
            for step in steps:
                if isinstance(step, Launch):
                    pairs = [word for call in step.calls for word in self._link(call, step)]
                    sizes = (step.units, step.chunk, step.threads, len(step.calls))
                    add(Opcode.LAUNCH, *sizes, self._table(pairs))
                    continue
                start = len(instructions)
                skip = add(Opcode.JUMP_UNLESS, 0, self.program.offsets[step.flag])
                add_steps(step.body if isinstance(step, Loop) else step.if_true)
                leave = add(Opcode.JUMP, start)
                skip[1] = len(instructions)
                if not isinstance(step, Loop):
                    add_steps(step.if_false)
                    leave[1] = len(instructions)

        add_steps(steps)
        add(Opcode.HALT)
        return self._table(instructions)

    def _link(self, call: Call, launch: Launch) -> tuple[int, int]:
        """The addresses of a call's kernel and of its arguments."""
        words = [call.items // launch.units, *call.numbers]
        for operand in call.operands:
            words += [*self._locate(operand, launch), *(operand.lookup or (0, 0)), *operand.strides]
        arguments = self._table(words)
        self._checks.update(enumerate(call.checks, start=arguments))
        return self._kernels[call.kernel]["kernel"], arguments

    def _locate(self, operand: Access, launch: Launch) -> tuple[int, int, int]:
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
            return Frame.ABSOLUTE, address_of(self._weights[buffer]) + offset, 0
        before = self.program.input_count if buffer.kind == "output" else 0
        return Frame.ARRAYS + before + buffer.position, offset, 0

    def _table(self, words: Sequence[object]) -> int:
        self._tables.append(np.array(words, np.int64))
        return address_of(self._tables[-1])
