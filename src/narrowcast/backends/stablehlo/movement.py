"""Constants, views, lookups and sorting: the primitives that round nothing."""

import numpy as np

from narrowcast.backends.llvm.values import I64
from narrowcast.backends.stablehlo.elementwise import from_codes
from narrowcast.backends.stablehlo.syntax import array_literal, element_type, is_widened, listed
from narrowcast.backends.stablehlo.tensors import HloFunction, HloTensor
from narrowcast.formats import Data, DType, storage
from narrowcast.ir import Node, Shape


def constant(function: HloFunction, stored: Data, dtype: DType) -> HloTensor:
    written = stored.dtype if is_widened(dtype) else element_type(dtype)
    tensor = function.literal(array_literal(stored, written), written, stored.shape)
    if stored.size > 1:  # XLA would fold whatever reads it, in an interpreter of its own.
        (tensor,) = function.opaque(tensor)
    return from_codes(tensor, dtype) if is_widened(dtype) else tensor


def zero_bits(function: HloFunction, dtype: DType, shape: Shape) -> HloTensor:
    return constant(function, np.zeros((), storage(dtype)), dtype).broadcast(shape)


def sliced(node: Node, x: HloTensor) -> HloTensor:
    ranges = node["ranges"]
    backward = [axis for axis, picked in enumerate(ranges) if picked.step < 0]
    x = x.slice([picked[::-1] if picked.step < 0 else picked for picked in ranges]) if ranges else x
    return x.apply("reverse", attributes=f", dims = {listed(backward)}") if backward else x


def concat(node: Node, *parts: HloTensor) -> HloTensor:
    first, *others = parts
    return first.apply(
        "concatenate", *others, attributes=f", dim = {node['axis']}", shape=node.shape
    )


def window(node: Node, x: HloTensor) -> HloTensor:
    axis, function = node["axis"], x.function
    shape = (node.shape[axis], node["size"])
    indices = function.iota(shape, 0) * node["step"] + function.iota(shape, 1) * node["dilation"]
    axes = [each for each in range(len(node.shape)) if each != axis + 1]
    return _gather(x, indices, axis).transpose([*axes, axis + 1])


def check_index(node: Node, indices: HloTensor) -> HloTensor:
    """StableHLO cannot stop a program, so an index out of range is left for its reader to clamp."""
    return (indices < 0).select(indices + node["size"], indices)


def take(node: Node, x: HloTensor, indices: HloTensor) -> HloTensor:
    size = x.shape[node["axis"]]
    if not size:
        return zero_bits(x.function, node.dtype, node.shape)
    return _gather(x, clamped(indices, size), node["axis"])


def clamped(indices: HloTensor, size: int) -> HloTensor:
    return indices.maximum(0).minimum(size - 1)


def _gather(x: HloTensor, indices: HloTensor, axis: int) -> HloTensor:
    before, after, rank = x.shape[:axis], x.shape[axis + 1 :], len(indices.shape)
    shape = (*before, *indices.shape, *after)
    numbers = (
        f"offset_dims = {listed([*range(axis), *range(axis + rank, len(shape))])}, "
        f"collapsed_slice_dims = [{axis}], start_index_map = [{axis}], index_vector_dim = {rank}"
    )
    sizes = ", ".join(map(str, (*before, 1, *after)))
    text = (
        f'"stablehlo.gather"({x.name}, {indices.name}) {{dimension_numbers = '
        f"#stablehlo.gather<{numbers}>, slice_sizes = array<i64: {sizes}>}} "
        f": ({x.type}, {indices.type}) ->"
    )
    return x.function.emit(text, x.dtype, shape)


def sort(node: Node, keys: HloTensor) -> HloTensor:
    function, last = keys.function, len(node.shape) - 1
    return function.with_regions(
        "sort",
        [keys, function.iota(node.shape, last)],
        [lambda key, other_key, *_: [key < other_key]],
        parameters=[(I64, ())] * 4,
        results=[keys.signature] * 2,
        attributes=f" {{dimension = {last} : i64, is_stable = true}}",
    )[1]
