"""A capture as a graph, for the shapes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from narrowcast.formats import FLOAT32
from narrowcast.frontends.torch.capture.export import Capture
from narrowcast.frontends.torch.capture.places import Place, place_of
from narrowcast.frontends.torch.read.memory import Held
from narrowcast.frontends.torch.read.reader import Reader
from narrowcast.frontends.torch.read.recorder import Recorder
from narrowcast.ir import Node
from narrowcast.trace import Tracer, lift


class Reading(NamedTuple):
    outputs: list[Node]
    written: dict[int, Node]
    """The new values of the inputs that the call writes to, by their positions."""
    places: Mapping[int, Place]
    """Of each source operation."""
    halves: set[Node]
    """The values that PyTorch would have in the narrow type."""


def read_capture(capture: Capture, inputs: Sequence[Node], seed: Node) -> Reading:
    """`inputs` are the capture's, each in the type that it has before the module is narrowed."""
    recorder = Recorder(capture.casting.carrier, has_gradient=capture.has_gradient)
    placeholders = capture.graph.graph.find_nodes(op="placeholder")
    held: list[Held] = []
    for at, (placeholder, node) in enumerate(zip(placeholders, inputs, strict=True)):
        dtype = placeholder.meta["val"].dtype
        is_made = at < len(capture.constants) and dtype == capture.casting.carrier
        limits = _limits(capture.constants[at]) if is_made and placeholder.users else None
        if limits is not None:
            recorder.place = place_of(next(iter(placeholder.users))) or Place()
            held.append(recorder.limit(limits))
        else:
            held.append(recorder.held(Tracer(node), dtype))
    before, recorder.place = [x.contents for x in held], Place()
    outputs = [
        recorder.rounded(x).node for x in Reader(recorder, Tracer(seed)).run(capture.graph, held)
    ]
    written = {
        at: recorder.rounded(x).node
        for at, x in enumerate(held)
        if x.contents is not before[at] and at >= len(capture.constants)
    }
    return Reading(outputs, written, recorder.places, recorder.halves)


def _limits(constant: torch.Tensor) -> Tracer | None:
    """The constant with float32's limits for its own, as in `torch.tensor(torch.finfo(t).min)`."""
    values = constant.detach().float().numpy()
    is_limit = abs(values) == torch.finfo(constant.dtype).max
    limits = np.where(is_limit, np.copysign(np.float32(FLOAT32.max), values), values)
    return lift(limits) if is_limit.any() else None
