"""The metrics that are one formula over rows of numbers, and a user's own function."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from narrowcast.analysis.measure import logits
from narrowcast.analysis.measure.default import pair_of
from narrowcast.analysis.measure.metric import (
    Case,
    Figure,
    Metric,
    Outputs,
    Score,
    as_rows,
    chosen,
    is_float,
    is_spoiled,
    joined,
)
from narrowcast.analysis.measure.statistics import extent, relative_error
from narrowcast.errors import OperandTypeError
from narrowcast.formats import Data
from narrowcast.trace import stored


def _l2(case: Case) -> Score:
    def error(narrow: Data, wide: Data) -> float | None:
        if narrow.shape != wide.shape:
            return 1.0
        return relative_error(stored(narrow), stored(wide), extent(stored(wide)).peak)

    return Score({name: error(case.narrow[name], wide) for name, wide in case.wide.items()})


def _kl(case: Case) -> Score:
    tests = logits.is_distribution, logits.may_be_logits, lambda _, x: logits.has_classes(x)
    errors: dict[str, float | None] = {}
    figures = []
    for name in chosen(case, "rows of logits for the metric kl", *tests):
        errors[name] = None
        if case.narrow[name].shape != case.wide[name].shape:
            continue
        narrow, wide, _ = pair_of(case, name)
        nats = logits.divergence(narrow, wide).nats
        if nats.size and np.isfinite(nats).all():
            errors[name], same = float(nats.mean()), logits.regrets(narrow, wide) == 0
            figures.append(
                {
                    "mean KL": Figure(float(nats.mean()), "mean", nats.size),
                    "largest KL": Figure(float(nats.max()), "most"),
                    "top-1 agreement": Figure(float(same.mean()), "mean", same.size),
                }
            )
    return Score(errors, joined(figures))


def _has_logits(wide: Outputs) -> bool:
    return any(logits.is_distribution(*item) for item in wide.items())


def _cosine(case: Case) -> Score:
    tests = _is_embedding, lambda _, x: logits.has_classes(x)
    # A padding mask is true where the others are false.
    names = (x for x in case.feeds if "mask" in x.lower() and "pad" not in x.lower())
    masks = sorted(names, key=lambda x: "attention" not in x)
    errors: dict[str, float | None] = {}
    for name in chosen(case, "embeddings for the metric cosine", *tests):
        narrow, wide = case.narrow[name], case.wide[name]
        if narrow.shape != wide.shape or is_spoiled(narrow, wide):
            errors[name] = None
            continue
        a, b = (
            _directions(x, np.isfinite(wide), case.mask_of(wide, masks)) for x in (narrow, wide)
        )
        # For unit vectors this is 1 minus the cosine, without the cancellation.
        distances = np.where(a.any(axis=1) == b.any(axis=1), np.square(a - b).sum(axis=1) / 2, 1)
        errors[name] = float(distances.max())
    lowest = ({"worst cosine": Figure(1 - x, "least")} for x in errors.values() if x is not None)
    return Score(errors, joined(lowest))


def _directions(output: Data, counted: Data, mask: Data | None) -> Data:
    """A unit vector for each embedding. An output for each token is pooled first."""
    values = np.where(counted, output, 0).astype(np.float64)
    if values.ndim == 3:
        values = (values if mask is None else values * mask[..., None]).sum(axis=1)
    rows = values.reshape(len(values), -1) if values.ndim > 3 else as_rows(values)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    units: Data = rows / np.where(lengths > 0, lengths, 1)
    return units


def _is_embedding(name: str, wide: Data) -> bool:
    is_wide = is_float(wide) and wide.ndim in (2, 3) and wide.size > 0 and wide.shape[-1] >= 128
    return is_wide and wide.shape[-1] % 32 == 0 and not logits.is_distribution(name, wide)


def _has_embeddings(wide: Outputs) -> bool:
    return any(_is_embedding(*item) for item in wide.items())


L2 = Metric("l2", _l2)
KL = Metric("kl", _kl, 0.01, _has_logits)
COSINE = Metric("cosine", _cosine, 0.01, _has_embeddings)


def users_metric(function: Callable[..., float]) -> Metric:
    """It gets the sample too if it has a third parameter, unless that is an option of its own."""
    count = 2
    with suppress(TypeError, ValueError):  # A built-in function has no signature.
        parameters = inspect.signature(function).parameters.values()
        positional = [x for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        count += any(x.default is x.empty or x.name == "sample" for x in positional[2:3])
    name = getattr(function, "__name__", type(function).__name__)
    return Metric(name, partial(_users, function, count))


def _users(function: Callable[..., float], count: int, case: Case) -> Score:
    value = function(*case.raw[:count])
    if np.asarray(value).dtype == bool:
        raise OperandTypeError(f"expected the metric to give an error, 0 at best; got {value!r}")
    try:
        return Score(_l2(case).errors, overall=(float(value) if math.isfinite(value) else None,))
    except (TypeError, ValueError):
        raise OperandTypeError(f"expected the metric to give a number; got {value!r}") from None
