"""Recurrent layers: cells, and the native loop that runs one along a sequence.

All the inputs are projected by one product ahead of the loop. The state stays in float32 or wider
from step to step, and only the outputs are rounded. The weights of a cell's gates are stacked, in
an order that the cell is told.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from narrowcast.formats import BOOL, wide
from narrowcast.ops.control import loop
from narrowcast.ops.core import convert, full, positions, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import along, cut_into, flipped, stack
from narrowcast.ops.reducing.products import matmul
from narrowcast.trace import Tracer

Activation = Callable[[Tracer], Tracer]


class Recall(NamedTuple):
    """What takes a state to its share of the gates."""

    matrix: Tracer
    """(hidden size, gates * hidden size)."""
    bias: Tracer


RecurrentCell = Callable[[Recall, Tracer, Sequence[Tracer]], list[Tracer]]
"""From a projected input and the states to the next states, of which the first is the output."""


@dataclass(frozen=True)
class SimpleCell:
    squash: Activation

    def __call__(self, recall: Recall, projected: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        return [self.squash(projected + matmul(states[0], recall.matrix) + recall.bias)]


@dataclass(frozen=True)
class GRUCell:
    gate: Activation
    squash: Activation
    reset_comes_first: bool
    """Whether its weights lie before the update gate's. The candidate's are the last."""
    resets_product: bool
    """Whether the state is reset after its product with the weights, rather than before."""

    def __call__(self, recall: Recall, projected: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        (state,) = states
        split = 2 * state.shape[1]

        def recalled(value: Tracer, columns: slice) -> Tracer:
            return matmul(value, recall.matrix[:, columns]) + recall.bias[columns]

        gates = equal_parts(projected[:, :split] + recalled(state, slice(split)), 2)
        update, reset = map(self.gate, gates[::-1] if self.reset_comes_first else gates)
        if self.resets_product:
            memory = reset * recalled(state, slice(split, None))
        else:
            memory = recalled(reset * state, slice(split, None))
        candidate = self.squash(projected[:, split:] + memory)
        return [(1 - update) * candidate + update * state]


class LSTMGates(NamedTuple):
    """Which quarter of the weights belongs to the input, forget and output gates, and the rest."""

    admit: int
    keep: int
    show: int
    candidate: int


@dataclass(frozen=True)
class LSTMCell:
    """Its states are the output and the memory."""

    order: LSTMGates
    gate: Activation
    squash_input: Activation
    squash_output: Activation
    peepholes: Sequence[Tracer] = ()
    """The wide weights by which each gate sees the memory, each at its gate's place in `order`."""
    couples_gates: bool = False
    """Whether it keeps just as much as it does not admit."""

    def __call__(self, recall: Recall, projected: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        (state, old), order = states, self.order
        totals = equal_parts(projected + matmul(state, recall.matrix) + recall.bias, 4)

        def opened(which: int, seen: Tracer) -> Tracer:
            total = totals[which]
            return self.gate(total + self.peepholes[which] * seen if self.peepholes else total)

        admit = opened(order.admit, old)
        keep = 1 - admit if self.couples_gates else opened(order.keep, old)
        new = keep * old + admit * self.squash_input(totals[order.candidate])
        return [opened(order.show, new) * self.squash_output(new), new]


class Direction(NamedTuple):
    """One way through a sequence. Weights have a row for each unit of each gate."""

    cell: RecurrentCell
    input_weights: Tracer
    state_weights: Tracer
    input_bias: Tracer
    state_bias: Tracer
    states: Sequence[Tracer]
    """Before the first step, each as (batch, hidden size)."""
    backward: bool


def recur(x: Tracer, directions: Sequence[Direction], lengths: Tracer | None) -> list[list[Tracer]]:
    """For each direction, the outputs of all steps and then each final state.

    `x` is (steps, batch, features). Beyond its one of the `lengths`, a sequence rests and gives
    zeros. An empty one ends in zeros.
    """
    # Stacking stores the matrices transposed, so that no step has to transpose them as it reads.
    matrices = widen(stack([each.state_weights.T for each in directions]))
    results = []
    for own, matrix in zip(directions, matrices, strict=True):
        step = partial(own.cell, Recall(matrix, widen(own.state_bias)))
        projected = matmul(x, own.input_weights.T, dtype=wide(x.dtype)) + widen(own.input_bias)
        swept = _sweep(step, projected, list(map(widen, own.states)), lengths, own.backward)
        results.append([convert(each, x.dtype) for each in swept])
    return results


def _sweep(
    step: Callable[[Tracer, Sequence[Tracer]], list[Tracer]],
    projected: Tracer,
    states: list[Tracer],
    lengths: Tracer | None,
    backward: bool,
) -> list[Tracer]:
    def body(_: Tracer, old: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        new = [convert(y, x.dtype) for x, y in zip(old, step(rows[0], old), strict=True)]
        output = new[0]
        if lengths is not None:
            new = [where(rows[1], *pair) for pair in zip(new, old, strict=True)]
            output = where(rows[1], output, 0)
        return [full((), True, BOOL), *new, output]

    scanned = [projected]
    if lengths is not None:
        scanned.append(along(positions(len(projected)), 0, 3) < along(lengths, 1, 3))
    scanned = list(map(flipped, scanned)) if backward else scanned
    *finals, outputs = loop(full((), True, BOOL), body, states, scanned, len(projected))
    if lengths is not None:
        finals = [where(along(lengths, 0, 2) > 0, final, 0) for final in finals]
    return [flipped(outputs) if backward else outputs, *finals]


def equal_parts(x: Tracer, count: int) -> tuple[Tracer, ...]:
    return cut_into(x, -1, [x.shape[-1] // count] * count)
