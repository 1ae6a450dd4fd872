"""What a metric is: a record that scores one sample's narrow outputs against its wide ones.

Throughout, an error of None means that the narrow run has no finite value where the wide one has.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import Data

Outputs = Mapping[str, Data]
"""By name. Floats are float32 or float64."""


class Case(NamedTuple):
    """One sample, run both ways."""

    narrow: Outputs
    wide: Outputs
    feeds: Mapping[str, Any]
    """The inputs, by name."""
    parts: Mapping[str, Data]
    """For an output that is put together from several values: which one each element is from."""
    raw: tuple[Any, Any, Any]
    """The narrow result, the wide one and the sample, as the program gives and takes them."""

    def mask_of(self, output: Data, names: Iterable[str]) -> Data | None:
        """The first of these inputs that has a flag for each of the output's tokens."""
        if output.ndim != 3 or any("decoder" in name for name in self.feeds):
            return None
        masks = (np.asarray(self.feeds[name]) for name in names if name in self.feeds)
        fitting = (x for x in masks if x.shape == output.shape[:2] and x.any())
        return next((x != 0 for x in fitting if np.isin(x, (0, 1)).all()), None)

    def unpadded(self, output: Data) -> Data | None:
        """Which tokens count, if not all. Masks differ, so the inputs must have a filler there."""
        if (mask := self.mask_of(output, ["attention_mask"])) is None or mask.all():
            return None
        given = (x for name, x in self.feeds.items() if "pos" not in name.lower())
        fillers = (np.asarray(x)[~mask] for x in given if np.shape(x)[:2] == mask.shape)
        return mask if all((x == x[0]).all() for x in fillers) else None


class Figure(NamedTuple):
    """A number that a task's users know, and how it adds up over samples."""

    value: float
    kind: Literal["mean", "sum", "least", "most"]
    weight: float = 1

    def joined(self, other: Figure) -> Figure:
        weight, both = self.weight + other.weight, (self.value, other.value)
        if self.kind == "mean":
            value = (self.value * self.weight + other.value * other.weight) / weight
        else:
            value = {"sum": math.fsum, "least": min, "most": max}[self.kind](both)  # type: ignore[operator]
        return Figure(value, self.kind, weight)


@dataclass(frozen=True)
class Score:
    errors: Mapping[str, float | None]
    """For each output that was judged."""
    figures: Mapping[str, Figure] = field(default_factory=dict)
    waiting: Mapping[str, Any] = field(default_factory=dict)
    """Outputs that are too small to be judged without the other samples'."""
    overall: tuple[float | None] | None = None
    """The sample's error, if it is not just the largest of `errors`."""
    failure: str | None = None
    """What the narrow run gave in place of outputs."""

    @property
    def error(self) -> float | None:
        return self.overall[0] if self.overall else worst(self.errors.values())


def _as_they_are(scores: Sequence[Score], others: Sequence[Score]) -> list[Score]:
    return list(scores)


@dataclass(frozen=True)
class Metric:
    name: str
    score: Callable[[Case], Score]
    tolerance: float | None = None
    """None for a relative error, whose tolerance depends on the format."""
    suits: Callable[[Outputs], bool] = lambda _: False
    """Whether wide outputs look like this task's, so that a report suggests it."""
    settle: Callable[[Sequence[Score], Sequence[Score]], list[Score]] = _as_they_are
    """Finishes scores that are `waiting`. Of the other samples it reads only the wide outputs."""
    is_joint: bool = False
    """Whether scores that are `waiting` mean nothing unless every sample is among them."""
    is_local: bool = False
    """Whether it judges each place by itself. It then gets `parts`, and hears of lost values."""


def severity(error: float | None) -> float:
    return math.inf if error is None else error


def worst(errors: Iterable[float | None]) -> float | None:
    return max(errors, key=severity, default=0.0)


def joined(figures: Iterable[Mapping[str, Figure]]) -> dict[str, Figure]:
    total: dict[str, Figure] = {}
    for each in figures:
        total |= {name: total[name].joined(x) if name in total else x for name, x in each.items()}
    return total


def is_float(output: Data) -> bool:
    return output.dtype.kind == "f"


def is_spoiled(narrow: Data, wide: Data) -> bool:
    return not np.isfinite(narrow).all() and bool((np.isfinite(wide) & ~np.isfinite(narrow)).any())


def as_rows(output: Data) -> Data:
    return output.reshape(-1, output.shape[-1] if output.ndim else 1)


def chosen(case: Case, expected: str, *tests: Callable[[str, Data], bool]) -> list[str]:
    """The outputs that pass the first of `tests` that any passes."""
    for test in tests:
        if names := [name for name, x in case.wide.items() if is_float(x) and test(name, x)]:
            return names
    raise unsuited(expected, case.wide)


def unsuited(expected: str, wide: Outputs) -> ArgumentError:
    given = ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in [*wide.items()][:8])
    return ArgumentError(f"expected {expected}; got the outputs {given}")
