"""How far a narrow result is from the wide one."""

import numpy as np

from narrowcast.api.array import Array
from narrowcast.formats import Format
from narrowcast.formats.rounding import decode


def output_error(narrow: Array, wide: Array) -> float | None:
    """Relative L2 for floats, and the share of changed elements for other types.

    None if an element is not finite where the wide one is. Where the wide one is not finite,
    there is nothing to measure against, and the element is left out.
    """
    actual, expected = decode(*narrow._stored()), decode(*wide._stored())
    if not isinstance(wide.dtype, Format):
        return float(np.mean(actual != expected)) if wide.size else 0.0
    finite = np.isfinite(expected)
    actual, expected = actual[finite], expected[finite]
    if not np.isfinite(actual).all():
        return None
    if not expected.any():
        return float(actual.any())
    scale = np.abs(expected).max()  # So that the squares neither overflow nor vanish.
    with np.errstate(over="ignore"):
        error = np.sqrt(
            np.sum((actual / scale - expected / scale) ** 2) / np.sum((expected / scale) ** 2)
        )
    return float(min(error, np.finfo(np.float64).max))


def unmeasured(wide: Array) -> int:
    """How many elements `output_error` leaves out."""
    return int(np.count_nonzero(~np.isfinite(decode(*wide._stored()))))


def default_tolerance(formats: list[Format]) -> float:
    mantissa_bits = min(fmt.mantissa_bits for fmt in formats)
    return 0.01 if mantissa_bits >= 10 else 0.05 if mantissa_bits >= 7 else 0.1


def worst(errors: list[float | None]) -> float | None:
    return None if None in errors else max((error or 0.0 for error in errors), default=0.0)
