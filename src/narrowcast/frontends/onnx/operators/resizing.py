"""Resize and Upsample.

Scales are known at import, so NumPy works out there which elements each output reads, and with
which weights. The program only gathers and adds, one axis at a time, and rounds once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.formats import Format
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.operators.interpolation import (
    CUBIC_SLOPE,
    cubic_beyond_one,
    cubic_within_one,
    total_of,
)
from narrowcast.frontends.onnx.read.extent import MOST_UNROLLED, require_at_most
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, full, normalize_axes, primitive, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.whole_numbers import rint
from narrowcast.ops.moving.shapes import along
from narrowcast.ops.reducing.accumulation import mean_type
from narrowcast.support.limits import require_numbers
from narrowcast.trace import Tracer, lift

Reals = NDArray[np.float64]

_NEAREST: dict[str, Callable[[NDArray[np.float32]], Any]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Change(NamedTuple):
    """How the length of one axis changes."""

    old: int
    new: int
    scale: float
    start: float = 0.0
    end: float = 1.0
    """The part of the axis that `tf_crop_and_resize` reads."""


@operator("Resize", since=11)
def resize(
    x: Tracer,
    roi: tuple[float, ...] = (),
    scales: tuple[float, ...] = (),
    sizes: tuple[int, ...] = (),
    *,
    antialias: int = 0,
    axes: tuple[int, ...] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = CUBIC_SLOPE,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tracer:
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("nearest_mode", nearest_mode, _NEAREST)
    axes = normalize_axes(axes, x.ndim)
    changes = _changes([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops:
        changes = _cropped(changes, roi)

    result = x if mode == "nearest" else widen(convert(x, mean_type(x.dtype)))
    outside = []
    for axis, change in zip(axes, changes, strict=True):
        if change == _Change(change.old, change.old, 1.0):
            continue
        places = _places(change, coordinate_transformation_mode)
        if crops:
            outside.append(along(lift((places < 0) | (places > change.old - 1)), axis, x.ndim))
        if mode == "nearest":
            # Scales are float32, and only in float32 is 1 / (1 / 3) the 3 that was meant.
            result = _at(result, axis, _NEAREST[nearest_mode](places.astype(np.float32)))
            continue
        indices, weights = _taps(places, mode, change.scale if antialias else 1, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((indices >= 0) & (indices < change.old))
        result = _blended(result, axis, indices, weights)
    for mask in outside:
        result = where(mask, full((), extrapolation_value, result.dtype), result)
    if mode != "nearest" and not isinstance(x.dtype, Format):
        result = rint(result)
    return convert(result, x.dtype)


@operator("Resize", since=10)
@operator("Upsample")
def upsample(x: Tracer, scales: tuple[float, ...], *, mode: str = "nearest") -> Tracer:
    """These versions do not say how to round. In onnxruntime, an axis that shrinks rounds up."""
    if mode == "nearest":
        shrinking = tuple(min(scale, 1.0) for scale in scales)
        x = resize(
            x, (), shrinking, coordinate_transformation_mode="asymmetric", nearest_mode="ceil"
        )
        scales = tuple(max(scale, 1.0) for scale in scales)
    mode = mode.replace("bilinear", "linear")
    return resize(
        x, (), scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor"
    )


def _changes(
    lengths: list[int], scales: tuple[float, ...], sizes: tuple[int, ...], policy: str
) -> list[_Change]:
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if sorted([len(scales), len(sizes)]) != [0, len(lengths)]:
        raise ShapeError(
            f"expected either scales or sizes, for {len(lengths)} axes; got {scales} and {sizes}"
        )
    if not all(0 < scale < math.inf for scale in scales) or min(sizes, default=0) < 0:
        raise ArgumentError(f"expected scales above 0, or sizes from 0; got {scales or sizes}")
    if scales:  # In float32, so that a scale of 0.7 makes 7 of 10.
        pairs = zip(lengths, scales, strict=True)
        return [_Change(old, int(np.float32(old * scale)), scale) for old, scale in pairs]
    if any(new and not old for old, new in zip(lengths, sizes, strict=True)):
        raise ShapeError(f"expected elements to make sizes {sizes} from; got sizes {lengths}")
    ratios = [new / old if old else 1.0 for old, new in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return [_Change(*each) for each in zip(lengths, sizes, ratios, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Change(old, int(old * scale + 0.5), scale) for old in lengths]


def _cropped(changes: list[_Change], roi: tuple[float, ...]) -> list[_Change]:
    count = len(changes)
    if len(roi) != 2 * count:
        raise ShapeError(f"expected a roi with a start and an end for {count} axes; got {roi}")
    return [each._replace(start=roi[at], end=roi[count + at]) for at, each in enumerate(changes)]


def _places(change: _Change, transformation: str) -> Reals:
    """Where each output stands among the inputs."""
    old, new, scale, start, end = change
    require_numbers(new, "the places of the outputs")
    outputs = np.arange(new, dtype=np.float64)
    if not new:
        return outputs
    centred = (outputs + 0.5) / scale - 0.5
    spread = outputs * (old - 1) / max(new - 1, 1)
    cropped = spread * (end - start) if new > 1 else outputs + (end - start) * (old - 1) / 2
    formulas = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + (old - new / scale) / 2,
        "pytorch_half_pixel": centred if new > 1 else outputs,
        "align_corners": spread,
        "asymmetric": outputs / scale,
        "tf_half_pixel_for_nn": (outputs + 0.5) / scale,
        "tf_crop_and_resize": cropped + start * (old - 1),
    }
    require_choice("coordinate_transformation_mode", transformation, formulas)
    return formulas[transformation]


def _taps(places: Reals, mode: str, scale: float, slope: float) -> tuple[Reals, Reals]:
    """Indices and weights, with a row for each tap. A `scale` under 1 widens the kernel."""
    scale = min(scale, 1) if places.size else 1
    radius = math.ceil((1 if mode == "linear" else 2) / scale)
    require_at_most(MOST_UNROLLED, 2 * radius, "inputs to blend along an axis")
    require_numbers(2 * radius * places.size, "the weights")
    indices = np.floor(places) + np.arange(1 - radius, radius + 1, dtype=np.float64)[:, None]
    distances = abs(indices - places) * scale
    if mode == "linear":
        return indices, np.maximum(1 - distances, 0)
    far = cubic_beyond_one(np.minimum(distances, 2), slope)
    return indices, np.where(distances < 1, cubic_within_one(distances, slope), far)


def _blended(x: Tracer, axis: int, indices: Reals, weights: Reals) -> Tracer:
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals)
    terms = [
        _at(x, axis, row) * along(convert(lift(factors), x.dtype), axis, x.ndim)
        for row, factors in zip(indices, weights, strict=True)
    ]
    return total_of(terms)


def _at(x: Tracer, axis: int, indices: Reals) -> Tracer:
    """An index beyond an end reads that end."""
    return primitive("take", x, lift(indices.astype(np.int64)), axis=axis)
