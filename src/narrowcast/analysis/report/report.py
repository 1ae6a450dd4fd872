"""What `verify` found: as data, as JSON, and as text for a terminal."""

from __future__ import annotations

import math
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from narrowcast.analysis.report.layers import block_of, layers_of
from narrowcast.analysis.report.observed import Observed
from narrowcast.analysis.report.records import Agreement, Finding, Operation
from narrowcast.formats import FLOAT32, Format
from narrowcast.support.float_mode import in_default_mode
from narrowcast.support.text import counted, described, grouped_by, printable

GROUPS_SHOWN = 6
OUTPUTS_SHOWN = 4
_WIDTH = 100
_AMPLE = 1e4


@dataclass(frozen=True)
class Report:
    fmt: Format | None
    """None if the model was judged as it is, and has no narrow floats."""
    error: float | None
    """The metric's figure: the largest over outputs and samples."""
    tolerance: float
    metric: str
    outputs: dict[str, float | None]
    """The largest error of each output that was judged."""
    samples: int
    wide_seconds: float
    narrow_seconds: float | None
    """The time of one run on one sample, once compiled. None if that run did not finish."""
    notes: list[str]
    findings: list[Finding] = field(default_factory=list)
    """The root cause comes first."""
    risks: list[Finding] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list, repr=False)
    """In order of evaluation."""
    agreement: dict[str, Agreement] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    """The task's own, by the chosen metric or else by the suggested one."""
    suggested_metric: str | None = None
    assumptions: str = ""
    failure: str | None = None
    """What the narrow run gave in place of outputs, such as a loop that does not end."""
    has_reference: bool = False
    unjudged_weights: str | None = None
    """How the weights are stored, if they were rounded already and there is no reference."""
    next_step: str = ""
    loss_scale: tuple[float, float] | None = None
    """With `gradients`: the least and the greatest power of two that work, if any does."""
    weights: str | None = None
    """The format in which the weights were stored for this verdict, if they had their own."""
    engine: str | None = None
    """Whose arithmetic the verdict follows. None is one rounding after each operation."""
    observed: Observed | None = field(default=None, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 1 has an error by L2 or by the user's function, and no risks."""
        vars(self).update({"metric": "l2", "risks": [], "figures": {}} | state)

    @property
    @in_default_mode
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @property
    def explained(self) -> bool | None:
        """Whether rounding explains all the observed values. None if there are none."""
        return None if self.observed is None else self.observed.first is None

    @property
    @in_default_mode
    def is_contradicted(self) -> bool:
        """Whether the observed values are not explained, or are beyond the tolerance."""
        if self.observed is None or not self.observed.is_judged:
            return self.explained is False
        error = self.observed.error
        return not self.explained or error is None or error > self.tolerance

    @property
    def keep(self) -> tuple[str, ...]:
        """What all the findings and risks say to keep wide."""
        return tuple(dict.fromkeys(x for each in (*self.findings, *self.risks) for x in each.keep))

    def to_json(self) -> dict[str, Any]:
        lists = {name: [x.to_json() for x in getattr(self, name)] for name in _LISTS}
        fields = {name: value for name, value in vars(self).items() if name != "fmt"}
        return (
            {"passed": self.passed, "explained": self.explained}
            | fields
            | lists
            | {
                "format": self.fmt and str(self.fmt),
                "observed": self.observed and self.observed.to_json(),
                "agreement": {name: asdict(each) for name, each in self.agreement.items()},
            }
        )

    @in_default_mode
    def __str__(self) -> str:
        return _text(self)


_LISTS = ("findings", "risks", "operations")


def _text(report: Report) -> str:
    """The verdict, the cause and what to do next come first."""
    first, *findings = _listed(report.findings, "{}. ", "finding") or [[]]
    risks = _listed(report.risks, "risk of ", "risk")
    lead = [verdict(report), *first]
    if report.loss_scale:
        low, high = (f"2**{math.log2(x):.0f}" for x in report.loss_scale)
        lead += [f"loss scale: the gradients meet their tolerance from {low} to {high}"]
    lead += [f"next: {report.next_step}"] if report.next_step else []
    paragraphs = [lead, *findings, *risks, _details(report)]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs)


def verdict(report: Report) -> str:
    """One line, which also says what it does not cover."""
    error = described(report.error, report.failure)
    if report.error is not None and report.metric != "default":
        error += f" by {report.metric}"
    caveats = [counted(len(report.risks), "risk")] if report.risks else []
    if report.unjudged_weights:
        caveats += [f"its {report.unjudged_weights} weights were not judged"]
    if report.observed:
        caveats += [_of_observed(report)]
    how = f" in {report.fmt}" if report.fmt else ""
    if report.weights:
        how = f"{how * (report.fmt != FLOAT32)} with {report.weights} weights"
    how += f" on {report.engine}" if report.engine else ""
    return (
        f"{'PASS' if report.passed else 'FAIL'}{how}: "
        f"{error} against the {'reference' if report.has_reference else 'wide run'} "
        f"(tolerance {report.tolerance:g}, {counted(report.samples, 'sample')})"
    ) + "".join(f"; {caveat}" for caveat in caveats)


