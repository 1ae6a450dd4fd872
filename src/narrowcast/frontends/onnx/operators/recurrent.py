"""RNN, GRU and LSTM, each direction as one native loop.

All the inputs are projected by one product ahead of the loop. The state stays in float32 or wider
from step to step, and only the outputs are rounded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import BOOL, wide
from narrowcast.frontends.onnx.operators.activations import (
    elu,
    hard_sigmoid,
    leaky_relu,
    relu,
    softplus,
    softsign,
    thresholded_relu,
)
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.operators.quantization import quantized_and_back
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.control import loop
from narrowcast.ops.core import convert, full, positions, widen
from narrowcast.ops.elementary import sigmoid, tanh
from narrowcast.ops.elementwise import arithmetic
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.shapes import along, cut_into, flipped, moveaxis, stack, swapaxes
from narrowcast.ops.reducing.products import matmul
from narrowcast.trace import Indices, Tracer

Activation = Callable[[Tracer], Tracer]
Reals = tuple[float, ...]

_ACTIVATIONS: dict[str, tuple[Callable[..., Tracer], tuple[str, ...]]] = {
    "relu": (relu, ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda x, alpha=1, beta=0: x * alpha + beta, ("alpha", "beta")),
    "leakyrelu": (leaky_relu, ("alpha",)),
    "thresholdedrelu": (thresholded_relu, ("alpha",)),
    "scaledtanh": (lambda x, alpha=1, beta=1: tanh(x * beta) * alpha, ("alpha", "beta")),
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "elu": (elu, ("alpha",)),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
}
"""Each function, and the parameters that it takes."""


class _Direction(NamedTuple):
    """What one direction of a layer computes with."""

    number: int
    recurrence: Tracer
    """(hidden size, gates * hidden size)."""
    bias: Tracer
    """The one that goes with the recurrence."""
    activations: Sequence[Activation]


Cell = Callable[[_Direction, Tracer, Sequence[Tracer]], list[Tracer]]
"""From a projected input and the states to the next states, of which the first is the output."""


@operator("RNN")
def rnn(
    x: Tracer,
    w: Tracer,
    r: Tracer,
    bias: Tracer | None = None,
    lengths: Indices | None = None,
    hidden: Tracer | None = None,
    *,
    activation_alpha: Reals = (),
    activation_beta: Reals = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tracer, ...]:
    def cell(own: _Direction, projected: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        total = projected + matmul(states[0], own.recurrence) + own.bias
        return [own.activations[0](_clipped(total, clip))]

    _check_weights(w, r, bias, 1, direction, hidden_size)
    functions = _activations(activations, ("Tanh",), len(w), activation_alpha, activation_beta)
    return _layer(cell, x, w, r, bias, lengths, [hidden], functions, direction, layout)


@operator("GRU")
def gru(
    x: Tracer,
    w: Tracer,
    r: Tracer,
    bias: Tracer | None = None,
    lengths: Indices | None = None,
    hidden: Tracer | None = None,
    *,
    activation_alpha: Reals = (),
    activation_beta: Reals = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tracer, ...]:
    def cell(own: _Direction, projected: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        (state,), (gate, squash) = states, own.activations
        split = 2 * state.shape[1]

        def recalled(value: Tracer, columns: slice) -> Tracer:
            return matmul(value, own.recurrence[:, columns]) + own.bias[columns]

        gates = projected[:, :split] + recalled(state, slice(split))
        update, reset = (gate(_clipped(each, clip)) for each in _parts(gates, 2))
        if linear_before_reset:
            memory = reset * recalled(state, slice(split, None))
        else:
            memory = recalled(reset * state, slice(split, None))
        candidate = squash(_clipped(projected[:, split:] + memory, clip))
        return [(1 - update) * candidate + update * state]

    _check_weights(w, r, bias, 3, direction, hidden_size)
    defaults = ("Sigmoid", "Tanh")
    functions = _activations(activations, defaults, len(w), activation_alpha, activation_beta)
    return _layer(cell, x, w, r, bias, lengths, [hidden], functions, direction, layout)


@operator("LSTM")
def lstm(
    x: Tracer,
    w: Tracer,
    r: Tracer,
    bias: Tracer | None = None,
    lengths: Indices | None = None,
    hidden: Tracer | None = None,
    memory: Tracer | None = None,
    peepholes: Tracer | None = None,
    *,
    activation_alpha: Reals = (),
    activation_beta: Reals = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    quantizes_state: bool = False,
) -> tuple[Tracer, ...]:
    """`quantizes_state` is no attribute of ONNX's: onnxruntime's quantized LSTM sets it."""

    def cell(own: _Direction, projected: Tracer, states: Sequence[Tracer]) -> list[Tracer]:
        (state, old), (gate, squash_input, squash_output) = states, own.activations
        state = quantized_and_back(state) if quantizes_state else state
        totals = _parts(projected + matmul(state, own.recurrence) + own.bias, 4)

        def opened(which: int, seen: Tracer) -> Tracer:
            total = totals[which]
            if peepholes is not None:
                total = total + _parts(widen(peepholes[own.number]), 3)[which] * seen
            return gate(_clipped(total, clip))

        admit = opened(0, old)
        keep = 1 - admit if input_forget else opened(2, old)
        new = keep * old + admit * squash_input(_clipped(totals[3], clip))
        return [opened(1, new) * squash_output(new), new]

    _check_weights(w, r, bias, 4, direction, hidden_size)
    _require_shape("peepholes", peepholes, (len(r), 3 * r.shape[2]))
    defaults = ("Sigmoid", "Tanh", "Tanh")
    functions = _activations(activations, defaults, len(w), activation_alpha, activation_beta)
    return _layer(cell, x, w, r, bias, lengths, [hidden, memory], functions, direction, layout)


def _layer(
    cell: Cell,
    x: Tracer,
    w: Tracer,
    r: Tracer,
    bias: Tracer | None,
    lengths: Tracer | None,
    initial: Sequence[Tracer | None],
    activations: Sequence[Sequence[Activation]],
    direction: str,
    layout: int,
) -> tuple[Tracer, ...]:
    """Every step's output, and then each final state. With `layout`, the batch comes first."""
    if x.ndim != 3:
        raise ShapeError(f"expected sequences with three axes; got shape {x.shape}")
    x, (directions, width, size) = swapaxes(x, 0, layout), r.shape
    _require_shape("sequence lengths", lengths, x.shape[1:2])
    zeros = full((directions, x.shape[1], size), 0, wide(x.dtype))
    starts = [zeros if each is None else widen(swapaxes(each, 0, layout)) for each in initial]
    for start in starts:
        _require_shape("a state", start, zeros.shape)
    biases = full((directions, 2 * width), 0, zeros.dtype) if bias is None else widen(bias)

    # Stacking stores the matrices transposed, so that no step has to transpose them as it reads.
    recurrences = widen(stack([matrix.T for matrix in r]))

    passes = []
    for index in range(directions):
        own = _Direction(index, recurrences[index], biases[index, width:], activations[index])
        projected = matmul(x, w[index].T, dtype=zeros.dtype) + biases[index, :width]
        states = [start[index] for start in starts]
        backward = direction == "reverse" or index == 1
        passes.append(_sweep(partial(cell, own), projected, states, lengths, backward))
    outputs, *finals = ([convert(y, x.dtype) for y in each] for each in zip(*passes, strict=True))
    steps = stack(outputs, 1)
    return moveaxis(steps, 2, 0) if layout else steps, *(stack(each, layout) for each in finals)


