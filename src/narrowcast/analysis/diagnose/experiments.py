"""Measure the error of a few samples when only some operations suffer, and the rest are wide."""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import cached_property
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.cluster.workers import Progress
from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.measure.metric import Score, severity
from narrowcast.analysis.run.judge import Standard
from narrowcast.analysis.run.steps import DERAILED, Stepper, derailment
from narrowcast.analysis.run.versions import NARROW, Trial
from narrowcast.analysis.search.sensitivity import RoundingCost, roundings
from narrowcast.formats import Format
from narrowcast.support.text import counted, described
from narrowcast.transforms.precision.recipe import Precision

_SECONDS, _FEWEST, _MOST = 12, 6, 300
"""What may be spent on making an answer finer, and the bounds on how many experiments that is."""


class Witness(NamedTuple):
    stepper: Stepper
    standard: Standard


class Outcome(NamedTuple):
    error: float | None
    failure: str | None = None

    def __str__(self) -> str:
        return described(self.error, self.failure)


class Experiments:
    def __init__(
        self,
        witnesses: Sequence[Witness],
        others: Sequence[Score],
        seen: Observations,
        progress: Progress,
    ) -> None:
        """`others` are the scores of the samples that are not among the witnesses."""
        self._witnesses, self._others = witnesses, others
        self._seen, self._progress = seen, progress
        self._outcomes: dict[frozenset[object], Outcome] = {}
        affordable = int(_SECONDS / (len(witnesses) * seen.effort or 1))
        self.allowance = min(max(affordable, _FEWEST), _MOST)

    @property
    def count(self) -> int:
        return len(self._outcomes)

    def budget(self, share: float = 1) -> Callable[[], bool]:
        """Says whether an allowance that starts now has anything left."""
        end = self.count + share * self.allowance
        return lambda: self.count < end

    def outcome(self, trial: Trial, ranges: Format | None = None) -> Outcome:
        """With `ranges`, the trial has no rounding noise, and a lost value counts in full."""
        key = frozenset([*trial.items(), ranges])
        if key not in self._outcomes:
            scores = [self._score(witness, trial, ranges) for witness in self._witnesses]
            with np.errstate(all="ignore"):
                settled = self._witnesses[0].standard.metric.settle(scores, self._others)
            score = max(settled, key=lambda each: severity(each.error))
            self._outcomes[key] = outcome = Outcome(score.error, score.failure)
            wide = f"{counted(len(self._seen.narrow - trial.keys()), 'node')} wide"
            what = f"the range of {counted(len(trial), 'node')}" if ranges else wide
            self._progress(f"trying {what}: {outcome}")
        return self._outcomes[key]

    def alone(self, narrow: Set[int]) -> Outcome:
        return self.outcome(dict.fromkeys(narrow, NARROW))

    def sparing(self, kept: Set[int], others: Mapping[int, Precision] | None = None) -> Outcome:
        """With `kept` wide. Of the rest, those among `others` round as that says."""
        trial: Trial = dict.fromkeys(self._seen.narrow, NARROW) | dict(others or {})
        return self.outcome({id_: harms for id_, harms in trial.items() if id_ not in kept})

    def _score(self, witness: Witness, trial: Trial, ranges: Format | None) -> Score:
        stepper, standard = witness
        try:
            case = standard.case(stepper.outputs(trial))
        except DERAILED as error:
            return standard.failed(derailment(error))
        score = standard.score(case)
        if ranges and standard.metric.is_local:
            return standard.with_destruction(score, case, ranges)
        return score

    @cached_property
    def roundings(self) -> list[RoundingCost]:
        self._progress("estimating what each rounding costs")
        return roundings(*self._witnesses[0], self._seen, probes=1 if self.allowance < 20 else 3)
