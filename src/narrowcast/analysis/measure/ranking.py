"""The metric `ranking`: whether scores keep their order, above all at the top of their list."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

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
    worst,
)
from narrowcast.errors import ArgumentError
from narrowcast.formats import Data


def _is_scores(name: str, wide: Data) -> bool:
    is_named = any(word in name.lower() for word in ("score", "logit"))
    return wide.shape[1:] == (1,) or (wide.ndim == 1 and is_named)


def _suits(wide: Outputs) -> bool:
    return any(is_float(x) and _is_scores(name, x) for name, x in wide.items())


def _score(case: Case) -> Score:
    errors: dict[str, float | None] = {}
    figures, waiting = [], {}
    tests = _is_scores, lambda _, x: x.ndim <= 2
    for name in chosen(case, "a list of scores for the metric ranking", *tests):
        narrow, wide = case.narrow[name], case.wide[name]
        if narrow.shape != wide.shape or is_spoiled(narrow, wide):
            errors[name] = None
        elif wide.size == 1:
            errors[name], waiting[name] = 0.0, (narrow.item(), wide.item())
        else:
            lists = (as_rows(np.squeeze(x)) for x in (narrow, wide))
            disorders = [_disorder(*pair) for pair in zip(*lists, strict=True)] if wide.size else []
            errors[name] = worst(error for error, _ in disorders)
            figures += [counts for _, counts in disorders]
    return Score(errors, joined(figures), waiting)


def _disorder(narrow: Data, wide: Data) -> tuple[float, dict[str, Figure]]:
    """The share of the list that now ties with another score or passes it. Place k weighs 1/k."""
    pairs, repeats = np.unique(np.stack([-wide, -narrow], axis=1), axis=0, return_counts=True)
    falling = -pairs[:, 1]  # In the wide order, so it should fall strictly.
    above = np.minimum.accumulate(np.r_[np.inf, falling[:-1]])
    below = np.maximum.accumulate(np.r_[falling[1:], -np.inf][::-1])[::-1]
    _, kinds, counts = np.unique(falling, return_inverse=True, return_counts=True)
    tied, passed = (
        np.repeat(x, repeats) for x in (counts[kinds] > 1, (falling > above) | (falling < below))
    )
    weights = 1 / np.arange(1, wide.size + 1)
    figures = {"scores": wide.size, "tied": tied.sum(), "reordered": passed.sum()}
    error = float(weights[tied | passed].sum() / weights.sum())
    return error, {name: Figure(int(count), "sum") for name, count in figures.items()}


def _settle(scores: Sequence[Score], others: Sequence[Score]) -> list[Score]:
    """Samples that give one score each are one list together."""
    settled = [replace(score, waiting={}) for score in scores]
    for name in {name for score in scores for name in score.waiting}:
        places = [at for at, score in enumerate(scores) if name in score.waiting]
        if len(scores) == 1 and not others:
            raise ArgumentError(
                f"expected several scores for the metric ranking, in one sample or in several; "
                f"got one, in {name}"
            )
        error, figures = _disorder(*np.transpose([scores[at].waiting[name] for at in places]))
        for at in places:
            counted = joined([settled[at].figures, figures if at == places[0] else {}])
            settled[at] = Score({**settled[at].errors, name: error}, counted)
    return settled


RANKING = Metric("ranking", _score, 0.02, _suits, _settle, is_joint=True)
