"""The one quantiser of weights. `narrow` simulates with it, and files hold the codes that it gives.

Blocks lie along the last axis. A scale is positive, as TensorRT demands, and is rounded up, so that
no weight is clipped unless its scale would overflow. A block that has Inf or NaN becomes NaN.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.weights import WeightFormat
from narrowcast.ops.blocks import from_blocks, in_blocks, round_to_blocks
from narrowcast.ops.casts import cast
from narrowcast.ops.core import convert, full
from narrowcast.ops.elementwise.arithmetic import clip, maximum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isfinite
from narrowcast.ops.elementwise.whole_numbers import rint
from narrowcast.ops.gradients import stop_gradient, straight_through
from narrowcast.ops.reducing.reductions import max_, min_
from narrowcast.trace import Tracer


class Grid(NamedTuple):
    """The values that each block can hold. Both parts are float32, and broadcast against blocks."""

    scales: Tracer
    zero_points: Tracer


def blocks_of(x: Tracer, fmt: WeightFormat) -> Tracer:
    return in_blocks(convert(x, FLOAT32), fmt.block(x.shape[-1]), x.ndim - 1)


def grid_of(blocks: Tracer, fmt: WeightFormat, reach: Tracer | float = 1) -> Grid:
    """It spans zero, and `reach` times each block's least and greatest value."""
    low = min_(blocks, -1, keepdims=True, initial=0) * reach
    high = max_(blocks, -1, keepdims=True, initial=0) * reach
    least, greatest = fmt.limits
    ideal = (
        (high - low) / greatest if fmt.has_zero_points else maximum(high / greatest, low / least)
    )
    bounded = clip(ideal, fmt.scale.smallest_positive, fmt.scale.max)
    scales = cast(where(isfinite(ideal), bounded, math.nan), fmt.scale, rounding="up")
    scales = convert(scales, FLOAT32)
    if not fmt.has_zero_points:
        return Grid(scales, full(scales.shape, 0, FLOAT32))
    return Grid(scales, clip(rint(-low / scales), least, greatest))


def codes_on(blocks: Tracer, grid: Grid, fmt: WeightFormat) -> Tracer:
    """The nearest ones, in float32. A tie goes to the even number of steps."""
    steps = blocks / grid.scales
    if isinstance(fmt.floats, Format):
        return convert(cast(steps, fmt.floats, saturate=True), FLOAT32)
    return clip(rint(steps) + grid.zero_points, *fmt.limits)


def values_on(codes: Tracer, grid: Grid) -> Tracer:
    return (codes - grid.zero_points) * grid.scales


def round_weights(x: Tracer, fmt: WeightFormat) -> Tracer:
    """The values that `x` has after a trip through `fmt`, in its own type. The derivative is 1."""
    if isinstance(fmt.floats, BlockFormat):
        return convert(round_to_blocks(x, fmt.floats, -1), x.dtype)
    blocks = blocks_of(stop_gradient(x), fmt)
    grid = grid_of(blocks, fmt)
    values = from_blocks(values_on(codes_on(blocks, grid, fmt), grid), x.shape[-1], x.ndim - 1)
    return straight_through(convert(values, x.dtype), x)
