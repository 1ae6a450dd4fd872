"""What each rounding in a program costs at its outputs, for all of them at once.

Reverse mode carries random weights from the outputs back to every value. To first order, rounding
that value changes the weighted outputs by the sum of `gradient * error` over its elements. Those
errors are as good as independent, so the sum of their squares is the squared error to expect.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.measure.default import direction
from narrowcast.analysis.measure.metric import is_float
from narrowcast.analysis.measure.statistics import as_numbers
from narrowcast.analysis.run.judge import Standard
from narrowcast.analysis.run.steps import Stepper, named
from narrowcast.analysis.run.versions import CONTROL, HUGE, NARROW
from narrowcast.analysis.search.tape import Slot, Tape, Taped
from narrowcast.formats import Data, Format
from narrowcast.ir import Node, Trait
from narrowcast.ir.traits import computes, product_work
from narrowcast.ops.casts import cast
from narrowcast.trace import Stored, stored
from narrowcast.trace.tree import unflatten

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
        tape = Tape(stepper.versions, file)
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


class _Backward:
    def __init__(self, tape: Tape, seen: Observations, generator: np.random.Generator) -> None:
        self._tape, self._seen, self._generator = tape, seen, generator
        self._versions = tape.versions
        self._gradients: dict[Slot, Data] = {}
        self._found: list[RoundingCost] = []

    def start(self, output: Taped, weights: Data) -> None:
        self._read(output.slot, output.array, weights, frozenset())

    def roundings(self) -> list[RoundingCost]:
        for entry in reversed(self._tape.entries):
            self._step(*entry)
        return [each for each in self._found if each.operations and 0 <= each.cost < np.inf]

    def _step(self, node: Node, slots: list[Slot], results: list[Slot]) -> None:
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
        if self._versions.recipe.packs(node) and gradients[0] is not None:
            self._found.append(RoundingCost(own, self._own_cost(node, slots, gradients[0])))
        if not any(active) or not (decides or any(x is not None for x in gradients)):
            return
        operands, before = list(map(self._tape.load, slots)), len(self._found)
        is_opaque = decides or node.op in CONTROL
        pulled = None if is_opaque else self._tape.pull(node, operands, active, gradients)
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

    def _own_cost(self, node: Node, slots: list[Slot], gradient: Data) -> float:
        """Of all that an operation rounds, as the change in its result. This covers its weights."""
        assert node.source
        operands = list(map(self._tape.load, slots))
        constants = {x for x, slot in zip(node.inputs, slots, strict=True) if slot.is_constant}
        narrow, wide = (
            as_numbers(self._versions.run(node, operands, constants, trial)[0])
            for trial in ({node.source.id: NARROW}, {})
        )
        return float(np.square(gradient * (narrow - wide)).sum())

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

    def _send(self, slot: Slot, gradient: Data) -> None:
        if not slot.is_constant:
            earlier = self._gradients.get(slot)
            self._gradients[slot] = gradient if earlier is None else earlier + gradient

    def _read(self, slot: Slot, value: Stored, gradient: Data, reader: frozenset[int]) -> None:
        gradient = np.asarray(gradient, as_numbers(value).dtype)
        self._send(slot, gradient)
        known = self._seen.operations
        formats = (known[x].fmt for x in sorted(reader | slot.writers) if x in known)
        if (fmt := next(filter(None, formats), None)) and gradient.size:
            arrays = [x._replace(data=x.data.reshape(-1)) for x in (value, stored(gradient))]
            (cost,) = self._tape.compute(("cost", fmt), arrays, lambda x, g: [_cost(x, g, fmt)])
            self._found.append(RoundingCost(reader | slot.writers, float(cost)))


def _cost(x: Any, gradient: Any, fmt: Format) -> Any:
    """A value out of range is a mask, or is dealt with as an overflow."""
    change = gradient * (cast(x, fmt, saturate=True).astype(x.dtype) - x)
    return np.where((abs(x) <= fmt.max) & (abs(change) < 1e15), change * change, 0).sum()
