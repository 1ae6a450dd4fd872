"""Write a mix and run it. Every size and error on the curve is measured here."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.cluster.workers import Map, Progress
from narrowcast.analysis.compression.menu import Menu, Mix
from narrowcast.analysis.diagnose.experiments import Witnesses
from narrowcast.analysis.measure.metric import Score, severity
from narrowcast.analysis.report.compression import Point
from narrowcast.analysis.run.runner import Run, Subject
from narrowcast.analysis.run.steps import DERAILED, derailment
from narrowcast.api.program import Packer, Program


class Trial(NamedTuple):
    menu: Menu
    mix: Mix
    size: int
    """Of the whole file."""
    error: float
    """The largest among the witnesses. Inf stands for NaN too."""
    mean_error: float

    def point(self, *, is_chosen: bool = False) -> Point:
        return Point(self.size, self.error if self.error < np.inf else None, is_chosen)

    def __str__(self) -> str:
        return str(self.point())


class Trials:
    def __init__(self, packer: Packer, witnesses: Witnesses, map_: Map, progress: Progress) -> None:
        self._packer, self._witnesses = packer, witnesses
        self._map, self._progress = map_, progress
        self.count = len(witnesses.samples)
        self._made: dict[object, Trial] = {}

    def of(self, menu: Menu, mix: Mix) -> Trial:
        key = (menu, tuple(choice.fmt for choice in mix))
        if key not in self._made:
            written, size = self.written(menu, mix)
            scored = self._map(_Scoring(written, self._witnesses), range(self.count))
            scores, metric = [x for _, x in scored], self._witnesses.comparison.judge.metric
            with np.errstate(all="ignore"):
                errors = [severity(score.error) for score in metric.settle(scores, [])]
            self._made[key] = Trial(menu, mix, size, max(errors), fmean(errors))
            self._progress(f"tried {menu.rounding} rounding: {self._made[key]}")
        return self._made[key]

    def written(self, menu: Menu, mix: Mix) -> tuple[Program, int]:
        return self._packer.write(menu.packed(mix))

    def made_from(self, menu: Menu) -> list[Trial]:
        """From the smallest up."""
        return sorted((x for x in self._made.values() if x.menu is menu), key=lambda x: x.size)


@dataclass
class _Scoring:
    """One written model, for any process to run on a witness."""

    written: Program
    witnesses: Witnesses

    @cached_property
    def _subject(self) -> Subject:
        return Subject(self.written, None, self.witnesses.comparison.engine)

    def __call__(self, at: int) -> Score:
        standard, sample = self.witnesses[at].standard, self.witnesses.samples[at]
        try:
            return standard.score(standard.case(Run(self._subject, sample).narrow()))
        except DERAILED as error:
            return standard.failed(derailment(error))
