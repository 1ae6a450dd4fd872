"""Converting between degrees and radians, in float64 and then with one rounding."""

from __future__ import annotations

import math

import numpy as np

from narrowcast.formats import FLOAT64
from narrowcast.ops.core import common_float, convert
from narrowcast.trace import Tracer, operation


@operation(np.deg2rad, np.radians)
def deg2rad(x: Tracer) -> Tracer:
    return convert(convert(x, FLOAT64) * (math.pi / 180), common_float(x))


@operation(np.rad2deg, np.degrees)
def rad2deg(x: Tracer) -> Tracer:
    return convert(convert(x, FLOAT64) * (180 / math.pi), common_float(x))
