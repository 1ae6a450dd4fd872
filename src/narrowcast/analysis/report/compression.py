"""What `compress` made: as data, as JSON, and as text for a terminal."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from narrowcast.analysis.report.conversion import Conversion
from narrowcast.analysis.report.layers import block_of
from narrowcast.analysis.report.report import task_line, verdict, wrapped
from narrowcast.support.float_mode import in_default_mode
from narrowcast.support.text import (
    counted,
    described,
    grouped_by,
    megabytes,
    most_common,
    printable,
)

_BAR = 30


@dataclass(frozen=True)
class StoredWeight:
    name: str
    """Of its initialiser in the original."""
    layer: str
    shape: tuple[int, int]
    """As a matrix whose rows are output channels, or a table's entries."""
    format: str
    size: int
    """In bytes."""
    share: float
    """Its estimated part of the squared error."""
    readers: int
    """How many nodes share it."""

    @property
    def block(self) -> str:
        """The part of the model that it is in, such as a transformer's layer."""
        return block_of(self.layer) or self.name


@dataclass(frozen=True)
class Point:
    """A file that was written and run."""

    size: int
    error: float | None
    """On the samples that the trials ran, which are not those that were held out."""
    is_chosen: bool

    def __str__(self) -> str:
        return f"{megabytes(self.size)} with {described(self.error)}"


@dataclass(frozen=True, kw_only=True)
class Compression(Conversion):
    size: int
    """Of the file that `model.save` writes, in bytes."""
    weights: dict[str, StoredWeight] = field(repr=False)
    curve: list[Point] = field(repr=False)
    """From the smallest up."""
    rounding: str
    """How the codes were chosen: `calibrated`, or `nearest`."""

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "size": self.size,
            "rounding": self.rounding,
            "weights": list(map(asdict, self.weights.values())),
            "curve": list(map(asdict, self.curve)),
        }

    @in_default_mode
    def __str__(self) -> str:
        report = self.report
        lines = [
            *(self._repair() if self.computing_nodes else ()),
            *self._curve(),
            *self._formats(),
        ]
        lines += [f"held out: {verdict(report)}"]
        lines += [f"  task: {task_line(report)}"] if report.figures else []
        lines += [f"  risk of {risk.title}" for risk in report.risks[:3]]
        lines += [f"note: {note}" for note in report.notes]
        lines += wrapped(f"assumes: {report.assumptions}", "", "  ")
        return "\n".join(map(printable, lines))

    def by_format(self) -> list[list[StoredWeight]]:
        """The format that takes the most room comes first."""
        groups = grouped_by(self.weights.values(), lambda weight: weight.format)
        return sorted(groups, key=lambda group: -sum(weight.size for weight in group))

    def _curve(self) -> list[str]:
        """A bar's length goes with the logarithm of the error."""
        powers = [math.log10(point.error) for point in self.curve if point.error] or [0]
        least, span = min(powers), max(powers) - min(powers) or 1
        lines = [f"size against error, with {self.rounding} rounding:"]
        for point in self.curve:
            share = (math.log10(point.error) - least) / span if point.error else 0
            bar = "#" * round(1 + share * (_BAR - 1)) if point.error else ""
            error = described(point.error).removeprefix("error ")
            mark = "  <- chosen" if point.is_chosen else ""
            lines.append(f"  {megabytes(point.size):>9}  {error:<9} {bar}{mark}")
        return lines

    def _formats(self) -> list[str]:
        lines = [f"weights: {len(self.weights)}, in a file of {megabytes(self.size)}"]
        for group in self.by_format():
            size = megabytes(sum(weight.size for weight in group))
            places = (f"in {x.block}" for x in group)
            count = counted(len(group), "weight")
            lines.append(f"  {group[0].format}: {count}, {size}; {most_common(places, shown=3)}")
        return lines
