"""Between a format's stored codes and its values, which registers hold in `Format.wide`.

Neither direction rounds. Invariant: a NaN in a register is still a NaN without the mantissa bits
that its format lacks. On a target that `propagates_nan` it has none of them, which is what lets
`rounding` leave out its guard for NaN after arithmetic.
"""

import math

import numpy as np

from narrowcast.backends.llvm import instructions
from narrowcast.backends.llvm.values import F32, F64, Like, Scalar, Value
from narrowcast.formats import FLOAT32, FLOAT64, Format
from narrowcast.targets import Target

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


def is_native(fmt: Format, target: Target) -> bool:
    return fmt == FLOAT64 or fmt in target.native_formats


def with_sign(magnitude: Value, source: Value) -> Value:
    """A float whose sign bit is clear, with the top bit of the integer `source` as its sign."""
    sign = source & (1 << format_of(magnitude).magnitude_bits)
    return (bits_of(magnitude) | sign).bitcast(magnitude.dtype)


def scale_and_add(x: Value, power_of_two: float, addend: Like) -> Value:
    """One instruction where there is an fma. The product is exact, so fusing changes no bit."""
    return x.intrinsic("fmuladd", power_of_two, addend)


def extension_of(fmt: Format, target: Target) -> Format | None:
    """The widest format that the hardware converts, and that `fmt` is a prefix of.

    So bfloat16 is always a shift away from float32, and LLVM is never asked to widen it.
    """
    candidates = sorted((FLOAT64, *target.native_formats), key=lambda each: -each.bits)
    return next((hardware for hardware in candidates if is_prefix(fmt, hardware)), None)


def finite_number(code: int, fmt: Format) -> float | None:
    """The value of a constant's code, if it is finite and the format is laid out as IEEE's are."""
    is_negative, magnitude = divmod(code, 2**fmt.magnitude_bits)
    if not (fmt.has_negative_zero and fmt.subnormals) or magnitude > fmt.max_code:
        return None
    binades = max((magnitude >> fmt.mantissa_bits) - 1, 0)
    value = math.ldexp(magnitude - (binades << fmt.mantissa_bits), fmt.quantum_exponent + binades)
    return -value if is_negative else value


def decode(code: Value, fmt: Format) -> Value:
    carrier, floats = fmt.wide, scalar_of(fmt.wide)
    if hardware := extension_of(fmt, code.builder.target):
        padded = code.convert(hardware.storage) << (hardware.bits - fmt.bits)
        return padded.bitcast(scalar_of(hardware)).convert(floats)
    if fmt in code.builder.target.saturating_formats:
        return instructions.widen(code, fmt)

    code = code.convert(carrier.storage).bitcast(np.dtype(f"int{carrier.bits}"))
    spare = carrier.mantissa_bits - fmt.mantissa_bits
    aligned = (code << spare) & (2**fmt.magnitude_bits - 1 << spare)
    value = _finite_value(aligned, fmt)
    beyond = aligned > (fmt.max_code << spare)
    if fmt.specials == "ieee":  # The mantissa tells NaN from Inf, as it does in the carrier.
        value = beyond.select((aligned | bits_of(value.like(math.inf))).bitcast(floats), value)
    elif fmt.max_code < 2**fmt.magnitude_bits - 1:
        value = beyond.select(math.nan, value)
        if fmt.inf_code is not None:
            value = aligned.equals(fmt.inf_code << spare).select(math.inf, value)
    if not fmt.signed:
        return value
    at_top = code << (carrier.bits - fmt.bits)
    value = with_sign(value, at_top)
    if fmt.has_negative_zero:
        return value
    value = value if fmt.subnormals else value + 0.0  # A flushed negative code is +0.
    return at_top.equals(1 << carrier.magnitude_bits).select(math.nan, value)


def _finite_value(aligned: Value, fmt: Format) -> Value:
    """The value of a magnitude's code, whose mantissa is lined up with the carrier's."""
    carrier, floats = fmt.wide, scalar_of(fmt.wide)
    places, rebias = carrier.mantissa_bits, carrier.bias - fmt.bias
    value = (aligned + (rebias << places)).bitcast(floats)
    if fmt.subnormals and fmt.min_exponent > carrier.min_exponent:
        # A subnormal x was read as (x + smallest_normal) / 2. Undoing that makes only it smaller.
        undone = scale_and_add(value, 2, -fmt.smallest_normal)
        return bits_of(value).minimum(bits_of(undone)).bitcast(floats)
    if fmt.min_exponent < carrier.min_exponent:
        lifted = (aligned + (rebias + _LIFT << places)).bitcast(floats)
        value = (aligned < (1 - rebias << places)).select(lifted * 2.0**-_LIFT, value)
    if not fmt.zero:
        return value
    steps = (aligned >> (places - fmt.mantissa_bits)).convert(floats)
    small = steps * fmt.smallest_positive if fmt.subnormals else 0.0
    return (aligned < (1 << places)).select(small, value)


def encode(value: Value, fmt: Format) -> Value:
    carrier = fmt.wide
    if hardware := extension_of(fmt, value.builder.target):
        padded = value.convert(scalar_of(hardware)).bitcast(hardware.storage)
        return (padded >> (hardware.bits - fmt.bits)).convert(fmt.storage)
    if fmt in value.builder.target.saturating_formats and not fmt.has_inf:
        return instructions.convert_saturating(value, fmt)

    # The code after the largest value's is that of Inf, or of NaN in a format with only NaN.
    code = _finite_code(abs(value), fmt).minimum(fmt.max_code + fmt.has_nan)
    if fmt.signed:
        code |= (bits_of(value) >> (carrier.bits - fmt.bits)) & (1 << fmt.magnitude_bits)
    if fmt.has_inf and fmt.nan_code is not None:
        code = value.is_nan().select(fmt.nan_code, code)
    return code.bitcast(carrier.storage).convert(fmt.storage)


def _finite_code(magnitude: Value, fmt: Format) -> Value:
    """The inverse of `_finite_value`. Inf and NaN give codes beyond the largest value's."""
    carrier = fmt.wide
    spare, rebias = carrier.mantissa_bits - fmt.mantissa_bits, carrier.bias - fmt.bias

    def rebiased(bits: Value, lift: int = 0) -> Value:
        return (bits >> spare) - (rebias + lift << fmt.mantissa_bits)

    if fmt.zero and fmt.min_exponent > carrier.min_exponent:
        halfway_up = scale_and_add(magnitude, 0.5, fmt.smallest_normal / 2)
        return rebiased(bits_of(magnitude).maximum(bits_of(halfway_up)))
    code = rebiased(bits_of(magnitude))
    if fmt.min_exponent < carrier.min_exponent:
        lifted = rebiased(bits_of(magnitude * 2.0**_LIFT), _LIFT)
        code = (magnitude < carrier.smallest_normal).select(lifted, code)
    if not fmt.zero:
        return code
    steps = _scaled(magnitude, -fmt.quantum_exponent).convert(code.dtype)
    return (magnitude < fmt.smallest_normal).select(steps, code)


def _scaled(value: Value, exponent: int) -> Value:
    """`value * 2**exponent`, also where that factor is itself out of range."""
    first = min(exponent, format_of(value).max_exponent)
    value *= 2.0**first
    return value if first == exponent else value * 2.0 ** (exponent - first)
