"""The powers of two by which a loss can be multiplied, for its gradients to meet the tolerance.

Too small a scale loses them below the format's range, and too large a one overflows. So those that
work are one run, whose top is near where the largest value on the way back meets the format's.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.training.program import GradientProgram
from narrowcast.analysis.verdict.comparison import Comparison

FURTHEST = 32
"""No exponent beyond this is tried, either way."""
_PATIENCE = 4
"""How many finite scales are tried below the top, before none is said to work."""

Exponents = tuple[int, int]


def working_exponents(
    comparison: Comparison, samples: Iterable[Any], tolerance: float, headroom: float
) -> Exponents | None:
    """The least and the greatest for all the samples. `headroom` is the least at a scale of 1."""
    top = math.floor(math.log2(min(max(headroom, 2.0**-FURTHEST), 2.0**FURTHEST)))
    found: Exponents | None = (-FURTHEST, min(top + 1, FURTHEST))
    for sample in samples:
        found = found and _within(found, _errors(comparison, sample), tolerance)
    return found


def _within(bounds: Exponents, error: Callable[[int], float], tolerance: float) -> Exponents | None:
    (low, high), finite = bounds, 0
    while error(high) > tolerance:
        finite += error(high) < math.inf
        if finite > _PATIENCE or high == low:
            return None
        high -= 1
    if error(low) > tolerance:
        low += bisect_left(range(low, high), True, key=lambda x: error(x) <= tolerance)
    return low, high


def _errors(comparison: Comparison, sample: Any) -> Callable[[int], float]:
    """The error of one sample's gradients, by the exponent of the scale."""
    run, asked = comparison.run(sample), list[float]()
    program, standard = run.program, comparison.standard(run)
    assert isinstance(program, GradientProgram)
    program = program.narrowed(comparison.narrowing) if comparison.narrowing else program
    runs = program.at_scales(sample, iter(asked.pop, None))

    @cache
    def error(exponent: int) -> float:
        asked.append(2.0**exponent)
        case = standard.case(next(runs))
        with np.errstate(all="ignore"):
            unscaled = {name: np.ldexp(x, -exponent) for name, x in case.narrow.items()}
        return severity(standard.score(case._replace(narrow=unscaled)).error)

    return error
