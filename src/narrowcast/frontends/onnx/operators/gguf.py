"""DequantizePacked, for the common GGUF layouts.

A layout is a function from rows of bytes, one row for each block, to rows of float32 values.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.formats import FLOAT16, FLOAT32, storage
from narrowcast.formats.dtypes import INT8
from narrowcast.frontends.onnx.operators.arguments import Integers, require_choice
from narrowcast.frontends.onnx.operators.packed_weights import bit_fields
from narrowcast.frontends.onnx.read.registry import operator
from narrowcast.frontends.onnx.read.tensors import element_type
from narrowcast.ops.core import bitcast, convert, reshaped, widen
from narrowcast.ops.moving.indexing import take
from narrowcast.ops.moving.rearranging import repeat
from narrowcast.ops.moving.shapes import concatenate
from narrowcast.trace import Tracer, lift

_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
_HALVED_E8M0 = [2.0 ** (code - 128) for code in range(256)]


def _float16_at(blocks: Tracer, start: int) -> Tracer:
    low, high = (convert(blocks[:, at : at + 1], storage(FLOAT16)) for at in (start, start + 1))
    return widen(bitcast(low | (high << 8), FLOAT16))


def _four_bits(blocks: Tracer) -> Tracer:
    return bit_fields(blocks[:, -16:], 4, 16)


def _five_bits(blocks: Tracer) -> Tracer:
    return _four_bits(blocks) | (bit_fields(blocks[:, -20:-16], 1, 1) << 4)


def _eight_bits(blocks: Tracer) -> Tracer:
    return bitcast(blocks[:, -32:], INT8)


def _centred(codes: Tracer, centre: int) -> Tracer:
    return convert(codes, FLOAT32) - centre


def _looked_up(table: list[int] | list[float], codes: Tracer) -> Tracer:
    return take(lift(np.array(table, np.float32)), codes, 0)


def _q2_k(blocks: Tracer) -> Tracer:
    steps = _float16_at(blocks, 80) * (blocks[:, :16] & 15)
    floors = _float16_at(blocks, 82) * (blocks[:, :16] >> 4)
    return repeat(steps, 16, 1) * bit_fields(blocks[:, 16:80], 2, 32) - repeat(floors, 16, 1)


def _q4_k(blocks: Tracer) -> Tracer:
    """Eight steps and eight floors of six bits each share twelve bytes."""

    def six_bits(first: Tracer, nibbles: Tracer) -> Tracer:
        return concatenate([first & 63, nibbles | (first >> 6 << 4)], 1)

    steps = _float16_at(blocks, 0) * six_bits(blocks[:, 4:8], blocks[:, 12:16] & 15)
    floors = _float16_at(blocks, 2) * six_bits(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return repeat(steps, 32, 1) * bit_fields(blocks[:, 16:], 4, 32) - repeat(floors, 32, 1)


def _q6_k(blocks: Tracer) -> Tracer:
    codes = bit_fields(blocks[:, :128], 4, 64) | (bit_fields(blocks[:, 128:192], 2, 32) << 4)
    steps = _float16_at(blocks, 208) * bitcast(blocks[:, 192:208], INT8)
    return repeat(steps, 16, 1) * _centred(codes, 32)


_LAYOUTS: dict[str, tuple[int, int, Callable[[Tracer], Tracer]]] = {
    "gguf:q4_0": (32, 18, lambda x: _float16_at(x, 0) * _centred(_four_bits(x), 8)),
    "gguf:q4_1": (32, 20, lambda x: _float16_at(x, 0) * _four_bits(x) + _float16_at(x, 2)),
    "gguf:q5_0": (32, 22, lambda x: _float16_at(x, 0) * _centred(_five_bits(x), 16)),
    "gguf:q5_1": (32, 24, lambda x: _float16_at(x, 0) * _five_bits(x) + _float16_at(x, 2)),
    "gguf:q8_0": (32, 34, lambda x: _float16_at(x, 0) * _eight_bits(x)),
    "gguf:q8_1": (32, 36, lambda x: _float16_at(x, 0) * _eight_bits(x)),
    "gguf:iq4_nl": (32, 18, lambda x: _float16_at(x, 0) * _looked_up(_NONLINEAR, _four_bits(x))),
    "gguf:mxfp4": (
        32,
        17,
        lambda x: _looked_up(_HALVED_E8M0, x[:, :1]) * _looked_up(_DOUBLED_E2M1, _four_bits(x)),
    ),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q4_k": (256, 144, _q4_k),
    "gguf:q6_k": (256, 210, _q6_k),
}
"""The elements and the bytes in a block of each layout, and its function."""


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Tracer, *, format: str, shape: Integers, output_dtype: int = 1) -> Tracer:
    require_choice("format", format, _LAYOUTS)
    length, size, values_of = _LAYOUTS[format]
    if not shape or min(shape) < 0 or shape[-1] % length:
        raise ShapeError(f"expected a shape whose rows are blocks of {length}; got {shape}")
    count = math.prod(shape) // length
    if x.shape != (count * size,):
        raise ShapeError(f"expected {count * size} bytes for shape {shape}; got shape {x.shape}")
    values = values_of(reshaped(x, (count, size)))
    return convert(reshaped(values, shape), element_type(output_dtype))
