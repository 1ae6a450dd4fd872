"""What a row of a back end's table of methods is, and the rows that need no product kernel.

A product takes the first row that fits. In `pedantic` mode, each gives the written order's bits.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from narrowcast.formats import FLOAT32, FLOAT64, widens
from narrowcast.ir import Graph, Mode, Node, Shape, order
from narrowcast.ir.contraction import padded_first, written_out
from narrowcast.schedule.access import Access
from narrowcast.schedule.plans import Product, ProductPlan, kernel_plan
from narrowcast.schedule.stages import DotStage, MapStage, ReduceStage
from narrowcast.schedule.terms import Term, literal, load

MOST_TAPS = 32
"""The longest depthwise filter that is written out. Compilation grows with it."""

Lowering = Callable[[DotStage], DotStage | MapStage | ReduceStage | None]


class ProductMethod(NamedTuple):
    name: str
    fits: Callable[[Product], bool]
    lower: Lowering
    """The stage that computes it. Only by then are the operands' strides known, so this may give
    None, and leave the product to the next row that fits. That row must have the same plan."""
    plan: Callable[[Product], ProductPlan] = kernel_plan
    convolution: Callable[[Node], Graph] = written_out
    """The form in which it takes a convolution."""
    decodes: bool = False
    """Whether it is for products of codes, and no others. Where no such row fits, the codes are
    decoded first."""
    follows_units: bool = False
    """Whether it is for products that name a matrix unit, and no others. It never sees a split."""
    adds_bias: bool = False
    """Whether it can add a bias to the sums of a convolution, before it rounds them."""
    rounds_factors: bool = False
    """Whether it can round a float32 factor as it packs it, so that no narrow copy is stored."""


def emitted_by(emitter: Any) -> Lowering:
    """The product stays one stage, which may take a tail, and which the back end gives to this."""
    return lambda stage: replace(stage, emitter=emitter)


def is_plain(product: Product) -> bool:
    """Whether its terms are the hardware's own fused multiply-adds of its operands as they are."""
    if product.rounded != product.stored or product.accumulator not in (FLOAT32, FLOAT64):
        return False
    return all(widens(stored, product.accumulator) for stored in product.stored)


def _is_small_depthwise(product: Product) -> bool:
    """Whether each channel has one short filter of its own. Copying its windows would cost most."""
    if not product.windows:
        return False
    count, within, *kernel = product.dot.inputs[0].shape
    is_depthwise = (count, within) == (product.windows.groups, 1)
    return is_plain(product) and is_depthwise and math.prod(kernel) <= MOST_TAPS


def _term_by_term(stage: DotStage) -> MapStage:
    """One expression for each result, with its terms in the written order."""
    windows, kernel = stage.dot["prologue"], stage.dot.inputs[0].shape[2:]
    filters, image = stage.a, stage.b
    for axis, (step, dilation) in enumerate(zip(windows.strides, windows.dilations, strict=True)):
        image = image.windowed(2 + axis, step, dilation)

    def factor(access: Access, tap: Shape, strides: Shape) -> Term:
        within = access.strides[-len(kernel) :]
        offset = sum(at * stride for at, stride in zip(tap, within, strict=True))
        return load(Access(access.buffer, access.offset + offset, strides)).cast(stage.accumulator)

    total = literal(0, stage.accumulator)
    for tap in itertools.product(*map(range, kernel)):
        weight = factor(filters, tap, (0, filters.strides[0], *[0] * len(kernel)))
        element = factor(image, tap, image.strides[: -len(kernel)])
        total = Term("fma", stage.accumulator, (weight, element, total))
    store = Term("store", total.dtype, (total,), access=stage.destination, source=stage.source)
    return MapStage(stage.shape, store)


def _may_be_reduced(product: Product) -> bool:
    _, rows, depth, columns = product.sizes
    is_free = product.dot.mode is not Mode.PEDANTIC and not order.is_sequential(product.accumulator)
    return is_free and depth > order.PRODUCT_BLOCK and 1 in (rows, columns)


def _as_reduction(stage: DotStage) -> ReduceStage | None:
    """With both operands contiguous along the depth, ascending order would transpose the matrix."""
    a, b, dtype = stage.a, stage.b, stage.accumulator
    if not a.strides[-1] == b.strides[-2] == 1:
        return None
    rows = load(a._replace(strides=(*a.strides[:-1], 0, 1)))
    columns = load(b._replace(strides=(*b.strides[:-2], 0, b.strides[-1], 1)))
    if not all(x.dtype == dtype or widens(x.dtype, dtype) for x in (rows, columns)):
        return None
    terms = Term("multiply", dtype, (rows.cast(dtype), columns.cast(dtype)))
    shape = (*stage.shape, stage.depth)
    return ReduceStage(shape, terms, "add", dtype, stage.destination, stage.source)


DEPTHWISE = ProductMethod("depthwise", _is_small_depthwise, _term_by_term, convolution=padded_first)
REDUCTION = ProductMethod("reduction if contiguous", _may_be_reduced, _as_reduction)
