"""Products as a matrix unit adds them, from exact integers.

Every finite term is an integer times a power of two, and is cut by shifting that integer. The terms
of a block lie along the last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from narrowcast.formats import FLOAT32, Data, Format
from narrowcast.formats.cards import UnitRule
from narrowcast.formats.rounding import round_to
from narrowcast.reference.elementwise import operate

_NO_EXPONENT = -(2**20)
"""That of a zero, which takes no part in finding the largest."""
_OVERFLOW = 2.0**128


class _Exact(NamedTuple):
    """The values `integer * 2**(exponent - bits)`. They need not be normalised."""

    integer: Data
    exponent: Data
    bits: int

    def at(self, exponent: Data, bits: int, rounding: str) -> "_Exact":
        """On the grid `bits` below `exponent`, which is no less than its own."""
        shift = (exponent - bits) - (self.exponent - self.bits)
        raised, drop = self.integer << np.maximum(-shift, 0), np.clip(shift, 0, 62)
        below = raised >> drop
        is_inexact = below << drop != raised
        up = {"down": False, "toward_zero": raised < 0, "odd": below % 2 == 0}[rounding]
        return _Exact(below + (is_inexact & up), exponent, bits)

    @property
    def value(self) -> Data:
        return np.asarray(np.ldexp(self.integer.astype(np.float64), self.exponent - self.bits))


def unit_dot(a: Data, b: Data, initial: Data | None, rule: UnitRule, slice_length: int) -> Data:
    total = np.zeros((*a.shape[:-1], b.shape[-1])) if initial is None else initial
    rows, columns = a[..., :, None, :], b.swapaxes(-1, -2)[..., None, :, :]
    zeros = np.zeros_like(total)
    for start in range(0, a.shape[-1], slice_length or 1):
        x, y = (each[..., start : start + slice_length] for each in (rows, columns))
        partial = _slice(x, y, zeros if start else total, rule)
        total = operate("add", [total, partial], FLOAT32) if start else partial
    return round_to(total, rule.accumulator) + 0.0 if a.shape[-1] else total


def _slice(a: Data, b: Data, total: Data, rule: UnitRule) -> Data:
    if not rule.promotion:
        return _chain(a, b, total, rule)
    for start in range(0, a.shape[-1], rule.promotion):
        x, y = (each[..., start : start + rule.promotion] for each in (a, b))
        total = operate("add", [total, _chain(x, y, np.zeros_like(total), rule)], FLOAT32)
    return total


def _chain(a: Data, b: Data, total: Data, rule: UnitRule) -> Data:
    widths = [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % rule.block)]
    a, b = np.pad(a, widths), np.pad(b, widths)
    for start in range(0, a.shape[-1], rule.block):
        x, y = (each[..., start : start + rule.block] for each in (a, b))
        total = _STYLES[rule.style](x, y, total, rule) + 0.0
    return total


def _exact(x: Data, fmt: Format) -> _Exact:
    """Inf and NaN count as zeros here."""
    x = np.where(np.isfinite(x), x, 0.0)
    exponent = np.maximum(np.frexp(x)[1].astype(np.int64) - 1, fmt.min_exponent)
    integer = np.ldexp(x, fmt.mantissa_bits - exponent).astype(np.int64)
    return _Exact(integer, np.where(x == 0, _NO_EXPONENT, exponent), fmt.mantissa_bits)


def _sum_of_products(a: Data, b: Data, rule: UnitRule, lowest: Data | int) -> _Exact:
    """On the grid of their largest exponent, or of `lowest` if that is larger."""
    x, y = map(_exact, (a, b), rule.counted_in)
    products = _Exact(x.integer * y.integer, x.exponent + y.exponent, x.bits + y.bits)
    largest = np.maximum(products.exponent.max(-1), lowest)
    cut = products.at(largest[..., None], rule.grid_bits, "toward_zero")
    return _Exact(cut.integer.sum(-1), largest, rule.grid_bits)


def _rounded(exact: Data, rule: UnitRule) -> Data:
    is_cut = rule.accumulator == FLOAT32
    fmt = Format(FLOAT32.exponent_bits, rule.result_bits) if is_cut else rule.accumulator
    return np.where(abs(exact) >= _OVERFLOW, exact * np.inf, round_to(exact, fmt, rule.rounding))


def _or_special(result: Data, products: Data, total: Data) -> Data:
    """Inf and NaN propagate as in IEEE arithmetic. Finite terms cannot overflow a float64."""
    plain = products.sum(-1) + total
    return np.where(np.isfinite(plain), result, plain)


def _aligned(a: Data, b: Data, total: Data, rule: UnitRule) -> Data:
    before = _exact(total, rule.accumulator)
    terms = _sum_of_products(a, b, rule, np.maximum(before.exponent, rule.lowest_exponent))
    before = before.at(terms.exponent, rule.grid_bits, "toward_zero")
    return _or_special(_rounded(terms.value + before.value, rule), a * b, total)


def _halves(a: Data, b: Data, total: Data, rule: UnitRule) -> Data:
    partial = np.zeros_like(total)
    for group in rule.groups:
        partial = _aligned(a[..., group], b[..., group], partial, rule)
    return operate("add", [total, partial], rule.accumulator)


def _staged(a: Data, b: Data, total: Data, rule: UnitRule) -> Data:
    sums = [_sum_of_products(a[..., x], b[..., x], rule, rule.lowest_exponent) for x in rule.groups]
    exponent = np.max([x.exponent for x in sums], axis=0)
    joined = np.sum([x.at(exponent, rule.grid_bits, "down").integer for x in sums], axis=0)
    before = _exact(total, FLOAT32)
    largest = np.maximum(exponent, before.exponent)
    terms = _Exact(joined, exponent, rule.grid_bits).at(largest, 31, "down").value
    is_dropped = (len(sums) > 1) & (largest - before.exponent > rule.grid_bits + 1)
    kept = np.where(is_dropped, 0.0, before.at(largest, rule.grid_bits, "down").value)
    products = np.where(abs(a * b) >= _OVERFLOW, a * b * np.inf, a * b)
    return _or_special(_rounded(terms + kept, rule), products, total)


def _tree(a: Data, b: Data, total: Data, rule: UnitRule) -> Data:
    def flushed(x: Data, fmt: Format = FLOAT32) -> Data:
        return np.where(abs(x) < fmt.smallest_normal, 0.0, x)

    def add(x: Data, y: Data) -> Data:
        """Rounding the smaller one to odd, far below the result, keeps all that rounding reads."""
        parts = _exact(x, FLOAT32), _exact(y, FLOAT32)
        largest = np.maximum(parts[0].exponent, parts[1].exponent)
        first, second = (part.at(largest, 48, "odd").value for part in parts)
        return _or_special(_rounded(flushed(first + second), rule), x[..., None], y)

    x, y = map(flushed, (a, b), rule.counted_in)
    terms = _rounded(flushed(x * y), rule)
    while terms.shape[-1] > 1:
        terms = add(terms[..., ::2], terms[..., 1::2])
    return add(flushed(total), terms[..., 0])


_STYLES: dict[str, Callable[[Data, Data, Data, UnitRule], Data]] = {
    "aligned": _aligned,
    "halves": _halves,
    "staged": _staged,
    "tree": _tree,
}
