"""Numbers as decimal text."""

import math
from decimal import Decimal, InvalidOperation
from fractions import Fraction

from narrowcast.errors import ArgumentError


def parse_number(text: str) -> Fraction | float:
    """The exact value of a decimal string. Zeros, Inf and NaN are floats, to keep their signs."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise ArgumentError(f"expected a decimal number; got {text!r}") from None
    if number.is_nan():
        return math.nan
    if number.is_infinite() or number.is_zero():
        return float(number)
    if abs(number.adjusted()) > 400:  # Far outside every format, and costly to write out in full.
        number = Decimal((number.is_signed(), (1,), 400 if number.adjusted() > 0 else -400))
    return Fraction(number)
