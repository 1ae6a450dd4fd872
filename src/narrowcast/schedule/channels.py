"""Convolutions with the channels as the last axis in memory, and the operations between them.

A vector then runs across filters or channels, of which there are many, whatever the size of the
image and the stride. Every value here is the same as before: only views are added.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from narrowcast.ir import ELEMENTWISE, Graph, Node, Shape, Windows, make
from narrowcast.ir.contraction import Patches, zero_padded
from narrowcast.ir.mode import math_mode
from narrowcast.ir.primitives import is_in_place, placeholder
from narrowcast.ir.sizes import span, typical

FEW_CHANNELS = 8
"""Fewer than this would leave most of a vector empty."""
_CROWDED, _SPARE = 128, 16
"""Pixels whose channels are a multiple of the first would share a few sets of the cache, and so
get the second as well."""


def channels_last(dot: Node) -> Graph:
    """A convolution as a product with a row for each place, and a column for each filter."""
    windows: Windows = dot["prologue"]
    with math_mode(dot.mode):
        filters, image = (placeholder(*operand.type) for operand in dot.inputs)
        count, within, *kernel = filters.shape
        rank, groups, depth = len(kernel), windows.groups, within * math.prod(kernel)
        is_depthwise = count == groups > 1 == within
        is_pointwise = depth == within and groups == 1 and not any(map(any, windows.padding))
        a = _moved(image, 1, -1) if is_pointwise else _wide_copy(image, dot, is_depthwise)
        for axis, sizes in enumerate(zip(kernel, windows.strides, windows.dilations, strict=True)):
            size, step, dilation = sizes
            a = make("window", a, axis=1 + axis, size=size, step=step, dilation=dilation)
        places, b = a.shape[: 1 + rank], _reshaped(filters, count, depth)
        attributes = {name: x for name, x in dot.attributes.items() if name != "prologue"}
        if is_pointwise:
            a = _reshaped(a, math.prod(places), depth)
        elif is_depthwise:
            a, attributes["prologue"] = _moved(a, 1 + rank, -1), Patches(1 + rank, rank, True)
        else:
            attributes["prologue"] = Patches(1 + rank, 1 + rank)
        if groups > 1 and not is_depthwise:
            a = _moved(_reshaped(a, *places, groups, within, *kernel), 1 + rank, 0)
            b = _reshaped(b, groups, count // groups, depth)
            product = _moved(make("dot", a, _moved(b, 1, -1), **attributes), 0, 1)
        else:
            product = make("dot", a, _moved(b, 0, -1), **attributes)
        return Graph((filters, image), (_moved(_reshaped(product, *places, count), -1, 1),))


def _wide_copy(image: Node, dot: Node, is_depthwise: bool) -> Node:
    """The padded image in the accumulator's type, from which a kernel can multiply directly."""
    padding, channels = dot["prologue"].padding, image.shape[1]
    image = make("cast", image, dtype=dot.dtype)
    if typical(channels) < FEW_CHANNELS:
        return _moved(make("concat", zero_padded(image, padding), axis=0), 1, -1)
    spare = _SPARE * (typical(channels) % _CROWDED == 0 and not is_depthwise)
    padded = zero_padded(_moved(image, 1, -1), [*padding, (0, spare)], first_axis=1)
    copy = make("concat", padded, axis=0)  # Even with no padding, it is a copy.
    return make("slice", copy, ranges=tuple(map(span, (*copy.shape[:-1], channels))))


def _reshaped(x: Node, *shape: int) -> Node:
    return make("reshape", x, shape=shape)


def _moved(x: Node, axis: int, to: int) -> Node:
    axes = list(range(len(x.shape)))
    moved = axes.pop(axis)
    axes.insert(to % len(x.shape), moved)
    return make("transpose", x, axes=tuple(axes))


class Layouts:
    """Puts off the transposition of a convolution's result, past whatever can work without it.

    Elementwise operations, padding and pools thus keep their channels last for the next one.
    """

    def __init__(self, shared: Callable[[Node], Node]) -> None:
        self._shared, self._turned = shared, set[Node]()

    def mark(self, node: Node) -> Node:
        """If `node` is a transposition, its operand has the layout to keep."""
        if node.op == "transpose":
            self._turned.add(node)
        return node

    def kept(self, node: Node) -> Node:
        """The value of `node`, worked out in the layout of an operand where that is possible."""
        lead = next((x for x in node.inputs if x in self._turned), None)
        if lead is None or is_in_place(node):
            return node
        axes, inner, attributes = lead["axes"], lead.inputs[0], dict(node.attributes)
        if node.op == "transpose":
            return self._turn(inner, [axes[axis] for axis in node["axes"]])
        if node.op == "reshape":
            return self._with_other_ones(node, inner, axes)
        if node.op == "reduce":
            rest = sorted(axes[:-1])
            inner = self._shared(make("transpose", inner, axes=(*rest, axes[-1])))
            return self._turn(self._like(node, [inner], attributes), map(rest.index, axes[:-1]))
        if node.op == "take" and lead is node.inputs[0] and len(node.inputs[1].shape) == 1:
            operands = [inner, node.inputs[1]]
        elif node.op in ELEMENTWISE or node.op in ("concat", "slice", "window"):
            operands = [self._inner(operand, axes) for operand in node.inputs]
        else:
            return node
        if "axis" in attributes:
            attributes["axis"] = axes[node["axis"]]
        if "ranges" in attributes:
            attributes["ranges"] = tuple(node["ranges"][axis] for axis in _inverse(axes))
        new_axes = range(len(axes), len(node.shape))
        return self._turn(self._like(node, operands, attributes), [*axes, *new_axes])

    def _with_other_ones(self, node: Node, inner: Node, axes: Shape) -> Node:
        """A reshape that only adds or drops axes of size 1. Any other stays as it is."""
        old = [axis for axis in axes if inner.shape[axis] != 1]
        new = [axis for axis, size in enumerate(node.shape) if size != 1]
        if [inner.shape[axis] for axis in old] != [node.shape[axis] for axis in new]:
            return node
        ones = [axis for axis in range(len(node.shape)) if axis not in new]
        order = ones + [axis for _, axis in sorted(zip(old, new, strict=True))]
        shape = tuple(node.shape[axis] for axis in order)
        return self._turn(self._like(node, [inner], {"shape": shape}), _inverse(order))

    def _like(self, node: Node, operands: list[Node], attributes: dict[str, Any]) -> Node:
        new = make(node.op, *operands, source=node.source, **attributes)
        return self._shared(replace(new, loose=node.loose))

    def _inner(self, node: Node, axes: Shape) -> Node:
        if node in self._turned and node["axes"] == axes:
            return node.inputs[0]
        return self._shared(make("transpose", node, axes=_inverse(axes)))

    def _turn(self, inner: Node, axes: Iterable[int]) -> Node:
        axes = tuple(axes)
        if axes == tuple(range(len(axes))):
            return inner
        return self.mark(self._shared(make("transpose", inner, axes=axes)))


def _inverse(axes: Sequence[int]) -> Shape:
    return tuple(map(axes.index, range(len(axes))))
