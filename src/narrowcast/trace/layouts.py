"""The order in which NumPy would lay out the axes of a result.

NumPy lays `x.T + 1` out like `x.T`, and that decides whether `ravel` or `reshape` then gives a view
or a copy. Each function has its own habits, so NumPy is asked, on miniatures of the operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from narrowcast.formats import Data, kind
from narrowcast.ir import Shape
from narrowcast.ir.sizes import examples, unguarded
from narrowcast.trace.regions import Region, unless_row_major
from narrowcast.trace.tracer import Tracer

MINIATURE_SIZE = 3
"""Sizes that were equal still are, and a difference along an axis leaves it longer than 1."""


class Imitable(Protocol):
    """A call that NumPy can make too."""

    @property
    def indices(self) -> frozenset[int]: ...

    def in_numpy(self, arrays: Sequence[Data]) -> Any: ...

    def __hash__(self) -> int: ...


class _Miniature(NamedTuple):
    shape: Shape
    order: tuple[int, ...]
    repeats: tuple[bool, ...]
    """Which axes are broadcast."""
    has_gaps: bool
    kind: str

    def filled(self, value: int) -> Data:
        sizes = [1 if self.repeats[axis] else self.shape[axis] for axis in self.order]
        dtype = {"f": float, "b": bool}.get(self.kind, int)
        block = np.full([*sizes, 1 + self.has_gaps], value, dtype)[..., 0]
        return np.broadcast_to(block.transpose(np.argsort(self.order)), self.shape)


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def result_strides(
    call: Imitable, operands: Sequence[Tracer], shape: Shape, *, moves: bool
) -> tuple[int, ...] | None:
    """The strides of a result in NumPy, unless they are row-major."""
    shape = examples(shape)
    if sum(size > 1 for size in shape) < 2:
        return None
    with unguarded():
        order = _result_order(call, tuple(map(_miniature, operands)), len(shape), moves)
    dense = Region.whole(tuple(shape[axis] for axis in order)).strides
    return unless_row_major(shape, tuple(dense[order.index(axis)] for axis in range(len(shape))))


def _miniature(x: Tracer) -> _Miniature:
    layout = x._layout()
    shape = tuple(min(size, MINIATURE_SIZE) or 1 for size in layout.shape)
    repeats, has_gaps = tuple(step == 0 for step in layout.strides), len(layout.span) > x.size
    return _Miniature(shape, order_of(layout.strides), repeats, has_gaps, kind(x.dtype))


@lru_cache(maxsize=2048)
def _result_order(
    call: Imitable, miniatures: tuple[_Miniature, ...], rank: int, moves: bool
) -> tuple[int, ...]:
    indices = call.indices
    arrays = [each.filled(int(at not in indices)) for at, each in enumerate(miniatures)]
    result: Any = None
    with suppress(TypeError, ValueError, IndexError), np.errstate(all="ignore"):
        result = call.in_numpy(arrays)
    if result is None and not moves:  # Most follow their operands, as ufuncs do.
        with suppress(ValueError):
            types: list[Any] = [*(array.dtype for array in arrays), bool]
            result = np.nditer([*arrays, None], op_dtypes=types).operands[-1]
    result = result[0] if isinstance(result, tuple | list) else result
    return order_of(result.strides) if np.ndim(result) == rank else tuple(range(rank))
