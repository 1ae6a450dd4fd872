"""Weights that are stored several to a byte. They are decoded wide; the product rounds once.

The decoding is written out here like any arithmetic. `schedule/decoding.py` moves it into the
product, so the weights are never expanded in memory.
"""

from __future__ import annotations

import math

import numpy as np

from narrowcast.errors import ArgumentError, ShapeError, UnsupportedError
from narrowcast.formats import FLOAT32, INT64, as_dtype
from narrowcast.formats.dtypes import UINT8
from narrowcast.frontends.onnx.operators.arguments import require_choice
from narrowcast.frontends.onnx.operators.fused_layers import MICROSOFT, biased
from narrowcast.frontends.onnx.operators.quantization import centred, dequantize
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.ops.blocks import round_to_bytes
from narrowcast.ops.core import convert, full, normalize_axis, primitive, reshaped, stretch, widen
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.padding import padded
from narrowcast.ops.moving.shapes import concatenate, cut, stack, swapaxes
from narrowcast.ops.reducing.products import matmul
from narrowcast.trace import Indices, Tracer, lift

_CODE_TYPES = {bits: as_dtype(f"uint{bits}") for bits in (2, 4, 8)}
_INTEGER_BLOCKS = {2: (32, 64, 128), 4: (16, 32, 64, 128, 256), 8: (16, 32, 64, 128, 256)}
"""The block sizes for which onnxruntime multiplies in integers. It rounds nothing for others."""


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
    """At `accuracy_level` 4, `a` is rounded to int8 in blocks, as onnxruntime's CPU provider does.

    The other levels only permit a cheaper product, and that provider takes float32 for them.
    """
    require_choice("bits", bits, _CODE_TYPES)
    require_choice("accuracy_level", accuracy_level, range(5))
    require_choice("weight_prepacked", weight_prepacked, (0,))
    if g_idx is not None:
        raise UnsupportedError("the input g_idx, which reorders the blocks, is not supported")
    if min(K, N, block_size) < 1:
        raise ArgumentError(f"K, N and block_size must be positive; got {K}, {N} and {block_size}")
    if a.shape[-1:] != (K,):
        raise ShapeError(f"expected rows of K = {K} numbers; got shape {a.shape}")
    blocks = -(-K // block_size)
    codes = convert(_unpacked(packed, bits, N, blocks * block_size), _CODE_TYPES[bits])
    is_whole = zero_points is None or zero_points.dtype == UINT8
    is_rounded = accuracy_level == 4 and is_whole and block_size in _INTEGER_BLOCKS[bits]
    if zero_points is None:
        zero_points = full((), 2 ** (bits - 1), UINT8)
    elif zero_points.dtype == UINT8:
        zero_points = _unpacked(zero_points, bits, N, blocks)
    else:
        zero_points = zero_points.reshape(N, blocks)
    weights = dequantize(
        codes, widen(scales).reshape(N, blocks), zero_points, block_size=block_size
    )
    rows = reshaped(a, (math.prod(a.shape[:-1]), K))
    if is_rounded:  # Zeros fill the last block, so that it is added in integers like the others.
        rows = round_to_bytes(padded(rows, [(0, blocks * block_size - K)]), block_size)
    else:
        weights = cut(weights, 1, 0, K)
    product = reshaped(matmul(rows, swapaxes(weights, 0, 1)), (*a.shape[:-1], N))
    return convert(biased(product, bias), a.dtype)


@operator("GatherBlockQuantized", domain=MICROSOFT, since=1)
def gather_packed_rows(
    table: Tracer,
    indices: Indices,
    scales: Tracer,
    zero_points: Tracer | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tracer:
    """Only what is gathered is decoded. A table of bytes has several codes in each, by `bits`.

    An index that is out of range gives zeros, as in onnxruntime.
    """
    gathered, blocked = (normalize_axis(x, table.ndim) for x in (gather_axis, quantize_axis))
    last, is_packed = table.ndim - 1, table.dtype == UINT8
    shape = list(table.shape)
    if is_packed:
        require_choice("bits", bits, _CODE_TYPES)
        shape[last] *= 8 // bits
        if bits < 8 and not gathered < blocked == last:
            raise UnsupportedError(
                f"expected packed codes to be in blocks along axis {last}, and gathered along "
                f"another; got axes {blocked} and {gathered}"
            )
    size = block_size if block_size > 0 else max(shape[blocked], 1)
    shape[blocked] = -(-shape[blocked] // size)
    pairs = zip(scales.shape, shape, strict=False)
    if scales.ndim != table.ndim or any(given not in (1, wanted) for given, wanted in pairs):
        raise ShapeError(f"expected scales of shape {tuple(shape)}; got {scales.shape}")
    count, indices = table.shape[gathered], convert(indices, INT64)
    places = where(indices < 0, indices + count, indices)

    def rows_of(x: Tracer, at: Tracer, length: int) -> Tracer:
        rows = primitive("take", x, at, axis=gathered)
        if not is_packed or bits == 8:
            return rows
        fields = _unpacked(rows, bits, math.prod(rows.shape[:-1]), length)
        return reshaped(fields, (*rows.shape[:-1], length))

    of_blocks = places // size if gathered == blocked else places
    codes = rows_of(table, places, table.shape[last] * 8 // bits)
    factors = primitive("take", stretch(scales, tuple(shape)), of_blocks, axis=gathered)
    if zero_points is None:
        zeros = full((), 2 ** (bits - 1), UINT8) if is_packed else None
    elif zero_points.shape[:last] == tuple(shape[:last]):
        zeros = rows_of(zero_points, of_blocks, shape[last])
    else:
        raise ShapeError(f"expected zero points for scales {tuple(shape)}; got {zero_points.shape}")
    if gathered == blocked:  # Each code has come with its own scale.
        values = convert(centred(codes, zeros, FLOAT32) * widen(factors), scales.dtype)
    else:
        axis = blocked + (indices.ndim - 1) * (gathered < blocked)
        values = dequantize(codes, factors, zeros, axis=axis, block_size=size)
    exists = reshaped((places >= 0) & (places < count), (*places.shape, *[1] * (last - gathered)))
    return where(exists, values, 0)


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
