"""RNN, GRU and LSTM: ONNX's layouts, its orders of gates, and its names for activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import wide
from narrowcast.frontends.onnx.operators.activations import (
    elu,
    hard_sigmoid,
    leaky_relu,
    relu,
    thresholded_relu,
)
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.operators.quantization import quantized_and_back
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import full, widen
from narrowcast.ops.elementary import sigmoid, tanh
from narrowcast.ops.elementwise import arithmetic
from narrowcast.ops.moving.shapes import moveaxis, stack, swapaxes
from narrowcast.ops.nn import recurrent
from narrowcast.ops.nn.activations import softplus, softsign
from narrowcast.ops.nn.recurrent import Activation, RecurrentCell
from narrowcast.trace import Indices, Tracer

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

_LSTM_ORDER = recurrent.LSTMGates(admit=0, show=1, keep=2, candidate=3)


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
    _check_weights(w, r, bias, 1, direction, hidden_size)
    functions = _activations(activations, ("Tanh",), len(w), activation_alpha, activation_beta)
    cells = [recurrent.SimpleCell(_clipping(squash, clip)) for (squash,) in functions]
    return _layer(cells, x, w, r, bias, lengths, [hidden], direction, layout)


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
    _check_weights(w, r, bias, 3, direction, hidden_size)
    defaults = ("Sigmoid", "Tanh")
    functions = _activations(activations, defaults, len(w), activation_alpha, activation_beta)
    cells = [
        recurrent.GRUCell(
            _clipping(gate, clip),
            _clipping(squash, clip),
            reset_comes_first=False,
            resets_product=bool(linear_before_reset),
        )
        for gate, squash in functions
    ]
    return _layer(cells, x, w, r, bias, lengths, [hidden], direction, layout)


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
    _check_weights(w, r, bias, 4, direction, hidden_size)
    _require_shape("peepholes", peepholes, (len(r), 3 * r.shape[2]))
    defaults = ("Sigmoid", "Tanh", "Tanh")
    functions = _activations(activations, defaults, len(w), activation_alpha, activation_beta)
    cells: list[RecurrentCell] = []
    for index, (gate, squash_input, squash_output) in enumerate(functions):
        seen = () if peepholes is None else recurrent.equal_parts(widen(peepholes[index]), 3)
        gate, squash_input = _clipping(gate, clip), _clipping(squash_input, clip)
        cell = recurrent.LSTMCell(
            _LSTM_ORDER, gate, squash_input, squash_output, seen, bool(input_forget)
        )
        cells.append(partial(_quantizing, cell) if quantizes_state else cell)
    return _layer(cells, x, w, r, bias, lengths, [hidden, memory], direction, layout)


def _quantizing(
    cell: RecurrentCell, recall: recurrent.Recall, projected: Tracer, states: Sequence[Tracer]
) -> list[Tracer]:
    return cell(recall, projected, [quantized_and_back(states[0]), states[1]])


def _layer(
    cells: Sequence[RecurrentCell],
    x: Tracer,
    w: Tracer,
    r: Tracer,
    bias: Tracer | None,
    lengths: Tracer | None,
    initial: Sequence[Tracer | None],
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

    passes = [
        recurrent.Direction(
            cell,
            input_weights=w[index],
            state_weights=r[index],
            input_bias=biases[index, :width],
            state_bias=biases[index, width:],
            states=[start[index] for start in starts],
            backward=direction == "reverse" or index == 1,
        )
        for index, cell in enumerate(cells)
    ]
    outputs, *finals = zip(*recurrent.recur(x, passes, lengths), strict=True)
    steps = stack(outputs, 1)
    return moveaxis(steps, 2, 0) if layout else steps, *(stack(each, layout) for each in finals)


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


def _clipping(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(arithmetic.clip(x, -limit, limit))
