"""`finfo`: the limits of a format, under NumPy's attribute names."""

from dataclasses import dataclass

from narrowcast.formats.names import FormatLike, as_format
from narrowcast.support.float_mode import in_default_mode


@dataclass(frozen=True)
class FormatInfo:
    """The limits of a format, as exact Python numbers."""

    bits: int
    nexp: int
    nmant: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    has_inf: bool
    has_nan: bool
    has_negative_zero: bool


@in_default_mode
def finfo(fmt: FormatLike) -> FormatInfo:
    """The limits of `fmt`. Without subnormals, `smallest_subnormal` is the smallest normal."""
    fmt = as_format(fmt)
    lowest_unsigned = 0.0 if fmt.zero else fmt.smallest_normal
    return FormatInfo(
        bits=fmt.bits,
        nexp=fmt.exponent_bits,
        nmant=fmt.mantissa_bits,
        eps=2.0**-fmt.mantissa_bits,
        max=fmt.max,
        min=-fmt.max if fmt.signed else lowest_unsigned,
        smallest_normal=fmt.smallest_normal,
        smallest_subnormal=fmt.smallest_positive,
        has_inf=fmt.has_inf,
        has_nan=fmt.has_nan,
        has_negative_zero=fmt.has_negative_zero,
    )
