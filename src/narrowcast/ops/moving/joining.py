"""Joining arrays and splitting them, beyond `concatenate` and `stack`. Nothing here rounds."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.ops.core import integer, integers, normalize_axis, reshaped
from narrowcast.ops.moving.shapes import (
    as_arrays,
    concatenate,
    cut,
    require_rank,
    squeeze,
    with_rank,
)
from narrowcast.trace import Operand, Operation, Tracer, implements, operation


def _with_depth(a: Tracer) -> Tracer:
    return reshaped(a, (*with_rank(a, 2).shape, 1)) if a.ndim < 3 else a


@operation(role="move")
def atleast(arrays: Sequence[Tracer], rank: int) -> Tracer | tuple[Tracer, ...]:
    raised = tuple(_with_depth(a) if rank == 3 else with_rank(a, rank) for a in arrays)
    return raised[0] if len(raised) == 1 else raised


implements(np.atleast_1d)(lambda *arrays: atleast(arrays, 1))
implements(np.atleast_2d)(lambda *arrays: atleast(arrays, 2))
implements(np.atleast_3d)(lambda *arrays: atleast(arrays, 3))


@operation(np.hstack, role="move")
def hstack(tup: Sequence[Tracer]) -> Tracer:
    return concatenate([with_rank(a, 1) for a in as_arrays(*tup)], int(tup[0].ndim > 1))


@operation(np.vstack, role="move")
def vstack(tup: Sequence[Tracer]) -> Tracer:
    return concatenate([with_rank(a, 2) for a in as_arrays(*tup)], 0)


@operation(np.dstack, role="move")
def dstack(tup: Sequence[Tracer]) -> Tracer:
    return concatenate([_with_depth(a) for a in as_arrays(*tup)], 2)


@operation(np.column_stack, role="move")
def column_stack(tup: Sequence[Tracer]) -> Tracer:
    return concatenate([reshaped(a, (a.size, 1)) if a.ndim < 2 else a for a in as_arrays(*tup)], 1)


@operation(np.append, role="move")
def append(arr: Tracer, values: Tracer, axis: int | None = None) -> Tracer:
    return concatenate(as_arrays(arr, values), axis)


@operation(np.unstack, role="move")
def unstack(x: Tracer, *, axis: int = 0) -> tuple[Tracer, ...]:
    axis = normalize_axis(axis, x.ndim)
    return tuple(squeeze(cut(x, axis, at, at + 1), axis) for at in range(x.shape[axis]))


@partial(Operation, role="move", name="split")
def pieces(
    a: Tracer, indices_or_sections: Any, axis: int, equal: bool, lowest_rank: int = 1
) -> tuple[Tracer, ...]:
    require_rank(a, lowest_rank)
    axis = normalize_axis(axis, a.ndim)
    length = a.shape[axis]
    if isinstance(indices_or_sections, tuple | range):
        bounds = [0, *integers(indices_or_sections, "a position"), length]
    else:
        sections = integer(indices_or_sections, "the number of sections")
        if sections < 1 or (equal and length % sections):
            expected = f"that divides {length}" if equal else "above 0"
            raise ShapeError(f"expected a number of sections {expected}; got {sections}")
        size, longer = divmod(length, sections)
        bounds = [index * size + min(index, longer) for index in range(sections + 1)]
    return tuple(cut(a, axis, start, stop) for start, stop in itertools.pairwise(bounds))


@implements(np.split)
def split(ary: Operand, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    return list(pieces(ary, indices_or_sections, axis, equal=True))


@implements(np.array_split)
def array_split(ary: Operand, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    return list(pieces(ary, indices_or_sections, axis, equal=False))


@implements(np.hsplit)
def hsplit(ary: Operand, indices_or_sections: Any) -> list[Tracer]:
    return split(ary, indices_or_sections, int(ary.ndim > 1))


@implements(np.vsplit)
def vsplit(ary: Operand, indices_or_sections: Any) -> list[Tracer]:
    return list(pieces(ary, indices_or_sections, 0, equal=True, lowest_rank=2))


@implements(np.dsplit)
def dsplit(ary: Operand, indices_or_sections: Any) -> list[Tracer]:
    return list(pieces(ary, indices_or_sections, 2, equal=True, lowest_rank=3))
