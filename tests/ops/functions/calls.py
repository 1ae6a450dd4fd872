"""Calls of the library, as expressions over `x` and `y`, two arrays of shape (3, 4, 5).

Each computes with one function, so it rounds once, and its literals are exact in bfloat16. A result
is an array, or a tuple or list of them. At `X` and `Y`, every float result is differentiable.
"""

import numpy as np

import narrowcast as nc

X, Y = np.random.default_rng(4).normal(size=(2, 3, 4, 5))
MASK = np.arange(20).reshape(4, 5) % 3 != 1

REDUCTIONS = [
    "np.sum(x, 1, initial=2, where=MASK)",
    "np.sum(x[:0], 0, initial=y[0, 0, 0])",
    "np.prod(x, (0, 2), keepdims=True, initial=3, where=MASK)",
    "np.mean(x, -1, where=MASK)",
    "np.max(x, 0, initial=1)",
    "np.max(x[:0], 0, initial=1)",
    "np.min(x, 1, initial=1, where=MASK)",
    "np.any(x > 1, 1, where=MASK)",
    "np.all(x > -1, 1, where=MASK)",
    "np.count_nonzero(x > 0, (0, 1), keepdims=True)",
    "np.var(x)",
    "np.var(x, (2, 0), ddof=1, keepdims=True)",
    "np.var(x, 2, where=MASK)",
    "np.std(x, 1)",
    "np.std(x, -1, correction=1.5)",
    "np.ptp(x, 1, keepdims=True)",
    "np.average(x, 1, returned=True)",
    "np.average(x, weights=abs(y))",
    "np.average(x, (2, 0), abs(y[:, 0].T), True, keepdims=True)",
    "np.median(x)",
    "np.median(x, (0, 2), keepdims=True)",
    "np.median(x, 1)",
    "np.nansum(x, 0)",
    "np.nanprod(x, 0)",
    "np.nanmean(x, (0, 1), keepdims=True)",
    "np.nanvar(x, 1, ddof=1)",
    "np.nanstd(x, 2)",
    "np.nanmax(x, 1)",
    "np.nanmin(x, 0, keepdims=True)",
    "np.nancumsum(x, 1)",
    "np.nancumprod(x, 0)",
    "np.cumsum(x)",
    "np.cumsum(x, 1)",
    "np.cumsum(x[:, :0], 1)",
    "np.cumprod(x, -1)",
    "np.diff(x)",
    "np.diff(x, 3, axis=1)",
    "np.diff(x, 9)",
    "np.diff(x, 2, 0, prepend=1, append=y)",
    "np.linalg.norm(x)",
    "np.linalg.norm(x, axis=1, keepdims=True)",
    "[np.linalg.norm(x, order, 2) for order in (0, 1, np.inf, -np.inf)]",
    "[np.linalg.norm(x, order, 0) for order in (3, 1.5, -2)]",
    "[np.linalg.norm(x, order, (2, 0)) for order in ('fro', 1, -1, np.inf, -np.inf)]",
    "np.linalg.vector_norm(x, axis=(0, 2), ord=1, keepdims=True)",
    "np.linalg.matrix_norm(x, ord=1)",
]

ORDER = [
    "np.argmax(x)",
    "np.argmax(x, 1, keepdims=True)",
    "np.argmin(x, -1)",
    "np.argmin(x, keepdims=True)",
    "np.sort(x)",
    "np.sort(x, 0, kind='stable')",
    "np.sort(x, None)",
    "np.sort(x[:, :0], 1)",
    "np.argsort(x, 1, stable=True)",
    "np.argsort(x, None, 'stable')",
    "np.searchsorted(np.sort(x, None), y)",
    "np.searchsorted(np.sort(x[0, 0]), x, 'right')",
    "np.searchsorted(x[0, 0], y, sorter=np.argsort(x[0, 0]))",
    "np.searchsorted(x[0, 0, :0], y)",
    "np.isclose(x, y, 0.5, 0.25)",
    "np.isclose(x, x, equal_nan=True)",
    "[np.allclose(x, x), np.allclose(x, y), np.allclose(x, y, atol=64)]",
    "[np.array_equal(x, z) for z in (x, y, x[0])]",
    "np.array_equal(x, x, equal_nan=True)",
]

