"""Quantizing to block formats, and back. Each scale and each element is rounded once.

The quotients here are taken in float32 or float64 before they are rounded again, and that is
harmless: wherever rounding changes its mind, the quotient times the divisor is a value of the
working format, so a quotient lands on such a point only if it is exact.
"""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import FLOAT32, FLOAT64, Format, FormatLike, as_format, kind
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.dtypes import INT8
from narrowcast.ops.casts import cast
from narrowcast.ops.core import convert, full, normalize_axis, reshaped, widen
from narrowcast.ops.elementwise.arithmetic import clip, maximum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.signs import copysign
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.ops.elementwise.whole_numbers import rint
from narrowcast.ops.gradients import stop_gradient, straight_through
from narrowcast.ops.moving.shapes import concatenate, cut, expand_dims
from narrowcast.ops.reducing.reductions import max_
from narrowcast.trace import Indices, Tracer, operation

SCALE_ROUNDINGS = ("down", "up")

_INTEGERS = Format(1, 7, bias=-6, specials="finite")
"""Its values are the integers up to 255, so a cast to it rounds to an integer, in any mode."""


@operation(role="cast")
def quantize(
    x: Tracer,
    fmt: BlockFormat,
    axis: int = -1,
    scale_rounding: str = "down",
    rounding: str = "nearest_even",
    seed: Indices | None = None,
) -> tuple[Tracer, ...]:
    """The elements, the scales, and the tensor's scale if `fmt` has one."""
    if scale_rounding not in SCALE_ROUNDINGS:
        raise ArgumentError(f"scale_rounding must be 'down' or 'up'; got {scale_rounding!r}")
    axis = normalize_axis(axis, x.ndim)
    # Rounding a long integer to odd keeps all that a later rounding reads.
    values = widen(x) if kind(x.dtype) == "f" else cast(x, FLOAT64, rounding="odd")
    blocks = in_blocks(values, fmt.size, axis)
    peaks = convert(max_(abs(stop_gradient(blocks)), axis + 1), FLOAT64)
    if fmt.tensor_scale:
        scales = _two_level_scales(peaks, fmt, fmt.tensor_scale, scale_rounding)
        divisors = convert(scales[0], FLOAT64) * scales[1] * fmt.unit
    else:
        scales = (_power_of_two_scales(peaks, fmt, scale_rounding),)
        divisors = convert(scales[0], values.dtype) * fmt.unit
    divisors = expand_dims(divisors, axis + 1)
    elements = _elements(
        from_blocks(_divided(blocks, divisors), x.shape[axis], axis), fmt, rounding, seed
    )
    # Rounding has derivative 1, and the scales count as constants. A block of zeros has so small a
    # scale that only float64 holds the derivatives of its elements.
    smooth = from_blocks(convert(blocks, FLOAT64) / divisors, x.shape[axis], axis)
    return straight_through(elements, smooth), *scales


@operation(role="move")  # It only decodes, so `narrow` must leave its scales as they are.
def dequantize(
    elements: Tracer,
    scales: Tracer,
    tensor_scale: Tracer | None = None,
    *,
    fmt: BlockFormat,
    axis: int = -1,
    dtype: FormatLike = FLOAT32,
) -> Tracer:
    """Each element times its scales, exact and then rounded once to `dtype`."""
    result, axis = as_format(dtype), normalize_axis(axis, elements.ndim)
    # Under one power of two, a product is exact in float32 or overflows it.
    work = result.wide if tensor_scale is None else FLOAT64
    blocks = convert(in_blocks(elements, fmt.size, axis), work)
    expected = blocks.shape[: axis + 1] + blocks.shape[axis + 2 :]
    if scales.shape != expected:
        raise ShapeError(f"expected scales of shape {expected}; got {scales.shape}")
    factors = convert(scales, work) * fmt.unit
    factors = factors if tensor_scale is None else factors * tensor_scale
    factors = expand_dims(factors, axis + 1)
    values = straight_through(blocks * factors, convert(blocks, FLOAT64) * factors)
    return convert(from_blocks(values, elements.shape[axis], axis), result)


