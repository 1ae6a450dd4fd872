"""Scales and codes for operands in 8 bits. A value is its code times the scale of its tensor."""

import math

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import Format
from narrowcast.formats.rounding import round_to
from narrowcast.frontends.onnx.write.weights import Values, extremes, rounded


def stored_scale(scale: float, fmt: Format, operands: Format, name: str) -> Values:
    """ONNX gives a scale the type of its tensor. It is rounded up, so that no more is clipped."""
    if not (math.isfinite(scale) and scale >= 0):
        raise ArgumentError(
            f"expected a finite scale that is not negative for {name!r}; got {scale}"
        )
    largest = round_to(np.array(fmt.max / operands.max), fmt, "down")
    return np.asarray(np.minimum(round_to(np.array(scale or 1.0), fmt, "up"), largest), fmt.dtype)


def weight_scale(weight: Values, fmt: Format, operands: Format, name: str) -> Values:
    """The scale that makes a weight's largest magnitude, in `fmt`, the largest code."""
    largest = rounded(np.array(extremes(weight).largest), fmt, clamp=True)
    return stored_scale(float(largest) / operands.max, fmt, operands, name)


def codes_of(weight: Values, scale: Values, fmt: Format, operands: Format) -> Values:
    steps = rounded(weight, fmt, clamp=True).astype(np.float32) / scale.astype(np.float32)
    return rounded(np.clip(steps, -operands.max, operands.max), operands)
