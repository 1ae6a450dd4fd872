"""Pools, with ONNX's padding and its order of indices."""

from __future__ import annotations

import math

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.frontends.onnx.operators.arguments import Integers
from narrowcast.frontends.onnx.operators.convolutions import slides_of
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.core import full, positions, reshaped
from narrowcast.ops.moving.indexing import scatter, take
from narrowcast.ops.moving.shapes import sizes_of, transpose
from narrowcast.ops.nn import pools
from narrowcast.ops.reducing.norms import vector_norm
from narrowcast.ops.reducing.reductions import max_, mean
from narrowcast.trace import Indices, Tracer


@operator("MaxPool", traits=Trait.ABSORBS_MASKS)
def max_pool(
    x: Tracer,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    pads: Integers = (),
    storage_order: int = 0,
    strides: Integers = (),
    output_count: int = 1,
) -> tuple[Tracer, ...]:
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if output_count == 1:
        return (pools.max_pool(x, slides, overhang=bool(ceil_mode)),)
    peaks, first = pools.max_pool_with_positions(x, slides, overhang=bool(ceil_mode))
    if storage_order:
        by_columns = reshaped(positions(x.size), x.shape[:2] + x.shape[:1:-1])
        order = (0, 1, *range(x.ndim - 1, 1, -1))
        first = take(transpose(by_columns, order), first, mode="clip")
    return peaks, first


@operator("AveragePool")
def average_pool(
    x: Tracer,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return pools.average_pool(
        x, slides, overhang=bool(ceil_mode), counts_padding=bool(count_include_pad)
    )


@operator("LpPool")
def lp_pool(
    x: Tracer,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = (),
    kernel_shape: Integers,
    p: int = 2,
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    if p < 1:
        raise ArgumentError(f"expected p above 0; got {p}")
    slides = slides_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return pools.norm_pool(x, slides, p, overhang=bool(ceil_mode))


@operator("GlobalAveragePool")
def global_average_pool(x: Tracer) -> Tracer:
    return mean(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tracer) -> Tracer:
    return max_(x, tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tracer, *, p: int = 2) -> Tracer:
    return vector_norm(x, axis=tuple(range(2, x.ndim)), keepdims=True, ord=p)


@operator("MaxUnpool", since=9, role="move")
def max_unpool(
    x: Tracer,
    indices: Indices,
    output_shape: Integers = (),
    *,
    kernel_shape: Integers,
    pads: Integers = (),
    strides: Integers = (),
) -> Tracer:
    if indices.shape != x.shape:
        raise ShapeError(f"expected an index for each element of {x.shape}; got {indices.shape}")
    slides = slides_of(x.shape[2:], kernel_shape, strides, pads=pads)
    space = [slide.transposed().length for slide in slides]
    shape = sizes_of(output_shape or (*x.shape[:2], *space))
    zeros = full((math.prod(shape),), 0, x.dtype)
    return reshaped(scatter(zeros, [indices], x), shape)
