"""Convolutions, pools and resizing, over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.formats import wide
from narrowcast.frontends.torch.operators.registry import Sizes, aten
from narrowcast.ir import Trait
from narrowcast.ops.core import positions, reshaped, stretch
from narrowcast.ops.gradients import straight_through
from narrowcast.ops.moving.indexing import take, take_along_axis
from narrowcast.ops.moving.shapes import ravel, squeeze, with_rank
from narrowcast.ops.nn import pools, resizing
from narrowcast.ops.nn.convolution import conv
from narrowcast.ops.nn.layers import with_bias
from narrowcast.ops.nn.sliding import Slide, transposed_convolution
from narrowcast.ops.reducing.reductions import mean
from narrowcast.ops.reducing.sorting import argmax
from narrowcast.trace import Tracer, lift


def _each(values: Sizes | int, rank: int) -> Sizes:
    values = values if isinstance(values, tuple) else (values,)
    return values * rank if len(values) == 1 else values


def _unbatched(result: Tracer, x: Tracer) -> Tracer:
    return reshaped(result, result.shape[-x.ndim :])


@aten("conv1d conv2d conv3d convolution", multiplies=True)
def convolution(
    x: Tracer,
    weight: Tracer,
    bias: Tracer | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sizes = (0,),
) -> Tracer:
    rank, image = weight.ndim - 2, with_rank(x, weight.ndim)
    steps, dilations = _each(stride, rank), _each(dilation, rank)
    if isinstance(padding, str):
        extra = [(size - 1) * step for size, step in zip(weight.shape[2:], dilations, strict=True)]
        widths = [(each // 2, each - each // 2) if padding == "same" else (0, 0) for each in extra]
    else:
        widths = [(each, each) for each in _each(padding, rank)]
    if transposed:
        axes = zip(image.shape[2:], weight.shape[2:], steps, dilations, widths, strict=True)
        slides = [
            Slide(length, size, step, gap, *width).transposed(spare)
            for (length, size, step, gap, width), spare in zip(
                axes, _each(output_padding, rank), strict=True
            )
        ]
        total = transposed_convolution(image, weight, slides, groups=groups)
    else:
        options: dict[str, Any] = {"stride": steps, "padding": widths, "dilation": dilations}
        total = conv(image, weight, groups=groups, dtype=wide(x.dtype), **options)
    return _unbatched(with_bias(total, bias, total.dtype), x)


aten("conv_transpose1d conv_transpose2d conv_transpose3d", multiplies=True)(
    partial(convolution, transposed=True)
)


def _slides(
    x: Tracer, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> list[Slide]:
    settings = kernel, stride or kernel, dilation, padding, padding
    return list(map(Slide, x.shape[2:], *(_each(each, x.ndim - 2) for each in settings)))


def _max_pool(
    rank: int,
    has_indices: bool,
    x: Tracer,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    """The first of several peaks gets all of the derivative."""
    image = with_rank(x, rank + 2)
    slides = _slides(image, kernel_size, stride, padding, dilation)
    peaks, places = pools.max_pool_with_positions(image, slides, overhang=ceil_mode)
    peaks = _unbatched(straight_through(peaks, take(ravel(image), places, mode="clip")), x)
    return (peaks, _unbatched(places % math.prod(image.shape[2:]), x)) if has_indices else peaks


def _average_pool(
    rank: int,
    x: Tracer,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tracer:
    image = with_rank(x, rank + 2)
    slides = _slides(image, kernel_size, stride, padding)
    means = pools.average_pool(image, slides, overhang=ceil_mode, counts_padding=count_include_pad)
    return _unbatched(means, x)


def _adaptive_windows(length: int, count: int) -> tuple[Tracer, Tracer]:
    """The places in each window, where a short one repeats its last; and which are not repeats."""
    starts = np.arange(count)[:, None] * length // count
    ends = -(np.arange(1, count + 1)[:, None] * -length // count)
    places = starts + np.arange((ends - starts).max())
    return lift(np.minimum(places, ends - 1)), lift(places < ends)


def _adaptive_average(rank: int, x: Tracer, output_size: Sizes) -> Tracer:
    for axis, count in enumerate(_each(output_size, rank), start=x.ndim - rank):
        length, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
        if length % count == 0:
            x = mean(reshaped(x, (*before, count, length // count, *after)), axis + 1)
        else:
            places, inside = _adaptive_windows(length, count)
            inside = reshaped(inside, (*inside.shape, *[1] * len(after)))
            x = mean(take(x, places, axis), axis + 1, where=inside)
    return x


def _adaptive_max(rank: int, x: Tracer, output_size: Sizes) -> tuple[Tracer, Tracer]:
    """From the last axis to the first, so that the first of several peaks is chosen."""
    space = x.shape[-rank:]
    found = stretch(reshaped(positions(math.prod(space)), space), x.shape)
    for axis, count in reversed([*enumerate(_each(output_size, rank), start=x.ndim - rank)]):
        places = _adaptive_windows(x.shape[axis], count)[0]
        windows = take(x, places, axis), take(found, places, axis)
        best = argmax(windows[0], axis + 1, keepdims=True)
        x, found = (squeeze(take_along_axis(each, best, axis + 1), axis + 1) for each in windows)
    return x, found


def _upsampled(
    method: resizing.Filter | Callable[[resizing.Rescaling], resizing.Places],
    antialiases: bool,
    x: Tracer,
    output_size: Sizes | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
) -> Tracer:
    """`method` is a filter, or gives the places whose floors are the nearest."""
    samplings = []
    for axis in range(2, x.ndim):
        old = x.shape[axis]
        scale = scale_factors[axis - 2] if scale_factors else None
        new = output_size[axis - 2] if output_size else math.floor(old * (scale or 1))
        change = resizing.Rescaling(old, new, scale or new / old)
        if not isinstance(method, resizing.Filter):
            places = method(change)
        elif antialiases and align_corners:  # PyTorch takes only the scale from the corners.
            change = change._replace(scale=(new - 1) / (old - 1) if min(old, new) > 1 else math.inf)
            places = change.centres_aligned()
        else:
            places = change.corners_aligned() if align_corners else change.centres_aligned()
        samplings.append(resizing.Sampling(axis, places, change.scale if antialiases else 1))
    how = method if isinstance(method, resizing.Filter) else np.floor
    return resizing.resize(x, samplings, how, filler=None)


def _nearest(shift: float, change: resizing.Rescaling) -> resizing.Places:
    """In float32, as PyTorch finds them."""
    places = (change.outputs().astype(np.float32) + shift) * np.float32(1 / change.scale)
    return places.astype(np.float64)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    aten(f"max_pool{_rank}d", traits=Trait.CHOICE)(partial(_max_pool, _rank, False))
    aten(f"max_pool{_rank}d_with_indices", traits=Trait.CHOICE)(partial(_max_pool, _rank, True))
    aten(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    aten(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(partial(_adaptive_average, _rank))
    aten(f"adaptive_max_pool{_rank}d", traits=Trait.CHOICE)(partial(_adaptive_max, _rank))
    for _name, _shift in (("upsample_nearest", 0), ("_upsample_nearest_exact", 0.5)):
        aten(f"{_name}{_rank}d", role="move")(partial(_upsampled, partial(_nearest, _shift), False))
    aten(f"upsample_{_linear}{_rank}d")(partial(_upsampled, resizing.LINEAR, False))
aten("upsample_bicubic2d")(partial(_upsampled, resizing.cubic(-0.75), False))
for _name, _filter in (("bilinear", resizing.LINEAR), ("bicubic", resizing.cubic(-0.5))):
    aten(f"_upsample_{_name}2d_aa")(partial(_upsampled, _filter._replace(skips_outside=True), True))