INTERPOLATIONS = [
    "np.interp(x, np.sort(y[0, 0]), y[1, 1])",
    "np.interp(x, [-1, 0.25, 2], y[:, 0, 0], left=5, right=7)",
    "np.interp(x, y[0, 0, :1], y[1, 1, :1])",
]
"""Their results are float64 in every format."""

PRODUCTS = [
    "np.dot(x, y.mT)",
    "np.dot(x, y[0, 0])",
    "np.dot(x, 3)",
    "np.vdot(x, y.T)",
    "np.inner(x, y[0])",
    "np.outer(x[0], y[0, 0])",
    "np.tensordot(x, y.transpose(1, 2, 0))",
    "np.tensordot(x, y, ([2, 0], [2, 0]))",
    "np.tensordot(x[0], y[0, 0], 0)",
    "np.vecdot(x, y[0], axis=-2)",
    "np.matvec(x, y[:, 0])",
    "np.vecmat(x[..., 0], y)",
    "np.kron(x[0], y[:2, :2, :3])",
    "np.cross(x[..., :3], y[0, :, 2:])",
    "np.cross(x, y, axis=0)",
    "np.cross(x, y[0, 0, :3], axisa=0, axisc=1)",
    "np.trace(x)",
    "np.trace(x, -1, 2, 1)",
    "np.einsum('bij,bkj->bik', x, y)",
    "np.einsum('ja,Bj', x[0], y[0].T)",
    "np.einsum('...j,...j', x, y[0])",
    "np.einsum('i...,i...->...', x[:, :1], y)",
    "np.einsum('ij,ij->i', x[0, :, :1], y[0])",
    "np.einsum('ijk->kji', x)",
    "np.einsum('ijk->j', x)",
    "np.einsum('ii', x[0, :, :4])",
    "np.einsum('iii->i', x[:, :3, :3])",
    "np.einsum('iji,jk->ki', x[..., :3], y[0])",
    "np.einsum('i,j,', x[0, 0], y[0, 0], 2)",
    "np.einsum('ab,cd,bc,de->ea', x[0], y[0].T[:, :3], y[1].T[:, :1], x[:, 0])",
    "np.einsum('ab,bc,cd->ad', x[0], y[0].T, y[1], optimize=True)",
    "np.einsum('ab,bc', x[0, :, :0], y[0, :0])",
    "np.einsum(x, [..., 0, 30], y[0], [2, 30], [2, ..., 0])",
    "[np.convolve(x[0, 0], y[0, :, 0], mode) for mode in ('full', 'same', 'valid')]",
    "[np.convolve(x[0, :, 0], y[0, 0], mode) for mode in ('full', 'same', 'valid')]",
    "[np.correlate(x[0, 0], y[0, :, 0], mode) for mode in ('full', 'same', 'valid')]",
    "[np.correlate(x[0, :, 0], y[0, 0], mode) for mode in ('full', 'same', 'valid')]",
]

