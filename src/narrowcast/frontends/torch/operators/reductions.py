"""Sums, extremes, norms and orders."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from narrowcast.errors import UnsupportedError
from narrowcast.formats import BOOL, INT64, DType
from narrowcast.frontends.torch.operators.registry import Axes, aten
from narrowcast.ir import Trait
from narrowcast.ops.core import convert, full, normalize_axis, positions, reshaped
from narrowcast.ops.elementwise.arithmetic import maximum, minimum, sqrt
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.elementwise.specials import isnan
from narrowcast.ops.gradients import stop_gradient
from narrowcast.ops.moving.indexing import scatter, take, take_along_axis
from narrowcast.ops.moving.shapes import along, ravel, squeeze, with_rank
from narrowcast.ops.nn import layers
from narrowcast.ops.reducing import cumulative, reductions, sorting, statistics
from narrowcast.trace import Operation, Tracer, lift


def _axes(dim: Axes, x: Tracer) -> Axes:
    """No axes are all of them, and a scalar has the axis 0."""
    return None if dim == () or not x.ndim else dim


def _reduction(names: str, function: Operation[Tracer]) -> None:
    @aten(names, traits=function.traits)
    def reduction(x: Tracer, dim: Axes = None, keepdim: bool = False) -> Tracer:
        return function(x, _axes(dim, x), keepdims=keepdim)


for _names, _function in {
    "sum": reductions.sum_,
    "mean": reductions.mean,
    "prod": reductions.prod,
    "amax": reductions.max_,
    "amin": reductions.min_,
    "any _is_any_true": reductions.any_,
    "all _is_all_true": reductions.all_,
    "argmax": sorting.argmax,
    "argmin": sorting.argmin,
    "logsumexp special_logsumexp": layers.logsumexp,
}.items():
    _reduction(_names, _function)


def _extreme(name: str, of_two: Any, of_all: Any, place: Callable[..., Tracer]) -> None:
    @aten(name, traits=Trait.CHOICE)
    def extreme(
        x: Tracer, other: Tracer | None = None, dim: int | None = None, keepdim: bool = False
    ) -> Any:
        if dim is None:
            return of_all(x) if other is None else of_two(x, other)
        rows = with_rank(x, 1)
        places = place(rows, dim, keepdims=True)
        both = take_along_axis(rows, places, dim), places
        return both if keepdim and x.ndim else tuple(squeeze(each, dim) for each in both)


_extreme("max", maximum, reductions.max_, sorting.argmax)
_extreme("min", minimum, reductions.min_, sorting.argmin)


@aten("var")
def variance(
    x: Tracer,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tracer:
    lost = int(unbiased) if correction is None else correction
    return statistics.var(x, _axes(dim, x), ddof=lost, keepdims=keepdim)


@aten("std")
def deviation(
    x: Tracer,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tracer:
    return _root(variance(x, dim, unbiased, correction, keepdim))


def _root(x: Tracer) -> Tracer:
    """At 0, its derivative is 0."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


@aten("linalg_vector_norm")
def vector_norm(x: Tracer, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Tracer:
    """PyTorch does not scale the squares, which overflow float32 as they come."""
    axes, sizes = _axes(dim, x), where(x == 0, 0, abs(x))
    if abs(ord) == math.inf:
        return (reductions.max_ if ord > 0 else reductions.min_)(sizes, axes, keepdims=keepdim)
    total = reductions.sum_(
        convert(x != 0, x.dtype) if ord == 0 else sizes**ord, axes, keepdims=keepdim
    )
    return total if ord in (0, 1) else _root(total) if ord == 2 else total ** (1 / ord)


@aten("cdist _cdist_forward")
def distances(x1: Tracer, x2: Tracer, p: float = 2, compute_mode: int | None = None) -> Tracer:
    return vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)


@aten("cumsum", traits=Trait.RUNNING_TOTAL)
def cumsum(x: Tracer, dim: int) -> Tracer:
    return reshaped(cumulative.cumsum(x, dim), x.shape)


@aten("cumprod")
def cumprod(x: Tracer, dim: int) -> Tracer:
    return reshaped(cumulative.cumprod(x, dim), x.shape)


def _running_extreme(combine: str, x: Tracer, dim: int) -> tuple[Tracer, Tracer]:
    """Of equal values the last is chosen, and so is a NaN."""
    rows = with_rank(x, 1)
    so_far = cumulative.running(stop_gradient(rows), combine, rows.dtype, dim)
    is_new = (rows == so_far) | isnan(rows)
    numbers = along(positions(rows.shape[dim]), normalize_axis(dim, rows.ndim), rows.ndim)
    places = cumulative.running(where(is_new, numbers, 0), "maximum", INT64, dim)
    return reshaped(take_along_axis(rows, places, dim), x.shape), reshaped(places, x.shape)


aten("cummax", traits=Trait.CHOICE)(partial(_running_extreme, "maximum"))
aten("cummin", traits=Trait.CHOICE)(partial(_running_extreme, "minimum"))


@aten("softmax _softmax special_softmax", traits=layers.softmax.traits)
def softmax(x: Tracer, dim: int) -> Tracer:
    return layers.softmax(x, _axes(dim, x))


@aten("_safe_softmax", traits=layers.softmax.traits)
def safe_softmax(x: Tracer, dim: int) -> Tracer:
    """A row that is masked throughout gives zeros."""
    is_hidden = reductions.all_(x == -math.inf, _axes(dim, x), keepdims=True)
    return where(is_hidden, 0, softmax(where(is_hidden, 0, x), dim))


@aten("log_softmax _log_softmax special_log_softmax", traits=layers.log_softmax.traits)
def log_softmax(x: Tracer, dim: int) -> Tracer:
    return layers.log_softmax(x, _axes(dim, x))


@aten("argsort")
def argsort(
    x: Tracer, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> Tracer:
    return sorting.argsort(sorting.sort_keys(x, descending=descending), dim)


@aten("sort", traits=Trait.CHOICE)
def sort(
    x: Tracer, stable: bool | None = None, dim: int = -1, descending: bool = False
) -> tuple[Tracer, Tracer]:
    order = argsort(x, stable, dim, descending)
    return take_along_axis(x, order, dim), order


@aten("topk", traits=Trait.CHOICE)
def topk(
    x: Tracer, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tracer, Tracer]:
    return sorting.first_in_order(x, k, dim, descending=largest)


@aten("median", traits=Trait.CHOICE)
def median(x: Tracer, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values, or the first NaN."""
    rows, axis = (ravel(x), 0) if dim is None or not x.ndim else (x, dim)
    middle = take(argsort(rows, dim=axis), lift([(rows.shape[axis] - 1) // 2]), axis)
    has_nan = reductions.any_(isnan(rows), axis, keepdims=True)
    places = where(has_nan, sorting.argmax(rows, axis, keepdims=True), middle)
    both = take_along_axis(rows, places, axis), places
    if dim is None:
        return squeeze(both[0], 0)
    return both if keepdim and x.ndim else tuple(squeeze(each, axis) for each in both)


@aten("histc")
def histogram(
    x: Tracer, bins: int = 100, min: float = 0, max: float = 0, *, dtype: DType
) -> Tracer:
    if min == max:
        raise UnsupportedError("expected a range for histc; got none. Pass min and max")
    x = ravel(x)
    inside = convert((x >= min) & (x <= max), BOOL)
    places = minimum(convert(where(inside, (x - min) * bins / (max - min), 0), INT64), bins - 1)
    return convert(scatter(full((bins,), 0, INT64), [places], convert(inside, INT64), "add"), dtype)
