"""Round a value in a register to any format, once, driven by the format's fields.

There is one general method, on the bits of the value, and three shortcuts for rounding to nearest
even: a hardware conversion, adding and masking, and adding a large power of two.
"""

import math
from dataclasses import dataclass, replace

from narrowcast.backends.llvm import instructions
from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.codes import (
    bits_of,
    decode,
    format_of,
    is_native,
    is_prefix,
    scalar_of,
    with_sign,
)
from narrowcast.backends.llvm.values import F32, F64, I64, U64, Value
from narrowcast.formats import FLOAT32, FLOAT64, Format


@dataclass(frozen=True)
class RoundingRule:
    fmt: Format
    mode: str = "nearest_even"
    saturate: bool = False
    noise: Value | None = None
    """The uint32 random draw of stochastic rounding."""
    excess: Value | None = None
    """Where the value is the nearest float64 to an exact result: a float with the error's sign."""
    plain_nans: bool = False
    """Whether it is known that a NaN has no mantissa bits that the format lacks."""


def round_float(x: Value, rounding: RoundingRule) -> Value:
    """The float32 or float64 `x`, rounded, in a register of the format's wide type."""
    fmt = rounding.fmt
    if fmt.wide == FLOAT64:
        x = x.convert(F64)
    carrier = format_of(x)
    spare = carrier.mantissa_bits - fmt.mantissa_bits
    if rounding.excess is not None and min(spare, fmt.quantum_exponent + 1074) >= 2:
        x, rounding = _to_odd(x, rounding.excess), replace(rounding, excess=None)

    nearest = rounding.mode == "nearest_even" and rounding.excess is None
    if nearest and carrier == FLOAT32 and fmt in x.builder.target.saturating_formats:
        return _convert_saturating(x, rounding)
    native = _has_instruction(x, fmt)
    if nearest and (native or (spare and is_prefix(fmt, carrier))):
        if rounding.saturate:
            x = (x > fmt.max).select(fmt.max, (x < -fmt.max).select(-fmt.max, x))
        if not native:
            rounded = _add_and_mask(x, spare, rounding)
        else:
            rounded = x if fmt == fmt.wide else decode(instructions.convert(x, fmt), fmt)
    elif nearest and _has_room_to_add(fmt, carrier):
        rounded = _add_power_of_two(x, rounding)
    else:
        magnitude = _round_bits(x, rounding)
        rounded = _finish(magnitude, magnitude > fmt.max, x, rounding)
    return rounded.convert(scalar_of(fmt.wide))


def round_integer(x: Value, rounding: RoundingRule) -> Value:
    """An integer or bool of any width, rounded, in a register of the format's wide type."""
    fmt = rounding.fmt
    if fmt == fmt.wide and is_native(fmt, x.builder.target) and rounding.mode == "nearest_even":
        return x.convert(scalar_of(fmt))
    if x.dtype.itemsize < 8:
        return round_float(x.convert(F32 if x.dtype.itemsize < 4 else F64), rounding)

    # Float64 does not hold every 64-bit integer, so the rounding is done on the integer itself.
    approximate = x.convert(F64)
    magnitude = abs(x).bitcast(U64)
    beyond = max(fmt.quantum_exponent - 63, 0)
    if beyond:  # Even the smallest step is too large to shift by.
        lost = (magnitude & (2 ** min(beyond, 63) - 1)).differs(0).convert(U64)
        magnitude = (magnitude >> min(beyond, 63)) | lost
    top = 63 - magnitude.leading_zeros().bitcast(I64)
    drop = (top - fmt.mantissa_bits).maximum(max(fmt.quantum_exponent - beyond, 0))
    step = magnitude.like(1) << drop.bitcast(U64)
    kept, remainder = magnitude >> drop.bitcast(U64), magnitude & (step - 1)
    odd = _is_odd(kept.bitcast(I64), drop + beyond, fmt)
    away = _goes_away(remainder, step, drop, odd, approximate, rounding)
    scale = ((drop + (beyond + FLOAT64.bias)) << FLOAT64.mantissa_bits).bitcast(F64)
    rounded = (kept + away.convert(U64)).convert(F64) * scale
    return _finish(rounded, rounded > fmt.max, approximate, rounding).convert(scalar_of(fmt.wide))


