"""`verify`: run a program narrow and wide, judge the difference, and find its causes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from narrowcast.analysis.cluster.workers import Progress, silent
from narrowcast.analysis.measure import MetricLike
from narrowcast.analysis.report.advice import python_step
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.verdict.examination import Examination, comparison_of, workbench
from narrowcast.analysis.verdict.tally import checked_tolerance
from narrowcast.api.program import program_of
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import FormatLike
from narrowcast.support.float_mode import in_default_mode


@in_default_mode
def verify(
    f_or_model: Any,
    inputs: Any,
    fmt: FormatLike | None = None,
    *,
    tolerance: float | None = None,
    metric: MetricLike = None,
    outputs: str | Iterable[str] | None = None,
    reference: Any = None,
    keep: str | Iterable[str] = (),
    operands: FormatLike | None = None,
    accumulate: FormatLike | None = None,
    saturate: bool = False,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Report:
    """Compare `narrow(f_or_model, fmt, ...)` with the program in float32, and say what breaks.

    With no `fmt`, the program is judged as it is. `reference` is a program with the same inputs to
    compare with instead, such as the original of a quantised file. `inputs` is one sample, a dict
    for a model and a tuple for a function, or an iterable of them, which is read once.

    The error is the relative error at the worst place in the outputs. Its tolerance is 0.01 with
    10 or more mantissa bits, 0.05 with 7 to 9, and otherwise 0.1. `metric` may instead be "l2",
    "kl", "cosine", "ranking", "boxes" or "spectrum", or a function of the narrow outputs, the wide
    ones, and optionally the sample. `outputs` has globs over the outputs to judge.

    `scheduler` is the address of a Dask cluster, or a client of one, over which the samples are
    spread. `progress` is called with a few words about each step.
    """
    if fmt is None and (keep or operands or accumulate or saturate):
        raise ArgumentError("expected a format with keep, operands, accumulate or saturate")
    narrowing = None if fmt is None else narrowing_of(fmt, keep, accumulate, saturate, operands)
    program = program_of(f_or_model)
    if narrowing is None:
        program, narrowing = program.unnarrowed()
    progress, tolerance = progress or silent, checked_tolerance(tolerance)
    comparison = comparison_of(program, narrowing, metric, outputs, reference)
    with workbench(comparison, inputs, scheduler, progress) as (samples, map_):
        report = Examination(comparison, samples, tolerance, map_, progress).explained()
    step = python_step(report, narrowing, program.has_writer)
    return replace(report, next_step=step)
