"""Reductions, products, running totals and scatters.

StableHLO leaves the order of `reduce`, `dot_general` and `scatter` open. The first two are used
only where the math mode allows any order, or where it cannot matter. Elsewhere the written order is
spelled out as a loop.
"""

import numpy as np

from narrowcast.backends.llvm.legalize import register_type
from narrowcast.backends.stablehlo.elementwise import compute, converts_badly, widened
from narrowcast.backends.stablehlo.movement import clamped
from narrowcast.backends.stablehlo.syntax import listed
from narrowcast.backends.stablehlo.tensors import HloTensor
from narrowcast.errors import UnsupportedError
from narrowcast.formats import BOOL, DType, Format, wide, widens
from narrowcast.formats.dtypes import integer_limits
from narrowcast.ir import Mode, Node, Shape, order

_IDENTITIES = {"add": 0, "multiply": 1}


def _takes_any_order(node: Node) -> bool:
    if not isinstance(node.dtype, Format):
        return True
    exact = all(widens(operand.dtype, node.dtype) for operand in node.inputs)
    return node.mode is not Mode.PEDANTIC and exact and not order.is_sequential(node.dtype)


def _cast(x: HloTensor, source: DType, result: DType) -> HloTensor:
    return x if source == result else compute("cast", [x], [source], result, dtype=result)


def _start(beside: HloTensor, number: float, accumulator: DType, shape: Shape) -> HloTensor:
    """The first value of a total, in `wide(accumulator)`: a format may not hold 0 or 1."""
    return beside.function.constant(number, register_type(accumulator), shape)


def reduce(node: Node, x: HloTensor) -> HloTensor:
    combine, accumulator, dtype = node["combine"], node.dtype, node.inputs[0].dtype
    work, last = wide(accumulator), len(node.shape)
    if combine not in _IDENTITIES:
        return _cast(_extreme(widened(x, dtype), combine), wide(dtype), accumulator)
    identity = _start(x, _IDENTITIES[combine], work, ())
    if not x.shape[-1]:
        return _cast(identity.broadcast(node.shape), work, accumulator)
    if _takes_any_order(node):
        x = widened(x, dtype).convert(identity.dtype)
        return _cast(_reduce_freely(x, combine, identity), work, accumulator)
    if not order.is_sequential(accumulator):
        return _reduce_in_blocks(x, dtype, combine, accumulator)

    def step(total: HloTensor, held: DType, index: HloTensor) -> HloTensor:
        return compute(combine, [total, x.row(index, last)], [held, dtype], accumulator)

    first = step(identity.broadcast(node.shape), work, x.function.constant(0))
    return x.function.fold(
        x.shape[-1], lambda index, total: [step(total, accumulator, index)], first, start=1
    )[0]


def _reduce_freely(x: HloTensor, combine: str, identity: HloTensor) -> HloTensor:
    return x.function.with_regions(
        "reduce",
        [x, identity],
        [lambda a, b: [a.apply(combine, b)]],
        parameters=[identity.signature] * 2,
        results=[(x.dtype, x.shape[:-1])],
        attributes=f" {{dimensions = array<i64: {len(x.shape) - 1}>}}",
    )[0]


def _extreme(x: HloTensor, combine: str) -> HloTensor:
    """Floats are compared as integers in the same order, since XLA's reduction can lose a NaN."""
    if x.dtype.kind != "f":
        lowest, highest = (0, 1) if x.dtype == BOOL else integer_limits(x.dtype)
        identity = x.function.constant(highest if combine == "minimum" else lowest, x.dtype)
        return _reduce_freely(x, combine, identity)
    bits = x.bitcast(np.dtype(f"int{8 * x.dtype.itemsize}"))
    lowest, highest = integer_limits(bits.dtype)

    def flipped(bits: HloTensor) -> HloTensor:
        return (bits < 0).select(bits ^ highest, bits)

    keys = x.is_nan().select(lowest if combine == "minimum" else highest, flipped(bits))
    return flipped(_extreme(keys, combine)).bitcast(x.dtype)


