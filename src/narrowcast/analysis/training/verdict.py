"""The verdict on gradients, joined with that on the outputs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast.analysis.cluster.workers import Map, Progress
from narrowcast.analysis.measure.gradients import GRADIENTS
from narrowcast.analysis.measure.metric import severity
from narrowcast.analysis.report.report import Report
from narrowcast.analysis.run.judge import Judge
from narrowcast.analysis.run.samples import SampleStore
from narrowcast.analysis.training.program import GradientProgram, is_backward
from narrowcast.analysis.training.scales import working_exponents
from narrowcast.analysis.verdict.comparison import Comparison
from narrowcast.analysis.verdict.examination import Examination
from narrowcast.support.text import counted
from narrowcast.transforms.precision.narrowing import WIDENING

_UNREPEATABLE = 1e-3
"""A gradient that float32 cannot repeat to within this is zero, apart from rounding."""


def gradient_comparison(
    forward: Comparison, patterns: tuple[str, ...] | None, sample: Any
) -> Comparison:
    program = GradientProgram(forward.program)
    wide = program.typed_for(forward.narrowing).narrowed(WIDENING)
    idle = frozenset(_idle(*wide.at_scales(sample, iter([1.0, 3.0]))))
    return Comparison(replace(program, idle=idle), forward.narrowing, Judge(GRADIENTS, patterns))


def _idle(once: dict[str, Any], thrice: dict[str, Any]) -> Iterator[str]:
    """Such as that of the keys' bias in attention. Another scale rounds it to other noise."""
    for name in once:
        first, second = (np.asarray(each[name], np.float64) for each in (once, thrice))
        if np.linalg.norm(second / 3 - first) > _UNREPEATABLE * np.linalg.norm(first):
            yield name


def gradient_report(
    comparison: Comparison,
    samples: SampleStore,
    tolerance: float | None,
    map_: Map,
    progress: Progress,
) -> Report:
    report = Examination(comparison, samples, tolerance, map_, progress).explained()
    progress("trying scales of the loss")
    steps = (x for x in report.operations if is_backward(x.id))
    headroom = min((x.headroom for x in steps if x.headroom), default=math.inf)
    exponents = working_exponents(comparison, samples, report.tolerance, headroom)
    assert isinstance(comparison.program, GradientProgram)
    idle = sorted(comparison.program.idle)
    notes = [
        f"{counted(len(idle), 'gradient')}, such as the {x}, would be zero but for rounding, and "
        "went unjudged"
        for x in idle[:1]
    ]
    if exponents is None:
        notes += ["no scale of the loss makes the gradients meet the tolerance"]
    scales = exponents and (2.0 ** exponents[0], 2.0 ** exponents[1])
    return replace(report, notes=[*report.notes, *notes], loss_scale=scales)


def joined(forward: Report, backward: Report) -> Report:
    """The figures are those of the one that is further past its tolerance."""

    def strain(report: Report) -> tuple[bool, float]:
        return not report.passed, severity(report.error) / (report.tolerance or 1e-300)

    worse = max(forward, backward, key=strain)
    known = {(x.node, x.op) for x in forward.findings}
    return replace(
        forward,
        error=worse.error,
        tolerance=worse.tolerance,
        metric=worse.metric,
        failure=worse.failure,
        outputs=forward.outputs | backward.outputs,
        findings=[
            *forward.findings,
            *(x for x in backward.findings if (x.node, x.op) not in known),
        ],
        operations=[*forward.operations, *(x for x in backward.operations if is_backward(x.id))],
        notes=list(dict.fromkeys([*forward.notes, *backward.notes])),
        loss_scale=backward.loss_scale,
    )
