"""Compiled summaries of arrays.

They see every array flat, and a kernel takes its size at run time, so a few kernels serve every
value of every model. Sums are in float64, of values scaled so that their squares cannot overflow.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from narrowcast.api.compiling.programs import Programs, trace_function
from narrowcast.formats import FLOAT64, Data, DType, Format
from narrowcast.formats.rounding import decode
from narrowcast.trace import Stored, stored

_programs = Programs()
_PIECE = 2**19


class Extent(NamedTuple):
    """Magnitudes of the finite elements. Each is 0 if there is none above zero."""

    peak: float = 0.0
    smallest: float = 0.0
    typical: float = 0.0
    """The mean of those above zero."""
    has_inf: bool = False
    unmeasured: int = 0
    """How many elements are Inf or NaN."""


def extent(array: Stored) -> Extent:
    if array.data.size <= 1:  # Most constants are scalars, of any type, and not worth a kernel.
        magnitude = abs(float(decode(*array[:2]).sum()))
        finite = magnitude if math.isfinite(magnitude) else 0.0
        return Extent(finite, finite, finite, math.isinf(magnitude), int(finite != magnitude))
    if not isinstance(array.dtype, Format):
        return Extent()
    peak, smallest, total, count, top, unmeasured = _numbers(
        _extent, (max, min, sum, sum, max, sum), array
    )
    smallest, typical = (smallest, total / count) if count else (0.0, 0.0)
    return Extent(peak, smallest, typical, math.isinf(top), int(unmeasured))


def _extent(x: Any) -> list[Any]:
    magnitude = abs(x.astype(x.dtype.wide))
    is_finite = magnitude < np.inf
    finite = np.where(is_finite, magnitude, 0)
    return [
        finite.max(),
        np.where(finite > 0, finite, np.inf).min(),
        finite.sum(),
        (finite > 0).sum(),
        np.where(magnitude >= 0, magnitude, 0).max(),
        (~is_finite).sum(),
    ]


def relative_error(actual: Stored, expected: Stored, peak: float) -> float | None:
    """Relative L2 for floats, and the share of changed elements for other types.

    `peak` is that of `expected`. None if an element is not finite where the expected one is. Where
    that is not finite, there is nothing to measure against, and the element is left out.
    """
    if actual.data is expected.data or not expected.data.size:
        return 0.0
    if not isinstance(expected.dtype, Format):
        return float(np.mean(actual.data != expected.data))
    difference, reference, spoiled = _numbers(
        _squares, (sum, sum, max), actual, expected, _scale(peak)
    )
    if spoiled:
        return None
    error = math.sqrt(difference / reference) if reference else float(difference > 0)
    return min(error, FLOAT64.max)


def _squares(actual: Any, expected: Any, scale: Any) -> list[Any]:
    actual, expected = _comparable(actual, expected)
    difference, reference = actual * scale - expected * scale, expected * scale
    spoiled = np.where(abs(actual) < np.inf, 0.0, abs(actual)) != 0
    return [(difference * difference).sum(), (reference * reference).sum(), spoiled.any()]


def closeness(actual: Stored, expected: Stored, peak: float) -> tuple[float, float | None]:
    """The largest difference and the cosine, for arrays whose `relative_error` is a number."""
    largest, product, *squares = _numbers(
        _closeness, (max, sum, sum, sum), actual, expected, _scale(peak)
    )
    lengths = math.prod(map(math.sqrt, squares))
    cosine = max(-1.0, min(product / lengths, 1.0)) if 0 < lengths < math.inf else None
    return min(largest, FLOAT64.max), cosine


def _closeness(actual: Any, expected: Any, scale: Any) -> list[Any]:
    actual, expected = _comparable(actual, expected)
    a, b = actual * scale, expected * scale
    return [abs(actual - expected).max(), (a * b).sum(), (a * a).sum(), (b * b).sum()]


def _comparable(actual: Any, expected: Any) -> tuple[Any, Any]:
    actual, expected = actual.astype(FLOAT64), expected.astype(FLOAT64)
    counts = abs(expected) < np.inf
    return np.where(counts, actual, 0), np.where(counts, expected, 0)


def _scale(peak: float) -> Stored:
    return stored(np.array(1 / max(peak, 1e-300) if peak else 1.0))


def converted(array: Stored, dtype: DType) -> Stored:
    if array.dtype == dtype:
        return array
    (flat,) = _run(dtype, lambda x: [x.astype(dtype)], [array])
    return Stored(flat.data.reshape(array.data.shape), dtype)


def _numbers(
    function: Callable[..., list[Any]], totals: Sequence[Callable[..., float]], *arrays: Stored
) -> list[float]:
    """A piece at a time, so that the values in between stay in cache. `totals` join the pieces'."""
    flat = [x._replace(data=x.data.reshape(-1)) for x in arrays]
    pieces = (
        [x._replace(data=x.data[at : at + _PIECE]) if x.data.size > 1 else x for x in flat]
        for at in range(0, flat[0].data.size, _PIECE)
    )
    found = [[as_numbers(x).item() for x in _run(function, function, piece)] for piece in pieces]
    return [
        float(total(each)) for total, each in zip(totals, zip(*found, strict=True), strict=True)
    ]


def as_numbers(x: Stored) -> Data:
    """A view of float32, float64 or integers, which NumPy reads as they are."""
    return x.data.view(f"f{x.data.itemsize}") if isinstance(x.dtype, Format) else x.data


def _run(key: object, function: Callable[..., list[Any]], arrays: list[Stored]) -> list[Stored]:
    flat = [Stored(x.data.reshape(-1), x.dtype) for x in arrays]
    trace = partial(trace_function, lambda tracers: function(*tracers), flat)
    return _programs.for_sizes(key, flat, "cpu", trace, withholds=False)(flat)
