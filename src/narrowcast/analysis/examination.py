"""A program's samples, measured; and then the causes and risks that explain its verdict."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from narrowcast.analysis.comparison import Comparison
from narrowcast.analysis.diagnose.causes import Cause, Inquiry, kept_by
from narrowcast.analysis.diagnose.experiments import Experiments, Outcome, Witness
from narrowcast.analysis.diagnose.hazards import Hazard
from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.diagnose.ranges import masks
from narrowcast.analysis.diagnose.risks import Risk, index_risks, risks
from narrowcast.analysis.diagnose.survey import EVERY_TRIP_UNTIL
from narrowcast.analysis.judge import Judge, output_patterns
from narrowcast.analysis.measure import MetricLike, metric_of
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.report import wording
from narrowcast.analysis.report.records import Finding, Report
from narrowcast.analysis.run.contents import contents_of
from narrowcast.analysis.run.samples import SampleStore, stored_samples
from narrowcast.analysis.run.steps import Stepper
from narrowcast.analysis.run.subject import Subject
from narrowcast.analysis.tally import Tally
from narrowcast.analysis.workers import Map, Progress, map_on
from narrowcast.api.draws import same_draws
from narrowcast.api.model import Model
from narrowcast.formats import FLOAT32, Format
from narrowcast.passes.assign import Narrowing

HARDEST = 4
"""How many samples are experimented on. Each takes a run for every experiment."""


def comparison_of(
    program: Any,
    narrowing: Narrowing | None,
    metric: MetricLike,
    outputs: str | Iterable[str] | None,
    reference: Any,
) -> Comparison:
    judge = Judge(metric_of(metric), output_patterns(outputs))
    if isinstance(program, Model):
        judge.chosen(program.outputs)  # A pattern that matches nothing is an error now.
    return Comparison(
        Subject(program), narrowing, judge, None if reference is None else Subject(reference)
    )


@contextmanager
def workbench(
    comparison: Comparison, inputs: Any, scheduler: Any, progress: Progress
) -> Iterator[tuple[SampleStore, Map]]:
    """The samples, and where to run them. Meanwhile every run of a model has the same draws."""
    subject = comparison.subject
    with (
        same_draws(0),
        map_on(scheduler, subject.program, progress) as map_,
        stored_samples(subject.samples(inputs)) as samples,
    ):
        yield samples, map_


def tally_of(
    comparison: Comparison, samples: SampleStore, map_: Map, progress: Progress, what: str
) -> Tally:
    def announced() -> Iterator[tuple[int, Any]]:
        for number, sample in enumerate(samples, start=1):
            progress(f"{what} sample {number} of {len(samples)}")
            yield number, sample

    tally = Tally(comparison)
    for _, measurement in map_(comparison, announced()):
        tally.add(measurement)
    return tally


def risks_of(
    comparison: Comparison, stepper: Stepper, seen: Observations, fmt: Format
) -> tuple[list[Risk], list[Finding]]:
    outline = stepper.bound.outline
    found = risks(outline, seen, lambda: stepper.narrow_operations(comparison.subject))
    sources = outline.sources
    return found, [wording.risk(each, sources, seen, fmt) for each in found]


class Examination:
    """Each experiment follows from the one before, so those run in this process."""

    def __init__(
        self,
        comparison: Comparison,
        samples: SampleStore,
        tolerance: float | None,
        map_: Map,
        progress: Progress,
    ) -> None:
        self.comparison, self.samples, self.map, self.progress = comparison, samples, map_, progress
        self._tally = tally_of(comparison, samples, map_, progress, "measuring")
        self.seen = self._tally.observations
        self._report = self._tally.report(tolerance)
        errors = self._tally.errors
        self.hardest = sorted(range(len(errors)), key=lambda at: -errors[at])[:HARDEST]
        """The samples with the largest errors, by number from 0."""
        self._stepper = comparison.stepper(samples[self.hardest[0]])
        self.outline = self._stepper.bound.outline
        self.risks, self._risks = risks_of(
            comparison, self._stepper, self.seen, self._report.fmt or FLOAT32
        )
        self.causes: list[Cause] = []
        self._latest: tuple[object, Experiments] | None = None

    def risks_left(self, kept: Set[int]) -> list[Finding]:
        """With these wide too. Only an index is then still decided by what was rounded."""
        left = index_risks(self.outline, self.seen, self.seen.narrow - kept)
        sources, fmt = self.outline.sources, self._report.fmt or FLOAT32
        return [wording.risk(each, sources, self.seen, fmt) for each in left]

    def note_weights(self, original: Model) -> None:
        """The program was widened from `original`, whose weights may have been rounded already."""
        as_it_came = Comparison(Subject(original), None, self.comparison.judge)
        weights = contents_of(as_it_came.stepper(self.samples[0])).rounded_weights
        self._report = replace(self._report, unjudged_weights=weights)

    def experiments(self, numbers: Sequence[int], *, own: bool = False) -> Experiments:
        """On these samples: against the reference, or if `own`, against the program's wide self."""
        comparison, scores = self.comparison, self._tally.scores
        if comparison.judge.metric.is_joint and scores[numbers[0]].waiting:
            numbers = range(len(scores))
        key = (tuple(numbers), own and comparison.reference is not None)
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # It holds whole outputs.
            standard = comparison.own_standard if own else comparison.standard
            steppers = ((x, comparison.stepper(x)) for x in map(self.samples.__getitem__, numbers))
            witnesses = [
                Witness(x, standard(sample, x, self._tally.contents)) for sample, x in steppers
            ]
            others = [x for at, x in enumerate(scores) if at not in numbers]
            self._latest = key, Experiments(witnesses, others, self.seen, self.progress)
        return self._latest[1]

    def explained(self, care: float = 1) -> Report:
        """`care` is how much of the usual time goes into telling causes apart."""
        report, seen, narrowing = self._report, self.seen, self.comparison.narrowing
        findings, notes = self._diagnosis(care) if not report.passed else ([], [])
        findings += [wording.finding(cause, seen, narrowing) for cause in self.causes]
        blamed = kept_by([cause for cause in self.causes if isinstance(cause.fault, Hazard)])
        hazards = [each for each in seen.hazards.found.values() if each.source.id not in blamed]
        notes[:0] = [*report.notes, *wording.harmless(hazards, narrowing)]
        if seen.skipped_trips:
            notes[:0] = [
                f"after {EVERY_TRIP_UNTIL} trips of a loop, operations were measured on only some"
            ]
        masked = masks(self.outline, seen.operations)
        operations = [replace(each, holds_mask=each.id in masked) for each in report.operations]
        return replace(
            report, findings=findings, risks=self._risks, notes=notes, operations=operations
        )

    def _diagnosis(self, care: float) -> tuple[list[Finding], list[str]]:
        """Finds the causes. Gives what is wrong beside them, and a note on their remedy."""
        tolerance, errors = self._report.tolerance, self._tally.errors
        failing = [at for at in self.hardest if errors[at] > tolerance]
        apart = Outcome(0.0)
        if self.comparison.reference:
            apart = self.experiments(failing[:1]).alone(set())
        target = (
            tolerance - severity(apart.error)
            if severity(apart.error) < tolerance * 0.9
            else tolerance
        )
        casts = self.outline.casts
        remaining = []
        for at in failing:
            experiments = self.experiments([at], own=True)
            self.causes += Inquiry(self.seen, experiments, target, casts, care).causes(
                kept_by(self.causes)
            )
            remaining.append(experiments.sparing(kept_by(self.causes)))
        worst = max(remaining, key=lambda outcome: severity(outcome.error))
        notes = [wording.outcome(kept_by(self.causes), worst, len(failing))] if self.causes else []
        if severity(apart.error) > tolerance / 2:
            return [wording.difference(apart, self._tally.contents.is_quantized)], notes
        return [], notes
