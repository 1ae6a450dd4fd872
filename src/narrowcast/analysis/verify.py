"""`verify`: run a program narrow and wide, judge the difference, and find its causes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from narrowcast.analysis.cluster.workers import Progress, silent
from narrowcast.analysis.measure import MetricLike
from narrowcast.analysis.observed.explanation import explanation
from narrowcast.analysis.observed.given import paired
from narrowcast.analysis.report.advice import python_step
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.run.judge import output_patterns
from narrowcast.analysis.run.samples import is_one_sample
from narrowcast.analysis.training.program import PREFIX
from narrowcast.analysis.training.verdict import gradient_comparison, gradient_report, joined
from narrowcast.analysis.verdict.examination import Examination, comparison_of, workbench
from narrowcast.analysis.verdict.tally import checked_tolerance
from narrowcast.api.program import program_of
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import FormatLike
from narrowcast.formats.units import AccumulatorLike, find_unit
from narrowcast.support.float_mode import in_default_mode
from narrowcast.transforms.precision.engines import engine_named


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
    engine: str | None = None,
    observed: Any = None,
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

    With no `fmt` and no `weights`, the program is judged as it is, and `accumulate` may name a
    card for a model's narrow products. `reference` is a program with the same inputs to compare
    with instead, such as the original of a quantised file. `inputs` is one sample, a dict for a
    model and a tuple for a function, or an iterable of them, read once.

    The error is the relative error at the worst place in the outputs. Its tolerance is 0.01 with
    10 or more mantissa bits, 0.05 with 7 to 9, and otherwise 0.1. `metric` may instead be "l2",
    "kl", "cosine", "ranking", "boxes" or "spectrum", or a function of the narrow outputs, the wide
    ones, and optionally the sample. `outputs` has globs over the outputs to judge.

    With an `engine`, such as "onnxruntime-cuda", a model's narrow run fuses, rounds and adds as
    that does, and the verdict holds for it alone. `observed` has a real engine's outputs for the
    samples, or is a function from a sample to them. Each is a list in the outputs' order, or a dict
    that may name inner values too. `Report.explained` says whether rounding accounts for them.

    A sample of a `torch.nn.Module` is a tensor, a tuple or a dict of its arguments. With
    `gradients`, a function or a module returns a loss, and its gradients are judged too. The
    report's `loss_scale` is then the range of scales at which they meet the tolerance.

    `scheduler` is the address of a Dask cluster, or a client of one, over which the samples are
    spread. `progress` is called with a few words about each step.
    """
    is_as_it_is = fmt is None and weights is None
    card = find_unit(accumulate) if is_as_it_is else None
    if is_as_it_is and (keep or operands or (accumulate and not card) or saturate or autocast):
        raise ArgumentError(
            "expected a format with keep, operands, saturate, autocast, or an accumulate that "
            "names no card"
        )
    if gradients and reference is not None:
        raise ArgumentError("expected no reference with gradients=True; got one")
    if gradients and weights is not None:
        raise ArgumentError(f"expected no weights with gradients=True; got weights={weights!r}")
    if gradients and observed is not None:
        raise ArgumentError("expected no observed values with gradients=True; got some")
    options = keep, accumulate, saturate, operands, autocast, weights
    narrowing = None if is_as_it_is else narrowing_of(fmt, *options)
    program = program_of(f_or_model)
    if narrowing is None and card is None:
        program, narrowing = program.unnarrowed()
    progress, tolerance = progress or silent, checked_tolerance(tolerance)
    patterns = output_patterns(outputs) or ()
    of_gradients = tuple(x for x in patterns if gradients and x.startswith(PREFIX))
    of_outputs = [x for x in patterns if x not in of_gradients]
    comparison = comparison_of(
        program, narrowing, metric, of_outputs or None, reference, engine_named(engine)
    )
    comparison = replace(comparison, may_be_wide=observed is not None, card=card)
    if card and comparison.engine:
        comparison.engine.check_card(card)
    with workbench(comparison, inputs, scheduler, progress) as (samples, map_):
        seen = None
        if observed is not None:
            pairs = paired(observed, samples, is_one=is_one_sample(program, inputs))
            seen = explanation(comparison, pairs, map_, progress)
        backward = gradients and gradient_comparison(comparison, of_gradients or None, samples[0])
        report = Examination(comparison, samples, tolerance, map_, progress).explained()
        if backward:
            report = joined(report, gradient_report(backward, samples, tolerance, map_, progress))
    if seen:
        findings = [*filter(None, [seen.finding()]), *report.findings]
        report = replace(report, observed=seen, findings=findings)
    step = python_step(report, narrowing, program.has_writer and not gradients, program.has_packer)
    return replace(report, next_step=step)
