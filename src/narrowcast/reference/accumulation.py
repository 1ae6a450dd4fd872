"""Reductions, running totals, scatters and products, in the written order."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from narrowcast.formats import Data, DType, Format
from narrowcast.formats.rounding import round_to
from narrowcast.ir import Windows, order
from narrowcast.reference.elementwise import operate

_IDENTITIES = {"add": 0.0, "multiply": 1.0, "minimum": np.inf, "maximum": -np.inf}


def reduce(x: Data, *, combine: str, accumulator: DType) -> Data:
    if not isinstance(accumulator, Format):  # Integers wrap, so their order does not matter.
        ufunc: np.ufunc = getattr(np, combine)
        return np.asarray(ufunc.reduce(x, axis=-1, dtype=accumulator))
    identity = _IDENTITIES[combine]
    length = x.shape[-1]
    if order.is_sequential(accumulator):
        total = np.full(x.shape[:-1], identity)
        for index in range(length):
            total = operate(combine, [total, x[..., index]], accumulator)
        return total if length else round_to(total, accumulator)

    # Padding with the identity changes no partial sum: one that starts at +0 is never -0.
    blocks = max(1, -(-length // order.REDUCTION_BLOCK))
    rounds = -(-min(length, order.REDUCTION_BLOCK) // order.PARTIALS)
    padded = np.full((*x.shape[:-1], blocks * rounds * order.PARTIALS), identity)
    padded[..., :length] = x
    padded = padded.reshape(*x.shape[:-1], blocks, rounds, order.PARTIALS)
    partials = np.full((*x.shape[:-1], blocks, order.PARTIALS), identity)
    for index in range(rounds):
        partials = operate(combine, [partials, padded[..., index, :]], accumulator)
    while partials.shape[-1] > 1:
        partials = operate(combine, np.split(partials, 2, axis=-1), accumulator)
    if blocks == 1:
        return partials[..., 0, 0]
    return reduce(partials[..., 0], combine=combine, accumulator=accumulator)


def cumulative(x: Data, *, combine: str, accumulator: DType) -> Data:
    if not isinstance(accumulator, Format):
        ufunc: np.ufunc = getattr(np, combine)
        return ufunc.accumulate(x, axis=-1, dtype=accumulator)
    totals = np.empty(x.shape)
    for index in range(x.shape[-1]):
        if index:
            totals[..., index] = operate(
                combine, [totals[..., index - 1], x[..., index]], accumulator
            )
        else:
            totals[..., 0] = round_to(x[..., 0], accumulator)
    return totals


def scatter(combine: str, dtype: DType, x: Data, indices: Data, updates: Data) -> Data:
    """Works in rounds. Each applies the earliest update that is left for every row."""
    x, rows = x.copy(), indices.clip(0, len(x) - 1)
    left = np.arange(len(rows) if x.size else 0)
    while left.size:
        hit, earliest = np.unique(rows[left], return_index=True)
        new = updates[left[earliest]]
        x[hit] = new if combine == "set" else operate(combine, [x[hit], new], dtype)
        left = np.delete(left, earliest)
    return x


def dot(a: Data, b: Data, *, accumulator: DType) -> Data:
    if not isinstance(accumulator, Format):
        return np.asarray(a.astype(accumulator) @ b.astype(accumulator))
    depth = a.shape[-1]
    zeros = np.zeros((*a.shape[:-1], b.shape[-1]))
    if depth == 0:
        return round_to(zeros, accumulator)
    block = depth if order.is_sequential(accumulator) else order.PRODUCT_BLOCK
    total = zeros
    for start in range(0, depth, block):
        partial = zeros
        for k in range(start, min(start + block, depth)):
            partial = operate("fma", [a[..., :, k, None], b[..., k, None, :], partial], accumulator)
        total = operate("add", [total, partial], accumulator) if start else partial
    return total


def convolve(
    filters: Data, image: Data, windows: Windows, multiply: Callable[[Data, Data], Data]
) -> Data:
    padding, strides, dilations, groups = windows
    rank, batch, count = len(strides), len(image), len(filters)
    padded = np.pad(image, [(0, 0), (0, 0), *padding])
    space = tuple(range(2, 2 + rank))
    every = sliding_window_view(padded, windows.spans(filters.shape), space)
    patches = every[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    places, depth = patches.shape[2 : 2 + rank], math.prod(filters.shape[1:])
    terms = np.moveaxis(patches, space, range(-rank, 0))
    a = filters.reshape(groups, count // groups, depth)
    b = terms.reshape(batch, groups, depth, math.prod(places))
    return multiply(np.broadcast_to(a, (batch, *a.shape)), b).reshape(batch, count, *places)