def _has_instruction(x: Value, fmt: Format) -> bool:
    """Whether the hardware rounds `x` to `fmt` in one step."""
    target = x.builder.target
    if fmt == fmt.wide or x.dtype == F32:
        return is_native(fmt, target)
    return fmt in target.native_from_float64


def _convert_saturating(x: Value, rounding: RoundingRule) -> Value:
    fmt = rounding.fmt
    saturated = decode(instructions.convert_saturating(x, fmt), fmt)
    if rounding.saturate:
        return saturated
    overflow = x.like(fmt.overflow)
    return _overflows(x, fmt).select(with_sign(overflow, bits_of(x)), saturated)


def _overflows(x: Value, fmt: Format) -> Value:
    """Whether `x` rounds to nearest even beyond the largest value."""
    last_tie = fmt.max + 2.0 ** (fmt.max_exponent - fmt.precision)
    return abs(x) >= last_tie if fmt.max_code % 2 else abs(x) > last_tie


def _to_odd(x: Value, excess: Value) -> Value:
    """Fold the error's sign into the last bit. Two bits below the format's, it decides ties."""
    bits = bits_of(x)
    inexact = (abs(excess) > 0) & (abs(x) > 0) & (abs(x) < math.inf)
    toward_zero = bits + ((bits ^ bits_of(excess)) >> 63)
    return inexact.select(toward_zero | 1, bits).bitcast(F64)


def _add_and_mask(x: Value, spare: int, rounding: RoundingRule) -> Value:
    """For a format with the carrier's exponent: a carry out of the mantissa is just what is due."""
    bits = bits_of(x if rounding.plain_nans else _with_plain_nans(x))
    increment = ((bits >> spare) & 1) + (2 ** (spare - 1) - 1)
    rounded: Value = (bits + increment) & -(2**spare)
    return rounded.bitcast(x.dtype)


