"""The windows and filter banks of signal processing, found in float64 and rounded once."""

from __future__ import annotations

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.frontends.onnx.operators.arguments import single
from narrowcast.frontends.onnx.operators.fourier import cosine
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ops.core import convert
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Tracer, lift


@operator("HannWindow", since=17)
def hann(size: int, *, periodic: int = 1, output_datatype: int = 1) -> Tracer:
    return _sum_of_cosines((0.5, -0.5), size, periodic, output_datatype)


@operator("BlackmanWindow", since=17)
def blackman(size: int, *, periodic: int = 1, output_datatype: int = 1) -> Tracer:
    return _sum_of_cosines((0.42, -0.5, 0.08), size, periodic, output_datatype)


@operator("HammingWindow", since=29)
def hamming(
    size: int,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
) -> Tracer:
    return _sum_of_cosines((alpha, -beta), size, periodic, output_datatype)


@operator("HammingWindow", since=17)
def hamming_unrounded(size: int, *, periodic: int = 1, output_datatype: int = 1) -> Tracer:
    return _sum_of_cosines((25 / 46, -21 / 46), size, periodic, output_datatype)


def _sum_of_cosines(weights: tuple[float, ...], size: int, periodic: int, code: int) -> Tracer:
    size = single(size, "the size")
    period = size if periodic else size - 1
    if period < 1:
        raise ArgumentError(f"expected a window of {1 if periodic else 2} or more; got {size}")
    require_numbers(size, "the window")
    terms = (weight * cosine(np.arange(size) * at, period) for at, weight in enumerate(weights))
    return convert(sum(terms, lift(0)), element_type(code))


@operator("MelWeightMatrix", since=17)
def mel_weights(
    bands: int,
    dft_length: int,
    sample_rate: int,
    lower_edge: float,
    upper_edge: float,
    *,
    output_datatype: int = 1,
) -> Tracer:
    """Triangles whose corners are evenly spaced in mels, and then moved down to whole bins."""
    given = bands, dft_length, sample_rate, lower_edge, upper_edge
    bands, dft_length, sample_rate, *edges = (single(each, "an argument") for each in given)
    if min(bands, dft_length, sample_rate) < 1 or not 0 <= edges[0] <= edges[1] <= sample_rate / 2:
        raise ArgumentError(
            f"expected positive sizes, and edges in order up to half the sample rate; got {given}"
        )
    require_numbers((bands + 2) * (dft_length // 2 + 1), "the matrix")
    lowest, highest = np.log1p(np.divide(edges, 700))
    mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
    corners = (dft_length + 1) * 700 * np.expm1(mels) // sample_rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(dft_length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.select([bins < peak, bins > peak], [rising, falling], 1).clip(0)
    return convert(lift(weights), element_type(output_datatype))
