"""Matrix products. They work in float32, or float64 if they must, and round once at the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from narrowcast.errors import ShapeError, UnsupportedError
from narrowcast.formats import BOOL, INT64, DType, FormatLike, as_dtype, widens
from narrowcast.formats.units import AccumulatorLike, MatrixUnit, find_unit
from narrowcast.ir import Trait
from narrowcast.ir.order import is_sequential
from narrowcast.ops.control import loop
from narrowcast.ops.core import (
    common_shape,
    common_type,
    convert,
    integer,
    normalize_axes,
    primitive,
    reshaped,
    stretch,
    unify,
    widen,
)
from narrowcast.ops.moving.joining import unstack
from narrowcast.ops.moving.shapes import (
    along,
    as_arrays,
    moveaxis,
    ravel,
    require_rank,
    squeeze,
    stack,
    with_rank,
)
from narrowcast.ops.reducing.accumulation import accumulation
from narrowcast.ops.reducing.units import on_unit, read_by
from narrowcast.trace import Tracer, lift, operation


@operation(np.matmul, np.linalg.matmul, traits=Trait.CONTINUOUS)
def matmul(
    a: Tracer,
    b: Tracer,
    *,
    dtype: FormatLike | None = None,
    accumulate: AccumulatorLike | None = None,
    initial: Tracer | None = None,
) -> Tracer:
    """The matrix product, added up in `accumulate` and rounded once to `dtype`.

    By default they are float32, or float64 if float32 cannot hold the operands, and the operands'
    type. An accumulator narrower than float32 adds left to right, and rounds at every step.
    `accumulate` may also be a `MatrixUnit` or its name, such as "h100", for that card's bits.

    The totals start from `initial`, rounded to the accumulator and stretched to the result's shape.
    """
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(
            f"expected shapes (..., m, k) and (..., k, n); got {a.shape} and {b.shape}"
        )
    a, b, adding, result = factors(a, b, dtype, accumulate)
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    # A vector has no rows, or no columns, to give to the result.
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))

    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    if math.prod(b.shape[:-2]) == 1:  # One matrix on the right: all the rows on the left share it.
        a, b = reshaped(a, (math.prod(a.shape[:-1]), depth)), reshaped(b, (depth, columns))
    else:
        a = stretch(a, (*batch, *(a.shape[-2:-1] or (1,)), depth))
        b = stretch(b, (*batch, depth, columns))
    if initial is not None and common_shape(initial.shape, shape) != shape:
        raise ShapeError(f"expected initial totals that stretch to {shape}; got {initial.shape}")
    totals = (*a.shape[:-1], columns)
    start = [] if initial is None else [reshaped(stretch(initial, shape), totals)]
    return reshaped(convert(contract(adding, a, b, *start), result), shape)


def contract(
    adding: DType | MatrixUnit, a: Tracer, b: Tracer, *initial: Tracer, **attributes: Any
) -> Tracer:
    """`dot`, in a type or on a unit. In a wide type, the product is added to `initial` last."""
    if isinstance(adding, MatrixUnit):
        return on_unit(adding, a, b, *initial, **attributes)
    if initial and is_sequential(adding):
        return _term_by_term(a, b, convert(initial[0], adding))
    total = primitive("dot", a, b, accumulator=adding, **attributes)
    return primitive("add", convert(initial[0], adding), total) if initial else total


def _term_by_term(a: Tracer, b: Tracer, initial: Tracer) -> Tracer:
    """A narrow total rounds at every step, so what it starts from cannot be added afterwards."""
    if not (widens(a.dtype, initial.dtype) and widens(b.dtype, initial.dtype)):
        raise UnsupportedError(
            f"expected an accumulator that holds the operands' {common_type(a, b)}, to go on from "
            f"initial totals; got {initial.dtype}"
        )

    def step(_: Tracer, totals: Sequence[Tracer], terms: Sequence[Tracer]) -> list[Tracer]:
        factors = terms[0][..., None], terms[1][..., None, :]
        return [lift(True), primitive("fma", *unify(*factors, *totals, dtype=initial.dtype))]

    terms = moveaxis(a, -1, 0), moveaxis(b, -2, 0)
    return loop(lift(True), step, [initial], terms, a.shape[-1])[0]


class Factors(NamedTuple):
    """The operands as `dot` takes them, its rule of accumulation, and the type of the result."""

    a: Tracer
    b: Tracer
    adding: DType | MatrixUnit
    result: DType


def factors(
    a: Tracer, b: Tracer, dtype: FormatLike | None, accumulate: AccumulatorLike | None
) -> Factors:
    common = common_type(a, b)
    if unit := find_unit(accumulate):
        return Factors(*read_by(unit, a, b), unit, common if dtype is None else as_dtype(dtype))
    operand, accumulator, result = accumulation(common, common, dtype, accumulate)
    a, b = (convert(convert(x, common), operand) for x in (a, b))
    return Factors(a, b, INT64 if accumulator == BOOL else accumulator, result)


@operation(np.dot, traits=Trait.CONTINUOUS)
def dot(a: Tracer, b: Tracer) -> Tracer:
    a, b = as_arrays(a, b)
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


@operation(np.inner)
def inner(a: Tracer, b: Tracer) -> Tracer:
    a, b = as_arrays(a, b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@operation(np.vdot)
def vdot(a: Tracer, b: Tracer) -> Tracer:
    return inner(*map(ravel, as_arrays(a, b)))


@operation(np.tensordot, np.linalg.tensordot, traits=Trait.CONTINUOUS)
def tensordot(a: Tracer, b: Tracer, axes: Any = 2) -> Tracer:
    if not isinstance(axes, tuple):
        axes = range(-integer(axes, "a number of axes"), 0), range(axes)
    if len(axes) != 2:
        raise ShapeError(f"expected a number of axes, or the axes of each operand; got {axes}")
    a, b = as_arrays(a, b)
    a_summed, b_summed = normalize_axes(axes[0], a.ndim), normalize_axes(axes[1], b.ndim)
    sizes = [a.shape[axis] for axis in a_summed]
    if sizes != [b.shape[axis] for axis in b_summed]:
        raise ShapeError(
            f"expected equal sizes along axes {a_summed} of {a.shape} and {b_summed} of {b.shape}"
        )
    b = moveaxis(b, b_summed, range(len(sizes)))
    columns = b.shape[len(sizes) :]
    a = moveaxis(a, a_summed, range(-len(sizes), 0))
    rows, depth = a.shape[: a.ndim - len(sizes)], math.prod(sizes)
    product = matmul(reshaped(a, (*rows, depth)), reshaped(b, (depth, math.prod(columns))))
    return reshaped(product, (*rows, *columns))


@operation(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Tracer, x2: Tracer, *, axis: int = -1, dtype: FormatLike | None = None) -> Tracer:
    row, column = moveaxis(x1, axis, -1)[..., None, :], moveaxis(x2, axis, -1)[..., None]
    return squeeze(matmul(row, column, dtype=dtype), (-2, -1))


@operation(np.matvec)
def matvec(x1: Tracer, x2: Tracer, *, dtype: FormatLike | None = None) -> Tracer:
    require_rank(x1, 2)
    require_rank(x2, 1)
    return squeeze(matmul(x1, x2[..., None], dtype=dtype), -1)


@operation(np.vecmat)
def vecmat(x1: Tracer, x2: Tracer, *, dtype: FormatLike | None = None) -> Tracer:
    require_rank(x1, 1)
    require_rank(x2, 2)
    return squeeze(matmul(x1[..., None, :], x2, dtype=dtype), -2)


@operation(np.outer, traits=Trait.PRODUCT)
def outer(a: Tracer, b: Tracer) -> Tracer:
    a, b = as_arrays(a, b)
    return along(a, 0, 2) * along(b, 1, 2)


@operation(np.kron)
def kron(a: Tracer, b: Tracer) -> Tracer:
    """With their axes interleaved, the product is elementwise."""
    a, b = (with_rank(x, max(a.ndim, b.ndim)) for x in as_arrays(a, b))
    coarse = reshaped(a, tuple(each for size in a.shape for each in (size, 1)))
    fine = reshaped(b, tuple(each for size in b.shape for each in (1, size)))
    return reshaped(coarse * fine, tuple(m * n for m, n in zip(a.shape, b.shape, strict=True)))


@operation(np.cross, reorders=True)
def cross(
    a: Tracer,
    b: Tracer,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Tracer:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = as_arrays(moveaxis(a, axisa, 0), moveaxis(b, axisb, 0))
    if (len(a), len(b)) != (3, 3):
        raise ShapeError(f"expected vectors of 3 elements; got {len(a)} and {len(b)}")
    u, v = unstack(widen(a)), unstack(widen(b))
    components = [u[i] * v[j] - u[j] * v[i] for i, j in [(1, 2), (2, 0), (0, 1)]]
    return convert(stack(components, axisc), a.dtype)
