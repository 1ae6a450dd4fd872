"""Rounding, encoding and decoding in NumPy, for the interpreter and for constants.

A value is a float64 here, whatever its format. The compiler has its own rounding, written in a
different way, so that each checks the other.
"""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from narrowcast.formats.dtypes import SUB_BYTE, UINT8, Data, DType
from narrowcast.formats.format import FLOAT32, FLOAT64, Format

ROUNDINGS = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic")


@np.errstate(all="ignore")
def round_to(
    exact: Data,
    fmt: Format,
    rounding: str = "nearest_even",
    *,
    saturate: bool = False,
    noise: Data | None = None,
    excess: Data | None = None,
) -> Data:
    """Round float64 values or integers to `fmt`, once.

    `noise` is the uint32 random draw of stochastic rounding. Where `exact` is itself the nearest
    float64 to the true value, `excess` is the sign of their difference, which breaks ties.
    """
    is_float = exact.dtype.kind == "f"
    plain = is_float and rounding == "nearest_even" and not saturate
    if plain and fmt == FLOAT64:
        return exact
    if plain and fmt == FLOAT32 and excess is None:
        return exact.astype(np.float32).astype(np.float64)

    steps, fraction, exponent = _measure(exact, fmt) if is_float else _measure_integers(exact, fmt)
    negative = np.signbit(exact) if is_float else exact < 0
    if fmt.mantissa_bits:
        odd = steps % 2 == 1
    else:
        odd = (steps == 1) & ((exponent + fmt.bias) % 2 == 1)

    stops_at_max = np.zeros_like(negative)
    match rounding:
        case "nearest_even":
            tie_goes_up = odd | (not fmt.zero)
            if excess is not None:
                tie_goes_up = np.where(excess == 0, tie_goes_up, (excess < 0) == negative)
            away = (fraction > 0.5) | ((fraction == 0.5) & tie_goes_up)
        case "nearest_away":
            away = fraction >= 0.5
        case "stochastic":
            away = np.floor(np.ldexp(fraction, 32)) > noise
        case "odd":
            away, stops_at_max = (fraction > 0) & ~odd, ~stops_at_max
        case _:
            stops_at_max = {"up": negative, "down": ~negative}.get(rounding, ~stops_at_max)
            away = (fraction > 0) & ~stops_at_max

    finite = np.isfinite(exact)
    magnitude = np.where(finite, np.ldexp(steps + away, exponent), np.abs(exact))
    overflow = np.where(saturate | (stops_at_max & finite), fmt.max, fmt.overflow)
    magnitude = np.where(magnitude > fmt.max, overflow, magnitude)
    if not fmt.zero:
        magnitude = np.maximum(magnitude, fmt.smallest_normal)
        magnitude = np.where((exact == 0) & (fmt.has_nan and not saturate), np.nan, magnitude)
    elif not fmt.subnormals:
        magnitude = np.where(magnitude < fmt.smallest_normal, 0.0, magnitude)

    if fmt.signed:
        keeps_sign = negative & (fmt.has_negative_zero | (magnitude != 0))
        result = np.where(keeps_sign, -magnitude, magnitude)
    else:
        result = np.where(exact < 0, np.nan, magnitude)
    return result if fmt.has_nan else np.where(np.isnan(result), fmt.max, result)


def _measure(exact: Data, fmt: Format) -> tuple[Data, Data, Data]:
    """Write each magnitude as (steps + fraction) * 2**exponent, in the format's step there."""
    magnitude = np.where(np.isfinite(exact), np.abs(exact), 0.0)
    exponent = _step_exponent(magnitude, fmt)
    # A magnitude far below the step must not vanish: directed rounding needs to see it.
    scaled = np.maximum(np.ldexp(magnitude, -exponent), np.sign(magnitude) * 2.0**-100)
    steps = np.floor(scaled)
    return steps, scaled - steps, exponent


