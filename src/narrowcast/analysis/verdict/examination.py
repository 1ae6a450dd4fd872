"""A program's samples, measured; and then the causes and risks that explain its verdict."""

from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from narrowcast.analysis.cluster.workers import Map, Progress, local_map
from narrowcast.analysis.diagnose.causes import Cause, Inquiry, kept_by
from narrowcast.analysis.diagnose.experiments import Experiments, Outcome, Witnesses
from narrowcast.analysis.diagnose.hazards import Hazard
from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.analysis.diagnose.ranges import masks
from narrowcast.analysis.diagnose.risks import Risk, index_risks, risks
from narrowcast.analysis.diagnose.survey import EVERY_TRIP_UNTIL
from narrowcast.analysis.measure import MetricLike, metric_of
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.report import wording
from narrowcast.analysis.report.records import Finding
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.run.judge import Judge, output_patterns
from narrowcast.analysis.run.runner import Run, Subject
from narrowcast.analysis.run.samples import SampleStore, samples_of, stored_samples
from narrowcast.analysis.run.steps import Stepper
from narrowcast.analysis.verdict.comparison import Comparison
from narrowcast.analysis.verdict.tally import Tally
from narrowcast.api.compiling.draws import same_draws
from narrowcast.api.program import Program, program_of
from narrowcast.errors import ClusterError
from narrowcast.formats import FLOAT32, Format
from narrowcast.transforms.precision.engines import Engine
from narrowcast.transforms.precision.narrowing import Narrowing

HARDEST = 4
"""How many samples are experimented on. Each takes a run for every experiment."""


def comparison_of(
    program: Program,
    narrowing: Narrowing | None,
    metric: MetricLike,
    outputs: str | Iterable[str] | None,
    reference: Any,
    engine: Engine | None = None,
) -> Comparison:
    judge = Judge(metric_of(metric), output_patterns(outputs))
    if program.output_names is not None:
        judge.chosen(program.output_names)  # A pattern that matches nothing is an error now.
    other = None if reference is None else program_of(reference)
    return Comparison(program, narrowing, judge, other, engine=engine)


@contextmanager
def workbench(
    comparison: Comparison, inputs: Any, scheduler: Any, progress: Progress
) -> Iterator[tuple[SampleStore, Map]]:
    """The samples, and where to run them. Meanwhile every run of a model has the same draws."""
    program = comparison.program
    with (
        same_draws(0),
        _map_on(scheduler, program.original, progress) as map_,
        stored_samples(samples_of(program, inputs)) as samples,
    ):
        yield samples, map_


def _map_on(scheduler: Any, program: object, progress: Progress) -> AbstractContextManager[Map]:
    """`program` goes to each worker once, however many of the mapped functions refer to it."""
    if scheduler is None:
        return nullcontext(local_map)
    if not find_spec("distributed"):
        raise ClusterError("a scheduler needs the extra 'dask': pip install '.[dask]' in a clone")
    from narrowcast.analysis.cluster.scheduler import cluster_map  # Dask is slow to import.

    return cluster_map(scheduler, program, progress)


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
) -> list[tuple[Risk, Finding]]:
    outline = stepper.bound.outline
    found = risks(outline, seen, lambda: stepper.narrow_operations(comparison.program))
    sources = outline.sources
    return [(each, wording.risk(each, sources, seen, fmt)) for each in found]


