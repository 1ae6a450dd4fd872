"""The metric `boxes`: whether a detector finds the same things, in the same places, as surely.

Detections change their order and their number, so they are matched first. Most of a detector's
output is about places where it sees nothing, and none of that counts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from narrowcast.analysis.measure.logits import log_softmax
from narrowcast.analysis.measure.metric import (
    Case,
    Figure,
    Metric,
    Outputs,
    Score,
    is_float,
    is_spoiled,
    unsuited,
)
from narrowcast.formats import Data

CONFIDENT = 0.5
"""A detection counts from this score, or from the picture's best if that is lower."""
_EXPECTED = (
    "boxes for the metric boxes: [..., n, 4] with scores or logits beside them, rows of "
    "[4 coordinates, score, class], or [batch, 4 + classes, anchors]"
)


class _Picture(NamedTuple):
    boxes: Data
    """[n, 4]"""
    scores: Data
    """[n, classes]"""


class _Layout(NamedTuple):
    """Which outputs hold what. If there are no `scores`, they are packed with the boxes."""

    boxes: str
    scores: str | None = None
    labels: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in self if name]


def _layout(wide: Outputs) -> _Layout | None:
    floats = {name: x for name, x in wide.items() if is_float(x) and x.ndim}
    ordered = sorted(floats, key=lambda name: "box" not in name.lower())
    for name in (x for x in ordered if floats[x].ndim in (2, 3) and floats[x].shape[-1] == 4):
        places = floats[name].shape[:-1]
        beside = [x for x in wide if x != name and places in (wide[x].shape, wide[x].shape[:-1])]
        labels = [x for x in beside if x not in floats or "label" in x or "class" in x]
        labels = [x for x in labels if wide[x].shape == places]
        if scores := [x for x in beside if x in floats and x not in labels]:
            return _Layout(name, scores[0], next(iter(labels), None))
    return next((_Layout(name) for name in ordered if _packing(floats[name])), None)


def _packing(wide: Data) -> str | None:
    """The axis along which an output has four coordinates and then scores, if it does."""
    if wide.ndim == 3 and 4 < wide.shape[1] < wide.shape[2] / 8 and _are_shares(wide[:, 4:]):
        return "channels"
    if wide.ndim in (2, 3) and wide.shape[-1] > 4 and _are_shares(wide[..., 4]):
        return "rows" if wide.shape[-1] <= 6 or _are_shares(wide[..., 5:]) else None
    return None


def _are_shares(values: Data) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _suits(wide: Outputs) -> bool:
    layout = _layout(wide)
    return bool(layout and (layout.scores or wide[layout.boxes].max(initial=0) > 8))


def _pictures(outputs: Outputs, layout: _Layout, wide: Outputs) -> Iterator[_Picture]:
    """How the outputs are read is always decided by the `wide` ones."""
    boxes, like = outputs[layout.boxes].astype(np.float64), wide[layout.boxes]
    labels = outputs[layout.labels] if layout.labels else None
    if layout.scores:
        scores = _as_shares(outputs[layout.scores], wide[layout.scores], layout.scores, like.ndim)
    else:
        if _packing(like) == "channels":
            boxes, like = boxes.swapaxes(1, 2), like.swapaxes(1, 2)
            scores = boxes[..., 4:]
        elif like.shape[-1] > 6:  # Whether it is an object at all, and then which.
            scores = boxes[..., 4:5] * boxes[..., 5:]
        else:
            scores, labels = boxes[..., 4:5], boxes[..., 5] if like.shape[-1] == 6 else None
    if labels is not None:
        known = np.unique(wide[layout.labels] if layout.labels else like[..., 5])
        is_known = labels[..., None] == known
        scores = scores * np.concatenate([is_known, ~is_known.any(-1, keepdims=True)], -1)
    corners = boxes[..., :4]
    if np.mean(like[..., 2:4] >= like[..., :2]) < 0.99:  # A centre and a size.
        centre, size = boxes[..., :2], boxes[..., 2:4]
        corners = np.concatenate([centre - size / 2, centre + size / 2], -1)
    return map(_Picture, *((corners, scores) if corners.ndim == 3 else ([corners], [scores])))


def _as_shares(scores: Data, wide: Data, name: str, rank: int) -> Data:
    if wide.ndim < rank:
        scores, wide = scores[..., None], wide[..., None]
    if "logit" not in name.lower() and _are_shares(wide):
        return scores
    # DETR's last class stands for no object, and wins most places. Later detectors have no such.
    if wide.shape[-1] > 1 and np.mean(wide.argmax(-1) == wide.shape[-1] - 1) > 0.5:
        shares = np.exp(log_softmax(scores.reshape(-1, scores.shape[-1]))).reshape(scores.shape)
        return shares[..., :-1]
    return np.asarray(1 / (1 + np.exp(-scores.astype(np.float64))))


def _matches(found: _Picture, other: _Picture, least: float) -> Iterator[tuple[float, float]]:
    """For each detection, the overlap and the change of score of its best match that is free."""
    places, classes = np.nonzero((found.scores >= least) & (found.scores > 0))
    free = other.scores > 0
    for at in np.argsort(-found.scores[places, classes]):
        place, kind = places[at], classes[at]
        overlaps = np.where(free[:, kind], _overlaps(found.boxes[place], other.boxes), 0)
        changes = abs(other.scores[:, kind] - found.scores[place, kind])
        if not overlaps.any():
            yield 0.0, float(found.scores[place, kind])
            continue
        best = np.maximum(1 - overlaps, changes).argmin()
        free[best, kind] = False
        yield float(overlaps[best]), float(changes[best])


def _overlaps(box: Data, boxes: Data) -> Data:
    """Intersection over union."""
    shared = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared
    overlaps: Data = np.where((boxes == box).all(1), 1, shared / np.where(union > 0, union, 1))
    return overlaps


def _score(case: Case) -> Score:
    if (layout := _layout(case.wide)) is None:
        raise unsuited(_EXPECTED, case.wide)
    for name in layout.names:
        narrow, wide = case.narrow[name], case.wide[name]
        if is_spoiled(narrow, wide if narrow.shape == wide.shape else np.zeros(narrow.shape)):
            return Score(dict.fromkeys(layout.names))
    pictures = (_pictures(x, layout, case.wide) for x in (case.narrow, case.wide))
    matches, count = [(1.0, 0.0)], 0
    for rounded, exact in zip(*pictures, strict=True):
        kept = list(_matches(exact, rounded, min(CONFIDENT, exact.scores.max(initial=0))))
        matches, count = [*matches, *kept, *_matches(rounded, exact, CONFIDENT)], count + len(kept)
    overlap, change = min(x for x, _ in matches), max(x for _, x in matches)
    figures = {
        "detections": Figure(count, "sum"),
        "worst overlap": Figure(overlap, "least"),
        "largest change of a score": Figure(change, "most"),
    }
    return Score(dict.fromkeys(layout.names, max(1 - overlap, change)), figures)


BOXES = Metric("boxes", _score, 0.05, _suits)
