"""How MLIR spells types and literals, and which type stands for each of ours."""

import math
from collections.abc import Iterable

import numpy as np

from narrowcast.backends.llvm.codes import scalar_of
from narrowcast.backends.llvm.values import BIT, Scalar
from narrowcast.formats import Data, DType, Format, as_dtype, kind
from narrowcast.formats.dtypes import bit_width
from narrowcast.ir import Shape

_FLOATS = {
    "float64": "f64",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e3m4": "f8E3M4",
    "float8_e4m3": "f8E4M3",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e4m3fnuz": "f8E4M3FNUZ",
    "float8_e4m3b11fnuz": "f8E4M3B11FNUZ",
    "float8_e5m2": "f8E5M2",
    "float8_e5m2fnuz": "f8E5M2FNUZ",
    "float8_e8m0fnu": "f8E8M0FNU",
    "float6_e2m3fn": "f6E2M3FN",
    "float6_e3m2fn": "f6E3M2FN",
    "float4_e2m1fn": "f4E2M1FN",
}


def is_widened(dtype: DType) -> bool:
    """Whether StableHLO lacks this format, so that its values travel in float32 or float64."""
    return isinstance(dtype, Format) and dtype.name not in _FLOATS


def element_type(dtype: DType) -> Scalar:
    """The type of the tensors that hold values of `dtype`."""
    if isinstance(dtype, Format):
        return scalar_of(dtype.wide if is_widened(dtype) else dtype)
    return dtype


def is_float(dtype: Scalar) -> bool:
    return dtype.name in _FLOATS


def tensor_type(dtype: Scalar, shape: Shape) -> str:
    if is_float(dtype):
        element = _FLOATS[dtype.name]
    else:
        element = "i1" if dtype == BIT else f"{'u' * (kind(dtype) == 'u')}i{bit_width(dtype)}"
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def listed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def number_literal(number: float, dtype: Scalar) -> str:
    """A number that `dtype` holds. An integer wraps, so that a mask may be given as bits."""
    if dtype == BIT:
        return "true" if number else "false"
    if not is_float(dtype):
        count = 1 << bit_width(dtype)
        lowest = -count // 2 if kind(dtype) == "i" else 0
        return str((int(number) - lowest) % count + lowest)
    if math.isfinite(number):
        return np.format_float_scientific(float(number), trim="0")
    fmt = as_dtype(dtype)
    assert isinstance(fmt, Format)
    return f"0x{fmt.nan_code if math.isnan(number) else _infinity(fmt, number < 0):X}"


def _infinity(fmt: Format, negative: bool) -> int:
    return fmt.max_code + 1 | negative << fmt.magnitude_bits


def array_literal(stored: Data, dtype: Scalar) -> str:
    """An array in stored form. Bools are spelled out: MLIR has changed how it packs them."""
    if stored.size == 1:
        return number_literal(stored.view(dtype).item(), dtype)
    if dtype == BIT:
        return str(stored.tolist()).lower()
    return f'"0x{stored.astype(stored.dtype.newbyteorder("<"), copy=False).tobytes().hex()}"'
