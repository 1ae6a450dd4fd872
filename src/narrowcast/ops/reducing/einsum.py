"""`einsum`, as a chain of matrix products whose intermediates stay wide. It rounds once."""

from __future__ import annotations

import math
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import DType, FormatLike
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, integer, reshaped
from narrowcast.ops.moving.diagonals import diagonal
from narrowcast.ops.moving.shapes import as_arrays, transpose
from narrowcast.ops.reducing.accumulation import accumulation, reduce
from narrowcast.ops.reducing.products import matmul
from narrowcast.trace import Operation, Tracer, implements

AxisLabel = str | int
"""A letter, or a negative number for an axis under the ellipsis, counted from its end."""

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class LabelledFactor(NamedTuple):
    value: Tracer
    labels: list[AxisLabel]

    @property
    def sizes(self) -> dict[AxisLabel, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def grouped(self, *groups: list[AxisLabel]) -> Tracer:
        """The value with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        shape = tuple(math.prod(self.sizes[label] for label in group) for group in groups)
        return reshaped(transpose(self.value, order), shape)


@implements(np.einsum)
def einsum(*arguments: Any, optimize: Any = False, **options: Any) -> Tracer:
    """Takes subscripts and then the operands, or each operand followed by a list of its labels."""
    if isinstance(arguments[0], str):
        subscripts, *operands = arguments
    else:
        operands, terms = list(arguments[:-1:2]), map(_spelled, arguments[1::2])
        subscripts = ",".join(terms) + (
            f"->{_spelled(arguments[-1])}" if len(arguments) % 2 else ""
        )
    return contraction(operands, subscripts, bool(optimize), **options)


def _spelled(labels: Sequence[Any]) -> str:
    if any(each is not ... and not 0 <= integer(each, "a label") < 52 for each in labels):
        raise ArgumentError(f"einsum: expected labels from 0 to 51; got {labels}")
    return "".join("..." if each is ... else _LETTERS[each] for each in labels)


def _in_numpy(operands: list[Any], subscripts: str, optimize: bool) -> Any:
    return np.einsum(subscripts, *operands, optimize=optimize)


@partial(Operation, name="einsum", in_numpy=_in_numpy, reorders=True, traits=Trait.CONTINUOUS)
def contraction(
    operands: Sequence[Tracer], subscripts: str, optimize: bool, dtype: FormatLike | None = None
) -> Tracer:
    inputs, output = _parse(subscripts, [x.ndim for x in operands])
    operands = as_arrays(*operands)
    operand, accumulator, result = accumulation(operands[0].dtype, operands[0].dtype, dtype, None)
    pairs = zip(operands, inputs, strict=True)
    factors = [_without_repeats(LabelledFactor(convert(x, operand), labels)) for x, labels in pairs]
    sizes = _common_sizes(factors)
    product, *waiting = (_without_stretched(factor, sizes) for factor in factors)

    def needed(others: Sequence[LabelledFactor]) -> set[AxisLabel]:
        return set(output).union(*(factor.labels for factor in others))

    def cost(at: int) -> int:
        # Unless asked, the order must not depend on sizes, or a batch's size would change its bits.
        if not optimize:
            return int(set(product.labels).isdisjoint(waiting[at].labels))
        kept = needed(waiting[:at] + waiting[at + 1 :]) & {*product.labels, *waiting[at].labels}
        return math.prod(sizes[label] for label in kept)

    while waiting:
        factor = waiting.pop(min(range(len(waiting)), key=cost))
        product = _contract(product, factor, needed(waiting), accumulator)
    product = _summed(product, output, accumulator)
    return convert(product.grouped(*([label] for label in output)), result)


def _parse(subscripts: str, ranks: list[int]) -> tuple[list[list[AxisLabel]], list[AxisLabel]]:
    """The labels of each operand, and of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ArgumentError(f"expected {len(terms)} operands for {subscripts!r}; got {len(ranks)}")
    inputs = [_labels(term, rank) for term, rank in zip(terms, ranks, strict=True)]
    counts = Counter(label for labels in inputs for label in labels)
    hidden = sum(isinstance(label, int) for label in counts)
    if not arrow:
        once = (label for label, count in counts.items() if count == 1 and isinstance(label, str))
        right = "..." + "".join(sorted(once))
    output = _labels(right, hidden + len(right.replace("...", "")))
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise ArgumentError(f"expected the operands' labels, once each, after '->'; got {right!r}")
    return inputs, output


def _labels(term: str, rank: int) -> list[AxisLabel]:
    match = _TERM.fullmatch(term)
    if not match:
        raise ArgumentError(f"expected letters and at most one '...' in a term; got {term!r}")
    before, ellipsis, after = match.groups()
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ShapeError(f"expected a term for {rank} axes; got {term!r}")
    return [*before, *range(-hidden, 0), *after]


def _without_repeats(factor: LabelledFactor) -> LabelledFactor:
    """A label that occurs twice picks a diagonal."""
    value, labels = factor
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        if value.shape[first] != value.shape[second]:
            raise ShapeError(f"expected one size for {repeated[0]!r}; got {factor.value.shape}")
        value = diagonal(value, 0, first, second)
        others = (label for axis, label in enumerate(labels) if axis not in (first, second))
        labels = [*others, repeated[0]]
    return LabelledFactor(value, labels)


def _common_sizes(factors: Sequence[LabelledFactor]) -> dict[AxisLabel, int]:
    sizes: dict[AxisLabel, int] = {}
    for factor in factors:
        for label, size in factor.sizes.items():
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = label if isinstance(label, str) else "..."
                raise ShapeError(f"expected one size for {name!r}; got {sizes[label]} and {size}")
    return sizes


def _without_stretched(factor: LabelledFactor, sizes: dict[AxisLabel, int]) -> LabelledFactor:
    """A factor does not depend on an axis along which it is broadcast."""
    own = {label: size for label, size in factor.sizes.items() if size == sizes[label]}
    return LabelledFactor(reshaped(factor.value, tuple(own.values())), list(own))


def _summed(
    factor: LabelledFactor, needed: Collection[AxisLabel], accumulator: DType
) -> LabelledFactor:
    axes = tuple(axis for axis, label in enumerate(factor.labels) if label not in needed)
    if not axes:
        return factor
    total = reduce(factor.value, "add", accumulator, axes, keepdims=False)
    return LabelledFactor(total, [label for label in factor.labels if label in needed])


def _contract(
    a: LabelledFactor, b: LabelledFactor, needed: set[AxisLabel], accumulator: DType
) -> LabelledFactor:
    """The product of two factors, summed over every label that is not needed later."""
    a = _summed(a, needed.union(b.labels), accumulator)
    b = _summed(b, needed.union(a.labels), accumulator)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = a.grouped(batch, rows, summed), b.grouped(batch, summed, columns)
    if summed:
        product = matmul(left, right, dtype=accumulator)
    else:
        product = convert(left, accumulator) * convert(right, accumulator)
    labels, sizes = batch + rows + columns, a.sizes | b.sizes
    return LabelledFactor(reshaped(product, tuple(sizes[label] for label in labels)), labels)
