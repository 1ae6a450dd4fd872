"""Functions whose result has as many elements as a mask has true ones, so it must be concrete."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from narrowcast.errors import ShapeError, TraceError
from narrowcast.formats import BOOL, INT64, Data
from narrowcast.ops.calls import as_type, leader_of, perform
from narrowcast.ops.moving.indexing import take
from narrowcast.support.float_mode import in_default_mode
from narrowcast.trace import Operand, Tracer, implements
from narrowcast.trace.operand import implementation, wraps_calls_of


def _finder(function: Callable[[Data], Any]) -> None:
    @implements(function)
    def find(a: Operand) -> Any:
        if not a.ndim and function is np.nonzero:
            raise ShapeError("expected an array with an axis. Write np.atleast_1d(x)")
        found, holding = function(_known(a)), a._holding
        if isinstance(found, tuple):
            return tuple(holding(axis, INT64) for axis in found)
        return holding(found, INT64)


for _function in (np.nonzero, np.flatnonzero, np.argwhere):
    _finder(_function)


@wraps_calls_of(np.where)
def where_or_nonzero(function: object, condition: Any, *choices: Any) -> Any:
    if not choices:
        return implementation(np.nonzero)(condition)
    return implementation(function)(condition, *choices)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None, out: None = None) -> Any:
    if np.ndim(condition) != 1:
        raise ShapeError(f"expected a condition of rank 1; got shape {np.shape(condition)}")
    return perform(leader_of(a, condition), take, a, np.flatnonzero(_known(condition)), axis)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return compress(np.ravel(condition), arr)


@in_default_mode
def _known(mask: Any) -> Data:
    if isinstance(mask, Tracer):
        raise TraceError(
            "the size of the result depends on a traced mask. "
            "Write np.where(mask, x, 0), or np.argmax(mask) for the first index"
        )
    return np.asarray(as_type(mask, mask, BOOL) if isinstance(mask, Operand) else mask, BOOL)
