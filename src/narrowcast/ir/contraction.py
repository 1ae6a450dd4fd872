"""The one product, `dot`: every matrix product and every convolution.

Its rule of accumulation is `accumulator`, the type in which its terms are added, in the written
order; or `unit`, a matrix unit with that accumulator, in the unit's own. `prologue`, if it has one,
says how its operands are read. Without one they are matrices, [..., m, k] and [..., k, n], and on a
unit a third operand may give the totals to start from.

`Windows` only chooses elements, so a product has the same bits as its `written_out` form. Whatever
knows only matrices takes that form, and nothing ever has to find a convolution among views.

A `Decoding` gives the values of codes. Those are often another operation's result, so it is the
planner that moves them into the product, and only for a back end that has a method for it. So
it is with `Patches`, and with a convolution's bias: a third operand, with a number for each filter.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from narrowcast.formats import FLOAT32, DType, Format, storage
from narrowcast.formats.cards import UnitRule
from narrowcast.formats.units import MatrixUnit
from narrowcast.ir.graph import Graph, Node, Shape, TensorType
from narrowcast.ir.mode import math_mode
from narrowcast.ir.primitives import (
    ELEMENTWISE,
    accumulates,
    constant,
    make,
    placeholder,
    require,
    type_rule,
)
from narrowcast.ir.sizes import smallest, span

T = TypeVar("T")


class Windows(NamedTuple):
    """The prologue of a convolution, whose operands are the filters and the image.

    They are (filters, channels / groups, *kernel) and (batch, channels, *space), and the result is
    (batch, filters, *places). The summed axes are the channel and then the kernel's, row-major.
    """

    padding: tuple[tuple[int, int], ...]
    """How many zeros go before and after each spatial axis. They are terms like any other."""
    strides: Shape
    dilations: Shape
    groups: int

    def padded(self, image: Shape) -> Shape:
        pairs = zip(image[2:], self.padding, strict=True)
        return (*image[:2], *(before + size + after for size, (before, after) in pairs))

    def spans(self, filters: Shape) -> Shape:
        """How far a window reaches along each spatial axis."""
        pairs = zip(filters[2:], self.dilations, strict=True)
        return tuple((size - 1) * dilation + 1 for size, dilation in pairs)


class Decoding(NamedTuple):
    """The prologue of a product of two matrices of which the second, or each, holds codes.

    The parameters of the codes, such as scales and zero points, are further operands: first those
    of `a`, each [m, blocks], then those of `b`, each [blocks, n].
    """

    size: int
    """How many neighbours along the summed axis are a block. The last block may have fewer."""
    a: Graph | None
    b: Graph
    """An elementwise function of single numbers: from a code and its parameters, to its value."""

    def parameters(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """The further operands, as those of `a` and those of `b`."""
        count = len(self.a.inputs) - 1 if self.a else 0
        return operands[:count], operands[count:]

    def __repr__(self) -> str:
        rules = (" ".join(x.op for x in rule.nodes if x.inputs) for rule in self[1:] if rule)
        return f"Decoding(blocks of {self.size}: {'; '.join(rules)})"


class Patches(NamedTuple):
    """The prologue of a product whose first matrix is a view with more axes, and stays one.

    That operand is [*batch, *rows, *terms], and the other [*batch, depth, columns].
    """

    rows: int
    terms: int
    """How many axes each has."""
    by_column: bool = False
    """Whether each column has a first matrix of its own, along a further last axis."""

    def split(self, axes: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The batch's, the rows' and the terms', of the first operand's sizes or strides."""
        end = len(axes) - self.by_column
        first, middle = end - self.terms - self.rows, end - self.terms
        return axes[:first], axes[first:middle], axes[middle:end]


class MatrixSizes(NamedTuple):
    """Any product, as matrices: [*batch, rows, depth] times [*batch, depth, columns]."""

    batch: Shape
    rows: int
    depth: int
    columns: int


