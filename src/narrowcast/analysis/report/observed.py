"""What a report says of a real engine's values: as data, and in words."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from narrowcast.analysis.report.records import Finding
from narrowcast.support.float_mode import in_default_mode
from narrowcast.support.text import counted, described

_DESTROYED = 0.05
"""Where rounding alone moves a value by more, little of a fault would show."""


@dataclass(frozen=True)
class ObservedValue:
    """An output or an inner value, for the sample on which it is hardest to explain."""

    name: str
    node: str
    """What computes it."""
    op: str
    layer: str
    sample: int
    """From 1."""
    distance: float | None
    """Relative L2 from the run that rounds nothing. For integers, the share that differs."""
    rounding: float
    """The same for the runs that round."""
    excess: float
    """How many times further it lies than rounding could take it. Up to 1 is explained."""
    place: str = ""
    """More about where it differs, in words."""

    @property
    @in_default_mode
    def explained(self) -> bool:
        return self.excess <= 1

    def to_json(self) -> dict[str, Any]:
        excess = self.excess if math.isfinite(self.excess) else None
        return asdict(self) | {"excess": excess, "explained": self.explained}

    def __str__(self) -> str:
        if self.distance is None:
            return f"{self.name} differs: {self.place}"
        sizes = (
            f"{self.distance:.3g} from the unrounded run, and rounding gives {self.rounding:.3g}"
        )
        return f"{self.name} is {sizes}" + (
            f"; {self.place}" * (self.excess > 1 and bool(self.place))
        )


@dataclass(frozen=True)
class Observed:
    values: list[ObservedValue]
    """In order of evaluation."""
    is_judged: bool
    """Whether they include every output that the verdict judges."""
    error: float | None
    """If so, their figure by the verdict's metric, to set beside the one that was predicted."""
    other_engines: list[str]
    """If they are not explained: the other engines whose rounding does reach as far."""

    @property
    def first(self) -> ObservedValue | None:
        """The first that rounding does not explain."""
        return next((x for x in self.values if not x.explained), None)

    def to_json(self) -> dict[str, Any]:
        values = [x.to_json() for x in self.values]
        return vars(self) | {"values": values, "first": self.first and self.first.name}

    def finding(self) -> Finding | None:
        if not (first := self.first):
            return None
        earlier = self.values[: self.values.index(first)]
        message = (
            f"Rounding does not explain the observed values. In sample {first.sample}, {first}."
        )
        if earlier:
            message += f" Those before it are explained, up to {earlier[-1].name}."
        if self.other_engines:
            message += (
                f" The arithmetic of {' or '.join(self.other_engines)} does go as far: if that "
                "gave them, name it as the engine."
            )
        if not earlier:
            message += " Observe values before it, from the same run, to see where that starts."
        limit = first.rounding if first.distance is not None else None
        return Finding(
            first.node, first.op, "unexplained", message, first.distance, limit, (), first.layer
        )

    def lines(self, metric: str) -> list[str]:
        """For the details of a report."""
        faults = sum(not x.explained for x in self.values)
        count = counted(len(self.values), "value")
        lines = [f"rounding explains {len(self.values) - faults} of {count}"]
        if not faults:
            hardest = max(self.values, key=lambda x: x.excess)
            lines[0] += f"; at worst, {hardest}"
        if self.is_judged:
            by = "" if metric == "default" else f" by {metric}"
            lines += [f"the outputs have {described(self.error)}{by}"]
        if blurred := [x for x in self.values if x.explained and x.rounding > _DESTROYED]:
            lines += [f"rounding moves {blurred[0].name} so far that a fault could hide in it"]
        return lines