def round_to_bytes(x: Tracer, size: int) -> Tracer:
    """`x` in float32, after a trip through int8 under a scale for each block of its last axis.

    A block's largest magnitude becomes 127. A block that has Inf or NaN becomes NaN.
    """
    blocks = in_blocks(convert(x, FLOAT32), size, x.ndim - 1)
    peaks = max_(abs(stop_gradient(blocks)), -1, keepdims=True)
    codes = convert(rint(blocks * where(peaks == 0, 0, 127 / peaks)), INT8)
    values = straight_through(convert(codes, FLOAT32) * (peaks / 127), blocks)
    return from_blocks(values, x.shape[-1], x.ndim - 1)


def _power_of_two_scales(peaks: Tracer, fmt: BlockFormat, rounding: str) -> Tracer:
    """Down puts a peak in the elements' top binade, as OCP does. Up puts it within their range."""
    top_binade = 2.0 ** math.floor(math.log2(fmt.max))
    return _scales(
        peaks, peaks / (fmt.max if rounding == "up" else top_binade), fmt.scale, rounding
    )


def _two_level_scales(
    peaks: Tracer, fmt: BlockFormat, outer: Format, rounding: str
) -> tuple[Tracer, ...]:
    """These scales have mantissas, and NVIDIA's recipe rounds them to nearest."""
    rounding = "up" if rounding == "up" else "nearest_even"
    highest = max_(where(isfinite(peaks), peaks, 0)) if peaks.size else full((), 0, FLOAT64)
    # The nearest power of two may be far too small for the largest block.
    outer_rounding = rounding if outer.mantissa_bits else "up"
    tensor_scale = _scales(highest, highest / (fmt.max * fmt.scale.max), outer, outer_rounding)
    ideal = peaks / (convert(tensor_scale, FLOAT64) * fmt.max)
    return _scales(peaks, ideal, fmt.scale, rounding), tensor_scale


def _scales(peaks: Tracer, ideal: Tracer, fmt: Format, rounding: str) -> Tracer:
    """`ideal` as a positive value of `fmt`, or NaN where the peak is Inf or NaN."""
    bounded = clip(ideal, fmt.smallest_positive, fmt.max)
    return cast(where(isfinite(peaks), bounded, math.nan), fmt, rounding=rounding)


def _divided(values: Tracer, divisors: Tracer) -> Tracer:
    """Zero under a NaN scale. Nothing else vanishes, since directed rounding needs to see it."""
    magnitude = maximum(abs(values / divisors), FLOAT32.smallest_normal)
    return where(isfinite(divisors), where(values == 0, values, copysign(magnitude, values)), 0)


def _elements(scaled: Tracer, fmt: BlockFormat, rounding: str, seed: Tracer | None) -> Tracer:
    if isinstance(fmt.element, Format):
        return cast(scaled, fmt.element, rounding=rounding, saturate=True, seed=seed)
    limits = np.iinfo(fmt.element)
    whole = cast(clip(scaled, limits.min, limits.max), _INTEGERS, rounding=rounding, seed=seed)
    return convert(whole, fmt.element)


def in_blocks(x: Tracer, size: int, axis: int) -> Tracer:
    """`axis` split in two: the blocks, and the places in one. Zeros fill a ragged last block."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if missing := -length % size:
        x = concatenate([x, full((*before, missing, *after), 0, x.dtype)], axis)
    return reshaped(x, (*before, (length + missing) // size, size, *after))


def from_blocks(blocks: Tracer, length: int, axis: int) -> Tracer:
    """The inverse of `in_blocks`."""
    before, (count, size, *after) = blocks.shape[:axis], blocks.shape[axis:]
    padded = reshaped(blocks, (*before, count * size, *after))
    return cut(padded, axis, 0, length)


@operation()
def round_to_blocks(x: Tracer, fmt: BlockFormat, axis: int = -1) -> Tracer:
    """The values that `x` has after a trip through `fmt`, in float32 or float64."""
    dtype = x.dtype.wide if isinstance(x.dtype, Format) else FLOAT64
    parts = quantize(x, fmt, axis, fmt.scale_rounding)
    return dequantize(*parts, fmt=fmt, axis=axis, dtype=dtype)