def _sweep(
    step: Callable[[Tracer, Sequence[Tracer]], list[Tracer]],
    projected: Tracer,
    states: list[Tracer],
    lengths: Tracer | None,
    backward: bool,
) -> list[Tracer]:
    """The outputs, then the final states. Beyond its length, a sequence rests and gives zeros."""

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
    if lengths is not None:  # In onnxruntime, an empty sequence ends in zeros.
        finals = [where(along(lengths, 0, 2) > 0, final, 0) for final in finals]
    return [flipped(outputs) if backward else outputs, *finals]


def _activations(
    names: tuple[str, ...], defaults: tuple[str, ...], directions: int, alphas: Reals, betas: Reals
) -> list[list[Activation]]:
    """The functions of each direction. Only one that has an alpha or a beta uses one up."""
    names, count = names or defaults * directions, len(defaults)
    if len(names) < count * directions:
        raise ArgumentError(f"expected {count * directions} activations; got {names}")
    given = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for name in names:
        require_choice("an activation", name.lower(), _ACTIVATIONS)
        function, parameters = _ACTIVATIONS[name.lower()]
        taken = {key: given[key].pop(0) for key in parameters if given[key]}
        functions.append(partial(function, **taken))
    return [functions[index * count : (index + 1) * count] for index in range(directions)]


def _check_weights(
    w: Tracer, r: Tracer, bias: Tracer | None, gates: int, direction: str, size: int | None
) -> None:
    require_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    if (w.ndim, r.ndim) != (3, 3):
        raise ShapeError(f"expected weights with three axes; got {w.shape} and {r.shape}")
    directions, size = 2 if direction == "bidirectional" else 1, size or r.shape[2]
    _require_shape("input weights", w, (directions, gates * size, w.shape[2]))
    _require_shape("recurrence weights", r, (directions, gates * size, size))
    _require_shape("a bias", bias, (directions, 2 * gates * size))


def _require_shape(what: str, x: Tracer | None, shape: tuple[int, ...]) -> None:
    if x is not None and x.shape != shape:
        raise ShapeError(f"expected {what} of shape {shape}; got {x.shape}")


def _parts(x: Tracer, count: int) -> tuple[Tracer, ...]:
    return cut_into(x, -1, [x.shape[-1] // count] * count)


def _clipped(x: Tracer, limit: float | None) -> Tracer:
    return x if limit is None else arithmetic.clip(x, -limit, limit)
