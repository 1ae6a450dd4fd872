"""If, Loop and Scan.

Each becomes a compiled branch or loop if it can. It cannot if its types differ between branches or
trips, or if a shape inside it depends on data. Then its body is imported in line, once for each
time that it runs, and the program is split wherever the way on is not known.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from narrowcast.errors import Error, ModelError, ShapeError
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.frontends.onnx.operators.repetition import Repetition
from narrowcast.frontends.onnx.operators.subgraphs import (
    known_number,
    named,
    private_name,
    scalar,
    traced_body,
)
from narrowcast.frontends.onnx.read.binding import Binder, Needed, tensor, varies
from narrowcast.frontends.onnx.read.nodes import SourceBody, SourceNode, SourceValue
from narrowcast.frontends.onnx.read.registry import structural
from narrowcast.ops import control
from narrowcast.ops.moving import shapes
from narrowcast.trace import Tracer, lift, operation

_TRUE = lift(np.True_).node


@structural("If")
def branch(
    binder: Binder, condition: SourceValue, *, then_branch: SourceBody, else_branch: SourceBody
) -> Sequence[SourceValue] | None:
    node, flag = binder.node, tensor(condition)
    for body in (then_branch, else_branch):
        _require_arity(body, 0, len(node.outputs))
    if varies(flag):
        # A branch may be invalid for these shapes, which is no error unless it is taken.
        with suppress(Needed, Error):
            bodies = (partial(traced_body, binder, body, []) for body in (then_branch, else_branch))
            return named(control.cond(scalar(flag), *bodies), node.source)
    taken = then_branch if known_number(binder, flag) else else_branch
    handing_on = replace(node, run=_inputs_as_results, inputs=taken.outputs, attributes={})
    binder.enter(taken, [], handing_on)
    return None


def _inputs_as_results(binder: Binder, node: SourceNode) -> Sequence[SourceValue]:
    return binder.read(node.inputs)


@structural("Loop", positions=(0,))
def loop(
    binder: Binder,
    limit: SourceValue = None,
    go: SourceValue = None,
    *carried: SourceValue,
    body: SourceBody,
) -> Sequence[SourceValue] | None:
    _require_arity(body, 2 + len(carried), 1 + max(len(binder.node.outputs), len(carried)))
    flag = _TRUE if go is None else go
    return Repetition(binder.node, body, len(carried), flag_shape=tensor(flag).shape).start(
        binder, limit, flag, carried, []
    )


@structural("Scan", since=9)
def scan(
    binder: Binder,
    *inputs: SourceValue,
    body: SourceBody,
    num_scan_inputs: int,
    scan_input_axes: Integers = (),
    scan_input_directions: Integers = (),
    scan_output_axes: Integers = (),
    scan_output_directions: Integers = (),
) -> Sequence[SourceValue] | None:
    node, count = binder.node, len(inputs) - num_scan_inputs
    if not 0 <= count < len(inputs):
        raise ModelError(f"expected 1 to {len(inputs)} scanned inputs; got {num_scan_inputs}")
    _require_arity(body, len(inputs), max(len(node.outputs), count))
    layouts = _layouts(num_scan_inputs, scan_input_axes, scan_input_directions)
    scanned = [
        binder.apply(_as_rows, Tracer(tensor(x)), *layout).node
        for x, layout in zip(inputs[count:], layouts, strict=True)
    ]
    if len(lengths := {x.shape[0] for x in scanned}) > 1:
        raise ShapeError(f"expected scanned inputs of one length; got {sorted(lengths)}")
    go = private_name(node, "go")
    as_loop = replace(
        body,
        inputs=(body.trip, go, *body.inputs),
        outputs=(go, *body.outputs),
        declared=(None, *body.declared),
    )
    layouts = _layouts(len(body.outputs) - count, scan_output_axes, scan_output_directions)
    limit = lift(np.int64(lengths.pop())).node
    return Repetition(node, as_loop, count, layouts).start(
        binder, limit, _TRUE, inputs[:count], scanned
    )


def _require_arity(body: SourceBody, inputs: int, outputs: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) < outputs:
        raise ModelError(
            f"expected a subgraph with {inputs} inputs and {outputs} outputs; "
            f"got {len(body.inputs)} and {len(body.outputs)}"
        )


def _layouts(count: int, axes: Integers, directions: Integers) -> list[tuple[int, int]]:
    if not {len(axes), len(directions)} <= {0, count}:
        raise ModelError(f"expected {count} axes and directions; got {axes} and {directions}")
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


@operation(role="move")
def _as_rows(x: Tracer, axis: int, backward: int) -> Tracer:
    rows = shapes.moveaxis(x, axis, 0)
    return shapes.flipped(rows) if backward else rows
