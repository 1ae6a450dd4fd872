"""Non-maximum suppression: the greedy choice of boxes that do not overlap much."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, INT64
from narrowcast.frontends.onnx.operators.arguments import Integers, single
from narrowcast.frontends.onnx.operators.selection import coordinates_of, count_true, true_positions
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.control import loop
from narrowcast.ops.core import full, positions, widen
from narrowcast.ops.elementwise.arithmetic import maximum, minimum
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.shapes import concatenate, moveaxis, reshape, stack
from narrowcast.ops.reducing.reductions import any_
from narrowcast.ops.reducing.sorting import argmax, picked, sort_keys
from narrowcast.trace import Indices, Tracer, lift


def _count_chosen(*args: Any, **kwargs: Any) -> Tracer:
    return count_true(_choices(*args, **kwargs))


@operator("NonMaxSuppression", role="move", sizes=_count_chosen)
def suppress(
    boxes: Indices,
    scores: Indices,
    limit: int = 0,
    iou_threshold: Indices | None = None,
    score_threshold: Indices | None = None,
    *,
    center_point_box: int = 0,
    sizes: Integers,
) -> Tracer:
    choices = _choices(boxes, scores, limit, iou_threshold, score_threshold, center_point_box)
    made = true_positions(choices, *sizes)
    batch, category, _ = coordinates_of(made, choices.shape)
    return stack([batch, category, take(choices, made) - 1], 1)


def _choices(
    boxes: Tracer,
    scores: Tracer,
    limit: int = 0,
    iou_threshold: Tracer | None = None,
    score_threshold: Tracer | None = None,
    center_point_box: int = 0,
) -> Tracer:
    """For each batch and class, the boxes in the order chosen, counted from 1, and then zeros."""
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(
            "expected boxes (batch, count, 4) and scores (batch, classes, count); "
            f"got {boxes.shape} and {scores.shape}"
        )
    batches, classes, count = scores.shape
    trips = min(single(limit, "the number of boxes"), count)
    if trips <= 0:
        return full((batches, classes, 0), 0, INT64)
    edges, keys = _edges(widen(boxes), center_point_box), sort_keys(scores)
    allowed = lift(0) if iou_threshold is None else reshape(iou_threshold, ())

    def choose(_: Tracer, carried: Sequence[Tracer], __: Sequence[Tracer]) -> list[Tracer]:
        (candidates,) = carried
        best = argmax(where(candidates, keys, -(2**63)), -1)
        chosen = picked(edges, best[:, None])
        overlap = _overlap(chosen[..., None], edges[:, :, None])
        left = candidates & ~(overlap > allowed) & (positions(count) != best[..., None])
        return [any_(left), left, where(any_(candidates, -1), best + 1, 0)]

    if score_threshold is None:
        candidates = full(scores.shape, True, BOOL)
    else:
        candidates = scores > reshape(score_threshold, ())
    _, choices = loop(any_(candidates), choose, [candidates], [], trips)
    return moveaxis(choices, 0, -1)


def _edges(boxes: Tracer, centred: int) -> Tracer:
    """The two low edges and then the two high ones, as (batch, 4, count)."""
    first, second = boxes.mT[:, :2], boxes.mT[:, 2:]
    if centred:
        return concatenate([first - second / 2, first + second / 2], 1)
    return concatenate([minimum(first, second), maximum(first, second)], 1)


def _overlap(a: Tracer, b: Tracer) -> Tracer:
    """The area of the intersection over that of the union."""

    def area(low: Tracer, high: Tracer) -> Tracer:
        sides = maximum(high - low, 0)
        return sides[:, 0] * sides[:, 1]

    shared = area(maximum(a[:, :2], b[:, :2]), minimum(a[:, 2:], b[:, 2:]))
    return shared / (area(a[:, :2], a[:, 2:]) + area(b[:, :2], b[:, 2:]) - shared)
