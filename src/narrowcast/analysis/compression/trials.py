"""Write a mix and run it. Every size and error that `compress` reports is measured here."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from narrowcast.analysis.cluster.workers import Progress
from narrowcast.analysis.compression.menu import Menu, Mix
from narrowcast.analysis.measure.metric import Score, severity
from narrowcast.analysis.report.compression import Point
from narrowcast.analysis.run.judge import Standard
from narrowcast.analysis.run.runner import Run, Subject
from narrowcast.analysis.run.steps import DERAILED, derailment
from narrowcast.analysis.verdict.comparison import Comparison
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
    def __init__(
        self, packer: Packer, comparison: Comparison, witnesses: Iterable[Any], progress: Progress
    ) -> None:
        """`comparison` has the program whose weights are packed, and the one to compare with."""
        self._packer, self._metric, self._progress = packer, comparison.judge.metric, progress
        self._witnesses = [(x, comparison.standard(comparison.run(x))) for x in witnesses]
        self.count = len(self._witnesses)
        self._made: dict[object, Trial] = {}

    def of(self, menu: Menu, mix: Mix) -> Trial:
        key = (menu, tuple(choice.fmt for choice in mix))
        if key not in self._made:
            written, size = self.written(menu, mix)
            subject = Subject(written, None)
            scores = [_score(subject, *witness) for witness in self._witnesses]
            with np.errstate(all="ignore"):
                errors = [severity(score.error) for score in self._metric.settle(scores, [])]
            self._made[key] = Trial(menu, mix, size, max(errors), fmean(errors))
            self._progress(f"tried {menu.rounding} rounding: {self._made[key]}")
        return self._made[key]

    def written(self, menu: Menu, mix: Mix) -> tuple[Program, int]:
        return self._packer.write(menu.packed(mix))

    def made_from(self, menu: Menu) -> list[Trial]:
        """From the smallest up."""
        return sorted((x for x in self._made.values() if x.menu is menu), key=lambda x: x.size)


def _score(subject: Subject, sample: Any, standard: Standard) -> Score:
    try:
        return standard.score(standard.case(Run(subject, sample).narrow()))
    except DERAILED as error:
        return standard.failed(derailment(error))
