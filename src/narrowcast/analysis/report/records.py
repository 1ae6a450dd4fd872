"""The parts of a report.

Throughout, an error of None means that the narrow run has no finite value where the wide one has.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from narrowcast.formats import Format
from narrowcast.support.float_mode import in_default_mode

CauseKind = Literal[
    "overflow", "underflow", "constant", "precision", "reference", "engine", "unexplained"
]
RiskKind = Literal["position", "untested", "index"]
Kind = CauseKind | RiskKind


@dataclass(frozen=True)
class Finding:
    """A cause of damage, or a risk of some that the samples cannot show."""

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
    layer: str = ""

    @property
    def title(self) -> str:
        return f"{self.kind}: {self.op} at {self.node}" if self.op else f"{self.kind}: {self.node}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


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
    """If it is a product, its multiply-adds over all the samples."""
    layer: str = ""
    """The part of the model that it belongs to, as the model names it."""
    holds_mask: bool = False
    """Whether its results are large only because of a mask's fill."""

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
