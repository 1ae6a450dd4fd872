"""A wide run that can be gone through backward, one operation at a time.

Its values wait in a temporary file, so this takes no more memory than a run does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from narrowcast.analysis.measure.statistics import as_numbers
from narrowcast.analysis.run.steps import step_through
from narrowcast.analysis.run.versions import CONTROL, Versions, held, identity
from narrowcast.api.compiling.programs import Traced
from narrowcast.errors import FileError, UnsupportedError
from narrowcast.formats import Data, Format
from narrowcast.ir import Graph, Node, math_mode, placeholder
from narrowcast.ir.traits import computes, primitives_in
from narrowcast.trace import Stored, Tracer, stored, tracing
from narrowcast.transforms.autodiff.reverse import pull_back

_SMALL = 4096


@dataclass(eq=False)
class Slot:
    """A value on the tape. Its elements are kept only if the way back needs them."""

    like: Stored
    writers: frozenset[int] = frozenset()
    is_constant: bool = False
    kept: Stored | int | None = None
    """Its elements, or where they are in the file."""


@dataclass(eq=False)
class Taped:
    array: Stored
    slot: Slot


class Entry(NamedTuple):
    node: Node
    operands: list[Slot]
    results: list[Slot]


class Tape:
    """The evaluator that runs a program wide, and remembers what each operation read."""

    def __init__(self, versions: Versions, file: IO[bytes]) -> None:
        self.versions, self._file, self.entries = versions, file, list[Entry]()

    def given(self, array: Stored) -> Taped:
        return _value(held(array), kept=True)

    def array(self, value: Taped) -> Stored:
        return value.array

    def run(self, graph: Graph, arguments: list[Taped]) -> list[Taped]:
        constants = self.versions.constants(graph)

        def step(node: Node, operands: list[Taped]) -> list[Taped]:
            arrays = self.versions.run(node, [x.array for x in operands], constants, {})
            is_computed = node.op in CONTROL or computes(node)
            writers = frozenset[int]().union(*(x.slot.writers for x in operands if not is_computed))
            writers |= {node.source.id} if node.source and self.versions.format_of(node) else set()
            values = [_value(x, writers) for x in arrays]
            for new, old in zip(operands, node.inputs, strict=True):
                new.slot.is_constant = old in constants
            if node not in constants:
                sorts = node.op == "call" and "sort" in primitives_in(node["composite"])
                is_needed = is_computed or sorts or self.versions.recipe.packs(node)
                for x in operands:
                    if is_needed or not isinstance(x.array.dtype, Format):
                        self._keep(x)
                self.entries.append(Entry(node, *([x.slot for x in y] for y in (operands, values))))
            return values

        return step_through(graph, arguments, self.given, step)

    def _keep(self, value: Taped) -> None:
        if value.slot.kept is None:
            value.slot.kept = self._file.seek(0, 2)
            try:
                self._file.write(np.ascontiguousarray(value.array.data).data)
            except OSError as error:
                raise FileError(
                    f"cannot keep a run's values in a temporary file: {error}"
                ) from None

    def load(self, slot: Slot) -> Stored:
        if not isinstance(slot.kept, int):
            return slot.kept or slot.like
        data = np.empty(slot.like.data.shape, slot.like.data.dtype)
        self._file.seek(slot.kept)
        self._file.readinto(data.data)  # type: ignore[attr-defined]
        return slot.like._replace(data=data)

    def pull(
        self,
        node: Node,
        operands: list[Stored],
        active: Sequence[bool],
        gradients: list[Data | None],
    ) -> list[Data] | None:
        """The gradients of the `active` operands, from the results'. None if it has none."""
        wanted = tuple(x is not None for x in gradients)

        def pulled(*tracers: Tracer) -> list[Tracer]:
            inputs = [placeholder(x.dtype, x.data.shape) for x in operands]
            alone = Graph(tuple(inputs), self.versions.wide(node, inputs))
            given, changes = tracers[: len(operands)], iter(tracers[len(operands) :])
            found = pull_back(alone, given, active, wanted)[1](
                [next(changes) if x else None for x in wanted]
            )
            triples = zip(found, given, active, strict=True)
            return [x * 0 if g is None else g.astype(x.dtype) for g, x, flag in triples if flag]

        arrays = [*operands, *(stored(x) for x in gradients if x is not None)]
        try:
            with math_mode(node.mode):
                return self.compute(("pull", identity(node), active, wanted), arrays, pulled)
        except UnsupportedError:
            return None

    def compute(self, key: object, arrays: list[Stored], function: Any) -> list[Data]:
        def traced() -> Traced:
            inputs = tuple(placeholder(x.dtype, x.data.shape) for x in arrays)
            with tracing():
                return Traced(
                    Graph(inputs, tuple(x.node for x in function(*map(Tracer, inputs)))), None
                )

        return list(map(as_numbers, self.versions.programs.get(key, arrays, "cpu", traced)(arrays)))


def _value(array: Stored, writers: frozenset[int] = frozenset(), kept: bool = False) -> Taped:
    zeros = np.broadcast_to(np.zeros((), array.data.dtype), array.data.shape)
    is_kept = kept or array.data.size <= _SMALL
    return Taped(array, Slot(array._replace(data=zeros), writers, kept=array if is_kept else None))
