"""The names of formats: everything that may stand where a `Format` is expected."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from narrowcast.errors import FormatError, OperandTypeError
from narrowcast.formats.format import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FORMAT_OF_DTYPE,
    FORMAT_OF_DTYPE_NAME,
    TF32,
    Format,
)

FormatLike = Format | str | np.dtype[Any] | type

# Vendors disagree about what these mean, so each is refused with the choices.
_AMBIGUOUS = {
    "e4m3": "e4m3fn (OCP, NVIDIA), e4m3fnuz (AMD gfx942) or float8_e4m3 (IEEE-style, with Inf)",
    "e3m2": "e3m2fn (OCP fp6, no Inf or NaN) or Format(3, 2) (IEEE-style)",
    "e2m3": "e2m3fn (OCP fp6, no Inf or NaN) or Format(2, 3) (IEEE-style)",
    "e2m1": "e2m1fn (OCP fp4, no Inf or NaN) or Format(2, 1) (IEEE-style)",
    "e8m0": "e8m0fnu (the OCP MX scale, unsigned) or Format(8, 0, specials='fn') (signed)",
    "fp8": "e4m3fn, e5m2, e4m3fnuz or e5m2fnuz",
}

_NAMED = {
    **FORMAT_OF_DTYPE_NAME,
    **{name.rpartition("_")[2]: fmt for name, fmt in FORMAT_OF_DTYPE_NAME.items()},
    **dict.fromkeys(["f64", "fp64"], FLOAT64),
    **dict.fromkeys(["f32", "fp32"], FLOAT32),
    **dict.fromkeys(["f16", "fp16"], FLOAT16),
    "bf16": BFLOAT16,
    "tf32": TF32,
}


def as_format(like: object) -> Format:
    """The format that a `Format`, a NumPy or ml_dtypes dtype, or a name stands for."""
    if isinstance(like, Format):
        return like
    if isinstance(like, str):
        return _parse(like)
    if isinstance(like, np.dtype | type):
        like = numpy_dtype(like)
        if like in FORMAT_OF_DTYPE:
            return FORMAT_OF_DTYPE[like]
    raise OperandTypeError(f"expected a real float format, such as 'bf16'; got {like!r}")


def names_format(text: str, fmt: Format) -> bool:
    """Whether `text` is a name of `fmt`: one of ours, or else one of NumPy's, such as `"<f4"`."""
    with suppress(FormatError):
        return _parse(text) == fmt
    with suppress(TypeError, ValueError, SyntaxError):
        return fmt == np.dtype(text)
    return False


def numpy_dtype(like: np.dtype[Any] | type) -> np.dtype[Any]:
    """The dtype of a dtype or a scalar type, in this machine's byte order."""
    try:
        dtype = np.dtype(like)
    except TypeError:
        raise OperandTypeError(f"expected one type, such as np.float32; got {like!r}") from None
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _parse(text: str) -> Format:
    name = text.strip().lower()
    if name in _AMBIGUOUS:
        raise FormatError(f"the format name {text!r} is ambiguous; write {_AMBIGUOUS[name]}")
    if name in _NAMED:
        return _NAMED[name]
    if match := re.fullmatch(r"e([0-9]{1,4})m([0-9]{1,4})", name):
        return Format(int(match[1]), int(match[2]))
    if match := re.fullmatch(r"binary([0-9]{1,4})p([0-9]{1,4})([su])([ef])", name):
        bits, precision, signed = int(match[1]), int(match[2]), match[3] == "s"
        specials = "p3109_extended" if match[4] == "e" else "p3109_finite"
        exponent_bits = bits - signed - (precision - 1)
        if precision < 1 or not 1 <= exponent_bits <= 11:
            highest = bits - signed
            raise FormatError(
                f"{text!r} is impossible: it needs from 1 to 11 exponent bits; "
                f"write a precision from {max(highest - 10, 1)} to {highest}"
            )
        return Format(exponent_bits, precision - 1, signed=signed, specials=specials)
    if name.startswith(("mxfp", "mxint", "nvfp")):
        raise FormatError(
            f"expected a format of single values, such as bf16; got {text!r}. "
            "A block format is for nc.quantize, or for the operands of products (--operands)"
        )
    raise FormatError(
        f"unknown format {text!r}; write a name such as bf16, f16, tf32, f32, e4m3fn or e5m2, "
        "an IEEE-style eXmY such as e5m4, or a P3109 name such as binary8p4se"
    )
