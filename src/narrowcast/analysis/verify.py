"""`verify`: run a program narrow and wide, judge the difference, and find its causes."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from narrowcast.analysis import causes, wording
from narrowcast.analysis.experiments import Experiments, unrounded_outputs
from narrowcast.analysis.metrics import Metric, Tally, default_tolerance, sample_error, severity
from narrowcast.analysis.report import Report
from narrowcast.analysis.statistics import extent
from narrowcast.analysis.subject import Subject, snapshot
from narrowcast.analysis.survey import EVERY_TRIP_UNTIL, Survey
from narrowcast.analysis.timing import best_seconds
from narrowcast.analysis.versions import Versions
from narrowcast.api.model import Model
from narrowcast.api.narrow import narrowing_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import Format, FormatLike
from narrowcast.passes.assign import WIDENING, Narrowing
from narrowcast.passes.widen import narrow_formats
from narrowcast.trace import stored

Progress = Callable[[str], None]


def verify(
    f_or_model: Any,
    inputs: Any,
    fmt: FormatLike | None = None,
    *,
    tolerance: float | None = None,
    metric: Metric | None = None,
    keep: str | Iterable[str] = (),
    operands: FormatLike | None = None,
    accumulate: FormatLike | None = None,
    saturate: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Compare `narrow(f_or_model, fmt, ...)` with the program as it is, and say what breaks.

    With no `fmt`, the program is narrow already, and is compared with its widened self. `inputs` is
    one sample, a dict for a model and a tuple for a function, or an iterable of them, which is read
    once. The error is relative L2 for a float output and the share of changed elements for any
    other, unless `metric(narrow_outputs, wide_outputs)` replaces it. The default tolerance is 0.01
    with 10 or more mantissa bits, 0.05 with 7 to 9, and otherwise 0.1. `progress` is called with a
    few words about each step.
    """
    if fmt is None and (keep or operands or accumulate or saturate):
        raise ArgumentError("expected a format with keep, operands, accumulate or saturate")
    narrowing = None if fmt is None else narrowing_of(fmt, keep, accumulate, saturate, operands)
    return verify_narrowing(
        f_or_model, inputs, narrowing, tolerance=tolerance, metric=metric, progress=progress
    )


class _Worst(NamedTuple):
    error: float | None
    sample: Any


def verify_narrowing(
    f_or_model: Any,
    inputs: Any,
    narrowing: Narrowing | None,
    *,
    tolerance: float | None = None,
    metric: Metric | None = None,
    diagnose: bool = True,
    stand_in: Model | None = None,
    progress: Progress | None = None,
) -> Report:
    """`verify`, for options already parsed. Without `diagnose` it looks only at the outputs.

    `stand_in` gives the narrow outputs in place of the simulation: a file written from it, say.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"expected a finite tolerance of 0 or more; got {tolerance!r}")
    if narrowing is None and isinstance(f_or_model, Model) and f_or_model.narrowings:
        *earlier, narrowing = f_or_model.narrowings
        f_or_model = Model(f_or_model.source, f_or_model.device, tuple(earlier))
    progress = progress or (lambda _: None)
    subject = Subject(f_or_model)
    wide = subject if narrowing else subject.narrowed(WIDENING)
    narrow = subject.narrowed(narrowing) if narrowing else subject
    narrow = Subject(stand_in) if stand_in else narrow
    samples = iter(subject.samples(inputs))
    if (first := next(samples, None)) is None:
        raise ArgumentError("expected at least one sample; got none")
    formats = narrowing.formats if narrowing else _own_formats(subject, first)

    tally, survey, worst = Tally(), Survey(Versions(narrowing)), _Worst(-math.inf, None)
    seconds: list[float] = []

    def reference(sample: Any) -> Any:
        """Widening keeps the outputs' types, which must not excuse an output that overflows."""
        outputs = wide(sample)
        if narrowing or not any(extent(stored(x)).unmeasured for x in wide.named(outputs).values()):
            return outputs
        return unrounded_outputs(survey.versions, subject.bound(sample), outputs)

    for number, sample in enumerate(itertools.chain([first], samples), start=1):
        progress(f"sample {number}: running wide and narrow")
        error = _compare(subject, reference(sample), narrow(sample), tally, metric)
        if severity(error) > severity(worst.error):
            worst = _Worst(error, snapshot(sample) if diagnose else None)
        seconds = seconds or [best_seconds(partial(run, sample)) for run in (wide, narrow)]
        if diagnose:
            progress(f"sample {number}: measuring each operation")
            survey.add(subject.bound(sample))

    report = Report(
        fmt=formats[0],
        error=worst.error,
        tolerance=default_tolerance(formats) if tolerance is None else float(tolerance),
        outputs={name: output.error for name, output in tally.outputs.items()},
        samples=tally.samples,
        wide_seconds=seconds[0],
        narrow_seconds=seconds[1],
        notes=list(tally.notes),
        operations=list(survey.operations.values()),
        agreement={name: output.agreement for name, output in tally.outputs.items()},
        assumptions=wording.assumptions(narrowing),
    )
    diagnosis = None
    if diagnose and not report.passed:
        bound, expected = subject.bound(worst.sample), reference(worst.sample)
        experiments = Experiments(survey.versions, bound, expected, metric, progress)
        diagnosis = causes.diagnose(survey, experiments, report.tolerance)
    return _explained(report, survey, diagnosis)


def _compare(
    subject: Subject, expected: Any, actual: Any, tally: Tally, metric: Metric | None
) -> float | None:
    tally.add(subject.named(actual), subject.named(expected))
    return sample_error(actual, expected, metric)


def _own_formats(subject: Subject, sample: Any) -> list[Format]:
    """The narrow formats that a program uses, the coarsest first."""
    formats = {fmt for graph, _ in subject.graphs(sample) for fmt in narrow_formats(graph)}
    if not formats:
        raise ArgumentError(
            "expected a format to verify in, such as bf16, or a program that is already narrow; "
            "got one with nothing narrower than float32"
        )
    return sorted(formats, key=lambda fmt: (fmt.mantissa_bits, fmt.max))


def _explained(report: Report, survey: Survey, diagnosis: causes.Diagnosis | None) -> Report:
    narrowing, found = survey.versions.narrowing, diagnosis.causes if diagnosis else []
    blamed = {id_ for cause in found if cause.hazard for id_ in cause.keep}
    hazards = [each for each in survey.hazards.found.values() if each.source.id not in blamed]
    notes = [*report.notes, *wording.harmless(hazards, narrowing)]
    if survey.skipped_trips:
        notes += [
            f"after {EVERY_TRIP_UNTIL} trips of a loop, operations were measured on only some"
        ]
    if diagnosis and found:
        notes += [wording.outcome(diagnosis)]
    findings = [wording.finding(cause, survey.operations, narrowing) for cause in found]
    return replace(report, findings=findings, notes=notes)
