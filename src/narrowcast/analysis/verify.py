"""`verify`: run a program narrow and wide, judge the difference, and find its causes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from narrowcast.analysis.cluster.workers import Progress, silent
from narrowcast.analysis.measure import MetricLike
from narrowcast.analysis.report.advice import python_step
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.run.judge import output_patterns
from narrowcast.analysis.training.program import PREFIX
from narrowcast.analysis.training.verdict import gradient_comparison, gradient_report, joined
from narrowcast.analysis.verdict.examination import Examination, comparison_of, workbench
from narrowcast.analysis.verdict.tally import checked_tolerance
from narrowcast.api.program import program_of
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import FormatLike
from narrowcast.formats.units import AccumulatorLike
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
    weights: FormatLike | None = None,
    operands: FormatLike | None = None,
    accumulate: AccumulatorLike | None = None,
    saturate: bool = False,
    autocast: bool = False,
    gradients: bool = False,
    scheduler: Any = None,
    progress: Progress | None = None,
) -> Report:
    """Compare `narrow(f_or_model, fmt, ...)` with the program in float32, and say what breaks.

    With no `fmt` and no `weights`, the program is judged as it is. `reference` is a program with
    the same inputs to compare with instead, such as the original of a quantised file. `inputs` is
    one sample, a dict for a model and a tuple for a function, or an iterable of them, read once.

    The error is the relative error at the worst place in the outputs. Its tolerance is 0.01 with
    10 or more mantissa bits, 0.05 with 7 to 9, and otherwise 0.1. `metric` may instead be "l2",
    "kl", "cosine", "ranking", "boxes" or "spectrum", or a function of the narrow outputs, the wide
    ones, and optionally the sample. `outputs` has globs over the outputs to judge.

    A sample of a `torch.nn.Module` is a tensor, a tuple or a dict of its arguments. With
    `gradients`, a function or a module returns a loss, and its gradients are judged too. The
    report's `loss_scale` is then the range of scales at which they meet the tolerance.

    `scheduler` is the address of a Dask cluster, or a client of one, over which the samples are
    spread. `progress` is called with a few words about each step.
    """
    is_as_it_is = fmt is None and weights is None
    if is_as_it_is and (keep or operands or accumulate or saturate or autocast):
        raise ArgumentError(
            "expected a format with keep, operands, accumulate, saturate or autocast"
        )
    if gradients and reference is not None:
        raise ArgumentError("expected no reference with gradients=True; got one")
    if gradients and weights is not None:
        raise ArgumentError(f"expected no weights with gradients=True; got weights={weights!r}")
    options = keep, accumulate, saturate, operands, autocast, weights
    narrowing = None if is_as_it_is else narrowing_of(fmt, *options)
    program = program_of(f_or_model)
    if narrowing is None:
        program, narrowing = program.unnarrowed()
    progress, tolerance = progress or silent, checked_tolerance(tolerance)
    patterns = output_patterns(outputs) or ()
    of_gradients = tuple(x for x in patterns if gradients and x.startswith(PREFIX))
    of_outputs = [x for x in patterns if x not in of_gradients]
    comparison = comparison_of(program, narrowing, metric, of_outputs or None, reference)
    with workbench(comparison, inputs, scheduler, progress) as (samples, map_):
        backward = gradients and gradient_comparison(comparison, of_gradients or None, samples[0])
        report = Examination(comparison, samples, tolerance, map_, progress).explained()
        if backward:
            report = joined(report, gradient_report(backward, samples, tolerance, map_, progress))
    step = python_step(report, narrowing, program.has_writer and not gradients, program.has_packer)
    return replace(report, next_step=step)
