"""What `verify` found."""

from dataclasses import dataclass, field
from typing import Any

from narrowcast.formats import Format


@dataclass(frozen=True)
class Report:
    fmt: Format
    error: float | None
    """The largest over outputs and samples, or None if an output is not finite when narrow."""
    tolerance: float
    outputs: dict[str, float | None]
    """The largest error of each output."""
    samples: int
    wide_seconds: float
    narrow_seconds: float
    """The time of one run on the first sample, once compiled."""
    notes: list[str]
    findings: list[Any] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "error": self.error,
            "tolerance": self.tolerance,
            "findings": self.findings,
            "notes": self.notes,
            "format": str(self.fmt),
            "outputs": self.outputs,
            "samples": self.samples,
            "wide_seconds": self.wide_seconds,
            "narrow_seconds": self.narrow_seconds,
        }

    def __str__(self) -> str:
        verdict = "PASS" if self.passed else "FAIL"
        samples = f"{self.samples} sample{'s' * (self.samples != 1)}"
        lines = [
            f"{verdict} in {self.fmt}: {_described(self.error)} "
            f"against the wide run (tolerance {self.tolerance:g}, {samples})",
            *(f"  {name}: {_described(error)}" for name, error in self.outputs.items()),
            f"time: {self.narrow_seconds * 1e3:.3g} ms in {self.fmt}, "
            f"{self.wide_seconds * 1e3:.3g} ms wide",
            *(f"note: {note}" for note in self.notes),
        ]
        return "\n".join(map(printable, lines))


def _described(error: float | None) -> str:
    return "Inf or NaN" if error is None else f"error {error:.3g}"


def printable(text: str) -> str:
    """`text` with control characters escaped, since names in a model can hold anything."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
