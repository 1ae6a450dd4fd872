"""DequantizePacked, for the GGUF layouts that have 32 elements in a block.

A layout is a function from rows of bytes, one row for each block, to rows of float32 values.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from narrowcast.errors import ShapeError
from narrowcast.formats import FLOAT16, FLOAT32, storage
from narrowcast.formats.dtypes import INT8
from narrowcast.importer.operators.arguments import Integers, require_choice
from narrowcast.importer.operators.packed_weights import unpacked
from narrowcast.importer.registry import operator
from narrowcast.importer.tensors import element_type
from narrowcast.library.core import bitcast, convert, reshaped, widen
from narrowcast.library.indexing import take
from narrowcast.library.shapes import concatenate
from narrowcast.trace import Tracer, lift

_BLOCK = 32
_NONLINEAR = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
_HALVED_E8M0 = [2.0 ** (code - 128) for code in range(256)]


def _half(blocks: Tracer, start: int) -> Tracer:
    low, high = (convert(blocks[:, at : at + 1], storage(FLOAT16)) for at in (start, start + 1))
    return widen(bitcast(low | (high << 8), FLOAT16))


def _four_bits(blocks: Tracer) -> Tracer:
    """The last 16 bytes: all their low nibbles, and then all their high ones."""
    return concatenate([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1)


def _five_bits(blocks: Tracer) -> Tracer:
    """The fifth bits are in the four bytes before the nibbles."""
    return _four_bits(blocks) | (unpacked(blocks[:, -20:-16], 1, len(blocks), _BLOCK) << 4)


def _eight_bits(blocks: Tracer) -> Tracer:
    return bitcast(blocks[:, -_BLOCK:], INT8)


def _centred(codes: Tracer, centre: int) -> Tracer:
    return convert(codes, FLOAT32) - centre


def _looked_up(table: list[int] | list[float], codes: Tracer) -> Tracer:
    return take(lift(np.array(table, np.float32)), codes, 0)


_LAYOUTS: dict[str, tuple[int, Callable[[Tracer], Tracer]]] = {
    "gguf:q4_0": (18, lambda x: _half(x, 0) * _centred(_four_bits(x), 8)),
    "gguf:q4_1": (20, lambda x: _half(x, 0) * _four_bits(x) + _half(x, 2)),
    "gguf:q5_0": (22, lambda x: _half(x, 0) * _centred(_five_bits(x), 16)),
    "gguf:q5_1": (24, lambda x: _half(x, 0) * _five_bits(x) + _half(x, 2)),
    "gguf:q8_0": (34, lambda x: _half(x, 0) * _eight_bits(x)),
    "gguf:q8_1": (36, lambda x: _half(x, 0) * _eight_bits(x)),
    "gguf:iq4_nl": (18, lambda x: _half(x, 0) * _looked_up(_NONLINEAR, _four_bits(x))),
    "gguf:mxfp4": (
        17,
        lambda x: _looked_up(_HALVED_E8M0, x[:, :1]) * _looked_up(_DOUBLED_E2M1, _four_bits(x)),
    ),
}
"""The bytes in a block of each layout, and its function."""


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Tracer, *, format: str, shape: Integers, output_dtype: int = 1) -> Tracer:
    require_choice("format", format, _LAYOUTS)
    size, values_of = _LAYOUTS[format]
    if not shape or min(shape) < 0 or shape[-1] % _BLOCK:
        raise ShapeError(f"expected a shape whose rows are blocks of {_BLOCK}; got {shape}")
    count = math.prod(shape) // _BLOCK
    if x.shape != (count * size,):
        raise ShapeError(f"expected {count * size} bytes for shape {shape}; got shape {x.shape}")
    values = values_of(reshaped(x, (count, size)))
    return convert(reshaped(values, shape), element_type(output_dtype))
