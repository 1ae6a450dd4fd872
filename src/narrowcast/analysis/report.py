"""What `verify` found: as data and as JSON.

Throughout, an error of None means Inf or NaN where the wide run has a finite value.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from narrowcast.analysis.report_text import report_text
from narrowcast.float_mode import in_default_mode
from narrowcast.formats import Format

Kind = Literal["overflow", "underflow", "constant", "precision"]


@dataclass(frozen=True)
class Finding:
    """A cause of damage."""

    node: str
    """The ONNX node's name, or `file:line`."""
    op: str
    kind: Kind
    message: str
    """The offending value, the limit, the damage and the remedy, in words."""
    value: float | None = None
    limit: float | None = None
    keep: tuple[str, ...] = ()
    """The nodes to keep wide: this one, and those that would round its result again."""
    ids: frozenset[int] = frozenset()
    """The source ids of `keep`."""

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "ids"}


@dataclass(frozen=True)
class Operation:
    """One source operation that computes. Each figure is the worst over samples and loop trips."""

    id: int
    node: str
    op: str
    fmt: Format | None
    """None if it stays wide."""
    peak: float
    """The largest finite magnitude among its results in the wide run."""
    smallest: float
    """The smallest magnitude above zero among them, or 0 if there is none."""
    operand_peak: float
    """The largest finite magnitude among its operands that are not constants."""
    own_error: float | None
    """The error that it makes by itself, given the wide run's operands."""
    inherited_error: float | None
    """The largest error among the operands that the narrow run gives it."""
    total_error: float | None
    """The error of its result in the narrow run."""
    work: int = 0

    @property
    @in_default_mode
    def headroom(self) -> float | None:
        """How many times larger its results could be. Below 1, they overflow."""
        return min(self.fmt.max / self.peak, 1e300) if self.fmt and self.peak else None

    @property
    @in_default_mode
    def stays_in_range(self) -> bool:
        fits = not self.fmt or max(self.peak, self.operand_peak) < self.fmt.max
        return fits and self.own_error is not None

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in ("id", "fmt")}
        return fields | {"format": self.fmt and str(self.fmt), "headroom": self.headroom}


@dataclass(frozen=True)
class Agreement:
    """More about a float output than its relative error. None where it does not apply."""

    largest_error: float | None
    """The largest absolute difference."""
    cosine: float | None
    """The lowest over samples."""
    top1: float | None
    """For an output that looks like logits: the share of rows whose largest entry is the same."""


@dataclass(frozen=True)
class Report:
    fmt: Format
    error: float | None
    """The largest over outputs and samples."""
    tolerance: float
    outputs: dict[str, float | None]
    """The largest error of each output."""
    samples: int
    wide_seconds: float
    narrow_seconds: float
    """The time of one run on one sample, once compiled."""
    notes: list[str]
    findings: list[Finding] = field(default_factory=list)
    """The root cause comes first."""
    operations: list[Operation] = field(default_factory=list, repr=False)
    """In order of evaluation."""
    agreement: dict[str, Agreement] = field(default_factory=dict)
    assumptions: str = ""

    @property
    @in_default_mode
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "error": self.error,
            "tolerance": self.tolerance,
            "findings": [finding.to_json() for finding in self.findings],
            "notes": self.notes,
            "format": str(self.fmt),
            "outputs": self.outputs,
            "agreement": {name: asdict(each) for name, each in self.agreement.items()},
            "samples": self.samples,
            "wide_seconds": self.wide_seconds,
            "narrow_seconds": self.narrow_seconds,
            "assumptions": self.assumptions,
            "operations": [operation.to_json() for operation in self.operations],
        }

    @in_default_mode
    def __str__(self) -> str:
        return report_text(self)