def _measure_integers(exact: Data, fmt: Format) -> tuple[Data, Data, Data]:
    """`_measure` for integers, which float64 may not hold: each is split into two exact parts."""
    unsigned = exact.astype(np.uint64)
    magnitude = np.where(exact < 0, -unsigned, unsigned)
    low = np.where(magnitude >> np.uint64(53) == 0, np.uint64(0), magnitude & np.uint64(2047))
    high = (magnitude - low).astype(np.float64)
    steps, fraction, exponent = _measure(high, fmt)
    rest = np.ldexp(low.astype(np.float64), -exponent)
    whole = np.floor(rest)
    rest -= whole
    # The sum rounds only if it needs over 53 bits. Rounding it to odd keeps what rounding reads.
    total = fraction + rest
    error = rest - (total - fraction)
    inexact_even = (error != 0) & (total.view(np.int64) % 2 == 0)
    total = np.where(inexact_even, np.nextafter(total, total + np.sign(error)), total)
    return steps + whole, total, exponent


def _step_exponent(magnitude: Data, fmt: Format) -> Data:
    binade = np.frexp(np.maximum(magnitude, fmt.smallest_normal))[1] - 1
    return np.asarray(binade - fmt.mantissa_bits)


def round_numbers(numbers: Iterable[Fraction | int | float], fmt: Format) -> Data:
    """Round exact Python numbers of any size to the nearest value of `fmt`, once."""
    nearest, excess = [], []
    for number in numbers:
        try:
            value = float(number)
        except OverflowError:
            value = math.inf if number > 0 else -math.inf
        if value == 0 and number != 0 and not fmt.zero:
            value = math.copysign(math.ulp(0), value)  # Tiny is the smallest value, but 0 is NaN.
        elif number < 0 and not fmt.signed:
            value = math.nan  # However small it is.
        nearest.append(value)
        excess.append((number > value) - (number < value))
    return round_to(np.array(nearest, np.float64), fmt, excess=np.array(excess, np.int8))


@np.errstate(all="ignore")
def decode(codes: Data, dtype: DType) -> Data:
    """The float64 values of stored floats. A sub-byte integer comes to fill its byte."""
    if not isinstance(dtype, Format):
        return codes.view(dtype).astype(SUB_BYTE[dtype]) if dtype in SUB_BYTE else codes
    if dtype in (FLOAT32, FLOAT64):
        return codes.view(dtype.name).astype(np.float64, copy=False)
    codes = codes.astype(np.uint64) & np.uint64(2**dtype.bits - 1)
    magnitude = (codes & np.uint64(2**dtype.magnitude_bits - 1)).astype(np.int64)
    field, fraction = np.divmod(magnitude, 1 << dtype.mantissa_bits)
    normal = (field > 0) | (not dtype.zero)
    steps = np.where(normal, fraction + (1 << dtype.mantissa_bits), fraction * dtype.subnormals)
    exponent = np.where(normal, field - dtype.bias, dtype.min_exponent) - dtype.mantissa_bits
    values = np.where(magnitude > dtype.max_code, np.nan, np.ldexp(steps * 1.0, exponent))
    values = np.where(magnitude == dtype.inf_code, np.inf, values)
    negative = (codes >> np.uint64(dtype.magnitude_bits) == 1) & (
        dtype.has_negative_zero | (values != 0)
    )
    values = np.where(negative, -values, values)
    return np.where(codes == dtype.nan_code, np.nan, values)


@np.errstate(all="ignore")
def encode(values: Data, dtype: DType) -> Data:
    """The stored form of values that `dtype` holds exactly."""
    if not isinstance(dtype, Format):
        values = np.asarray(values, dtype)
        return values.view(UINT8) if dtype in SUB_BYTE else values
    if dtype in (FLOAT32, FLOAT64):
        return np.asarray(values, dtype.dtype).view(dtype.storage)
    steps, _, exponent = _measure(values, dtype)
    binades = exponent.astype(np.int64) - dtype.quantum_exponent - (not dtype.zero)
    magnitude = (binades << dtype.mantissa_bits) + steps.astype(np.int64)
    magnitude = np.where(np.isinf(values), dtype.max_code + 1, magnitude).astype(np.uint64)
    codes = magnitude | np.signbit(values).astype(np.uint64) << np.uint64(dtype.magnitude_bits)
    return np.where(np.isnan(values), np.uint64(dtype.nan_code or 0), codes).astype(dtype.storage)
