"""The default measure: the worst place in the outputs, so that what is right cannot hide it.

Values are judged in runs along a row, each against the size that `peers` gives it. Logits are
judged as distributions, row by row.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.measure import logits, peers
from narrowcast.analysis.measure.metric import (
    Case,
    Figure,
    Metric,
    Score,
    as_rows,
    is_float,
    is_spoiled,
    worst,
)
from narrowcast.formats import Data

RUN = 64
"""So a single value that is wholly lost counts 1/8, which is above every default tolerance."""
RUN_OF_LABELS = 128
"""Integers and bools flip at near ties, and one flip in so many is within every default."""
LOGIT_WEIGHT = 1 / 4
"""It makes a distribution's error as large as that of the hidden state that it comes from."""
LEAST_AGREEMENT = 0.6
_FEWEST_LEVELS, _SHORTEST_SERIES = 64, 16
_HUGE = 1e12


class Matrices(NamedTuple):
    """An output as a matrix, without the rows of padding."""

    narrow: Data
    wide: Data
    parts: Data | None


def pair_of(case: Case, name: str) -> Matrices:
    mask = case.unpadded(case.wide[name])
    arrays = case.narrow[name], case.wide[name], case.parts.get(name)
    narrow, wide, parts = (
        x if x is None else as_rows(x) if mask is None else x[mask] for x in arrays
    )
    assert narrow is not None and wide is not None
    return Matrices(narrow, wide, parts)


def _score(case: Case) -> Score:
    errors: dict[str, float | None] = {}
    figures, waiting = {}, {}
    for name, wide in case.wide.items():
        narrow = case.narrow[name]
        if narrow.shape != wide.shape or not wide.size:
            errors[name] = float(narrow.shape != wide.shape)
        elif not is_float(wide):
            errors[name] = _of_integers(narrow, wide)
        else:
            pair, is_distribution = pair_of(case, name), logits.is_distribution(name, wide)
            if is_distribution:
                errors[name] = _of_distributions(pair)
            elif is_spoiled(narrow, wide):
                errors[name] = None
            elif wide.size <= RUN:
                errors[name], waiting[name] = _lost_variation(pair), pair
            else:
                errors[name] = max(float(_row_errors(pair).max()), _lost_variation(pair))
            if errors[name] is not None and (is_distribution or logits.may_be_logits(name, wide)):
                regrets = logits.regrets(pair.narrow, pair.wide)
                errors[name] = worst([errors[name], LOGIT_WEIGHT * float(regrets.max())])
                same = logits.agreeing(name, regrets, is_distribution)
                figures[name] = Figure(float(same.mean()), "mean", same.size)
    return Score(errors, figures, waiting)


def _of_integers(narrow: Data, wide: Data) -> float:
    """Labels are right or wrong. Pixels and sound are levels, which any rounding moves by 1."""
    changed = (narrow != wide).reshape(1, -1)
    error = float(_worst_runs(changed, RUN_OF_LABELS, min(wide.size, RUN_OF_LABELS))[0])
    if not error or wide.itemsize > 2 or np.unique(wide).size < _FEWEST_LEVELS:
        return error
    narrow, wide = (as_rows(x).astype(np.float32) for x in (narrow, wide))
    beyond = narrow - (narrow - wide).clip(-1, 1)
    return min(error, float(_row_errors(Matrices(beyond, wide, None)).max()))


def _of_distributions(pair: Matrices) -> float | None:
    rows = np.maximum(*logits.divergence(pair.narrow, pair.wide))
    largest = max(rows.max(initial=0), logits.shifts(pair.narrow, pair.wide).max(initial=0))
    return LOGIT_WEIGHT * float(largest) if np.isfinite(rows).all() else None


def _row_errors(pair: Matrices) -> Data:
    """For each row, the root mean square of the relative errors in its worst run."""
    errors = np.zeros(len(pair.wide))
    for members in peers.kinds(pair.wide, pair.parts):
        box = np.ix_(members.any(axis=1), members.any(axis=0))
        narrow, wide, members = (x[box] for x in (pair.narrow, pair.wide, members))
        difference, scale = abs(narrow - wide), peers.scales(wide, members)
        shares = np.where(scale > 0, difference / scale, difference > 0).clip(max=_HUGE)
        squares = np.where(members, np.square(shares), 0)
        if not members.all():  # Other kinds make no run longer.
            squares = np.take_along_axis(squares, np.argsort(~members, axis=1, stable=True), axis=1)
        means = _worst_runs(squares, RUN, members.sum(axis=1).clip(max=RUN))
        errors[box[0][:, 0]] = np.maximum(errors[box[0][:, 0]], np.sqrt(means))
    return errors