def _reduce_in_blocks(x: HloTensor, dtype: DType, combine: str, accumulator: DType) -> HloTensor:
    *rows, length = x.shape
    blocks = -(-length // order.REDUCTION_BLOCK)
    rounds = -(-min(length, order.REDUCTION_BLOCK) // order.PARTIALS)
    x, dtype, identity = widened(x, dtype), wide(dtype), _IDENTITIES[combine]
    if missing := blocks * rounds * order.PARTIALS - length:  # The identity changes no partial sum.
        padding = x.function.constant(identity, x.dtype, (*rows, missing))
        shape = (*rows, length + missing)
        x = x.apply("concatenate", padding, attributes=f", dim = {len(rows)}", shape=shape)
    x = x.reshape(*rows, blocks, rounds, order.PARTIALS)

    def step(index: HloTensor, partials: HloTensor) -> list[HloTensor]:
        operands = [partials, x.row(index, len(rows) + 1)]
        return [compute(combine, operands, [accumulator, dtype], accumulator)]

    start = _start(x, identity, accumulator, (*rows, blocks, order.PARTIALS))
    (partials,) = x.function.fold(rounds, step, start)
    while half := partials.shape[-1] // 2:
        whole = [*map(range, partials.shape[:-1])]
        halves = [partials.slice([*whole, range(first, first + half)]) for first in (0, half)]
        partials = compute(combine, halves, [accumulator] * 2, accumulator)
    if blocks == 1:
        return partials.reshape(*rows)
    return _reduce_in_blocks(partials.reshape(*rows, blocks), accumulator, combine, accumulator)


def dot(node: Node, a: HloTensor, b: HloTensor, *_: HloTensor) -> HloTensor:
    if unit := node.attributes.get("unit"):
        raise UnsupportedError(
            f"{node.source or 'a product'}: expected a format as accumulate, since StableHLO has "
            f"no way to name a matrix unit; got {unit}. Every other target has its bits"
        )
    function, accumulator, work = a.function, node.dtype, wide(node.dtype)
    batch, depth = len(node.shape) - 2, a.shape[-1]
    if not depth:
        return _cast(_start(a, 0, work, node.shape), work, accumulator)
    a, b = (_at_precision(node, x, read.dtype) for x, read in zip((a, b), node.inputs, strict=True))
    if _takes_any_order(node):
        return _cast(_dot_general(node, a, b), work, accumulator)

    def term(k: HloTensor, partial: HloTensor, held: DType = accumulator) -> HloTensor:
        column = a.row(k, batch + 1).reshape(*node.shape[:-1], 1)
        row = b.row(k, batch).reshape(*node.shape[:-2], 1, node.shape[-1])
        operands = [column.broadcast(node.shape), row.broadcast(node.shape), partial]
        return compute("fma", operands, [*(x.dtype for x in node.inputs), held], accumulator)

    def block(first: HloTensor, length: int) -> HloTensor:
        start = _start(a, 0, work, node.shape)
        if order.is_sequential(accumulator):
            start = term(first, start, work)
        skipped = int(order.is_sequential(accumulator))
        return function.fold(length, lambda k, x: [term(first + k, x)], start, start=skipped)[0]

    def with_block(first: HloTensor, length: int, total: HloTensor) -> HloTensor:
        return compute("add", [total, block(first, length)], [accumulator] * 2, accumulator)

    size = depth if order.is_sequential(accumulator) else order.PRODUCT_BLOCK
    full, rest = divmod(depth, size)
    if depth <= size:
        return block(function.constant(0), depth)
    nothing = _start(a, -0.0, work, node.shape)  # Adding to -0 changes nothing, not even a -0.
    (total,) = function.fold(full, lambda index, x: [with_block(index * size, size, x)], nothing)
    return with_block(function.constant(full * size), rest, total) if rest else total


def _at_precision(node: Node, x: HloTensor, dtype: DType) -> HloTensor:
    precision = node.mode.precision(dtype, node.dtype)
    return _cast(_cast(x, dtype, precision), precision, dtype) if precision else x


def _dot_general(node: Node, a: HloTensor, b: HloTensor) -> HloTensor:
    work, batch = register_type(node.dtype), len(node.shape) - 2
    if a.dtype != b.dtype or work.kind != "f" or converts_badly(node.inputs[0].dtype):
        pairs = zip((a, b), node.inputs, strict=True)
        a, b = (widened(x, read.dtype).convert(work) for x, read in pairs)
    attributes = (
        f", batching_dims = {listed(range(batch))} x {listed(range(batch))}"
        f", contracting_dims = [{batch + 1}] x [{batch}], precision = [HIGHEST, HIGHEST]"
    )
    return a.apply("dot_general", b, attributes=attributes, dtype=work, shape=node.shape)


def cumulative(node: Node, x: HloTensor) -> HloTensor:
    function, last = x.function, len(node.shape) - 1
    accumulator, dtype = node.dtype, node.inputs[0].dtype

    def step(index: HloTensor, total: HloTensor, totals: HloTensor) -> list[HloTensor]:
        operands = [total, x.row(index, last)]
        total = compute(node["combine"], operands, [accumulator, dtype], accumulator)
        return [total, totals.with_row(index, total, last)]

    first = _cast(x.row(function.constant(0), last), dtype, accumulator)
    totals = first.reshape(*first.shape, 1).broadcast(node.shape)
    return function.fold(node.shape[-1], step, first, totals, start=1)[1]


def scatter(node: Node, x: HloTensor, indices: HloTensor, updates: HloTensor) -> HloTensor:
    rows = clamped(indices, x.shape[0])

    def step(position: HloTensor, x: HloTensor) -> list[HloTensor]:
        index, update = rows.row(position), updates.row(position)
        if node["combine"] != "set":
            update = compute(node["combine"], [x.row(index), update], [node.dtype] * 2, node.dtype)
        return [x.with_row(index, update)]

    return x.function.fold(indices.shape[0], step, x)[0]
