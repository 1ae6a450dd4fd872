"""A program linked to its kernels and weights, as the words that the native runner reads."""

import math
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from narrowcast.backends.cpu.codegen.runner import JUMPS_AT_A_TIME
from narrowcast.backends.cpu.runtime.interrupts import (
    LONG_RUN,
    operations_between_pauses,
    run_interruptibly,
)
from narrowcast.backends.cpu.runtime.linking import Linker
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.backends.cpu.schedule.kernels import CpuKernel, Frame
from narrowcast.backends.cpu.schedule.launches import CpuStep
from narrowcast.backends.cpu.schedule.program import CpuProgram
from narrowcast.errors import Error
from narrowcast.formats import Data, storage
from narrowcast.ir import TensorType, index_error
from narrowcast.ir.sizes import largest
from narrowcast.schedule.access import Buffer
from narrowcast.support.memory import (
    address_of,
    allocate_bytes,
    keep_workspace,
    require_room,
    workspace,
)
from narrowcast.support.threads import thread_count

Words: TypeAlias = "array[int]"
NativeRunner = Callable[[int, int, int], None]
"""Takes the addresses of the instructions and of the frame, and the number of threads."""

# Python indexes by a plain integer several times as fast as by the member of an enum.
_STATUS, _THREADS, _RESUME = int(Frame.STATUS), int(Frame.THREADS), int(Frame.RESUME)
_ARENA, _SCRATCH = int(Frame.ARENA), int(Frame.SCRATCH)

_LARGE = 2**20
"""Bytes. A smaller run does not ask whether there is room, which would show in its time."""


class Extents(NamedTuple):
    """What a run of a program takes."""

    outputs: Sequence[TensorType]
    arena_bytes: int
    scratch_bytes: int
    """For each thread."""
    most_threads: int
    operations: int


def extents_of(program: CpuProgram) -> Extents:
    return Extents(
        program.outputs,
        program.arena_bytes,
        largest(0, *(launch.scratch_bytes for launch in program.launches)),
        largest(1, *(launch.threads for launch in program.launches)),
        operations_between_pauses(program.steps, JUMPS_AT_A_TIME),
    )


class Executable:
    """Takes and returns arrays in stored form. Any number of threads may call it at once."""

    def __init__(
        self,
        extents: Extents,
        entry: int,
        runner: NativeRunner,
        error: Callable[[int, int], Error],
        held: object,
    ) -> None:
        """`error` explains a run's status and detail. `held` is all that `entry` reaches."""
        self._entry, self._runner, self._error, self._held = entry, runner, error, held
        types = [(tuple(map(int, shape)), storage(dtype)) for dtype, shape in extents.outputs]
        self._outputs = [(math.prod(shape) * x.itemsize, shape, x) for shape, x in types]
        self._arena_bytes, self._scratch_bytes, self._most_threads = map(int, extents[1:4])
        self._needs_workspace = bool(self._arena_bytes or self._scratch_bytes)
        self._result_bytes = sum(nbytes for nbytes, _, _ in self._outputs)
        self._is_large = self._result_bytes + self._arena_bytes + self._scratch_bytes >= _LARGE
        self._is_long = extents.operations >= LONG_RUN
        self._header = array("q", [0] * Frame.ARRAYS)
        self._header[Frame.THREADS], self._header[Frame.SCRATCH_BYTES] = 1, self._scratch_bytes

    def __call__(
        self, arguments: Sequence[Data], run: Callable[[Words], None] | None = None
    ) -> list[Data]:
        """`run` takes the place of running all the steps. Plain loops are the quickest here."""
        frame, outputs = self._header[:], []
        if self._most_threads > 1:
            frame[_THREADS] = min(thread_count(), self._most_threads)
        if self._is_large:
            scratch_bytes = frame[_THREADS] * self._scratch_bytes
            require_room(self._result_bytes, self._arena_bytes + scratch_bytes)
        for argument in arguments:
            frame.append(address_of(argument))
        for nbytes, shape, dtype in self._outputs:
            output, address = allocate_bytes(nbytes, shape, dtype)
            outputs.append(output)
            frame.append(address)
        if self._needs_workspace:
            arena_bytes = self._arena_bytes
            memory, arena = workspace(arena_bytes + frame[_THREADS] * self._scratch_bytes)
            frame[_ARENA], frame[_SCRATCH] = arena, arena + arena_bytes
        if run:
            run(frame)
        elif self._is_long:
            held = arguments, outputs, memory if self._needs_workspace else None
            run_interruptibly(partial(self._run, self._entry, frame), frame, held)
        else:
            self._run(self._entry, frame)
        if self._needs_workspace:
            keep_workspace(memory, arena)
        if frame[_STATUS]:
            raise self._error(frame[_STATUS], frame[Frame.DETAIL])
        return outputs

    def _run(self, entry: int, frame: Words) -> None:
        while frame[_RESUME] >= 0:
            self._runner(entry, frame.buffer_info()[0], frame[_THREADS])


class ExactExecutable(Executable):
    """For one set of sizes. It keeps its program, and so can be profiled."""

    def __init__(
        self,
        program: CpuProgram,
        kernels: Mapping[CpuKernel, Library],
        weights: Mapping[Buffer, Data],
        runner: NativeRunner,
    ) -> None:
        self.program, self._tables = program, list[Data]()
        self._linker = linker = Linker[int](
            program,
            {kernel: library["kernel"] for kernel, library in kernels.items()},
            {buffer: address_of(array) for buffer, array in weights.items()},
            partial(place_table, self._tables),
        )
        super().__init__(
            extents_of(program),
            linker.assemble(program.steps),
            runner,
            lambda status, index: index_error(linker.checks[status], index),
            (kernels, weights),
        )

    def profile(self, arguments: Sequence[Data]) -> list[tuple[CpuStep, float]]:
        """Run the steps one at a time, and give the seconds that each took."""
        kept, seconds = len(self._tables), []
        entries = [self._linker.assemble([step]) for step in self.program.steps]

        def run(frame: Words) -> None:
            for entry in entries:
                start, frame[_RESUME] = time.perf_counter(), 0
                self._run(entry, frame)
                seconds.append(time.perf_counter() - start)

        self(arguments, run)
        del self._tables[kept:]
        return list(zip(self.program.steps, seconds, strict=True))


def place_table(tables: list[Data], words: Sequence[int]) -> int:
    tables.append(np.array(words, np.int64))
    return address_of(tables[-1])
