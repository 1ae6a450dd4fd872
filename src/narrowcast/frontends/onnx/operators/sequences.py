"""Sequences and optionals. They exist only during the import, as tuples of tensors and as None."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from narrowcast.errors import IndexRangeError, ModelError, ShapeError
from narrowcast.frontends.onnx.read.binding import Binder, tensor, varies
from narrowcast.frontends.onnx.read.nodes import SourceBody, SourceNode, SourceValue, numbers
from narrowcast.frontends.onnx.read.registry import structural
from narrowcast.ir import Node
from narrowcast.ops.core import normalize_axis, reshaped
from narrowcast.ops.moving import shapes
from narrowcast.ops.moving.indexing import take
from narrowcast.support.limits import MOST_UNROLLED, require_at_most
from narrowcast.trace import Indices, Tracer, lift, operation


@structural("SequenceEmpty", since=11)
def empty(binder: Binder, *, dtype: int = 1) -> Sequence[SourceValue]:
    return [()]


@structural("SequenceConstruct", since=11)
def construct(binder: Binder, *elements: SourceValue) -> Sequence[SourceValue]:
    return [tuple(map(tensor, elements))]


@structural("SequenceLength", since=11, positions=(0,))
def length(binder: Binder, sequence: SourceValue) -> Sequence[SourceValue]:
    return [lift(np.int64(len(_elements(sequence)))).node]


@structural("SequenceAt", since=11, positions=(1,))
def element(binder: Binder, sequence: SourceValue, position: SourceValue) -> Sequence[SourceValue]:
    elements, index = _elements(sequence), tensor(position)
    if varies(index) and len({x.type for x in elements}) == 1:
        return [binder.apply(_pick, list(map(Tracer, elements)), Tracer(index)).node]
    return [elements[_position(binder, index, len(elements), len(elements) - 1)]]


@structural("SequenceInsert", since=11, positions=(2,))
def insert(
    binder: Binder, sequence: SourceValue, new: SourceValue, position: SourceValue = None
) -> Sequence[SourceValue]:
    elements = _elements(sequence)
    at = _position(binder, position, len(elements), len(elements))
    return [(*elements[:at], tensor(new), *elements[at:])]


@structural("SequenceErase", since=11, positions=(1,))
def erase(
    binder: Binder, sequence: SourceValue, position: SourceValue = None
) -> Sequence[SourceValue]:
    elements = _elements(sequence)
    at = _position(binder, position, len(elements), len(elements) - 1)
    return [(*elements[:at], *elements[at + 1 :])]


@structural("SplitToSequence", since=11, positions=(1,))
def split(
    binder: Binder, x: SourceValue, split: SourceValue = None, *, axis: int = 0, keepdims: int = 1
) -> Sequence[SourceValue]:
    """`split` is the size of every piece, or a list of their sizes."""
    whole = Tracer(tensor(x))
    axis = normalize_axis(axis, whole.ndim)
    total = whole.shape[axis]
    sizes = 1 if split is None else numbers(binder.known(tensor(split))[0])
    if isinstance(sizes, int) and sizes > 0:
        require_at_most(MOST_UNROLLED, -(-total // sizes), "tensors in a sequence")
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if not isinstance(sizes, list) or sum(sizes) != total or min(sizes, default=0) < 0:
        raise ShapeError(f"expected sizes that add up to {total}; got {sizes}")
    require_at_most(MOST_UNROLLED, len(sizes), "tensors in a sequence")
    pieces = binder.apply(_pieces, whole, axis, sizes, split is None and not keepdims)
    return [tuple(piece.node for piece in pieces)]


@structural("ConcatFromSequence", since=11)
def concat(
    binder: Binder, sequence: SourceValue, *, axis: int, new_axis: int = 0
) -> Sequence[SourceValue]:
    join = shapes.stack if new_axis else shapes.concatenate
    return [binder.apply(join, list(map(Tracer, _elements(sequence))), axis).node]


@structural("SequenceMap", since=17)
def map_(binder: Binder, first: SourceValue, *others: SourceValue, body: SourceBody) -> None:
    """The body is imported in line for each element. An input that is a tensor goes to them all."""
    node, count = binder.node, len(_elements(first))
    if any(len(x) != count for x in others if isinstance(x, tuple)):
        raise ShapeError(f"expected every sequence to have {count} elements")
    if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs)):
        raise ModelError("expected a subgraph with as many inputs and outputs as the node has")

    def append(binder: Binder, _: SourceNode) -> Sequence[SourceValue]:
        pairs = zip(binder.read(node.outputs), binder.read(body.outputs), strict=True)
        return [(*_elements(so_far or ()), tensor(new)) for so_far, new in pairs]

    def visit(at: int, binder: Binder, _: SourceNode) -> None:
        arguments = [x[at] if isinstance(x, tuple) else x for x in binder.read(node.inputs)]
        reads = (*node.outputs, *body.outputs)
        binder.define([body.trip], [lift(np.int64(at)).node])
        binder.enter(body, arguments, replace(node, run=append, inputs=reads, attributes={}))

    binder.define(node.outputs, itertools.repeat(()))
    visits = (replace(node, run=partial(visit, at), outputs=()) for at in reversed(range(count)))
    binder.pending.extend(visits)


@structural("Optional", since=15)
def optional(
    binder: Binder, value: SourceValue = None, *, type: object = None
) -> Sequence[SourceValue]:
    return [value]


@structural("OptionalHasElement", since=15, positions=(0,))
def has_element(binder: Binder, value: SourceValue = None) -> Sequence[SourceValue]:
    return [lift(np.bool_(value is not None)).node]


@structural("OptionalGetElement", since=15)
def get_element(binder: Binder, value: SourceValue) -> Sequence[SourceValue]:
    if value is None:
        raise ModelError("expected an optional that has an element; got an empty one")
    return [value]


def _elements(value: SourceValue) -> tuple[Node, ...]:
    if not isinstance(value, tuple):
        raise ModelError(f"expected a sequence; got {value.type if value else 'nothing'}")
    return value


def _position(binder: Binder, position: SourceValue, count: int, last: int) -> int:
    """A position of at most `last`, which is also the default. A negative one counts back."""
    at = last if position is None else np.array(numbers(binder.known(tensor(position))[0])).item()
    if not -count <= at <= last:
        raise IndexRangeError(f"expected a position in a sequence of {count} elements; got {at}")
    return at + count if at < 0 else at


@operation(role="move")
def _pick(elements: Sequence[Tracer], index: Indices) -> Tracer:
    return take(shapes.stack(elements), reshaped(index, ()), 0)


@operation(role="move")
def _pieces(x: Tracer, axis: int, sizes: tuple[int, ...], squeezed: bool) -> tuple[Tracer, ...]:
    pieces = shapes.cut_into(x, axis, sizes)
    return tuple(shapes.squeeze(piece, axis) if squeezed else piece for piece in pieces)
