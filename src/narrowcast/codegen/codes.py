"""Between a format's stored codes and its values, which registers hold in `Format.wide`.

Neither direction rounds. Invariant: a NaN in a register has no mantissa bits that its format
lacks, which is what lets `rounding` leave out its guard for NaN after arithmetic.
"""

import math

import numpy as np

from narrowcast.codegen.values import F32, F64, Scalar, Value
from narrowcast.formats import FLOAT32, FLOAT64, Format

_LIFT = 64
"""Scaling by 2**_LIFT makes every subnormal of a hardware format normal."""


def scalar_of(hardware: Format) -> Scalar:
    assert hardware.dtype is not None
    return hardware.dtype


def format_of(value: Value) -> Format:
    return {F32: FLOAT32, F64: FLOAT64}[value.dtype]


def bits_of(value: Value) -> Value:
    """A float's bits, as a signed integer."""
    return value.bitcast(np.dtype(f"int{8 * value.dtype.itemsize}"))


def is_prefix(fmt: Format, hardware: Format) -> bool:
    """Whether the codes of `fmt` are the leading bits of those of `hardware`."""
    return (
        (fmt.exponent_bits, fmt.bias) == (hardware.exponent_bits, hardware.bias)
        and (fmt.specials, fmt.signed, fmt.subnormals) == ("ieee", True, True)
        and fmt.mantissa_bits <= hardware.mantissa_bits
    )


def _extension(fmt: Format, value: Value) -> Format | None:
    """A format that the hardware converts, and that `fmt` is a prefix of."""
    candidates = (fmt.wide, *value.builder.target.native_formats)
    return next((hardware for hardware in candidates if is_prefix(fmt, hardware)), None)


def decode(code: Value, fmt: Format) -> Value:
    carrier, floats = fmt.wide, scalar_of(fmt.wide)
    if hardware := _extension(fmt, code):
        padded = code.convert(hardware.storage) << (hardware.bits - fmt.bits)
        return padded.bitcast(scalar_of(hardware)).convert(floats)

    code = code.convert(carrier.storage).bitcast(np.dtype(f"int{carrier.bits}"))
    magnitude = code & (2**fmt.magnitude_bits - 1)
    aligned = magnitude << (carrier.mantissa_bits - fmt.mantissa_bits)
    rebias = carrier.bias - fmt.bias
    value: Value = (aligned + (rebias << carrier.mantissa_bits)).bitcast(floats)
    if fmt.min_exponent < carrier.min_exponent:
        lifted = (aligned + (rebias + _LIFT << carrier.mantissa_bits)).bitcast(floats)
        value = (magnitude < (1 - rebias << fmt.mantissa_bits)).select(lifted * 2.0**-_LIFT, value)
    if fmt.zero:
        has_subnormals = fmt.subnormals and fmt.mantissa_bits
        small = magnitude.convert(floats) * fmt.smallest_positive if has_subnormals else 0.0
        value = (magnitude < (1 << fmt.mantissa_bits)).select(small, value)
    if fmt.max_code < 2**fmt.magnitude_bits - 1:
        value = (magnitude > fmt.max_code).select(math.nan, value)
    if fmt.inf_code is not None:
        value = magnitude.equals(fmt.inf_code).select(math.inf, value)
    if fmt.signed:
        sign = (code << (carrier.bits - fmt.bits)) & (1 << carrier.magnitude_bits)
        value = (bits_of(value) | sign).bitcast(floats)
        if not fmt.has_negative_zero:
            value = (magnitude.equals(0) & sign.differs(0)).select(math.nan, value)
    return value


def encode(value: Value, fmt: Format) -> Value:
    carrier = fmt.wide
    if hardware := _extension(fmt, value):
        padded = value.convert(scalar_of(hardware)).bitcast(hardware.storage)
        return (padded >> (hardware.bits - fmt.bits)).convert(fmt.storage)

    magnitude = abs(value)
    spare, rebias = carrier.mantissa_bits - fmt.mantissa_bits, carrier.bias - fmt.bias
    code = (bits_of(magnitude) >> spare) - (rebias << fmt.mantissa_bits)
    if fmt.min_exponent < carrier.min_exponent:
        lifted = (bits_of(magnitude * 2.0**_LIFT) >> spare) - (rebias + _LIFT << fmt.mantissa_bits)
        code = (magnitude < carrier.smallest_normal).select(lifted, code)
    if fmt.zero:
        steps = _scaled(magnitude, -fmt.quantum_exponent).convert(code.dtype)
        code = (magnitude < fmt.smallest_normal).select(steps, code)
    if fmt.inf_code is not None:
        code = magnitude.equals(math.inf).select(fmt.inf_code, code)
    if fmt.signed:
        code |= (bits_of(value) >> (carrier.bits - fmt.bits)) & (1 << fmt.magnitude_bits)
    if fmt.nan_code is not None:
        code = value.is_nan().select(fmt.nan_code, code)
    return code.bitcast(carrier.storage).convert(fmt.storage)


def _scaled(value: Value, exponent: int) -> Value:
    """`value * 2**exponent`, also where that factor is itself out of range."""
    first = min(exponent, format_of(value).max_exponent)
    value *= 2.0**first
    return value if first == exponent else value * 2.0 ** (exponent - first)
