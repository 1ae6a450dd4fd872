"""Float arithmetic with one rounding, on float64 arrays.

Each operation finds the nearest float64 to its exact result. That settles the result in any
format, unless it lies on a tie between two of the format's values. Then the sign of the float64's
own error decides; it comes from error-free transformations, or from exact fractions where those
could overflow or underflow.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from narrowcast.formats import FLOAT64, Data, Format
from narrowcast.formats.rounding import round_to

# Between these magnitudes, no step of an error-free transformation overflows or underflows.
_TAME = (2.0**-400, 2.0**400)


def rounded(op: str, operands: list[Data], fmt: Format, saturate: bool = False) -> Data:
    """`op` of the operands' exact values, rounded once to `fmt`."""
    if op in _EXACT:
        return round_to(np.asarray(_EXACT[op](*operands)), fmt, saturate=saturate)
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    flat = [np.broadcast_to(operand, shape).ravel() for operand in operands]
    nearest = _NEAREST[op](*flat)
    result = round_to(nearest, fmt, saturate=saturate)
    ties = np.flatnonzero(_may_be_tie(nearest, fmt))
    if ties.size:
        excess = _excess(op, [operand[ties] for operand in flat], nearest[ties])
        result[ties] = round_to(nearest[ties], fmt, saturate=saturate, excess=excess)
    return result.reshape(shape)


def _may_be_tie(nearest: Data, fmt: Format) -> Data:
    """A tie has at most one more significant bit than the format's values."""
    if fmt == FLOAT64:
        return np.zeros(nearest.shape, bool)
    scaled = np.ldexp(np.frexp(nearest)[0], fmt.precision + 1)
    return np.asarray((scaled == np.floor(scaled)) & np.isfinite(nearest) & (nearest != 0))


def _excess(op: str, operands: list[Data], nearest: Data) -> Data:
    """The sign of the exact result minus `nearest`."""
    a, *others = operands
    match op, others:
        case "add", [b]:
            return _sign_of_product_plus(a, np.ones_like(a), b, -nearest)
        case "subtract", [b]:
            return _sign_of_product_plus(a, np.ones_like(a), -b, -nearest)
        case "multiply", [b]:
            return _sign_of_product_plus(a, b, -nearest)
        case "fma", [b, c]:
            return _sign_of_product_plus(a, b, c, -nearest)
        case "divide", [b]:
            return np.asarray(_sign_of_product_plus(-nearest, b, a) * np.sign(b))
    return _sign_of_product_plus(-nearest, nearest, a)


def _sign_of_product_plus(a: Data, b: Data, *terms: Data) -> Data:
    """The exact sign of a * b + sum(terms), by Shewchuk's expansions."""
    expansion = list(reversed(_two_product(a, b)))
    for term in terms:
        for position, part in enumerate(expansion):
            term, expansion[position] = _two_sum(term, part)
        expansion.append(term)
    sign = np.zeros_like(a)
    for part in expansion:  # The parts grow and do not overlap: the last nonzero one decides.
        sign = np.where(part != 0, np.sign(part), sign)
    for index, exact in _wild(a, b, *terms):
        sign[index] = (exact > 0) - (exact < 0)
    return sign


def _fma(a: Data, b: Data, c: Data) -> Data:
    """The nearest float64 to a * b + c, by Boldo and Melquiond's sum with rounding to odd."""
    product, product_error = _two_product(a, b)
    result, sum_error = _two_sum(product, c)
    inexact = np.flatnonzero((product_error != 0) & np.isfinite(product_error + sum_error))
    if inexact.size:
        tail, tail_error = _two_sum(sum_error[inexact], product_error[inexact])
        nudged = np.nextafter(tail, np.copysign(np.inf, tail_error))
        result[inexact] += np.where(
            (tail_error != 0) & (tail.view(np.int64) % 2 == 0), nudged, tail
        )
    overflowed = np.isinf(c) & np.isfinite(a) & np.isfinite(b)
    result[overflowed] = c[overflowed]
    for index, exact in _wild(a, b, c):
        if exact or (a[index] and b[index]):
            too_large = abs(exact) >= 2**1024 - 2**970
            result[index] = (math.inf if exact > 0 else -math.inf) if too_large else float(exact)
    return result


def _wild(a: Data, b: Data, *terms: Data) -> list[tuple[int, Fraction]]:
    """The exact a * b + sum(terms), wherever the operands are finite and not all tame."""
    magnitudes = np.abs([a, b, *terms])
    wild = ((magnitudes > _TAME[1]) | ((magnitudes < _TAME[0]) & (magnitudes > 0))).any(axis=0)
    return [
        (i, Fraction(a[i]) * Fraction(b[i]) + sum(Fraction(term[i]) for term in terms))
        for i in np.flatnonzero(wild & np.isfinite(magnitudes).all(axis=0)).tolist()
    ]


def _two_sum(a: Data, b: Data) -> tuple[Data, Data]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a: Data, b: Data) -> tuple[Data, Data]:
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Data) -> tuple[Data, Data]:
    stretched = x * (2.0**27 + 1)
    high = stretched - (stretched - x)
    return high, x - high


def _minimum(a: Data, b: Data) -> Data:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


_NEAREST: dict[str, Callable[..., Data]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "fma": _fma,
}
_EXACT: dict[str, Callable[..., Data]] = {
    "remainder": np.fmod,
    "negate": np.negative,
    "absolute": np.abs,
    "minimum": _minimum,
    "maximum": lambda a, b: -_minimum(-a, -b),
}
