"""`convert`: an ONNX model in f16 or bf16, with as little kept wide as the tolerance allows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from narrowcast.analysis.cluster.workers import Progress, silent
from narrowcast.analysis.measure import MetricLike
from narrowcast.analysis.report.conversion import Conversion
from narrowcast.analysis.report.records import Report
from narrowcast.analysis.verdict.examination import Examination, comparison_of, workbench
from narrowcast.analysis.verdict.tally import checked_tolerance
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.errors import OperandTypeError
from narrowcast.formats import FormatLike
from narrowcast.frontends.onnx.model import Model
from narrowcast.support.float_mode import in_default_mode
from narrowcast.transforms.precision.assign import Narrowing, assign


@in_default_mode
def convert(
    model: Model,
    inputs: Any,
    fmt: FormatLike,
    *,
    tolerance: float | None = None,
    metric: MetricLike = None,
    outputs: str | Iterable[str] | None = None,
    reference: Any = None,
    engine: str | None = None,
    keep: str | Iterable[str] = (),
    operands: FormatLike | None = None,
    accumulate: FormatLike | None = None,
    saturate: bool = False,
    scheduler: Any = None,
    progress: Progress | None = None,
    diagnosed: Callable[[Report], None] | None = None,
) -> Conversion:
    """`model` in f16 or bf16, with those nodes kept wide that would spoil its outputs.

    `inputs` is one sample or an iterable of them, which is read once. The options are `verify`'s.
    `operands` is e4m3fn or e5m2, to which the operands of products are quantized, with scales
    calibrated on the samples. The file loads in `engine`, or else in each that has the format.
    `diagnosed` is given the report on the unrepaired model, before the search begins.

    Whatever comes near overflow stays wide, and so does whatever the samples cannot vouch for. So
    does as little else as leaves a margin under the tolerance, and products are the last resort.
    Raises `ToleranceError` if no narrow model meets the tolerance.
    """
    from narrowcast.analysis.repair.converter import CARE, Converter
    from narrowcast.frontends.onnx import write as writer

    narrowing = narrowing_of(fmt, keep, accumulate, saturate, operands)
    writer.check_writable(narrowing, engine)
    if not isinstance(model, Model) or model.narrowings:
        given = "a narrowed one" if isinstance(model, Model) else type(model).__name__
        raise OperandTypeError(f"expected a model from narrowcast.onnx.load; got {given}")
    progress, tolerance = progress or silent, checked_tolerance(tolerance)
    if (wide := writer.widened(model)) is not model:
        narrowing = replace(narrowing, keep=_without_callers(model, narrowing))
    comparison = comparison_of(wide, narrowing, metric, outputs, reference)
    with workbench(comparison, inputs, scheduler, progress) as (samples, map_):
        examination = Examination(comparison, samples, tolerance, map_, progress)
        if wide is not model and reference is None:
            examination.note_weights(model)
        diagnosis = examination.explained(CARE)
        if diagnosed:
            diagnosed(diagnosis)
        return Converter(wide, examination, diagnosis, engine).conversion()


def _without_callers(model: Model, narrowing: Narrowing) -> tuple[str, ...]:
    """Patterns to keep that still match once a model's functions are no longer known as such."""
    outline, patterns = model.source.outline, list[str]()
    for pattern in narrowing.keep:
        matched = map(
            outline.sources.__getitem__, assign(outline, replace(narrowing, keep=(pattern,))).kept
        )
        patterns += dict.fromkeys(each.name if each.callers else pattern for each in matched)
    return tuple(patterns)
