"""A program for a range of sizes: its tables have blanks, which each shape fills in a copy.

A table with no size in it, and no address of one that has, is shared by every shape.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from narrowcast.backends.cpu.runtime.executable import (
    Executable,
    Extents,
    NativeRunner,
    extents_of,
    place_table,
)
from narrowcast.backends.cpu.runtime.linking import Linker, Symbol
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.backends.cpu.schedule.kernels import CpuKernel
from narrowcast.backends.cpu.schedule.program import CpuProgram
from narrowcast.errors import Error
from narrowcast.formats import Data
from narrowcast.ir import TensorType, index_error
from narrowcast.ir.sizes import Size
from narrowcast.schedule.access import Buffer
from narrowcast.support.memory import address_of


class GeneralExecutable:
    """It is a `backends.protocol.General`."""

    def __init__(
        self,
        program: CpuProgram,
        kernels: Mapping[CpuKernel, Library],
        weights: Mapping[Buffer, Data],
        runner: NativeRunner,
    ) -> None:
        self._runner, self._extents = runner, extents_of(program)
        shared: list[Data] = []
        self._held = kernels, weights, shared
        words: list[Any] = []

        def place(table: Sequence[Any]) -> Any:
            if all(type(word) not in (Size, Symbol) for word in table):
                return place_table(shared, table)
            words.extend(table)
            return Symbol("copy", 8 * (len(words) - len(table)))

        addresses = {kernel: library["kernel"] for kernel, library in kernels.items()}
        places = {buffer: address_of(array) for buffer, array in weights.items()}
        linker = Linker[Any](program, addresses, places, place)
        self._entry, self._checks = linker.assemble(program.steps), linker.checks

        extents = [*self._extents[1:], *(x for each in program.outputs for x in each.shape)]
        limits = [check["size"] for check in self._checks.values()]
        found = {id(x): x for x in (*words, *extents, *limits) if type(x) is Size}
        self.sizes: Sequence[Any] = list(found.values())
        self._order = {key: at for at, key in enumerate(found)}

        blanks = [at for at, word in enumerate(words) if type(word) is Size]
        self._blanks = np.array(blanks, np.intp)
        self._fillers = np.array([self._order[id(words[at])] for at in blanks], np.intp)
        self._links = np.flatnonzero([type(word) is Symbol for word in words])
        plain = [x.offset if type(x) is Symbol else 0 if type(x) is Size else x for x in words]
        self._words = np.array(plain, np.int64)

    def at(self, values: Sequence[int]) -> Executable:
        words = self._words.copy()
        start = address_of(words)
        words[self._blanks] = _as_words(values)[self._fillers]
        words[self._links] += start

        def value_of(word: Any) -> int:
            if type(word) is Size:
                return values[self._order[id(word)]]
            return start + word.offset if type(word) is Symbol else word

        def error(status: int, index: int) -> Error:
            check = next(x for place, x in self._checks.items() if value_of(place) == status)
            return index_error(check, index, value_of(check["size"]))

        outputs, *figures = self._extents
        types = [TensorType(dtype, tuple(map(value_of, shape))) for dtype, shape in outputs]
        extents = Extents._make([types, *map(value_of, figures)])
        return Executable(extents, value_of(self._entry), self._runner, error, (self._held, words))


def _as_words(values: Sequence[int]) -> Data:
    """Only a count of operations can pass 64 bits, and that is in no table."""
    try:
        return np.array(values, np.int64)
    except OverflowError:
        return np.array([min(value, 2**63 - 1) for value in values], np.int64)
