"""Recurrent layers, each as one operation whose state stays wide, as cuDNN's does."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from narrowcast.errors import UnsupportedError
from narrowcast.frontends.torch.operators.elementwise import relu
from narrowcast.frontends.torch.operators.factories import dropped
from narrowcast.frontends.torch.operators.registry import aten
from narrowcast.ops.core import convert, full, widen
from narrowcast.ops.elementary import sigmoid, tanh
from narrowcast.ops.moving.shapes import concatenate, stack, swapaxes
from narrowcast.ops.nn import recurrent
from narrowcast.trace import Indices, Tracer

_CELLS: dict[str, recurrent.RecurrentCell] = {
    "lstm": recurrent.LSTMCell(
        recurrent.LSTMGates(admit=0, keep=1, candidate=2, show=3), sigmoid, tanh, tanh
    ),
    "gru": recurrent.GRUCell(sigmoid, tanh, reset_comes_first=True, resets_product=True),
    "rnn_tanh": recurrent.SimpleCell(tanh),
    "rnn_relu": recurrent.SimpleCell(relu),
}


def _layers(
    cell: recurrent.RecurrentCell,
    x: Tracer,
    hx: Tracer | Sequence[Tracer],
    params: Sequence[Tracer],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    seed: Indices | None = None,
) -> tuple[Tracer, ...]:
    starts, ways, count = (
        hx if isinstance(hx, tuple) else (hx,),
        1 + bidirectional,
        2 + 2 * has_biases,
    )
    if len(params) != num_layers * ways * count:
        raise UnsupportedError("expected an LSTM without proj_size. Project its outputs instead")

    def direction(at: int) -> recurrent.Direction:
        inputs, states, *biases = params[at * count : (at + 1) * count]
        first, second = biases or [full(inputs.shape[:1], 0, inputs.dtype)] * 2
        own = [each[at] for each in starts]
        return recurrent.Direction(cell, inputs, states, first, second, own, bool(at % ways))

    x, finals = swapaxes(x, 0, 1) if batch_first else x, []
    for layer in range(num_layers):
        if layer and seed is not None:
            x = convert(dropped(widen(x), dropout, seed + (layer << 32)), x.dtype)
        swept = recurrent.recur(x, [direction(layer * ways + way) for way in range(ways)], None)
        x = concatenate([each[0] for each in swept], -1)
        finals += [each[1:] for each in swept]
    return swapaxes(x, 0, 1) if batch_first else x, *map(stack, zip(*finals, strict=True))


for _name, _cell in _CELLS.items():
    aten(_name, multiplies=True)(partial(_layers, _cell))