def _of_observed(report: Report) -> str:
    if not report.explained:
        return "rounding does NOT explain the observed values"
    beyond = ", but they MISS the tolerance" * (report.passed and report.is_contradicted)
    return f"rounding explains the observed values{beyond}"


def task_line(report: Report) -> str:
    """The task's own figures, and which metric judges by them."""
    figures = ", ".join(f"{name} {_figure(name, value)}" for name, value in report.figures.items())
    if report.suggested_metric:
        return f"{figures} (to judge by these, use the metric {report.suggested_metric})"
    return figures


def _figure(name: str, value: float) -> str:
    if "agreement" in name:
        return f"{value:.1%}"
    return f"{value:.6g}" if 0.9 < value < 1 or value == int(value) else f"{value:.3g}"


def grouped(findings: list[Finding]) -> list[list[Finding]]:
    """Findings of one kind at one type of operation, which is how layers repeat them."""
    return grouped_by(findings, lambda finding: (finding.kind, finding.op))


def likewise(repeats: list[Finding]) -> str:
    first, last = (block_of(each.layer) or each.node for each in (repeats[0], repeats[-1]))
    where = f"in {first}" if first == last else f"from {first} to {last}"
    return f"Likewise at {len(repeats)} more {repeats[0].op}, {where}"


def _listed(findings: list[Finding], label: str, noun: str) -> list[list[str]]:
    groups = grouped(findings)
    paragraphs = [
        [
            label.format(number) + first.title,
            *wrapped(first.message, "   ", "   "),
            *([f"   {likewise(repeats)}"] if repeats else []),
        ]
        for number, (first, *repeats) in enumerate(groups[:GROUPS_SHOWN], start=1)
    ]
    hidden = sum(map(len, groups[GROUPS_SHOWN:]))
    return [*paragraphs, [f"and {counted(hidden, f'more {noun}')}"]] if hidden else paragraphs


def _details(report: Report) -> list[str]:
    outputs = sorted(
        report.outputs.items(), key=lambda item: -math.inf if item[1] is None else -item[1]
    )
    lines = [
        f"{name}: {described(error, report.failure)}{_agreement(report.agreement.get(name))}"
        for name, error in outputs[:OUTPUTS_SHOWN]
    ]
    if rest := len(outputs[OUTPUTS_SHOWN:]):
        lines += [f"and {counted(rest, 'more output')}, none of them worse"]
    lines += [f"task: {task_line(report)}"] if report.figures else []
    lines += [
        f"observed: {x}" for x in (report.observed.lines(report.metric) if report.observed else ())
    ]
    layers = (x for x in layers_of(report.operations) if x.is_named and not report.passed)
    if layer := next((x for x in layers if x.error is None or x.error > report.tolerance), None):
        lines += [f"first layer whose result is off by more than the tolerance: {layer.name}"]
    lines += _extremes(report.operations)
    if report.narrow_seconds is not None:
        lines += [f"time: {_time(report.narrow_seconds)} narrow, {_time(report.wide_seconds)} wide"]
    lines += [f"note: {note}" for note in report.notes]
    return [*lines, *wrapped(f"assumes: {report.assumptions}", "", "  ")]


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.99 else f"{seconds:.3g} s"


def _extremes(operations: list[Operation]) -> list[str]:
    """Among the operations that stay in range: the others are findings or notes already."""
    rounded = [
        (each, each.headroom, each.own_error)
        for each in operations
        if each.stays_in_range
        and not each.holds_mask
        and each.headroom is not None
        and each.own_error is not None
    ]
    if not rounded:
        return []
    tight, headroom, _ = min(rounded, key=lambda row: row[1])
    rough, _, error = max(rounded, key=lambda row: row[2])
    tightest = f"least headroom without overflow: {headroom:.3g}x, {tight.op} at {tight.node}"
    roughest = f"largest own error without overflow: {error:.3g}, {rough.op} at {rough.node}"
    return [tightest] * (headroom < _AMPLE) + [roughest] * (error > 0)


def _agreement(agreement: Agreement | None) -> str:
    if agreement is None or agreement.largest_error is None:
        return ""
    cosine = "" if agreement.cosine is None else f", cosine {agreement.cosine:.6f}"
    top1 = "" if agreement.top1 is None else f", top-1 agreement {agreement.top1:.1%}"
    return f", largest difference {agreement.largest_error:.3g}{cosine}{top1}"


def wrapped(text: str, first: str, later: str) -> list[str]:
    """Names are never broken, so that they can be copied."""
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
