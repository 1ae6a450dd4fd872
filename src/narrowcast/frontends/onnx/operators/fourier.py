"""Fourier transforms, as matrix products. They work wide, and round once.

A signal's last axis holds a real number, or a real and an imaginary part. A short signal meets one
matrix. A long one is split by its factors (Cooley and Tukey), or if its length is prime, turned
into a convolution whose length is a power of two (Bluestein), so memory stays linear.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import DType
from narrowcast.frontends.onnx.operators.arguments import single
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, normalize_axis, reshaped, widen
from narrowcast.ops.elementary import sin
from narrowcast.ops.moving.padding import padded, windows
from narrowcast.ops.moving.shapes import concatenate, moveaxis, stack, swapaxes
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Tracer, lift

Steps = np.ndarray[Any, np.dtype[np.int64]]

_LARGEST_MATRIX = 128


@operator("DFT", since=20)
def fourier_transform(
    x: Tracer, length: int | None = None, axis: int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tracer:
    axis = normalize_axis(single(axis, "the axis"), x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError(f"expected an axis before the last, which holds the parts; got {axis}")
    signal = moveaxis(widen(x), axis, -2)
    natural = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = natural if length is None else single(length, "the length")
    result = (_inverse if inverse else _forward)(signal, size, onesided)
    return convert(moveaxis(result, -2, axis), x.dtype)


@operator("DFT", since=17)
def fourier_transform_of_second_axis(
    x: Tracer, length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tracer:
    return fourier_transform(x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def short_time_transform(
    x: Tracer,
    step: int,
    window: Tracer | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tracer:
    # PyTorch leaves out the last axis of a real signal.
    signal = widen(x[..., None] if x.ndim == 2 else x)
    if signal.ndim != 3:
        raise ShapeError(f"expected a signal (batch, length, parts); got shape {x.shape}")
    natural = signal.shape[1] if window is None else window.size
    size = natural if length is None else single(length, "the frame length")
    frames = swapaxes(windows(signal, [size], [single(step, "the step")], axes=[1]), -1, -2)
    if window is not None:
        if window.shape != (size,):
            raise ShapeError(f"expected a window of {size} weights; got shape {window.shape}")
        frames = frames * widen(window)[:, None]
    return convert(_forward(frames, size, onesided), x.dtype)


def cosine(steps: Steps, period: int) -> Tracer:
    """cos(2 pi steps / period) in float64. Reducing the integers makes 0 and 1 exact."""
    distance = np.minimum(steps % period, -steps % period)
    return sin(lift((period - 4 * distance) / period * (math.pi / 2)))


def _forward(signal: Tracer, size: int, onesided: int) -> Tracer:
    if onesided and signal.shape[-1] == 2:
        raise ArgumentError("expected a real signal for a one-sided transform; got a complex one")
    return _transform(_fitted(signal, size), size // 2 + 1 if onesided else size)


def _inverse(spectrum: Tracer, size: int, onesided: int) -> Tracer:
    if onesided:  # The missing half is the conjugate of the mirror image.
        half = _complex(_fitted(spectrum, size // 2 + 1))
        spectrum = concatenate([half, _conjugate(half[..., (size - 1) // 2 : 0 : -1, :])], -2)
    signal = _conjugate(_transform(_conjugate(_fitted(spectrum, size)), size)) / size
    return signal[..., :1] if onesided else signal


def _fitted(signal: Tracer, size: int) -> Tracer:
    """The signal, cut or padded with zeros."""
    if size < 1 or signal.shape[-1] not in (1, 2):
        raise ShapeError(
            f"expected a length above 0 and 1 or 2 parts; got {size} and {signal.shape[-1]}"
        )
    return padded(signal, [(0, size - signal.shape[-2]), (0, 0)])


def _transform(signal: Tracer, bins: int) -> Tracer:
    """The first `bins` frequencies."""
    size = signal.shape[-2]
    if size <= _LARGEST_MATRIX:
        return _by_matrix(signal, bins)
    require_numbers(4 * size, "the roots of unity")
    factor = next(at for at in range(math.isqrt(size), 0, -1) if size % at == 0)
    spectrum = _by_convolution(signal) if factor == 1 else _by_factors(signal, factor)
    return spectrum[..., :bins, :]


def _by_matrix(signal: Tracer, bins: int) -> Tracer:
    *batch, size, parts = signal.shape
    roots = _roots(np.outer(np.arange(size), np.arange(bins)), size, signal.dtype)
    times_i = stack([-roots[..., 1], roots[..., 0]], -1)
    matrix = reshaped(stack([roots, times_i][:parts], 1), (size * parts, bins * 2))
    return reshaped(reshaped(signal, (math.prod(batch), size * parts)) @ matrix, (*batch, bins, 2))


def _by_factors(signal: Tracer, rows: int) -> Tracer:
    *batch, size, parts = signal.shape
    columns = size // rows
    down = _transform(swapaxes(reshaped(signal, (*batch, rows, columns, parts)), -2, -3), rows)
    twiddles = _roots(np.outer(np.arange(columns), np.arange(rows)), size, signal.dtype)
    across = _transform(swapaxes(_product(down, twiddles), -2, -3), columns)
    return reshaped(swapaxes(across, -2, -3), (*batch, size, 2))


def _by_convolution(signal: Tracer) -> Tracer:
    """Since 2 n k = n**2 + k**2 - (k - n)**2, the transform is a convolution between two chirps."""
    size = signal.shape[-2]
    room = 1 << (2 * size - 2).bit_length()
    lags = np.minimum(np.arange(room), np.arange(room, 0, -1))
    chirp = _roots(np.arange(size) ** 2, 2 * size, signal.dtype)
    response = _transform(_roots(-(lags**2), 2 * size, signal.dtype), room)
    spectrum = _transform(_fitted(_product(_complex(signal), chirp), room), room)
    return _product(_inverse(_product(spectrum, response), room, 0)[..., :size, :], chirp)


def _roots(steps: Steps, period: int, dtype: DType) -> Tracer:
    """exp(-2 pi i steps / period)."""
    parts = cosine(steps, period), cosine(4 * steps + period, 4 * period)
    return convert(stack(parts, -1), dtype)


def _complex(x: Tracer) -> Tracer:
    return padded(x, [(0, 2 - x.shape[-1])])


def _conjugate(x: Tracer) -> Tracer:
    return concatenate([x[..., :1], -x[..., 1:]], -1)


def _product(a: Tracer, b: Tracer) -> Tracer:
    real = a[..., 0] * b[..., 0] - a[..., 1] * b[..., 1]
    return stack([real, a[..., 0] * b[..., 1] + a[..., 1] * b[..., 0]], -1)
