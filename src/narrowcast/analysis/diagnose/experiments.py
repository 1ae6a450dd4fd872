"""Measure the error of a few samples when only some operations suffer, and the rest are wide.

Invariant: a cluster only runs trials early. One counts, and is announced, when its outcome is asked
for, so no search can tell whether there are workers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.cluster.workers import Map, Progress, local_map
from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.measure.metric import Score, severity
from narrowcast.analysis.run.judge import Standard
from narrowcast.analysis.run.steps import DERAILED, Stepper, derailment
from narrowcast.analysis.run.versions import NARROW, Trial
from narrowcast.analysis.search.sensitivity import RoundingCost, roundings
from narrowcast.analysis.verdict.comparison import Comparison
from narrowcast.formats import Format
from narrowcast.support.text import counted, described
from narrowcast.transforms.precision.recipe import Precision

_SECONDS, _FEWEST, _MOST = 12, 6, 300
"""What may be spent on making an answer finer, and the bounds on how many experiments that is."""

_Key = frozenset[object]


class Witness(NamedTuple):
    stepper: Stepper
    standard: Standard


class Outcome(NamedTuple):
    error: float | None
    failure: str | None = None

    def __str__(self) -> str:
        return described(self.error, self.failure)


@dataclass(eq=False)
class Witnesses:
    """The samples that trials are run on. Each process makes their wide runs once, if it must."""

    comparison: Comparison
    samples: Sequence[Any]
    own: bool
    """Whether they are held to the program's wide self, even if there is a reference."""
    _made: dict[int, Witness] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """What has been compiled stays behind."""
        return Witnesses, (replace(self.comparison), self.samples, self.own)

    def __getitem__(self, at: int) -> Witness:
        if at not in self._made:
            run = self.comparison.run(self.samples[at])
            self._made[at] = Witness(run.stepper, self.comparison.standard(run, own=self.own))
        return self._made[at]

    def score(self, at: int, trial: Trial, ranges: Format | None) -> Score:
        stepper, standard = self[at]
        try:
            case = standard.case(stepper.outputs(stepper.versions.on_engine(trial)))
        except DERAILED as error:
            return standard.failed(derailment(error))
        score = standard.score(case)
        if ranges and standard.metric.is_local:
            return standard.with_destruction(score, case, ranges)
        return score

    def __call__(self, task: tuple[int, Trial, Format | None]) -> Score | None:
        """A worker's `score`. Nobody may ever ask for it, so an error waits for whoever does."""
        try:
            return self.score(*task)
        except Exception:
            return None


class Experiments:
    def __init__(
        self,
        witnesses: Witnesses,
        others: Sequence[Score],
        seen: Observations,
        map_: Map,
        progress: Progress,
    ) -> None:
        """`others` are the scores of the samples that are not among the witnesses."""
        self._witnesses, self._others = witnesses, others
        self._seen, self._map, self._progress = seen, map_, progress
        self._numbers = range(len(witnesses.samples))
        self._outcomes: dict[_Key, Outcome] = {}
        self._early: dict[tuple[_Key, int], Score | None] = {}
        """What the cluster has found for a trial and a witness, until it is asked for."""
        affordable = int(_SECONDS / (len(self._numbers) * seen.effort or 1))
        self.allowance = min(max(affordable, _FEWEST), _MOST)

    @property
    def count(self) -> int:
        return len(self._outcomes)

    def budget(self, share: float = 1) -> Callable[[], bool]:
        """Says whether an allowance that starts now has anything left."""
        end = self.count + share * self.allowance
        return lambda: self.count < end

    def outcomes(self, trials: Sequence[Trial], ranges: Format | None = None) -> list[Outcome]:
        """Of trials that are all needed. A cluster runs them side by side."""
        self._spread(trials, ranges)
        return [self.outcome(trial, ranges) for trial in trials]

    def foresee(self, trials: Iterable[Trial], ranges: Format | None = None) -> None:
        """The first is about to be asked for, and the others may be. Only a cluster runs them."""
        if self._map is not local_map:
            first, *others = trials
            if self._missing(_key(first, ranges)):
                self._spread([first, *others], ranges)

    def _missing(self, key: _Key) -> list[int]:
        """The witnesses on which a trial has yet to run."""
        numbers = () if key in self._outcomes else self._numbers
        return [at for at in numbers if (key, at) not in self._early]

    def _spread(self, trials: Iterable[Trial], ranges: Format | None) -> None:
        if self._map is local_map:
            return
        distinct = {_key(trial, ranges): trial for trial in trials}
        places = [(key, at) for key in distinct for at in self._missing(key)]
        if len(places) > 1:  # One run is as quick here.
            found = self._map(self._witnesses, ((at, distinct[key], ranges) for key, at in places))
            self._early.update(zip(places, (score for _, score in found), strict=True))

    def outcome(self, trial: Trial, ranges: Format | None = None) -> Outcome:
        """With `ranges`, the trial has no rounding noise, and a lost value counts in full."""
        key = _key(trial, ranges)
        if key not in self._outcomes:
            self._spread([trial], ranges)
            scores = [
                self._early.pop((key, at), None) or self._witnesses.score(at, trial, ranges)
                for at in self._numbers
            ]
            with np.errstate(all="ignore"):
                settled = self._witnesses.comparison.judge.metric.settle(scores, self._others)
            score = max(settled, key=lambda each: severity(each.error))
            self._outcomes[key] = outcome = Outcome(score.error, score.failure)
            wide = f"{counted(len(self._seen.narrow - trial.keys()), 'node')} wide"
            what = f"the range of {counted(len(trial), 'node')}" if ranges else wide
            self._progress(f"trying {what}: {outcome}")
        return self._outcomes[key]

    def alone(self, narrow: Set[int]) -> Outcome:
        return self.outcome(dict.fromkeys(narrow, NARROW))

    def sparing(self, kept: Set[int], others: Mapping[int, Precision] | None = None) -> Outcome:
        return self.outcome(self.trial(kept, others))

    def trial(self, kept: Set[int], others: Mapping[int, Precision] | None = None) -> Trial:
        """With `kept` wide. Of the rest, those among `others` round as that says."""
        trial: Trial = dict.fromkeys(self._seen.narrow, NARROW) | dict(others or {})
        return {id_: harms for id_, harms in trial.items() if id_ not in kept}

    @cached_property
    def roundings(self) -> list[RoundingCost]:
        self._progress("estimating what each rounding costs")
        return roundings(*self._witnesses[0], self._seen, probes=1 if self.allowance < 20 else 3)


def _key(trial: Trial, ranges: Format | None) -> _Key:
    return frozenset([*trial.items(), ranges])