def _lost_variation(pair: Matrices) -> float:
    """The worst row's error as a share of how much it varies, which counts as at least 1.

    So an offset hides nothing. Where rows are too short to vary, the columns stand in for them.
    """
    narrow, wide = (x if x.shape[1] >= _SHORTEST_SERIES else x.T for x in pair[:2])
    if wide.shape[1] < _SHORTEST_SERIES:
        return 0.0
    shares = (narrow - wide).std(axis=1) / wide.std(axis=1).clip(1)
    return LOGIT_WEIGHT * float(np.nan_to_num(shares, posinf=0).max())


def _worst_runs(rows: Data, length: int, counts: Data | int) -> Data:
    totals = np.cumsum(rows, axis=1, dtype=np.float64)
    totals[:, length:] -= totals[:, :-length].copy()
    means: Data = totals.max(axis=1) / counts
    return means


def _settle(scores: Sequence[Score], others: Sequence[Score]) -> list[Score]:
    errors = [dict(score.errors) for score in scores]
    for at, name, error in _pooled([*scores, *others]):
        if at < len(scores):
            errors[at][name] = worst([errors[at][name], error])
    for name in {name for score in scores for name in score.figures}:
        shares = [(at, x.figures[name]) for at, x in enumerate(scores) if name in x.figures]
        agreement = reduce(Figure.joined, (share for _, share in shares)).value
        for at, share in shares:
            if agreement < LEAST_AGREEMENT and share.value < 1:
                errors[at][name] = worst([errors[at][name], 1 - agreement])
    return [Score(each, failure=x.failure) for each, x in zip(errors, scores, strict=True)]


def _pooled(scores: Sequence[Score]) -> Iterator[tuple[int, str, float]]:
    """Small outputs have too few values to give a size, so the samples become rows of one."""
    groups: dict[tuple[str, int], dict[int, Matrices]] = defaultdict(dict)
    for at, score in enumerate(scores):
        for name, pair in score.waiting.items():
            groups[name, pair.wide.shape[1]][at] = pair
    for (name, _), pairs in groups.items():
        whole = (
            x._replace(parts=np.zeros(x.wide.shape)) if x.parts is None else x
            for x in pairs.values()
        )
        errors = _row_errors(Matrices(*map(np.concatenate, zip(*whole, strict=True))))
        ends = np.cumsum([len(pair.wide) for pair in pairs.values()])
        for at, rows in zip(pairs, np.split(errors, ends[:-1]), strict=True):
            yield at, name, float(rows.max())


def destruction(case: Case, smallest: float) -> dict[str, float]:
    """The largest share that a value of each output has lost, if that stands out.

    This is for a run in which only what is out of range is rounded. It has no rounding noise to
    excuse, so a value needs no peers, and is judged by itself if it is at least `smallest`.
    """
    losses = {}
    for name, wide in case.wide.items():
        if case.narrow[name].shape != wide.shape or not wide.size:
            continue
        narrow, wide, _ = pair_of(case, name)
        if not is_float(wide):
            losses[name] = float((narrow != wide).any())
            continue
        difference = np.nan_to_num(abs(narrow - wide), nan=0, posinf=0)
        if logits.is_distribution(name, case.wide[name]):  # A mask is as good when it is clamped.
            difference[wide < wide.max(axis=1, keepdims=True) - 30] = 0
        is_lost = (difference > abs(wide) / 8) & (difference >= smallest)
        rows = is_lost.any(axis=1)
        others = np.where(is_lost[rows], 0, difference[rows])
        is_lost[rows] &= difference[rows] > 32 * others.mean(axis=1, keepdims=True)
        losses[name] = float((difference[is_lost] / abs(wide[is_lost])).clip(max=1).max(initial=0))
    return losses


def with_losses(score: Score, losses: dict[str, float]) -> Score:
    errors = {name: worst([x, losses.get(name, 0.0)]) for name, x in score.errors.items()}
    return replace(score, errors=errors)


def direction(case: Case, name: str, generator: np.random.Generator) -> Data:
    """Random weights for an output, under which a small change has about the size of its error."""
    wide = case.wide[name]
    rows, mask = as_rows(wide), case.unpadded(wide)
    weights: Data = generator.integers(2, size=rows.shape, dtype=np.int8) * np.float32(2) - 1
    if logits.is_distribution(name, wide) and not logits.are_probabilities(wide):
        for at in logits.chunks(rows):
            shares = np.nan_to_num(np.exp(logits.log_softmax(rows[at])))
            weights[at] *= np.sqrt(shares)
            weights[at] -= shares * weights[at].sum(axis=1, keepdims=True)
        weights *= LOGIT_WEIGHT / math.sqrt(len(rows))
    else:
        scale = peers.scales(rows, np.isfinite(rows))
        weights = np.where(np.isfinite(rows) & (scale > 0), weights / scale, 0) / math.sqrt(
            rows.size
        )
    return weights.reshape(wide.shape) * (True if mask is None else mask[..., None])


DEFAULT = Metric("default", _score, settle=_settle, is_local=True)
