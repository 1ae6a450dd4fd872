"""How far an observed value lies from the unrounded one, beside how far rounding takes it.

Invariant: every limit is a multiple of a size that was measured on this value, for this sample.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.measure.metric import as_rows
from narrowcast.formats import Data

SLACK = 1.5
"""For the ways in which an engine's kernels are not ours. True values come to about 1."""

LOCAL = 8.0
"""The limit for one row or column. There are many, and each has few directions to vary in."""


class Distance(NamedTuple):
    observed: float | None
    """Relative L2 from the unrounded value, or the share of changed integers. None for NaN."""
    rounding: float
    """The same for the runs that round."""
    excess: float
    """As a multiple of the limit, at the worst place. Up to 1 is explained."""
    place: str = ""
    """In words, where that is, unless it is the whole value."""


def of_floats(observed: Data, centre: Data, runs: Sequence[Data], largest: float) -> Distance:
    """The first of `runs` rounds for real, and the others at random. Inf counts as `largest`."""
    if not centre.size:
        return Distance(0.0, 0.0, 0.0)
    may_be_nan = np.logical_or.reduce([np.isnan(x) for x in (centre, *runs)])
    if strays := np.count_nonzero(np.isnan(observed) & ~may_be_nan):
        return Distance(None, 0.0, math.inf, f"it has {strays} NaN where rounding gives none")
    if missing := np.count_nonzero(np.isnan(centre) & ~np.isnan(observed)):
        return Distance(None, 0.0, math.inf, f"it has {missing} numbers in place of NaN")

    def bounded(x: Data) -> Data:
        return as_rows(np.where(may_be_nan, 0, x).astype(np.float64).clip(-largest, largest))

    middle = bounded(centre)
    scale = max(float(abs(middle).max(initial=0)), 1e-300)
    residual, real, *random = ((bounded(x) - middle) / scale for x in (observed, *runs))
    length = float(np.linalg.norm(middle / scale)) or 1.0
    found, usual = np.square(residual), sum(map(np.square, random)) / len(random)
    radius = math.sqrt(max(np.sum(usual), np.square(real).sum()))
    excess, place = _ratio(math.sqrt(found.sum()), radius) / (SLACK * _chance(random)), ""
    for axis, noun in ((1, "row"), (0, "column")):
        sizes = np.maximum(np.sum(usual, axis), np.square(real).sum(axis))
        sizes = np.maximum(sizes, max(np.median(sizes), sizes.mean() / 100))
        if sizes.size > 1 and radius:
            ratios = np.sqrt(found.sum(axis) / sizes) / LOCAL
            if ratios.max() > excess:
                excess, place = float(ratios.max()), f"it is worst in {noun} {ratios.argmax()}"
    distance = min(math.sqrt(found.sum()) / length, 1e300)
    return Distance(distance, radius / length, excess, place)


def of_integers(observed: Data, centre: Data, runs: Sequence[Data]) -> Distance:
    """An element may differ where some run changes it. Near ties are many if the runs show many."""
    changed = [x != centre for x in runs]
    is_stray = (observed != centre) & ~np.logical_or.reduce(changed)
    usual = float(np.mean([np.count_nonzero(x) for x in changed]))
    size, strays = max(centre.size, 1), np.count_nonzero(is_stray)
    place = f"{strays} of its {size} elements differ where no rounding changed them"
    share = np.count_nonzero(observed != centre) / size
    return Distance(share, usual / size, _ratio(int(strays), usual), place if strays else "")


def _ratio(size: float, radius: float) -> float:
    return size / radius if radius else math.inf if size else 0.0


def _chance(residuals: Sequence[Data]) -> float:
    """How much longer than these one more may be, once in 10,000 times.

    Errors that point every way are all as long, and a single number's may be anything. The
    residuals' cosines show how many directions they have. This fits the F distribution for 8.
    """
    lengths = [np.linalg.norm(x) for x in residuals]
    units = [x.ravel() / length for x, length in zip(residuals, lengths, strict=True) if length]
    squares = [float(a @ b) ** 2 for at, a in enumerate(units) for b in units[:at]]
    share = float(np.mean(squares)) if squares else 1.0
    return 1 + 3 * math.sqrt(share) + 3 * share