def _with_plain_nans(x: Value) -> Value:
    """On a CPU, one comparison rules NaN out of two registers, and a branch skips the rest."""
    builder = x.builder
    is_long = x.lanes * x.dtype.itemsize > builder.target.vector_bytes
    if builder.target.dialect or not is_long or not isinstance(builder, Builder):
        return x.is_nan().select(math.nan, x)
    (low, high), plain = x.split(x.lanes // 2), builder.variable(x)
    with builder.when(low.is_unordered(high).any()):
        builder.perform("llvm.sideeffect")  # Otherwise LLVM makes a choice of the branch again.
        plain.set(x.is_nan().select(math.nan, x))
    return plain.get()


def _has_room_to_add(fmt: Format, carrier: Format) -> bool:
    spare = carrier.mantissa_bits - fmt.mantissa_bits
    in_range = fmt.min_exponent >= carrier.min_exponent
    in_range &= fmt.max_exponent + spare < carrier.max_exponent
    return in_range and fmt.mantissa_bits >= 1 and spare >= 1


def _add_power_of_two(x: Value, rounding: RoundingRule) -> Value:
    """Add and subtract the power of two whose last place is the format's step at `x`."""
    fmt, places = rounding.fmt, format_of(x).mantissa_bits
    exponent_field = bits_of(x) & bits_of(x.like(math.inf))
    binade = exponent_field.maximum(bits_of(x.like(fmt.smallest_normal)))
    power = (binade + (places - fmt.mantissa_bits << places)).bitcast(x.dtype)
    # Overflow is read from `x`, because far beyond the range the power wraps around.
    overflows = _overflows(x, fmt)
    keeps_nan = rounding.plain_nans and fmt.has_nan
    return _finish((abs(x) + power) - power, overflows, x, rounding, keeps_nan)


def _round_bits(x: Value, rounding: RoundingRule) -> Value:
    """The magnitude of `x`, rounded in any mode, as if the format had no largest value."""
    fmt, carrier = rounding.fmt, format_of(x)
    places = carrier.mantissa_bits
    magnitude = bits_of(abs(x))
    field = (magnitude >> places).maximum(1)
    significand = magnitude - ((field - 1) << places)

    # How many of the significand's bits lie below the format's step.
    spare = magnitude.like(places - fmt.mantissa_bits)
    if fmt.min_exponent < carrier.min_exponent:
        spare = (carrier.magnitude_bits - fmt.mantissa_bits) - significand.leading_zeros()
    drop = spare.maximum((fmt.quantum_exponent + carrier.bias + places) - field)

    shift = drop.minimum(places + 2)  # By then, all of it is less than half a step.
    step = magnitude.like(1) << shift
    remainder = significand & (step - 1)
    odd = _is_odd(significand >> shift, drop + field - (carrier.bias + places), fmt)
    away = _goes_away(remainder, step, drop, odd, x, rounding)
    usual = (magnitude - remainder + away.select(step, 0)).bitcast(x.dtype)
    return (drop > places).select(away.select(x.like(2.0**fmt.quantum_exponent), 0.0), usual)


def _is_odd(steps: Value, step_exponent: Value, fmt: Format) -> Value:
    """Whether the code of `steps * 2**step_exponent` is odd."""
    parity = steps if fmt.mantissa_bits else steps & (step_exponent + fmt.bias)
    return (parity & 1).differs(0)


def _goes_away(
    remainder: Value, step: Value, drop: Value, odd: Value, x: Value, rounding: RoundingRule
) -> Value:
    """Whether a magnitude that is `remainder` above a multiple of `step` goes to the next one."""
    inexact, twice = remainder.differs(0), remainder + remainder
    match rounding.mode:
        case "nearest_even":
            tie_goes_away = odd if rounding.fmt.zero else inexact
            if rounding.excess is not None:
                outward = (bits_of(x) ^ bits_of(rounding.excess)) >= 0
                tie_goes_away = (abs(rounding.excess) > 0).select(outward, tie_goes_away)
            return (twice > step) | (twice.equals(step) & tie_goes_away)
        case "nearest_away":
            return twice >= step
        case "odd":
            return inexact & ~odd
        case "stochastic":
            assert rounding.noise is not None
            remainder, excess_bits = remainder.convert(U64), (drop - 32).convert(I64)
            raised = remainder << (-excess_bits).maximum(0).bitcast(U64)
            fraction = raised >> excess_bits.maximum(0).minimum(63).bitcast(U64)
            return fraction > rounding.noise.convert(U64)
    return inexact & ~_toward_zero(x, rounding.mode)


def _toward_zero(x: Value, mode: str) -> Value:
    if mode in ("up", "down"):
        return x < 0 if mode == "up" else x > 0
    return x.like(0).equals(0)


def _finish(
    magnitude: Value, overflows: Value, x: Value, rounding: RoundingRule, keeps_nan: bool = False
) -> Value:
    """Give a rounded magnitude the format's limits, and the sign of `x`.

    `keeps_nan` says that where `x` is NaN, the magnitude is already a NaN of the format.
    """
    fmt = rounding.fmt
    overflow = magnitude.like(fmt.max if rounding.saturate else fmt.overflow)
    if rounding.mode in ("toward_zero", "up", "down", "odd"):
        stops = _toward_zero(x, rounding.mode) & (abs(x) < math.inf)
        overflow = stops.select(fmt.max, overflow)
    result = overflows.select(overflow, magnitude)
    if not fmt.subnormals:
        lowest = 0 if fmt.zero else fmt.smallest_normal
        result = (result < fmt.smallest_normal).select(lowest, result)

    nan = math.nan if fmt.has_nan else fmt.max
    if fmt.signed:
        result = with_sign(result, bits_of(x))
        result = result if fmt.has_negative_zero else result + 0.0
    else:
        zero_is_nan = not fmt.zero and fmt.has_nan and not rounding.saturate
        result = (x <= 0 if zero_is_nan else x < 0).select(nan, result)
    return result if keeps_nan else x.is_nan().select(nan, result)
