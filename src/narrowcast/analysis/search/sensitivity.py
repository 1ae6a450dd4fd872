"""What each rounding in a program costs at its outputs, for all of them at once.

Reverse mode carries random weights from the outputs back to every value. To first order, rounding
that value changes the weighted outputs by the sum of `gradient * error` over its elements. Those
errors are as good as independent, so the sum of their squares is the squared error to expect.

The program is gone through one operation at a time, forward and then back, and its values wait in a
temporary file. So this takes no more memory than a run does.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import IO, Any, NamedTuple

import numpy as np

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.measure.default import direction
from narrowcast.analysis.measure.metric import is_float
from narrowcast.analysis.measure.statistics import as_numbers
from narrowcast.analysis.run.judge import Standard
from narrowcast.analysis.run.steps import Stepper, named, step_through
from narrowcast.analysis.run.versions import CONTROL, HUGE, Versions, held, identity
from narrowcast.api.compiling.programs import Traced
from narrowcast.errors import FileError, UnsupportedError
from narrowcast.formats import Data, Format
from narrowcast.ir import Graph, Node, Trait, math_mode, placeholder
from narrowcast.ir.traits import computes, primitives_in, product_work
from narrowcast.ops.casts import cast
from narrowcast.trace import Stored, Tracer, stored, tracing
from narrowcast.trace.tree import unflatten
from narrowcast.transforms.autodiff.reverse import pull_back

_SMALL = 4096
_STEPS = Trait.WHOLE | Trait.COMPARISON
"""Their slope is zero, and yet an error in their operand can be a whole step in their result."""


class RoundingCost(NamedTuple):
    operations: frozenset[int]
    """It happens unless all of these stay wide: the value's reader, and whatever wrote it."""
    cost: float
    """The square of the relative error that it causes."""


def roundings(
    stepper: Stepper, standard: Standard, seen: Observations, probes: int
) -> list[RoundingCost]:
    costs: dict[frozenset[int], float] = defaultdict(float)
    generator = np.random.default_rng(0)
    with tempfile.TemporaryFile() as file, np.errstate(all="ignore"):
        tape = _Tape(stepper.versions, file)
        values = named(unflatten(stepper.bound.run(tape), stepper.bound.structure))
        case = standard.blank._replace(
            wide={x: as_numbers(values[x].array) for x in standard.blank.wide}
        )
        for _ in range(probes):
            back = _Backward(tape, seen, generator)
            for name in (x for x, output in case.wide.items() if is_float(output) and output.size):
                back.start(values[name], direction(case, name, generator))
            for operations, cost in back.roundings():
                costs[operations] += cost / probes
    estimated = frozenset[int]().union(*costs)
    return [*map(RoundingCost._make, costs.items()), *_guessed(seen, seen.narrow - estimated)]


def _guessed(seen: Observations, ids: set[int]) -> Iterator[RoundingCost]:
    """Inside a branch or a loop, take an operation's own error to reach the outputs."""
    makers = defaultdict(set)
    for maker in seen.narrow:
        for reader in seen.readers[maker] & ids:
            makers[reader].add(maker)
    for id_ in sorted(ids):
        error = seen.operations[id_].own_error
        yield RoundingCost(
            frozenset({id_, *makers[id_]}), 1 if error is None else min(error, 1) ** 2
        )


@dataclass(eq=False)
class _Slot:
    """A value on the tape. Its elements are kept only if the way back needs them."""

    like: Stored
    writers: frozenset[int] = frozenset()
    is_constant: bool = False
    kept: Stored | int | None = None
    """Its elements, or where they are in the file."""


@dataclass(eq=False)
class _Value:
    array: Stored
    slot: _Slot


class _Entry(NamedTuple):
    node: Node
    operands: list[_Slot]
    results: list[_Slot]