MOVES = [
    "[np.hstack([x, y]), np.hstack([x[0, 0], 1, y[0, 0, 0]])]",
    "np.vstack([x[0], y[0, 0]])",
    "[np.dstack([x, y[..., 0]]), np.dstack([x[0, 0], y[0, 0]])]",
    "np.column_stack([x[0], y[0, :, 0]])",
    "[np.atleast_1d(x[0, 0, 0]), np.atleast_2d(x[0, 0])]",
    "np.atleast_3d(x[0, 0, 0], x[0, 0], y[0], y)",
    "[np.append(x, 2), np.append(x, y, 1)]",
    "np.split(x, 2, 1)",
    "np.split(x, [1, -1, 2, 9], -1)",
    "np.array_split(x, 3, 2)",
    "np.hsplit(x, 2) + np.vsplit(x, [1]) + np.dsplit(x, [2])",
    "np.unstack(x, axis=1)",
    "np.pad(x, 1)",
    "np.pad(x[0], (1, 2), constant_values=((1, 2), (3, 4)))",
    "np.pad(x, [(0, 0), (2, 0), (0, 1)], constant_values=y[0, 0, 0])",
    "np.pad(x[0], (2, 1), 'edge')",
    "np.pad(x[0], [(1, 2), (11, 7)], 'reflect')",
    "np.pad(x[0, :1], (3, 12), 'symmetric')",
    "np.pad(x[0], (9, 0), 'wrap')",
    "np.roll(x, 7)",
    "np.roll(x, (1, -7, 1), (0, 2, 0))",
    "np.roll(x[:0], 2, (0, 1))",
    "[np.flip(x), np.flip(x, (0, -1)), np.fliplr(x), np.flipud(x)]",
    "[np.rot90(x, turns, (2, 1)) for turns in (1, 2, -1)]",
    "[np.tile(x, 2), np.tile(x[0], (2, 1, 3)), np.tile(x, (0, 1))]",
    "[np.repeat(x, 2), np.repeat(x, 3, 1), np.repeat(x, [2, 0, 1], 0)]",
    "[np.tril(x), np.tril(x, -2), np.triu(x, 1), np.triu(x[0, 0])]",
    "[np.diagonal(x, offset, 2, 1) for offset in (0, 1, -2, 4, -9)]",
    "[np.diag(x[0], 1), np.diag(x[0, 0]), np.diag(x[0, 0], 2), np.diag(x[0, 0], -1)]",
    "np.broadcast_arrays(x[:, :1], y[0, :, :1])",
    "np.meshgrid(x[0, 0], y[0, :, 0], x[:, 0, 0])",
    "np.meshgrid(x[0, 0], y[0], indexing='ij', sparse=True)",
    "np.matrix_transpose(x)",
    "np.lib.stride_tricks.sliding_window_view(x, (2, 4, 3))",
    "np.lib.stride_tricks.sliding_window_view(x, (2, 3), (-1, -1))",
    "np.lib.stride_tricks.sliding_window_view(x, 0, 1)",
    "[np.zeros_like(x), np.ones_like(x, np.int8, shape=(2, 1)), np.full_like(x, 3)]",
    "np.full_like(x, y[0, 0])",
    "[np.zeros((2, 3), x.dtype, like=x), np.ones(3, np.int16, like=x)]",
    "np.full((2, 5), y[0, 0], like=x)",
    "[np.eye(3, 4, -1, x.dtype, like=x), np.identity(2, bool, like=x)]",
]

LAYERS = [
    "nc.softmax(x, (0, 2))",
    "nc.log_softmax(x)",
    "nc.log_softmax(x, 0)",
    "nc.logsumexp(x)",
    "nc.logsumexp(x, None, keepdims=True)",
    "nc.layer_norm(x)",
    "nc.layer_norm(x, y[0, 0], y[0, 1])",
    "nc.layer_norm(x, y[0], y[1, 0], axis=(1, 2), eps=0.5)",
    "nc.layer_norm(x, y[0, :, 0], y, axis=1)",
    "nc.rms_norm(x)",
    "nc.rms_norm(x, y[:, 0, 0], axis=0, eps=1e-8)",
    "nc.gelu(x)",
    "nc.gelu(x, approximate=True)",
    "nc.cumsum(x, 1)",
    "nc.conv(x, y[..., :2])",
    "nc.conv(x, y[:2, :2, :2], stride=2, padding=[(3, 0)], dilation=2, groups=2)",
    "nc.conv(x[None], y.reshape(5, 3, 2, 2), stride=(1, 2), padding=(1, 0))",
    "nc.conv(x[None], y[:, None, :3, :3], padding=1, groups=3)",
    "nc.conv(x[None, None], y[None, None, :2, :2, :3], padding=((0, 1), 0, 2), dilation=(1, 2, 1))",
]

NUMPY_CALLS = REDUCTIONS + ORDER + INTERPOLATIONS + PRODUCTS + MOVES
CALLS = NUMPY_CALLS + LAYERS


def function_of(call, layers=nc):
    """The call as a function of `x` and `y`. `layers` is what `nc` stands for."""
    return eval(f"lambda x, y: {call}", {"np": np, "nc": layers, "MASK": MASK})


def parts_of(result):
    return list(result) if isinstance(result, tuple | list) else [result]
