"""Measurements added up, in the order of their samples, into a report."""

import math
from contextlib import suppress
from functools import cached_property
from numbers import Real

import numpy as np

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.measure import METRICS, default_tolerance
from narrowcast.analysis.measure.agreement import Closeness
from narrowcast.analysis.measure.metric import Score, joined, severity, worst
from narrowcast.analysis.report import wording
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.run.contents import Contents
from narrowcast.analysis.verdict.comparison import Comparison, Measurement
from narrowcast.errors import ArgumentError


def checked_tolerance(tolerance: float | None) -> float | None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"expected a finite tolerance of 0 or more; got {tolerance!r}")
    return None if tolerance is None else float(tolerance)


class Tally:
    def __init__(self, comparison: Comparison) -> None:
        self._narrowing, self._metric = comparison.narrowing, comparison.judge.metric
        self._has_reference, self._engine = comparison.reference is not None, comparison.engine
        self._asked = comparison.asked
        self.scores: list[Score] = []
        """One for each sample, each by itself."""
        self.observations, self.contents = Observations(), Contents()
        self._tasks: dict[str, list[Score]] = {}
        self._closeness: dict[str, Closeness] = {}
        self._notes: dict[str, None] = {}
        self._seconds: list[float] = []

    def add(self, measurement: Measurement) -> None:
        self.scores.append(measurement.score)
        self.observations.add(measurement.observations)
        self.contents = self.contents.joined(measurement.contents)
        if measurement.task:
            self._tasks.setdefault(measurement.task[0], []).append(measurement.task[1])
        for name, closeness in measurement.closeness.items():
            self._closeness[name] = self._closeness.get(name, Closeness()).joined(closeness)
        self._notes |= dict.fromkeys(measurement.notes)
        self._seconds += measurement.seconds

    @cached_property
    def _settled(self) -> list[Score]:
        with np.errstate(all="ignore"):
            return self._metric.settle(self.scores, [])

    @property
    def errors(self) -> list[float]:
        """Of each sample, once all have been added. Inf stands for None."""
        return [severity(score.error) for score in self._settled]

    def report(self, tolerance: float | None) -> Report:
        scores, narrowing, contents = self._settled, self._narrowing, self.contents
        own = sorted(contents.formats, key=lambda fmt: (fmt.bits < 16, fmt.mantissa_bits, fmt.max))
        formats = narrowing.formats if narrowing else own
        weights = narrowing.weights if narrowing else None
        if tolerance is None:
            judged = [*formats, *own] if self._has_reference else formats
            is_coarse = bool(weights) or (contents.is_quantized and self._has_reference)
            tolerance = default_tolerance(self._metric, judged, is_coarse)
        task, figures = self._task()
        names = dict.fromkeys(name for score in scores for name in score.errors)
        return Report(
            fmt=formats[0] if formats else None,
            error=worst(score.error for score in scores),
            tolerance=tolerance,
            metric=self._metric.name,
            outputs={x: worst(score.errors.get(x, 0.0) for score in scores) for x in names},
            samples=len(scores),
            wide_seconds=self._seconds[0],
            narrow_seconds=next(iter(self._seconds[1:]), None),
            notes=list(self._notes),
            operations=list(self.observations.operations.values()),
            agreement={name: each.agreement for name, each in self._closeness.items()},
            assumptions=wording.assumptions(self._asked, self._has_reference, self._engine),
            figures={name: each.value for name, each in joined(x.figures for x in figures).items()},
            suggested_metric=task,
            failure=next((score.failure for score in scores if score.failure), None),
            has_reference=self._has_reference,
            unjudged_weights=None if self._has_reference else contents.rounded_weights,
            weights=str(weights) if weights else None,
            engine=self._engine.name if self._engine else None,
        )

    def _task(self) -> tuple[str | None, list[Score]]:
        """The metric to suggest, and the scores that have the task's figures."""
        for name, scores in self._tasks.items():
            with suppress(ArgumentError), np.errstate(all="ignore"):  # One score has no ranking.
                return name, METRICS[name].settle(scores, [])
        return None, self._settled