class _Tape:
    """The evaluator that runs a program wide, and remembers what each operation read."""

    def __init__(self, versions: Versions, file: IO[bytes]) -> None:
        self.versions, self._file, self.entries = versions, file, list[_Entry]()

    def given(self, array: Stored) -> _Value:
        return _value(held(array), kept=True)

    def array(self, value: _Value) -> Stored:
        return value.array

    def run(self, graph: Graph, arguments: list[_Value]) -> list[_Value]:
        constants = self.versions.constants(graph)

        def step(node: Node, operands: list[_Value]) -> list[_Value]:
            arrays = self.versions.run(node, [x.array for x in operands], constants, {})
            is_computed = node.op in CONTROL or computes(node)
            writers = frozenset[int]().union(*(x.slot.writers for x in operands if not is_computed))
            writers |= {node.source.id} if node.source and self.versions.format_of(node) else set()
            values = [_value(x, writers) for x in arrays]
            for new, old in zip(operands, node.inputs, strict=True):
                new.slot.is_constant = old in constants
            if node not in constants:
                sorts = node.op == "call" and "sort" in primitives_in(node["composite"])
                for x in operands:
                    if is_computed or sorts or not isinstance(x.array.dtype, Format):
                        self._keep(x)
                self.entries.append(
                    _Entry(node, *([x.slot for x in y] for y in (operands, values)))
                )
            return values

        return step_through(graph, arguments, self.given, step)

    def _keep(self, value: _Value) -> None:
        if value.slot.kept is None:
            value.slot.kept = self._file.seek(0, 2)
            try:
                self._file.write(np.ascontiguousarray(value.array.data).data)
            except OSError as error:
                raise FileError(
                    f"cannot keep a run's values in a temporary file: {error}"
                ) from None

    def load(self, slot: _Slot) -> Stored:
        if not isinstance(slot.kept, int):
            return slot.kept or slot.like
        data = np.empty(slot.like.data.shape, slot.like.data.dtype)
        self._file.seek(slot.kept)
        self._file.readinto(data.data)  # type: ignore[attr-defined]
        return slot.like._replace(data=data)


def _value(array: Stored, writers: frozenset[int] = frozenset(), kept: bool = False) -> _Value:
    zeros = np.broadcast_to(np.zeros((), array.data.dtype), array.data.shape)
    is_kept = kept or array.data.size <= _SMALL
    return _Value(
        array, _Slot(array._replace(data=zeros), writers, kept=array if is_kept else None)
    )