class Examination:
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
        self.tolerance, errors = self._report.tolerance, self._tally.errors
        self.hardest = sorted(range(len(errors)), key=lambda at: -errors[at])[:HARDEST]
        """The samples with the largest errors, by number from 0."""
        stepper, self._fmt = (
            comparison.run(samples[self.hardest[0]]).stepper,
            self._report.fmt or FLOAT32,
        )
        self._outline = stepper.bound.outline
        self.risks = risks_of(comparison, stepper, self.seen, self._fmt)
        self.causes: list[tuple[Cause, Finding]] = []
        """Once it has been `explained`."""
        self._latest: tuple[object, Experiments] | None = None

    def risks_left(self, kept: Set[int]) -> list[Finding]:
        """With these wide too. Only an index is then still decided by what was rounded."""
        left, sources = (
            index_risks(self._outline, self.seen, self.seen.narrow - kept),
            self._outline.sources,
        )
        return [wording.risk(each, sources, self.seen, self._fmt) for each in left]

    def note_weights(self, original: Program) -> None:
        """The program was widened from `original`, whose weights may have been rounded already."""
        contents = Run(Subject(original, None), self.samples[0]).contents
        self._report = replace(self._report, unjudged_weights=contents.rounded_weights)

    def experiments(self, numbers: Sequence[int], *, own: bool = False) -> Experiments:
        """On these samples: against the reference, or if `own`, against the program's wide self."""
        comparison, scores = self.comparison, self._tally.scores
        if comparison.judge.metric.is_joint and scores[numbers[0]].waiting:
            numbers = range(len(scores))
        key = (tuple(numbers), own and comparison.reference is not None)
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # It holds whole outputs.
            witnesses = Witnesses(comparison, [self.samples[at] for at in numbers], own)
            others = [x for at, x in enumerate(scores) if at not in numbers]
            self._latest = key, Experiments(witnesses, others, self.seen, self.map, self.progress)
        return self._latest[1]

    def explained(self, care: float = 1) -> Report:
        """`care` is how much of the usual time goes into telling causes apart."""
        report, seen, narrowing = self._report, self.seen, self.comparison.asked
        causes, differences, outcome = ([], [], []) if report.passed else self._diagnosis(care)
        self.causes = [(cause, wording.finding(cause, seen, narrowing)) for cause in causes]
        blamed = kept_by([cause for cause in causes if isinstance(cause.fault, Hazard)])
        hazards = [each for each in seen.hazards.found.values() if each.source.id not in blamed]
        trips = f"after {EVERY_TRIP_UNTIL} trips of a loop, operations were measured on only some"
        notes = [
            *report.notes,
            *wording.harmless(hazards, narrowing, self.comparison.engine),
            *[trips] * seen.skipped_trips,
        ]
        masked = masks(self._outline, seen.operations)
        return replace(
            report,
            findings=[*differences, *(finding for _, finding in self.causes)],
            risks=[finding for _, finding in self.risks],
            notes=[*notes, *outcome],
            operations=[replace(x, holds_mask=x.id in masked) for x in report.operations],
        )

    def _diagnosis(self, care: float) -> tuple[list[Cause], list[Finding], list[str]]:
        """The causes, what differs from the reference beside them, and how their remedy does."""
        tolerance, errors = self.tolerance, self._tally.errors
        failing = [at for at in self.hardest if errors[at] > tolerance]
        apart = floor = Outcome(0.0)
        if self.comparison.reference:
            apart = self.experiments(failing[:1]).alone(set())
        if engine := self.comparison.engine:
            floor = self.experiments(failing[:1], own=True).alone(set())
        is_engines = engine and severity(floor.error) >= severity(apart.error) / 2
        apart = apart if self.comparison.reference else floor
        left = tolerance - severity(apart.error)
        target = left + severity(floor.error) if left > tolerance / 10 else tolerance
        causes, remaining = list[Cause](), []
        for at in failing:
            experiments = self.experiments([at], own=True)
            inquiry = Inquiry(self.seen, experiments, target, self._outline.casts, care)
            causes += inquiry.causes(kept_by(causes))
            remaining.append(experiments.sparing(kept_by(causes)))
        worst = max(remaining, key=lambda outcome: severity(outcome.error))
        is_apart, is_quantized = left < tolerance / 2, self._tally.contents.is_quantized
        differences = [wording.difference(apart, is_quantized)] if is_apart else []
        if engine and is_apart and is_engines:
            differences = [wording.floor(floor, engine)]
        return (
            causes,
            differences,
            [wording.outcome(kept_by(causes), worst, len(failing))] if causes else [],
        )
