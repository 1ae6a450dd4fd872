"""Outputs that stand for distributions: how to know one, and how far two are apart."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.measure.metric import as_rows, is_float
from narrowcast.formats import Data

_VOCABULARY = 10_000
_FEW_CLASSES = 8
_CHUNK = 2**20
_LEAST_PROBABILITY = 2.0**-25
"""float16 rounds this to zero, which is no surprise to someone who reads it as a probability."""
_TIE = 0.04
"""Of a row's spread."""


def are_probabilities(wide: Data) -> bool:
    if not has_classes(wide) or not 0 <= wide.min() <= wide.max() <= 1:
        return False
    return bool((abs(wide.sum(-1) - 1) < 1e-3).all())


def is_distribution(name: str, wide: Data) -> bool:
    """Logits by name, a vocabulary's logits for several tokens, or probabilities."""
    if not has_classes(wide):
        return False
    if "logit" in name.lower() and wide.ndim in (2, 3):
        return True
    if wide.ndim == 3 and wide.shape[1] > 1 and wide.shape[2] >= _VOCABULARY:
        spreads = _spreads(as_rows(wide))  # Sound and a detector's anchors come in long rows too.
        return bool(((spreads > 3) & (spreads < 100)).all())
    return are_probabilities(wide)


def may_be_logits(name: str, wide: Data) -> bool:
    """Hidden states and embeddings come in multiples of 64 or so; classes come in any number."""
    if not has_classes(wide) or wide.ndim > 3:
        return False
    is_named = any(word in name.lower() for word in ("logit", "prob", "score"))
    is_vocabulary = wide.ndim == 3 and wide.shape[2] >= _VOCABULARY and wide.max() > 1
    is_matrix = wide.ndim == 2 and wide.shape[1] % 64 != 0
    return is_named or is_vocabulary or (is_matrix and not _is_series(wide))


def _is_series(wide: Data) -> bool:
    """Neighbours in time or space are alike, and classes are in no order."""
    rows = wide[:64]
    return rows.shape[1] >= 16 and bool(np.diff(rows).std() < rows.std(axis=1).mean() / 2)


def has_classes(wide: Data) -> bool:
    return is_float(wide) and wide.ndim > 0 and wide.size > 0 and wide.shape[-1] > 1


class Divergence(NamedTuple):
    """For each row. It is NaN where the narrow row is no distribution."""

    nats: Data
    """The KL divergence of the narrow distribution from the wide one."""
    moved: Data
    """The share of the probability that has gone to other classes."""


def divergence(narrow: Data, wide: Data) -> Divergence:
    """Rows for which the wide run has no distribution either are left out."""
    narrow, wide = as_rows(narrow), as_rows(wide)
    convert = _logarithms if are_probabilities(wide) else log_softmax
    nats, moved = [], []
    for rows in chunks(wide):
        counted = np.isfinite(wide[rows].max(axis=1))
        log_p, log_q = convert(wide[rows][counted]), convert(narrow[rows][counted])
        p, q = np.exp(log_p), np.exp(log_q)
        # The last two terms cancel, unless probabilities no longer add up to 1.
        nats.append((np.where(p > 0, p * (log_p - log_q), 0) - p + q).sum(axis=1).clip(0))
        moved.append(abs(p - q).sum(axis=1) / 2)
    return Divergence(np.concatenate(nats), np.concatenate(moved))


def shifts(narrow: Data, wide: Data) -> Data:
    """How far each row has moved as a whole, as a share of its spread, which counts as at least 1.

    A softmax ignores that, but a head that is no vocabulary may feed a sigmoid for each class.
    """
    if wide.shape[1] >= _VOCABULARY:
        return np.zeros(1)
    moves = abs(np.logaddexp.reduce(narrow, axis=1) - np.logaddexp.reduce(wide, axis=1))
    shares: Data = np.nan_to_num(moves / _spreads(wide).clip(1), posinf=0)
    return shares


def log_softmax(rows: Data) -> Data:
    shifted: Data = rows.astype(np.float64)
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _logarithms(rows: Data) -> Data:
    logarithms: Data = np.log(np.maximum(rows.astype(np.float64), _LEAST_PROBABILITY))
    return logarithms


def chunks(rows: Data) -> Iterator[slice]:
    step = max(_CHUNK // rows.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(rows), step))


def regrets(narrow: Data, wide: Data) -> Data:
    """How much worse the wide run finds each row's narrow choice than its own. 0 if it agrees.

    That is a share of the row's spread, which counts as at least 1. A few classes may all be close
    by chance, so their spread counts as at least the usual one.
    """
    narrow, wide = as_rows(narrow), as_rows(wide)
    lost = wide.max(axis=1) - np.take_along_axis(wide, narrow.argmax(1)[:, None], axis=1)[:, 0]
    flipped = lost > 0
    is_chancy = wide.shape[1] < _FEW_CLASSES
    lost[flipped] /= _spreads(wide[flipped]).clip(
        max(np.nan_to_num(_spreads(wide)).mean(), 1) if is_chancy else 1
    )
    shares: Data = np.where(flipped, np.nan_to_num(lost, nan=1).clip(max=1), 0)
    return shares


def agreeing(name: str, regrets: Data, is_distribution: bool) -> Data:
    """The rows with the same first choice. In what only may be logits, a near tie counts too."""
    return regrets <= (0 if is_distribution or "logit" in name.lower() else _TIE)


def _spreads(rows: Data) -> Data:
    """From the middle of each row to its top, leaving out what a mask has put far below."""
    top = rows.max(axis=1, initial=-np.inf)
    ordered = np.sort(rows[:, :: rows.shape[1] // 4096 + 1], axis=1)
    live = np.count_nonzero(ordered > top[:, None] - 1000, axis=1).clip(1)
    spreads: Data = top - ordered[np.arange(len(rows)), ordered.shape[1] - 1 - live // 2]
    return spreads
