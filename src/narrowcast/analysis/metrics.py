"""How far narrow outputs are from the wide ones, for one sample and over many."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from narrowcast.analysis.report import Agreement
from narrowcast.analysis.statistics import closeness, extent, relative_error
from narrowcast.api.array import Array
from narrowcast.errors import ArgumentError, OperandTypeError
from narrowcast.formats import Format
from narrowcast.trace import stored
from narrowcast.trace.tree import flatten

Metric = Callable[[Any, Any], float]

_LOGIT_WORDS = ("logit", "prob", "score")
_VOCABULARY = 10_000


def output_error(narrow: Array, wide: Array) -> float | None:
    """`relative_error` of an output. One whose shape has changed counts as wholly wrong."""
    if narrow.shape != wide.shape:
        return 1.0
    return relative_error(stored(narrow), stored(wide), extent(stored(wide)).peak)


def sample_error(narrow: Any, wide: Any, metric: Metric | None) -> float | None:
    """The error of all the outputs for one sample."""
    if metric is None:
        return worst(map(output_error, flatten(narrow)[0], flatten(wide)[0]))
    value = metric(narrow, wide)
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError):
        raise OperandTypeError(f"expected the metric to give a number; got {value!r}") from None


def default_tolerance(formats: list[Format]) -> float:
    mantissa_bits = min(fmt.mantissa_bits for fmt in formats)
    return 0.01 if mantissa_bits >= 10 else 0.05 if mantissa_bits >= 7 else 0.1


def severity(error: float | None) -> float:
    return math.inf if error is None else error


def worst(errors: Iterable[float | None]) -> float | None:
    return max(errors, key=severity, default=0.0)


@dataclass
class _Output:
    error: float | None = 0.0
    largest: float | None = None
    cosine: float | None = None
    rows: int = 0
    agreeing: int = 0

    def add(self, narrow: Array, wide: Array, is_logits: bool) -> None:
        error = output_error(narrow, wide)
        self.error = worst([self.error, error])
        is_comparable = isinstance(wide.dtype, Format) and wide.size and narrow.shape == wide.shape
        if error is None or not is_comparable:
            return
        largest, cosine = closeness(stored(narrow), stored(wide), extent(stored(wide)).peak)
        self.largest = max(largest, self.largest or 0.0)
        self.cosine = min((x for x in (cosine, self.cosine) if x is not None), default=None)
        if is_logits:
            same = np.asarray(np.argmax(narrow, -1)) == np.asarray(np.argmax(wide, -1))
            self.rows, self.agreeing = self.rows + same.size, self.agreeing + int(same.sum())

    @property
    def agreement(self) -> Agreement:
        if self.error is None:
            return Agreement(None, None, None)
        return Agreement(
            self.largest, self.cosine, self.agreeing / self.rows if self.rows else None
        )


@dataclass
class Tally:
    """The outputs' figures over the samples so far."""

    samples: int = 0
    outputs: dict[str, _Output] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    """A set that keeps its order."""

    def add(self, narrow: dict[str, Array], wide: dict[str, Array]) -> None:
        self.samples += 1
        unmeasured = {name: extent(stored(x)).unmeasured for name, x in wide.items()}
        if 0 < sum(unmeasured.values()) == sum(x.size for x in wide.values()):
            raise ArgumentError(  # Any format would pass.
                f"expected finite outputs to compare with; for sample {self.samples}, even the "
                "wide run gives only Inf or NaN. Check the inputs"
            )
        for name, expected in wide.items():
            output = self.outputs.setdefault(name, _Output())
            output.add(narrow[name], expected, looks_like_logits(name, expected.shape))
            if unmeasured[name]:
                self._note(
                    f"{name} has Inf or NaN in the wide run too, "
                    "and those elements were not compared"
                )
            if narrow[name].shape != expected.shape:
                self._note(f"{name} has another shape in the narrow run, which counts as error 1")

    def _note(self, text: str) -> None:
        self.notes[text] = None


def looks_like_logits(name: str, shape: tuple[int, ...]) -> bool:
    """Hidden states and embeddings come in multiples of 64 or so; classes come in any number."""
    if not shape or shape[-1] < 2:
        return False
    if any(word in name.lower() for word in _LOGIT_WORDS):
        return True
    return (len(shape) == 2 and shape[1] % 64 != 0) or (len(shape) == 3 and shape[2] >= _VOCABULARY)
