"""Weights that are stored several to a byte. They are decoded wide; the product rounds once."""

from __future__ import annotations

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError, UnsupportedError
from narrowcast.formats.dtypes import UINT8
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.operators.fused_layers import MICROSOFT, biased
from narrowcast.frontends.onnx.operators.quantization import dequantize
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.core import convert, full, reshaped, widen
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.shapes import concatenate, stack, swapaxes
from narrowcast.ops.reducing.products import matmul
from narrowcast.trace import Indices, Tracer, lift


@operator("MatMulNBits", domain=MICROSOFT, since=1)
def matmul_with_packed_weights(
    a: Tracer,
    packed: Tracer,
    scales: Tracer,
    zero_points: Tracer | None = None,
    g_idx: Indices | None = None,
    bias: Tracer | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tracer:
    """`accuracy_level` only permits a cheaper product; this one meets every level."""
    require_choice("bits", bits, (2, 4, 8))
    require_choice("weight_prepacked", weight_prepacked, (0,))
    if g_idx is not None:
        raise UnsupportedError("the input g_idx, which reorders the blocks, is not supported")
    if min(K, N, block_size) < 1:
        raise ArgumentError(f"K, N and block_size must be positive; got {K}, {N} and {block_size}")
    blocks = -(-K // block_size)
    if zero_points is None:
        zero_points = full((N, blocks), 2 ** (bits - 1), UINT8)
    elif zero_points.dtype == UINT8:
        zero_points = _unpacked(zero_points, bits, N, blocks)
    weights = dequantize(
        _unpacked(packed, bits, N, blocks * block_size)[:, :K],
        widen(scales).reshape(N, blocks),
        zero_points.reshape(N, blocks),
        block_size=block_size,
    )
    return convert(biased(matmul(a, swapaxes(weights, 0, 1)), bias), a.dtype)


_FP4_MAGNITUDES = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4], np.float32)
_NF4_VALUES = """-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.091050036 0
    0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
_CODE_BOOKS = {
    0: np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
    1: np.array(_NF4_VALUES.split(), np.float32),
}
"""The values of bitsandbytes' 16 codes, by `quant_type`: its FP4, and its NF4."""


@operator("MatMulBnb4", domain=MICROSOFT, since=1)
def matmul_with_coded_weights(
    a: Tracer,
    packed: Tracer,
    scales: Tracer,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tracer:
    """The blocks run through all N rows of K weights, and a byte's high half comes first."""
    require_choice("quant_type", quant_type, _CODE_BOOKS)
    require_choice("transB", transB, (1,))
    codes = stack([packed >> 4, packed & 15], -1).reshape(-1)[: N * K]
    values = take(lift(_CODE_BOOKS[quant_type]), codes, 0)
    weights = dequantize(values, widen(scales), axis=0, block_size=block_size).reshape(N, K)
    return convert(matmul(a, swapaxes(weights, 0, 1)), a.dtype)


def _unpacked(packed: Tracer, bits: int, rows: int, length: int) -> Tracer:
    """Rows of codes, each of which starts on a byte and fills its bytes from the low bits up."""
    width = -(-length * bits // 8)
    if packed.size != rows * width:
        raise ShapeError(f"expected {rows} rows of {width} bytes; got shape {packed.shape}")
    return bit_fields(reshaped(packed, (rows, width)), bits, run=1)[:, :length]


def bit_fields(data: Tracer, bits: int, run: int) -> Tracer:
    """Each `run` bytes give the lowest field of every byte, then the next field, and so on."""
    count, size = data.shape
    runs = reshaped(data, (count, size // run, run))
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return reshaped(concatenate(fields, 2), (count, size * len(fields)))
