"""Pools over (batch, channels, *space). Sums round once, at the end.

A window is a box, so it is combined one axis at a time. With `overhang`, a last window may hang
over the end of the padding, if it starts before that padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from narrowcast.formats import Format
from narrowcast.ops.core import convert, full, positions, reshaped, widen
from narrowcast.ops.elementwise.arithmetic import maximum, sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isnan
from narrowcast.ops.moving.joining import unstack
from narrowcast.ops.moving.padding import padded, windows
from narrowcast.ops.moving.shapes import along
from narrowcast.ops.nn.sliding import Slide
from narrowcast.ops.reducing.reductions import max_, min_, sum_
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Tracer, lift

_NOWHERE = 2**63 - 1
"""The position of padding, which loses to every real one."""
_SHORT_WINDOW = 8


def max_pool(x: Tracer, slides: Sequence[Slide], *, overhang: bool) -> Tracer:
    values, lowest = _with_lowest(x)
    return convert(_pooled(values, _overhanging(slides, overhang), _peak, lowest), x.dtype)


def max_pool_with_positions(
    x: Tracer, slides: Sequence[Slide], *, overhang: bool
) -> tuple[Tracer, Tracer]:
    """The peaks, and the first place of each in the whole of `x`, counted in row-major order."""
    (values, lowest), slides = _with_lowest(x), _overhanging(slides, overhang)
    peaks, patches = _pooled(values, slides, _peak, lowest), _patches(values, slides, lowest)
    found = (patches == reshaped(peaks, peaks.shape + (1,) * len(slides))) | isnan(patches)
    places = _patches(reshaped(positions(x.size), x.shape), slides, _NOWHERE)
    first = min_(where(found, places, _NOWHERE), tuple(range(x.ndim, patches.ndim)))
    return convert(peaks, x.dtype), first


def average_pool(
    x: Tracer, slides: Sequence[Slide], *, overhang: bool, counts_padding: bool
) -> Tracer:
    """What hangs over the padding is never counted."""
    extended = _overhanging(slides, overhang)
    total = _pooled(widen(x), extended, sum_, 0)
    count = full((), 1, total.dtype)
    for axis, (slide, own) in enumerate(zip(extended, slides, strict=True), start=2):
        require_numbers(slide.places * slide.kernel, "the sizes of the windows")
        starts = np.arange(slide.places) * slide.stride - slide.before
        read = starts[:, None] + np.arange(slide.kernel) * slide.dilation
        if counts_padding:
            counted = read < own.length + own.after
        else:
            counted = (read >= 0) & (read < own.length)
        count = count * along(lift(counted.sum(1)), axis, x.ndim)
    return convert(total / count, x.dtype)


def norm_pool(x: Tracer, slides: Sequence[Slide], power: int, *, overhang: bool) -> Tracer:
    total = _pooled(abs(widen(x)) ** power, _overhanging(slides, overhang), sum_, 0)
    return convert(sqrt(total) if power == 2 else total ** (1 / power), x.dtype)


def _with_lowest(x: Tracer) -> tuple[Tracer, float]:
    """`x` in a type that has a value for padding which is never a peak, and that value."""
    if isinstance(x.dtype, Format):
        return x if x.dtype.has_inf and x.dtype.signed else widen(x), -math.inf
    return x, np.iinfo(x.dtype).min


def _overhanging(slides: Sequence[Slide], overhang: bool) -> Sequence[Slide]:
    def extended(slide: Slide) -> Slide:
        end = slide.before + slide.length
        places = slide._replace(after=slide.after + slide.stride - 1).places
        if (places - 1) * slide.stride >= end:
            places -= 1
        return slide._replace(after=slide.reach(places) - end)

    return list(map(extended, slides)) if overhang else slides


def _pooled(
    x: Tracer, slides: Sequence[Slide], combine: Callable[[Tracer, int], Tracer], filler: float
) -> Tracer:
    x = padded(x, [(slide.before, slide.after) for slide in slides], value=filler)
    for axis, slide in enumerate(slides, start=2):
        x = combine(windows(x, [slide.kernel], [slide.stride], [slide.dilation], [axis]), -1)
    return x


def _peak(rows: Tracer, axis: int) -> Tracer:
    """A short window is written out, so that vectors run across the windows."""
    if rows.shape[axis] > _SHORT_WINDOW:
        return max_(rows, axis)
    return functools.reduce(maximum, unstack(rows, axis=axis))


def _patches(x: Tracer, slides: Sequence[Slide], filler: float) -> Tracer:
    """(batch, channels, *places, *kernel)."""
    _, kernel, strides, dilations, before, after = zip(*slides, strict=True)
    widths = list(zip(before, after, strict=True))
    return windows(padded(x, widths, value=filler), kernel, strides, dilations)
