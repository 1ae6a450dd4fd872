"""`verify`: run a program narrow and wide, and judge the difference."""

import itertools
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from narrowcast.analysis.metrics import default_tolerance, output_error, unmeasured, worst
from narrowcast.analysis.notes import clamped_constants, first_not_finite
from narrowcast.analysis.report import Report
from narrowcast.analysis.subject import Subject
from narrowcast.analysis.timing import best_seconds
from narrowcast.api.array import Array
from narrowcast.api.narrow import narrowing_of
from narrowcast.errors import ArgumentError
from narrowcast.formats import FormatLike
from narrowcast.passes.assign import Narrowing


def verify(
    f_or_model: Any,
    inputs: Any,
    fmt: FormatLike | None = None,
    *,
    tolerance: float | None = None,
    metric: Callable[[Any, Any], float] | None = None,
    keep: str | Iterable[str] = (),
    operands: FormatLike | None = None,
    accumulate: FormatLike | None = None,
    saturate: bool = False,
) -> Report:
    """Compare `narrow(f_or_model, fmt, ...)` with the program as it is.

    `inputs` is one sample, a dict for a model and a tuple for a function, or an iterable of them.
    The error is relative L2 for a float output and the share of changed elements for any other,
    unless `metric(narrow_outputs, wide_outputs)` replaces it. The default tolerance is 0.01 with
    10 or more mantissa bits, 0.05 with 7 to 9, and otherwise 0.1.
    """
    if fmt is None:
        raise ArgumentError("expected the format to verify in, such as 'bf16'; got none")
    narrowing = narrowing_of(fmt, keep, accumulate, saturate, operands)
    return verify_narrowing(f_or_model, inputs, narrowing, tolerance=tolerance, metric=metric)


def verify_narrowing(
    f_or_model: Any,
    inputs: Any,
    narrowing: Narrowing,
    *,
    tolerance: float | None = None,
    metric: Callable[[Any, Any], float] | None = None,
    diagnose: bool = True,
) -> Report:
    """Without `diagnose`, the report has only the verdict and the outputs' errors."""
    if tolerance is None:
        tolerance = default_tolerance(narrowing.formats)
    if not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"expected a finite tolerance of 0 or more; got {tolerance!r}")
    wide = Subject(f_or_model)
    narrow = wide.narrowed(narrowing)
    samples = iter(wide.samples(inputs))
    first = next(samples, None)
    if first is None:
        raise ArgumentError("expected at least one sample; got none")

    outputs: dict[str, float | None] = {}
    error: float | None = 0.0
    spoiled: set[str] = set()
    notes, count = [], 0
    for sample in itertools.chain([first], samples):
        expected, actual = wide(sample), narrow(sample)
        pairs = zip(wide.named(expected).items(), narrow.named(actual).values(), strict=True)
        errors = {name: output_error(value, reference) for (name, reference), value in pairs}
        spoiled |= _spoiled_outputs(wide.named(expected), count + 1)
        if None in errors.values() and None not in outputs.values():
            notes += first_not_finite(wide, narrow, sample)
        outputs |= {name: worst([outputs.get(name, 0.0), new]) for name, new in errors.items()}
        measured = [_finite(metric(actual, expected))] if metric else errors.values()
        error, count = worst([error, *measured]), count + 1
    notes += [
        f"{name} has Inf or NaN in the wide run too, and those elements were not compared"
        for name in sorted(spoiled)
    ]
    return Report(
        fmt=narrowing.fmt,
        error=error,
        tolerance=float(tolerance),
        outputs=outputs,
        samples=count,
        wide_seconds=best_seconds(lambda: wide(first)),
        narrow_seconds=best_seconds(lambda: narrow(first)),
        notes=notes + clamped_constants(wide, first, narrowing) if diagnose else notes,
    )


def _spoiled_outputs(expected: dict[str, Array], number: int) -> set[str]:
    """The outputs that have Inf or NaN when wide. With nothing else, any format would pass."""
    counts = {name: unmeasured(value) for name, value in expected.items()}
    if 0 < sum(counts.values()) == sum(value.size for value in expected.values()):
        raise ArgumentError(
            f"expected finite outputs to compare with; for sample {number}, even the wide run "
            "gives only Inf or NaN. Check the inputs"
        )
    return {name for name, count in counts.items() if count}


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
