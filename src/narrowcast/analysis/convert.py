"""`convert`: a model or a module in f16 or bf16, with as little wide as the tolerance allows."""

from collections.abc import Callable, Iterable
from typing import Any

from narrowcast.analysis.cluster.workers import Progress, silent
from narrowcast.analysis.measure import MetricLike
from narrowcast.analysis.repair.converter import CARE, best_conversion
from narrowcast.analysis.report.conversion import Conversion
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.verdict.examination import Examination, comparison_of, workbench
from narrowcast.analysis.verdict.tally import checked_tolerance
from narrowcast.api.program import program_of
from narrowcast.api.transformations.narrow import narrowing_of
from narrowcast.formats import FormatLike
from narrowcast.formats.units import AccumulatorLike
from narrowcast.support.float_mode import in_default_mode


@in_default_mode
def convert(
    model: Any,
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
    accumulate: AccumulatorLike | None = None,
    saturate: bool = False,
    autocast: bool = False,
    scheduler: Any = None,
    progress: Progress | None = None,
    diagnosed: Callable[[Report], None] | None = None,
) -> Conversion:
    """`model` in f16 or bf16, with those nodes kept wide that would spoil its outputs.

    `inputs` is one sample or an iterable of them, which is read once. The options are `verify`'s.
    `operands` is what the operands of products are quantized to: e4m3fn or e5m2, with scales
    calibrated on the samples, or a block format. The file loads in `engine`, or else in each that
    has the format.
    `diagnosed` is given the report on the unrepaired model, before the search begins. For a
    `torch.nn.Module`, the result has a copy with hooks, and the `code` that adds them.

    What comes near overflow is scaled down, where powers of two in a model's weights can do that.
    The rest of it stays wide, and so does whatever the samples cannot vouch for. So does as little
    else as leaves a margin under the tolerance, and products are the last resort.
    Raises `ToleranceError` if no narrow model meets the tolerance.
    """
    program = program_of(model)
    narrowing = narrowing_of(fmt, keep, accumulate, saturate, operands, autocast)
    writer = program.typed_for(narrowing).writer(narrowing, engine)
    progress, tolerance = progress or silent, checked_tolerance(tolerance)
    comparison = comparison_of(writer.program, writer.narrowing, metric, outputs, reference)
    with workbench(comparison, inputs, scheduler, progress) as (samples, map_):
        examination = Examination(comparison, samples, tolerance, map_, progress)
        writer.study(samples)
        if writer.is_exact and writer.program.original is not model and reference is None:
            examination.note_weights(program)
        diagnosis = examination.explained(CARE)
        if diagnosed:
            diagnosed(diagnosis)
        return best_conversion(writer, examination, diagnosis)
