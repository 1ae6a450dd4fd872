"""What If, Loop and Scan share: tracing a subgraph, and reading the values that steer it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL
from narrowcast.frontends.onnx.read.binding import Binder, tensor
from narrowcast.frontends.onnx.read.nodes import Name, SourceBody, SourceNode, SourceValue, numbers
from narrowcast.ir import Node, Source, results
from narrowcast.ops.core import convert, reshaped
from narrowcast.trace import Tracer


def traced_body(binder: Binder, body: SourceBody, arguments: Sequence[SourceValue]) -> list[Tracer]:
    return [Tracer(tensor(value)) for value in binder.nested(body, arguments)]


def named(outputs: Sequence[Tracer], source: Source) -> list[Node]:
    """The results of a branch or a loop, which reports and profiles can then name."""
    if not outputs:
        return []
    bundle = outputs[0].node.inputs[0]
    return list(results(bundle.with_inputs(bundle.inputs, source)))


def scalar(value: Node, dtype: np.dtype[np.generic] = BOOL) -> Tracer:
    if value.size != 1:
        raise ShapeError(f"expected one {dtype} value; got {value.type}")
    return convert(reshaped(Tracer(value), ()), dtype)


def known_number(binder: Binder, value: Node) -> float:
    """The one number in `value`. If it depends on data, the program is split to find it."""
    if value.size != 1:
        raise ShapeError(f"expected one value; got {value.type}")
    number: float = np.ravel(numbers(binder.known(value, of_data=True)[0]))[0].item()
    return number


def private_name(node: SourceNode, name: str) -> Name:
    """A name that no value of the model has: their scopes are numbered from 0 up."""
    return (-2 - node.source.id, name)
