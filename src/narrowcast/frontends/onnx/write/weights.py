"""Round weights as `narrow` rounds constants, and store them in ONNX tensors."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from narrowcast.api.compiling.jit import jit
from narrowcast.formats import FLOAT32, FLOAT64, DType, Format
from narrowcast.formats.rounding import round_to
from narrowcast.ir import Node
from narrowcast.support.memory import release_pages
from narrowcast.transforms.precision.options import quantized

Elements = NDArray[Any]

PIECE = 2**20
"""How many elements of a weight are worked on at a time."""


class Extremes(NamedTuple):
    largest: float
    """The largest finite magnitude."""
    has_infinity: bool
    least: float
    """The least value, with its sign."""


def numpy_type(dtype: DType) -> np.dtype[Any]:
    """Every type that ONNX has, NumPy or ml_dtypes has too."""
    found = dtype.dtype if isinstance(dtype, Format) else dtype
    assert found is not None
    return found


def values_of(literal: Node) -> Elements:
    """A view of a constant, in the NumPy or ml_dtypes type that ONNX knows it by."""
    data: Elements = literal["value"].data
    return data.view(numpy_type(literal.dtype))


def pieces(values: Elements) -> Iterator[Elements]:
    """The elements in order. If they are in a mapped file, each piece's pages are given back."""
    flat = values.reshape(-1)
    for start in range(0, flat.size, PIECE):
        yield flat[start : start + PIECE]
        release_pages(flat)


def extremes(values: Elements) -> Extremes:
    return combined(map(_extremes, pieces(values)))


def combined(parts: Iterable[Extremes]) -> Extremes:
    largest, infinities, least = zip(Extremes(0.0, False, np.inf), *parts, strict=True)
    return Extremes(max(largest), any(infinities), min(least))


def _extremes(values: Elements) -> Extremes:
    if values.dtype not in (FLOAT32.dtype, FLOAT64.dtype):
        values = values.astype(np.float32)
    least = float(np.fmin.reduce(values, initial=np.inf))
    largest = max(values.max(initial=0), -least)
    if np.isfinite(largest):
        return Extremes(float(largest), False, least)
    finite = np.abs(values).max(initial=0, where=np.isfinite(values))
    return Extremes(float(finite), bool(np.isinf(values).any()), least)


def rounded(values: Elements, fmt: Format, *, clamp: bool = False) -> Elements:
    """One rounding to nearest. With `clamp`, a finite value stays finite."""
    if values.dtype == np.float64:  # ml_dtypes would go through float32, and round twice.
        exact = np.where(np.isinf(values), values, round_to(values, fmt, saturate=clamp))
        return exact.astype(fmt.dtype)
    values = values.astype(np.float32, copy=False)
    if clamp:
        values = np.where(np.isinf(values), values, np.clip(values, -fmt.max, fmt.max))
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(fmt.dtype)


def lifted(values: Elements, fmt: Format) -> Elements:
    """Positive values, rounded to nearest but never to zero."""
    return rounded(np.maximum(values.astype(np.float64), fmt.smallest_positive), fmt)


def codes_of(values: Elements, scale: float, fmt: Format, codes: Format) -> Elements:
    return np.asarray(_quantized(rounded(values, fmt, clamp=True), scale, codes))


_quantized = jit(quantized, static_argnames="fmt", device="cpu")


def tensor_of(values: Elements, name: str = "") -> TensorProto:
    return numpy_helper.from_array(values, name)
