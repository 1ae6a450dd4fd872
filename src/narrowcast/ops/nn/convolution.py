"""Convolution, as one product that reads its image through sliding windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import BOOL, Format, FormatLike
from narrowcast.formats.units import AccumulatorLike, find_unit
from narrowcast.ir import Trait, Windows
from narrowcast.ir.primitives import check_shape
from narrowcast.ops.core import common_type, convert, full, integer, integers, widen
from narrowcast.ops.moving.padding import Widths, padded, windows
from narrowcast.ops.moving.rearranging import flip
from narrowcast.ops.moving.shapes import as_arrays, ravel, sizes_of, with_rank
from narrowcast.ops.reducing.products import contract, factors
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.trace import Tracer, operation


@operation(traits=Trait.CONTINUOUS)
def conv(
    x: Tracer,
    w: Tracer,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    accumulate: AccumulatorLike | None = None,
    dtype: FormatLike | None = None,
) -> Tracer:
    """Slide the filters `w` over `x`, as a network's layer does: the filters are not flipped.

    `x` is (batch, channels, *space) and `w` is (filters, channels / groups, *kernel). `stride` and
    `dilation` are one integer or one for each spatial axis. So is `padding`, in which an axis may
    also have a (before, after) pair. `accumulate` and `dtype` are as in `matmul`; the terms of each
    sum run through the channels, and for each channel through the kernel in row-major order.
    """
    groups = integer(groups, "the number of groups")
    _check_shapes(x, w, groups)
    rank = x.ndim - 2
    steps = integers(_for_each_axis(stride, rank, "stride"), "a stride")
    dilations = integers(_for_each_axis(dilation, rank, "dilation"), "a dilation")
    unit = find_unit(accumulate)
    x, w = (x, w) if unit and unit.takes(x.dtype, w.dtype) else as_arrays(x, w)
    default = common_type(x, w)
    if isinstance(x.dtype, Format) and not x.dtype.zero:
        x = widen(x)  # The padding needs a zero.

    prologue = Windows(tuple(_widths(padding, rank)), tuple(steps), tuple(dilations), groups)
    _check_room(x, w, prologue)
    w, x, adding, result = factors(w, x, default if dtype is None else dtype, accumulate)
    return convert(contract(adding, w, x, prologue=prologue), result)


def _check_room(x: Tracer, w: Tracer, prologue: Windows) -> None:
    sizes = prologue.padded(x.shape)[2:], prologue.spans(w.shape)
    axes = zip(prologue.strides, prologue.dilations, *sizes, strict=True)
    for axis, (step, dilation, length, span) in enumerate(axes, start=2):
        if step < 1 or dilation < 1:
            raise ArgumentError(f"expected strides and dilations above 0; got {step}, {dilation}")
        if span > length:
            raise ShapeError(f"expected a window within the {length} of axis {axis}; got {span}")
    check_shape(prologue.padded(x.shape))


def _check_shapes(x: Tracer, w: Tracer, groups: int) -> None:
    if x.ndim < 3 or w.ndim != x.ndim or 0 in w.shape[2:]:
        raise ShapeError(
            "expected shapes (batch, channels, *space) and (filters, channels / groups, *kernel); "
            f"got {x.shape} and {w.shape}"
        )
    if groups < 1 or w.shape[0] % groups:
        raise ShapeError(f"expected groups that divide the {w.shape[0]} filters; got {groups}")
    if x.shape[1] != w.shape[1] * groups:
        raise ShapeError(
            f"expected {w.shape[1] * groups} channels for filters of shape {w.shape} with "
            f"groups={groups}; got shape {x.shape}"
        )


def _for_each_axis(setting: Any, rank: int, name: str) -> tuple[Any, ...]:
    if not isinstance(setting, tuple):
        return (setting,) * rank
    if len(setting) != rank:
        raise ArgumentError(f"expected one {name}, or one for each of {rank} axes; got {setting}")
    return setting


def _widths(padding: Any, rank: int) -> Widths:
    widths = [sizes_of(each) for each in _for_each_axis(padding, rank, "padding")]
    if any(len(each) not in (1, 2) for each in widths):
        raise ArgumentError(f"expected integers or (before, after) pairs as padding; got {padding}")
    return [(each[0], each[-1]) for each in widths]


@operation(np.correlate)
def correlate(a: Tracer, v: Tracer, mode: str = "valid") -> Tracer:
    a, v = _vectors(a, v)
    return flip(_slide(v, a, mode)) if v.size > a.size else _slide(a, v, mode)


@operation(np.convolve)
def convolve(a: Tracer, v: Tracer, mode: str = "full") -> Tracer:
    a, v = _vectors(a, v)
    return _slide(v, flip(a), mode) if v.size > a.size else _slide(a, flip(v), mode)


def _vectors(a: Tracer, v: Tracer) -> list[Tracer]:
    if max(a.ndim, v.ndim) > 1 or not a.size or not v.size:
        raise ShapeError(f"expected two vectors with elements; got {a.shape} and {v.shape}")
    return [ravel(x) for x in as_arrays(a, v)]


def _slide(signal: Tracer, kernel: Tracer, mode: str) -> Tracer:
    """NumPy leaves out the terms past the ends, so an infinite kernel must not meet a padded 0."""
    size = kernel.size
    modes = {"valid": (0, 0), "same": (size // 2, (size - 1) // 2), "full": (size - 1, size - 1)}
    if mode not in modes:
        raise ArgumentError(f"mode must be 'valid', 'same' or 'full'; got {mode!r}")
    if mode == "valid" or not isinstance(kernel.dtype, Format):
        return ravel(conv(with_rank(signal, 3), with_rank(kernel, 3), padding=[modes[mode]]))
    terms = windows(padded(widen(signal), [modes[mode]]), [size]) * widen(kernel)
    inside = windows(padded(full(signal.shape, True, BOOL), [modes[mode]]), [size])
    return sum_(terms, -1, kernel.dtype, where=inside)
