"""Matrix products, tensor contractions and determinants. Each works wide, and rounds once."""

from __future__ import annotations

from collections.abc import Sequence

from narrowcast.errors import ShapeError
from narrowcast.formats import BOOL, wide
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ir import Trait
from narrowcast.ops.control import loop
from narrowcast.ops.core import convert, full, positions, require_kind, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.shapes import along, broadcast_to, swapaxes
from narrowcast.ops.reducing import products
from narrowcast.ops.reducing.einsum import einsum
from narrowcast.ops.reducing.reductions import sum_
from narrowcast.ops.reducing.sorting import argmax
from narrowcast.trace import Tracer


@operator("MatMul", traits=Trait.CONTINUOUS)
def matmul(a: Tracer, b: Tracer) -> Tracer:
    return a @ b


@operator("Gemm", traits=Trait.CONTINUOUS)
def gemm(
    a: Tracer,
    b: Tracer,
    c: Tracer | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tracer:
    if b.ndim != 2:
        raise ShapeError(f"expected a matrix on the right; got shape {b.shape}")
    left = swapaxes(a, -1, -2) if transA and a.ndim > 1 else a
    total = _times(products.matmul(left, b.T if transB else b, dtype=wide(a.dtype)), alpha)
    if c is not None and beta != 0:
        total = total + broadcast_to(_times(widen(c), beta), total.shape)
    return convert(total, a.dtype)


def _times(x: Tracer, factor: float) -> Tracer:
    """A factor of 1 leaves integers as integers."""
    return x if factor == 1 else x * factor


@operator("Einsum", traits=Trait.CONTINUOUS)
def contraction(operands: Sequence[Tracer], *, equation: str) -> Tracer:
    return einsum(equation, *operands)


@operator("Det")
def determinant(x: Tracer) -> Tracer:
    """The product of the pivots of Gaussian elimination, with partial pivoting."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"expected square matrices; got shape {x.shape}")
    require_kind(x.dtype, "f")
    matrices = widen(x)
    product = full(x.shape[:-2], 1, matrices.dtype)
    if x.size:
        _, product = loop(full((), True, BOOL), _eliminate, [matrices, product], [], x.shape[-1])
    return convert(product, x.dtype)


def _eliminate(step: Tracer, carried: Sequence[Tracer], _: Sequence[Tracer]) -> list[Tracer]:
    """Clear one column below the diagonal."""
    matrices, product = carried
    rows = along(positions(matrices.shape[-1]), 0, 2)

    def column(of: Tracer) -> Tracer:
        return take(of, step, -1, mode="clip")[..., None]

    best = argmax(where(rows >= step, abs(column(matrices)), -1), -2, keepdims=True)
    pivot_row = sum_(where(rows == best, matrices, 0), -2, keepdims=True)
    displaced = take(matrices, step, -2, mode="clip")[..., None, :]
    swapped, pivot = where(rows == best, displaced, matrices), column(pivot_row)
    factors = column(swapped) / where(rows > step, pivot, 1)
    cleared = swapped - where(pivot == 0, 0, factors) * pivot_row
    signed = where(best == step, pivot, -pivot)[..., 0, 0]
    return [full((), True, BOOL), where(rows > step, cleared, 0), product * signed]