@type_rule
def _dot(
    a: Node,
    b: Node,
    *parameters: Node,
    accumulator: DType,
    prologue: Windows | Decoding | Patches | None = None,
    unit: MatrixUnit | None = None,
) -> TensorType:
    if unit:
        fits = unit.takes(a.dtype, b.dtype) and unit.accumulator == accumulator
        require(fits and isinstance(prologue, Windows | None), f"operands for {unit}", a, b)
    if unit and not prologue:
        totals = [(accumulator, (*a.shape[:-1], *b.shape[-1:]))]
        require([x.type for x in parameters] in ([], totals), "totals to start from", *parameters)
    elif isinstance(prologue, Decoding):
        a, b = _decoded(a, b, parameters, prologue)
    elif isinstance(prologue, Windows) and not unit:
        require([x.shape for x in parameters] in ([], [a.shape[:1]]), "a bias", *parameters)
    else:
        require(not parameters, "a decoding to go with parameters", *parameters)
    if isinstance(prologue, Patches):
        batch, rows, terms = prologue.split(a.shape)
        require(not prologue.by_column or a.shape[-1] == b.shape[-1], "the same columns", a, b)
        a = placeholder(a.dtype, (*batch, math.prod(rows), math.prod(terms)))
    fits = accumulates(accumulator, a) and accumulates(accumulator, b)
    require(fits, f"operands to multiply in {accumulator}", a, b)
    if isinstance(prologue, Windows):
        return TensorType(accumulator, _convolved(a, b, prologue))
    fits = len(a.shape) == len(b.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
    require(fits, "matrices to multiply", a, b)
    return TensorType(accumulator, (*a.shape[:-1], b.shape[-1]))


def _decoded(a: Node, b: Node, parameters: Sequence[Node], decoding: Decoding) -> tuple[Node, Node]:
    """Stand-ins for the two matrices of values."""
    require(len(a.shape) == len(b.shape) == 2 and decoding.size > 0, "matrices of blocks", a, b)
    blocks = -(-b.shape[0] // decoding.size)

    def values(codes: Node, rule: Graph, own: Sequence[Node], shape: Shape) -> Node:
        fits = [x.type for x in rule.inputs] == [(x.dtype, ()) for x in (codes, *own)]
        fits = fits and all(x.op in ELEMENTWISE or x in rule.inputs for x in rule.nodes)
        fits = fits and len(rule.outputs) == 1 and all(x.shape == shape for x in own)
        require(fits, f"codes and parameters for {decoding}", codes, *own)
        return placeholder(rule.outputs[0].dtype, codes.shape)

    of_a, of_b = decoding.parameters(parameters)
    a = values(a, decoding.a, of_a, (a.shape[0], blocks)) if decoding.a else a
    return a, values(b, decoding.b, of_b, (blocks, b.shape[1]))


def _convolved(filters: Node, image: Node, windows: Windows) -> Shape:
    padding, strides, dilations, groups = windows
    ranks = {len(filters.shape) - 2, len(image.shape) - 2, *map(len, (padding, strides, dilations))}
    require(len(ranks) == 1 and bool(strides), f"the axes of {windows}", filters, image)
    (count, within, *kernel), (batch, channels, *space) = filters.shape, windows.padded(image.shape)
    spare = [size - span for size, span in zip(space, windows.spans(filters.shape), strict=True)]
    widths = [width for pair in padding for width in pair]
    fits = min(groups, *kernel, *strides, *dilations) >= 1 and min(*spare, *widths) >= 0
    fits = fits and count % groups == 0 and channels == within * groups
    has_zero = not isinstance(image.dtype, Format) or image.dtype.zero
    require(fits and (has_zero or not any(widths)), f"operands for {windows}", filters, image)
    return (batch, count, *(room // step + 1 for room, step in zip(spare, strides, strict=True)))


def windows_of(node: Node) -> Windows | None:
    """The prologue of `node`, if it is a convolution."""
    prologue = node.attributes.get("prologue")
    return prologue if isinstance(prologue, Windows) else None


def patches_of(node: Node) -> Patches | None:
    prologue = node.attributes.get("prologue")
    return prologue if isinstance(prologue, Patches) else None


def decoding_of(node: Node) -> Decoding | None:
    """The prologue of `node`, if it is a product of codes."""
    prologue = node.attributes.get("prologue")
    return prologue if isinstance(prologue, Decoding) else None


def rule_of(node: Node) -> UnitRule | None:
    """How `node` adds its terms, if it is a product on a matrix unit."""
    unit: MatrixUnit | None = node.attributes.get("unit")
    return unit.rule(node.inputs[0].dtype, node.inputs[1].dtype) if unit else None


def factor_types(dot: Node) -> tuple[DType, DType]:
    """The types of the values that a product multiplies, once any codes are decoded."""
    a, b = dot.inputs[:2]
    if decoding := decoding_of(dot):
        a, b = decoding.a.outputs[0] if decoding.a else a, decoding.b.outputs[0]
    return a.dtype, b.dtype


def matrix_sizes(dot: Node) -> MatrixSizes:
    first, second = dot.inputs[0].shape, dot.inputs[1].shape
    if not (windows := windows_of(dot)):
        return MatrixSizes(dot.shape[:-2], dot.shape[-2], second[-2], dot.shape[-1])
    batch = (dot.shape[0], windows.groups)
    sizes = first[0] // windows.groups, math.prod(first[1:]), math.prod(dot.shape[2:])
    return MatrixSizes(() if batch == (1, 1) else batch, *sizes)


def written_out(dot: Node) -> Graph:
    """A convolution as a function of its operands: padding, views, and a product of matrices."""
    windows, (batch, rows, depth, columns) = dot["prologue"], matrix_sizes(dot)
    rank = len(windows.strides)
    space, kernel = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
    with math_mode(dot.mode):
        filters, image = (placeholder(*operand.type) for operand in dot.inputs)
        b = zero_padded(image, windows.padding)
        for axis, step, dilation in zip(space, windows.strides, windows.dilations, strict=True):
            b = make("window", b, axis=axis, size=filters.shape[axis], step=step, dilation=dilation)
        b = make("transpose", b, axes=(0, 1, *kernel, *space))
        b = make("reshape", b, shape=(*batch, depth, columns))
        a = make("reshape", filters, shape=(*batch[1:], rows, depth))
        a = make("broadcast", a, shape=(*batch, rows, depth)) if batch else a
        attributes = {name: x for name, x in dot.attributes.items() if name != "prologue"}
        product = make("dot", a, b, **attributes)
        return Graph((filters, image), (make("reshape", product, shape=dot.shape),))


def in_slices(dot: Node) -> Graph:
    """A product of matrices on a unit that splits its sums, as one product for each slice."""
    unit, depth = dot["unit"], dot.inputs[0].shape[-1]
    length, attributes = unit.slice_length(depth, dot.inputs[0].dtype), {**dot.attributes}
    attributes["unit"] = unit.unsplit

    def cut(x: Node, axis: int, start: int) -> Node:
        ranges = [span(size) for size in x.shape]
        ranges[axis] = span(smallest(length, depth - start), start)
        return make("slice", x, ranges=tuple(ranges))

    with math_mode(dot.mode):
        a, b, *initial = inputs = tuple(placeholder(*operand.type) for operand in dot.inputs)
        total, start = None, 0
        while total is None or start < depth:
            operands = cut(a, -1, start), cut(b, -2, start), *([] if total else initial)
            partial = make("cast", make("dot", *operands, **attributes), dtype=FLOAT32)
            total, start = make("add", total, partial) if total else partial, start + length
        return Graph(inputs, (make("cast", total, dtype=dot.dtype),))


def padded_first(dot: Node, axes: Container[int] | None = None) -> Graph:
    """A convolution that reads a copy of its image, padded along these spatial axes, or all."""
    windows: Windows = dot["prologue"]
    copied = [x if axes is None or at in axes else (0, 0) for at, x in enumerate(windows.padding)]
    left = tuple(
        (0, 0) if any(done) else x for x, done in zip(windows.padding, copied, strict=True)
    )
    attributes = {**dot.attributes, "prologue": windows._replace(padding=left)}
    with math_mode(dot.mode):
        filters, image, *bias = inputs = tuple(placeholder(*x.type) for x in dot.inputs)
        product = make("dot", filters, zero_padded(image, tuple(copied)), *bias, **attributes)
    return Graph(inputs, (product,))


def zero_padded(image: Node, padding: Sequence[tuple[int, int]], first_axis: int = 2) -> Node:
    zero = constant(np.zeros((), storage(image.dtype)), image.dtype)
    for axis, widths in enumerate(padding, start=first_axis):
        if any(widths):
            shapes = ((*image.shape[:axis], width, *image.shape[axis + 1 :]) for width in widths)
            before, after = (make("broadcast", zero, shape=shape) for shape in shapes)
            image = make("concat", before, image, after, axis=axis)
    return image
