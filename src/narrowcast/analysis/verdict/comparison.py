"""One sample, run wide and narrow. This is the unit of work that may go to another machine.

Invariant: a `Measurement` depends on its sample alone, and not on those that came before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.diagnose.survey import survey
from narrowcast.analysis.measure import task_of
from narrowcast.analysis.measure.agreement import Closeness
from narrowcast.analysis.measure.metric import Case, Score, is_float, severity
from narrowcast.analysis.run.contents import Contents
from narrowcast.analysis.run.judge import Judge, Standard
from narrowcast.analysis.run.runner import Run, Subject
from narrowcast.analysis.run.steps import DERAILED, Stepper, derailment
from narrowcast.analysis.run.timing import best_seconds
from narrowcast.analysis.run.versions import RANGE
from narrowcast.api.program import Program
from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.units import MatrixUnit
from narrowcast.support.text import counted
from narrowcast.transforms.precision.engines import Engine
from narrowcast.transforms.precision.grouping import Grouping
from narrowcast.transforms.precision.narrowing import Narrowing

Numbered = tuple[int, Any]
"""A sample, and its position from 1."""


class Measurement(NamedTuple):
    score: Score
    task: tuple[str, Score] | None
    """The metric that the outputs look made for, and its score, unless that is the chosen one."""
    closeness: dict[str, Closeness]
    contents: Contents
    notes: list[str]
    seconds: list[float]
    """Wide and narrow, for the first sample only."""
    observations: Observations


@dataclass
class Comparison:
    """It pickles until it is first used. From then on it keeps what it has compiled."""

    program: Program
    narrowing: Narrowing | None
    """None if the program is judged as it is."""
    judge: Judge
    reference: Program | None = None
    """What it is compared with, in place of its widened self."""
    surveys: Literal["errors", "ranges"] | None = "errors"
    """What is measured of each operation, beside the outputs."""
    engine: Engine | None = None
    """Whose arithmetic the narrow run follows."""
    may_be_wide: bool = False
    """Whether a program in which nothing is narrow is worth judging."""
    card: MatrixUnit | None = None
    """For the narrow products of a program that is judged as it is."""

    @property
    def asked(self) -> Narrowing | None:
        """What the report words its assumptions and remedies by."""
        if self.card:
            return Narrowing(FLOAT32, accumulate=self.card, is_as_it_is=True)
        return self.narrowing

    @property
    def grouping(self) -> Grouping | None:
        return self._runner.grouping

    @cached_property
    def _runner(self) -> Subject:
        return Subject(self.program, self.narrowing, self.engine, self.card)

    @cached_property
    def _reference(self) -> Subject | None:
        return Subject(self.reference, None) if self.reference else None

    def run(self, sample: Any) -> Run:
        return Run(self._runner, sample)

    def standard(self, run: Run, *, own: bool = False) -> Standard:
        """The reference's outputs, unless there is none or the program's `own` are asked for."""
        wide = run if own or not self._reference else Run(self._reference, run.sample)
        return self.judge.standard(run, wide)

    def __call__(self, numbered: Numbered) -> Measurement:
        number, sample = numbered
        run = self.run(sample)
        is_asked = self.narrowing or self.reference or self.engine or self.may_be_wide
        if not (is_asked or run.contents.formats):
            raise ArgumentError(_nothing_to_judge(run.contents))
        if self.narrowing and self.narrowing.weights and not run.stepper.has_weights():
            raise ArgumentError(  # Any format would pass.
                f"expected weights to store in {self.narrowing.weights}; got a program with no "
                "product or lookup of a constant matrix. An argument of a function is no weight"
            )
        measurement = self._outputs(number, run)
        if number == 1:
            wide, narrow = run.timed
            calls = [Run(self._reference, sample).timed[0] if self._reference else wide, narrow]
            measurement.seconds.extend(
                map(best_seconds, calls[: 1 if measurement.score.failure else 2])
            )
        if self.surveys is None:
            return measurement
        return measurement._replace(observations=survey(run.stepper, self.surveys == "errors"))

    def _outputs(self, number: int, run: Run) -> Measurement:
        standard, contents = self.standard(run), run.contents
        _require_finite(standard.blank, number)
        try:
            case = standard.case(run.narrow())
        except DERAILED as error:
            failed, note = standard.failed(derailment(error)), _stop(error, run.stepper)
            return Measurement(failed, None, {}, contents, [note], [], Observations())
        score = standard.score(case)
        formats = [*([self.narrowing.fmt] if self.narrowing else []), *contents.formats]
        fmt = min(formats, key=lambda each: each.max, default=FLOAT32)
        if standard.metric.is_local and fmt.max < FLOAT32.max / 2 and severity(score.error) < 1:
            own = self.standard(run, own=True) if self.reference else standard
            score = _with_destruction(score, own, run.stepper, fmt)
        with np.errstate(all="ignore"):
            metric = task_of(case.wide) if standard.metric.tolerance is None else None
            task = (metric.name, metric.score(case)) if metric else None
            closeness = {name: Closeness.of(case, name) for name in score.errors}
        notes = list(_notes(case, score, standard.caches))
        if self.grouping and self.grouping.gaps:
            lacking = ", ".join(self.grouping.gaps)
            notes += [f"{self.engine} may not load this model: it is not known to have {lacking}"]
        return Measurement(score, task, closeness, contents, notes, [], Observations())


def _with_destruction(score: Score, standard: Standard, stepper: Stepper, fmt: Format) -> Score:
    try:
        case = standard.case(stepper.outputs(stepper.everywhere(RANGE)))
    except DERAILED:  # The narrow run did not, and that has been judged.
        return score
    return standard.with_destruction(score, case, fmt)


def _nothing_to_judge(contents: Contents) -> str:
    if contents.is_quantized:
        return (
            "expected a reference to compare this quantised model with, since it has no wider "
            "self: pass its original as reference= or --reference"
        )
    return (
        "expected a format to verify in, such as bf16, a reference, or a program that is already "
        "narrow; got one with nothing narrower than float32"
    )


def _require_finite(case: Case, number: int) -> None:
    outputs = [x for x in case.wide.values() if x.size]
    if outputs and not any(np.isfinite(x).any() for x in outputs):
        raise ArgumentError(  # Any format would pass.
            f"expected finite outputs to compare with; for sample {number}, even the "
            "wide run gives only Inf or NaN. Check the inputs"
        )


def _stop(error: Exception, stepper: Stepper) -> str:
    if derailment(error).startswith("a loop"):
        trips = stepper.versions.most_trips
        return f"a narrow loop was stopped after {trips} trips, far past the wide run's"
    return f"the narrow run stopped: {error}"


def _notes(case: Case, score: Score, caches: list[str]) -> Iterator[str]:
    if caches:
        yield f"a cache of {counted(len(caches), 'output')}, such as {caches[0]}, was not judged"
    for name, wide in case.wide.items():
        if name not in score.errors:
            yield f"{name} is not what this metric reads, and was not judged"
            continue
        if case.unpadded(wide) is not None:
            yield f"attention_mask marks some rows of {name} as padding"
        if is_float(wide) and not np.isfinite(wide).all():
            yield f"{name} has Inf or NaN in the wide run too, and those elements were not compared"
        if case.narrow[name].shape != wide.shape:
            yield f"{name} has another shape in the narrow run"
