"""How much the outputs feel an error in each weight, for all weights at once.

Reverse mode carries random weights from the outputs back to each product. If `g` arrives at a
token whose operand is `x`, an error `e` in row `n` of the weight changes the weighted outputs by
`g[n] * (e @ x)`. Its square is taken to factor into a share for the row and a form `e @ gram @ e`,
where `gram` sums `|g|**2 * outer(x, x)`. So a token counts by how much it matters, not by its size.
"""

import tempfile
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from narrowcast.analysis.measure.default import direction
from narrowcast.analysis.measure.metric import Case, is_float
from narrowcast.analysis.measure.statistics import as_numbers
from narrowcast.analysis.run.judge import Judge
from narrowcast.analysis.run.steps import Stepper, named
from narrowcast.analysis.run.versions import CONTROL, OperationPrograms
from narrowcast.analysis.search.tape import Entry, Slot, Tape
from narrowcast.api.program import Program, Weight, WeightRole
from narrowcast.formats import FLOAT32, Data, Format
from narrowcast.formats.weights import as_weight_format
from narrowcast.trace.tree import unflatten
from narrowcast.transforms.precision.narrowing import Narrowing

DEEPEST = 8192
"""Of longer rows only the diagonal is kept: the whole form would take gigabytes to factor."""

REPEATS = 1.5
"""How much more a table's error costs than random weights show. An input that repeats a row repeats
its error, which then adds up where the outputs are pooled. The figure is from MiniLM."""

_WATCHING = Narrowing(FLOAT32, weights=as_weight_format("int8"))
"""It is never run narrow. It makes each lookup an operation, where it would count as a constant."""


class Curvature:
    """Of one weight, added up over its readers and the samples."""

    def __init__(self, weight: Weight, activation_blocks: Iterable[int]) -> None:
        rows, depth = weight.shape
        is_whole = depth <= DEEPEST and set(weight.readers.values()) != {"filter"}
        self.gram = np.zeros((depth, depth), np.float32) if is_whole else None
        self.diagonal, self.rows = np.zeros(depth), np.zeros(rows)
        self.activations = dict.fromkeys(activation_blocks, 0.0)
        """For each size of block, the cost of rounding what the weight multiplies to int8."""
        self.tokens = 0
        """The most rows of one sequence that the weight has multiplied at once."""

    def add_factor(self, x: Data, gradient: Data, pulled: Data | None) -> None:
        """`gradient` is that of the product, and `pulled` that of `x`."""
        self.tokens = max(self.tokens, x.shape[-2] if x.ndim > 2 else 1)
        x, squares = x.reshape(-1, x.shape[-1]), np.square(gradient).reshape(-1, len(self.rows))
        self._add(x * np.sqrt(squares.sum(axis=1, keepdims=True)), squares.sum(axis=0))
        if pulled is None:
            return
        for size in self.activations:
            steps = abs(x).reshape(-1, size).max(axis=1) / 127
            felt = np.square(pulled).reshape(-1, size).sum(axis=1)
            self.activations[size] += float(np.nan_to_num(np.square(steps) @ felt)) / 12

    def add_table(self, gradient: Data) -> None:
        """Other inputs look up other rows, so all count alike."""
        vectors = gradient.reshape(-1, len(self.diagonal))
        self._add(vectors * REPEATS**0.5, np.ones(len(self.rows)))

    def add_filter(self, own_gradient: Data) -> None:
        matrix = own_gradient.reshape(len(self.rows), -1)
        self._add(matrix, np.square(matrix).sum(axis=1))

    def _add(self, vectors: Data, rows: Data) -> None:
        diagonal = np.square(vectors, dtype=np.float64).sum(axis=0)
        if not (0 < diagonal.sum() < FLOAT32.max and 0 < rows.sum() < np.inf):
            return
        if self.gram is not None:
            self.gram += vectors.T @ vectors
        self.diagonal += diagonal
        self.rows += rows * (diagonal.sum() / rows.sum())


class Curvatures:
    """Samples go through it one by one."""

    def __init__(
        self, program: Program, judge: Judge, weights: Sequence[tuple[Weight, Iterable[int]]]
    ) -> None:
        """Each weight comes with the blocks in which an engine may round its activations."""
        self._program, self._judge, self._programs = program, judge, OperationPrograms()
        self.found = {weight.name: Curvature(weight, blocks) for weight, blocks in weights}
        self._readers: dict[int, tuple[WeightRole, Curvature]] = {
            id_: (role, self.found[weight.name])
            for weight, _ in weights
            for id_, role in weight.readers.items()
        }
        self._generator = np.random.default_rng(0)

    def add(self, sample: Any, probes: int) -> None:
        stepper = Stepper(self._program.bound(sample), _WATCHING, self._programs)
        with tempfile.TemporaryFile() as file, np.errstate(all="ignore"):
            tape = Tape(stepper.versions, file)
            values = named(unflatten(stepper.bound.run(tape), stepper.bound.structure))
            wide = {name: as_numbers(values[name].array) for name in self._judge.chosen(values)}
            case = Case({}, wide, self._program.feeds(sample), {}, (None, None, sample))
            for _ in range(probes):
                gradients = {
                    values[name].slot: direction(case, name, self._generator).astype(output.dtype)
                    for name, output in wide.items()
                    if is_float(output) and output.size
                }
                for entry in reversed(tape.entries):
                    self._step(tape, entry, gradients)

    def _step(self, tape: Tape, entry: Entry, gradients: dict[Slot, Data]) -> None:
        node, slots, results = entry
        given = [gradients.pop(slot, None) for slot in results]
        if node.op in CONTROL or all(x is None for x in given):
            return
        role, curvature = self._readers.get(node.source.id if node.source else -1, (None, None))
        composite = node["composite"] if node.op == "call" else None
        active = tuple(
            isinstance(slot.like.dtype, Format)
            and not (composite and (at in composite.indices or composite.weak[at]))
            and (not slot.is_constant or (role == "filter" and at == 1))
            for at, slot in enumerate(slots)
        )
        operands = list(map(tape.load, slots)) if any(active) or role == "factor" else []
        found = tape.pull(node, operands, active, given) if any(active) else None
        pulled = dict(zip(compress(range(len(slots)), active), found or (), strict=False))
        for at, gradient in pulled.items():
            if not slots[at].is_constant:
                earlier = gradients.get(slots[at])
                gradients[slots[at]] = gradient if earlier is None else earlier + gradient
        if curvature is None or given[0] is None or not given[0].size:
            return
        if role == "factor":
            curvature.add_factor(as_numbers(operands[0]), given[0], pulled.get(0))
        elif role == "table":
            curvature.add_table(given[0])
        elif 1 in pulled:
            curvature.add_filter(pulled[1])
