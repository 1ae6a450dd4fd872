"""Numbers as decimal text: read with one rounding, and written in the fewest digits."""

import math
import re
import reprlib
from decimal import ROUND_05UP, Context, InvalidOperation
from fractions import Fraction

from narrowcast.errors import ArgumentError
from narrowcast.formats.format import FLOAT64, Format

_DIGITS_READ = 800
"""No value of any format, and no tie between two, has more than 768 significant digits."""


def parse_number(text: str) -> Fraction | float:
    """The value of a decimal string. Zeros, Inf and NaN are floats, to keep their signs.

    Digits and exponents beyond the reach of every format are cut off, so that the time is linear
    in the length. `ROUND_05UP` leaves a trace of them, and the result rounds as the text does.
    """
    context = Context(_DIGITS_READ, ROUND_05UP, Emin=-400, Emax=400, traps=[InvalidOperation])
    try:
        number = context.create_decimal(re.sub(r"_(?<=\d_)(?=\d)", "", text.strip()))
    except InvalidOperation:
        raise ArgumentError(
            f"expected a decimal number, such as -1.5e-3, inf or nan; got {reprlib.repr(text)}"
        ) from None
    if number.is_nan():
        return math.nan
    return float(number) if number.is_infinite() or number.is_zero() else Fraction(number)


def shortest(value: float, fmt: Format) -> tuple[str, int]:
    """The fewest digits that round to a finite value of `fmt`, and the first one's power of ten.

    Among equally few, they are the nearest. They never rely on a format that clamps on overflow.
    """
    if value == 0:
        return "0", 0
    binade = max(math.frexp(value)[1] - 1, fmt.min_exponent)
    steps = int(math.ldexp(abs(value), fmt.mantissa_bits - binade))
    # In units of 10**-places, a quarter of a step is an integer.
    power = binade - fmt.mantissa_bits - 2
    places, quarter = (0, 2**power) if power >= 0 else (-power, 5**-power)
    exact = 4 * steps * quarter
    finer_below = steps == 1 << fmt.mantissa_bits and binade > fmt.min_exponent
    even = (steps if fmt.mantissa_bits else binade + fmt.bias) % 2 == 0
    wins_lower_tie, wins_upper_tie = (even, even) if fmt.zero else (True, False)
    lowest = exact - (1 if finer_below else 2) * quarter + (not wins_lower_tie)
    highest = exact + 2 * quarter - (not wins_upper_tie)

    unit = 10 ** (len(str(exact)) - 1)
    while not (lowest <= exact - exact % unit or exact - exact % unit + unit <= highest):
        unit //= 10
    fitting = [n for n in (exact // unit, exact // unit + 1) if lowest <= n * unit <= highest]
    digits = str(unit * min(fitting, key=lambda n: (abs(n * unit - exact), n % 2)))
    return digits.rstrip("0"), len(digits) - 1 - places


def positional(digits: str, exponent: int) -> tuple[str, str]:
    """What stands before and after the point."""
    if exponent < 0:
        return "0", "0" * (-exponent - 1) + digits
    return digits[: exponent + 1].ljust(exponent + 1, "0"), digits[exponent + 1 :]


def reliable_digits(fmt: Format) -> int:
    """From this power of ten up, values are written with an exponent, as NumPy's are.

    Zeros before the point would suggest a precision that the format does not have.
    """
    return 16 if fmt == FLOAT64 else max(3, int(fmt.mantissa_bits * math.log10(2)))


def number_text(value: float, fmt: Format) -> str:
    """A value of `fmt` as the shortest decimal that reads back to it, in Python's style."""
    if not math.isfinite(value):
        return str(value)
    sign = "-" if math.copysign(1, value) < 0 else ""
    digits, exponent = shortest(value, fmt)
    if value == 0 or 1e-4 <= abs(value) < 10 ** reliable_digits(fmt):
        whole, fraction = positional(digits, exponent)
        return f"{sign}{whole}.{fraction or 0}"
    return f"{sign}{digits[0]}.{digits[1:]}".rstrip(".") + f"e{exponent:+03}"