class _Backward:
    def __init__(self, tape: _Tape, seen: Observations, generator: np.random.Generator) -> None:
        self._tape, self._seen, self._generator = tape, seen, generator
        self._versions = tape.versions
        self._gradients: dict[_Slot, Data] = {}
        self._found: list[RoundingCost] = []

    def start(self, output: _Value, weights: Data) -> None:
        self._read(output.slot, output.array, weights, frozenset())

    def roundings(self) -> list[RoundingCost]:
        for entry in reversed(self._tape.entries):
            self._step(*entry)
        return [each for each in self._found if each.operations and 0 <= each.cost < np.inf]

    def _step(self, node: Node, slots: list[_Slot], results: list[_Slot]) -> None:
        gradients = [self._gradients.pop(slot, None) for slot in results]
        fmt, is_call = self._versions.format_of(node), node.op == "call"
        own = frozenset([node.source.id] if node.source and fmt else [])
        active = tuple(
            isinstance(slot.like.dtype, Format)
            and not (is_call and (at in node["composite"].indices or node["composite"].weak[at]))
            and not (slot.is_constant and (not fmt or slot.like.data.size > HUGE))
            for at, slot in enumerate(slots)
        )
        decides = node.source is not None and (
            node.source.id in self._seen.deciding or bool(node.source.traits & _STEPS)
        )
        if not any(active) or not (decides or any(x is not None for x in gradients)):
            return
        operands, before = list(map(self._tape.load, slots)), len(self._found)
        is_opaque = decides or node.op in CONTROL
        pulled = None if is_opaque else self._pull(node, operands, active, gradients)
        for number, (slot, operand) in enumerate(
            compress(zip(slots, operands, strict=True), active)
        ):
            if pulled and not computes(node):
                self._send(slot, pulled[number])
            else:
                self._read(slot, operand, pulled[number] if pulled else self._restart(operand), own)
        if own and is_call and product_work(node["composite"]):
            inner = sum(each.cost for each in self._found[before:])
            self._found.append(RoundingCost(own, inner * self._coarseness))

    @property
    def _coarseness(self) -> float:
        """What a product's options cost, as a multiple of rounding its factors to the format."""
        fmt, *others = self._versions.narrowing.formats if self._versions.narrowing else [None]
        return sum(4.0 ** (fmt.mantissa_bits - x.mantissa_bits) for x in others if fmt and x)

    def _restart(self, operand: Stored) -> Data:
        """Where no derivative leads on, a value is weighted as if it were an output."""
        values = as_numbers(operand)
        length = np.sqrt(np.square(values[abs(values) < 1e18], dtype=np.float64).sum())
        signs: Data = self._generator.integers(2, size=values.shape, dtype=np.int8) * 2 - 1
        return np.asarray(signs * values.dtype.type(1 / length if length else 0))

    def _send(self, slot: _Slot, gradient: Data) -> None:
        if not slot.is_constant:
            earlier = self._gradients.get(slot)
            self._gradients[slot] = gradient if earlier is None else earlier + gradient

    def _read(self, slot: _Slot, value: Stored, gradient: Data, reader: frozenset[int]) -> None:
        gradient = np.asarray(gradient, as_numbers(value).dtype)
        self._send(slot, gradient)
        known = self._seen.operations
        formats = (known[x].fmt for x in sorted(reader | slot.writers) if x in known)
        if (fmt := next(filter(None, formats), None)) and gradient.size:
            arrays = [x._replace(data=x.data.reshape(-1)) for x in (value, stored(gradient))]
            (cost,) = self._run(("cost", fmt), arrays, lambda x, g: [_cost(x, g, fmt)])
            self._found.append(RoundingCost(reader | slot.writers, float(cost)))

    def _pull(
        self,
        node: Node,
        operands: list[Stored],
        active: Sequence[bool],
        gradients: list[Data | None],
    ) -> list[Data] | None:
        wanted = tuple(x is not None for x in gradients)

        def pulled(*tracers: Tracer) -> list[Tracer]:
            inputs = [placeholder(x.dtype, x.data.shape) for x in operands]
            alone = Graph(tuple(inputs), self._versions.wide(node, inputs))
            given, changes = tracers[: len(operands)], iter(tracers[len(operands) :])
            found = pull_back(alone, given, active, wanted)[1](
                [next(changes) if x else None for x in wanted]
            )
            triples = zip(found, given, active, strict=True)
            return [x * 0 if g is None else g.astype(x.dtype) for g, x, flag in triples if flag]

        arrays = [*operands, *(stored(x) for x in gradients if x is not None)]
        try:
            with math_mode(node.mode):
                return self._run(("pull", identity(node), active, wanted), arrays, pulled)
        except UnsupportedError:
            return None

    def _run(self, key: object, arrays: list[Stored], function: Any) -> list[Data]:
        def traced() -> Traced:
            inputs = tuple(placeholder(x.dtype, x.data.shape) for x in arrays)
            with tracing():
                return Traced(
                    Graph(inputs, tuple(x.node for x in function(*map(Tracer, inputs)))), None
                )

        return list(
            map(as_numbers, self._versions.programs.get(key, arrays, "cpu", traced)(arrays))
        )


def _cost(x: Any, gradient: Any, fmt: Format) -> Any:
    """A value out of range is a mask, or is dealt with as an overflow."""
    change = gradient * (cast(x, fmt, saturate=True).astype(x.dtype) - x)
    return np.where((abs(x) <= fmt.max) & (abs(change) < 1e15), change * change, 0).sum()
