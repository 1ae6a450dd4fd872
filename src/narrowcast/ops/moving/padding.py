"""Padding, and the sliding windows that convolutions and pools read. Nothing here rounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError, UnsupportedError
from narrowcast.ops.core import convert, integers, normalize_axis, primitive, reshaped, stretch
from narrowcast.ops.moving.shapes import broadcast_to, concatenate, cut, sizes_of
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Tracer, lift, operation

Widths = Sequence[tuple[int, int]]
"""How many elements go before and after each axis."""

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@operation(np.pad, role="move")
def pad(
    array: Tracer,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Tracer | None = None,
    reflect_type: str = "even",
) -> Tracer:
    if reflect_type != "even":
        raise UnsupportedError(f"expected reflect_type='even'; got {reflect_type!r}")
    if constant_values is not None and mode != "constant":
        raise ArgumentError(f"expected mode='constant' with constant_values; got {mode!r}")
    try:
        pairs = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"expected a width, a (before, after) pair, or {array.ndim} pairs; got {pad_width}"
        ) from None
    widths = [(before, after) for before, after in map(sizes_of, pairs)]
    return padded(array, widths, mode, 0 if constant_values is None else constant_values)


def padded(x: Tracer, widths: Widths, mode: str = "constant", value: Tracer | float = 0) -> Tracer:
    """`x` with its last `len(widths)` axes padded. A negative width removes elements instead.

    `value` is one number, or an array that stretches to one for each width.
    """
    if mode not in MODES:
        raise UnsupportedError(f"expected a mode among {', '.join(MODES)}; got {mode!r}")
    fillers = convert(lift(value), x.dtype)
    if fillers.ndim:
        fillers = broadcast_to(fillers, (len(widths), 2))
    for row, (before, after) in enumerate(widths):
        axis = x.ndim - len(widths) + row
        if before < 0 or after < 0:
            x = cut(x, axis, max(-before, 0), after if after < 0 else None)
            before, after = max(before, 0), max(after, 0)
        if not before and not after:
            continue
        if mode == "constant":
            first, last = (fillers[row, 0], fillers[row, 1]) if fillers.ndim else (fillers, fillers)
            margins = _filled(x, axis, before, first), _filled(x, axis, after, last)
        else:
            margins = _copied_margins(x, axis, before, after, mode)
        x = concatenate([margins[0], x, margins[1]], axis)
    return x


def _filled(x: Tracer, axis: int, width: int, filler: Tracer) -> Tracer:
    return stretch(filler, (*x.shape[:axis], width, *x.shape[axis + 1 :]))


def _copied_margins(
    x: Tracer, axis: int, before: int, after: int, mode: Any
) -> tuple[Tracer, Tracer]:
    """Padding the positions along the axis says which element each place in a margin copies."""
    length = x.shape[axis]
    if length == 0:
        raise ShapeError(f"expected elements to copy along axis {axis}; got shape {x.shape}")
    require_numbers(before + length + after, "the places to copy")
    sources = np.pad(np.arange(length, dtype=np.int64), (before, after), mode)
    first, last = lift(sources[:before]), lift(sources[before + length :])
    return primitive("take", x, first, axis=axis), primitive("take", x, last, axis=axis)


def windows(
    x: Tracer,
    sizes: Sequence[int],
    steps: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Tracer:
    """A view in which each of `axes` counts windows, and a new last axis runs through each window.

    By default the axes are the last `len(sizes)`, and steps and dilations are 1.
    """
    ones = [1] * len(sizes)
    axes = range(x.ndim - len(sizes), x.ndim) if axes is None else axes
    for axis, size, step, dilation in zip(
        axes, sizes, steps or ones, dilations or ones, strict=True
    ):
        if step < 1 or dilation < 1:
            raise ArgumentError(f"expected strides and dilations above 0; got {step}, {dilation}")
        span, length = (size - 1) * dilation + 1, x.shape[axis]
        if span > length:
            raise ShapeError(f"expected a window within the {length} of axis {axis}; got {span}")
        if size == 0:
            count = length // step + 1
            x = reshaped(cut(x, axis, 0, 0), (*x.shape[:axis], count, *x.shape[axis + 1 :], 0))
        else:
            x = primitive("window", x, axis=axis, size=size, step=step, dilation=dilation)
    return x


@operation(np.lib.stride_tricks.sliding_window_view, role="move")
def sliding_window_view(x: Tracer, window_shape: Any, axis: Any = None) -> Tracer:
    sizes = sizes_of(window_shape)
    axes = range(x.ndim) if axis is None else integers(axis, "an axis")
    if len(sizes) != len(axes):
        raise ShapeError(f"expected a window size for each of {len(axes)} axes; got {sizes}")
    return windows(x, sizes, axes=[normalize_axis(each, x.ndim) for each in axes])
