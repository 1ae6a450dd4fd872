"""Reductions."""

from __future__ import annotations

from collections.abc import Callable

from narrowcast.importer.registry import operator
from narrowcast.library import reductions
from narrowcast.library.core import convert
from narrowcast.trace import Tracer


def _reduction(name: str, function: Callable[..., Tracer]) -> None:
    def apply(
        x: Tracer, axes: tuple[int, ...] = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tracer:
        chosen = None if axes == () and not noop_with_empty_axes else axes
        return convert(function(x, chosen, keepdims=bool(keepdims)), x.dtype)

    operator(name)(apply)


_reduction("ReduceMean", reductions.mean)
_reduction("ReduceSum", reductions.sum_)
