"""How far gradients are off, for an optimiser.

Noise in a gradient that is small beside the others does no harm: batches differ by far more. But
Adam gives each parameter steps of the same size, so a small gradient must not be lost either.
"""

import math

import numpy as np

from narrowcast.analysis.measure.metric import Case, Metric, Score, is_spoiled
from narrowcast.formats import Data

_FAINT = 0.05
"""Noise is measured against at least this share of the typical element of all the gradients."""


def _score(case: Case) -> Score:
    finite = {name: np.isfinite(x) for name, x in case.wide.items()}
    power = sum(_dot(x[finite[name]], x[finite[name]]) for name, x in case.wide.items())
    typical = math.sqrt(power / max(sum(x.size for x in case.wide.values()), 1))

    def error(narrow: Data, wide: Data) -> float:
        difference, own = narrow - wide, _dot(wide, wide)
        reach = max(math.sqrt(own), _FAINT * typical * math.sqrt(wide.size))
        noise = math.sqrt(_dot(difference, difference)) / reach if reach else float(narrow.any())
        return max(noise, abs(_dot(difference, wide)) / own if own else 0)

    return Score(
        {
            name: None if is_spoiled(case.narrow[name], x) else error(case.narrow[name][at], x[at])
            for (name, x), at in zip(case.wide.items(), finite.values(), strict=True)
        }
    )


def _dot(a: Data, b: Data) -> float:
    return float(np.einsum("i,i", a, b, dtype=np.float64))


GRADIENTS = Metric("gradients", _score, 0.1)
