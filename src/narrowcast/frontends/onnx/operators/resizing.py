"""Resize and Upsample: ONNX's many ways to say where each output stands among the inputs."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import normalize_axes
from narrowcast.ops.nn import resizing
from narrowcast.ops.nn.interpolation import CUBIC_SLOPE
from narrowcast.ops.nn.resizing import Rescaling
from narrowcast.trace import Tracer

_NEAREST: dict[str, resizing.Nearest] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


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
    if crops and len(roi) != 2 * len(axes):
        raise ShapeError(f"expected a roi with a start and an end for {len(axes)} axes; got {roi}")
    samplings = []
    for at, (axis, change) in enumerate(zip(axes, changes, strict=True)):
        start, end = roi[at :: len(axes)] if crops else (0, 1)
        if (change.new, change.scale, start, end) != (change.old, 1, 0, 1):
            places = _places(change, start, end, coordinate_transformation_mode)
            samplings.append(resizing.Sampling(axis, places, change.scale if antialias else 1))
    method: resizing.Nearest | resizing.Filter = _NEAREST[nearest_mode]
    if mode != "nearest":
        method = resizing.LINEAR if mode == "linear" else resizing.cubic(cubic_coeff_a)
        method = method._replace(skips_outside=bool(exclude_outside))
    return resizing.resize(x, samplings, method, filler=extrapolation_value if crops else None)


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
) -> list[Rescaling]:
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if sorted([len(scales), len(sizes)]) != [0, len(lengths)]:
        raise ShapeError(
            f"expected either scales or sizes, for {len(lengths)} axes; got {scales} and {sizes}"
        )
    if not all(0 < scale < math.inf for scale in scales) or min(sizes, default=0) < 0:
        raise ArgumentError(f"expected scales above 0, or sizes from 0; got {scales or sizes}")
    if scales:  # In float32, so that a scale of 0.7 makes 7 of 10.
        pairs = zip(lengths, scales, strict=True)
        return [Rescaling(old, int(np.float32(old * scale)), scale) for old, scale in pairs]
    if any(new and not old for old, new in zip(lengths, sizes, strict=True)):
        raise ShapeError(f"expected elements to make sizes {sizes} from; got sizes {lengths}")
    ratios = [new / old if old else 1.0 for old, new in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return [Rescaling(*each) for each in zip(lengths, sizes, ratios, strict=True)]
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [Rescaling(old, int(old * scale + 0.5), scale) for old in lengths]


def _places(change: Rescaling, start: float, end: float, transformation: str) -> resizing.Places:
    """`start` and `end` are the part of the axis that `tf_crop_and_resize` reads."""
    old, new, scale = change
    outputs = change.outputs()
    if not new:
        return outputs
    centred, spread = change.centres_aligned(), change.corners_aligned()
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
