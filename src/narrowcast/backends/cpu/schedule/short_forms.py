"""Which chains of `+ - *` may round by shorter forms, and for which range of their inputs.

No form handles overflow, Inf or NaN, and the shortest handles neither a product among the
subnormals nor -0. From bounds on the inputs, this proves that no step of a chain meets those.
"""

from functools import lru_cache
from typing import NamedTuple

from narrowcast.backends.llvm.codes import is_prefix
from narrowcast.formats import BFLOAT16, FLOAT32, Format
from narrowcast.schedule.bodies import KernelBody

SUMS, EXACT = ("add", "subtract"), ("negate", "absolute")
_USEFUL_EXPONENTS = range(40, 19, -1)
"""Data would often stray from a range narrower than 2**-20 to 2**20."""
_LEAST_USEFUL = 3
_MOST_PRECISION = 11
"""Float32 has over twice this, so a product is exact in it, and a sum may be rounded twice."""


class SafeRange(NamedTuple):
    """Every input must be under `2**high`, and either +0 or at least `2**low`."""

    fmt: Format
    high: int
    low: int | None
    """None if there is no lower bound. Products then take a longer form, and are checked too."""
    signed_zeros: frozenset[int]
    """The steps that may give a -0 which can reach the result."""

    @property
    def shows_overflow(self) -> bool:
        """Whether `high` need not be checked. With float32's own exponent, any step that is too
        large gives Inf or NaN, and so does the whole chain."""
        return is_prefix(self.fmt, FLOAT32)


def varying(body: KernelBody) -> list[int]:
    """The positions of the instructions that differ from lane to lane."""
    found: list[int] = []
    for position, (_, _, reads, _, step) in enumerate(body):
        if step not in (None, "same") or any(read in found for read in reads):
            found.append(position)
    return found


@lru_cache(maxsize=256)
def safe_range(body: KernelBody, native: tuple[Format, ...]) -> SafeRange | None:
    """None unless `body` is such a chain, all in one 16-bit format that is not among `native`."""
    fmt, steps = body[-1].dtype, [body[position] for position in varying(body)]
    if not isinstance(fmt, Format) or fmt.storage.itemsize != 2 or fmt in native:
        return None
    if not (fmt.has_negative_zero and fmt.subnormals and 2 <= fmt.precision <= _MOST_PRECISION):
        return None
    for op, dtype, reads, attributes, step in steps:
        is_stream = step == "next" and (op, len(reads)) in (("load", 0), ("store", 1))
        is_arithmetic = op in (*SUMS, "multiply", *EXACT)
        is_alike = all(x == fmt for x in (dtype, *(body[read].dtype for read in reads)))
        if attributes or not is_alike or not (is_stream or is_arithmetic):
            return None
    if not any(step.op in (*SUMS, "multiply") for step in steps):
        return None
    signed = _signed_zeros(body)
    if fmt.exponent_bits >= BFLOAT16.exponent_bits:
        ranges = [SafeRange(fmt, exponent, -exponent, signed) for exponent in _USEFUL_EXPONENTS]
    elif 0 <= fmt.bias <= FLOAT32.bias - 2 * fmt.precision - fmt.mantissa_bits:
        highs = range(min(fmt.max_exponent, FLOAT32.max_exponent), _LEAST_USEFUL - 1, -1)
        ranges = [SafeRange(fmt, high, None, signed) for high in highs]
    else:
        return None
    return next((each for each in ranges if _holds(body, each)), None)


def _signed_zeros(body: KernelBody) -> frozenset[int]:
    """No input is -0. Nor is a sum with a term that is not, whichever zero the other term is."""
    may_be: set[int] = set()
    for position in varying(body):
        op, _, reads, _, _ = body[position]
        terms = reads[:1] if op == "subtract" else reads
        if op in ("multiply", "negate") or (op in SUMS and may_be.issuperset(terms)):
            may_be.add(position)
    matter = may_be.intersection(body[-1].operands)
    for position in sorted(may_be, reverse=True):
        if position in matter:
            matter |= may_be.intersection(body[position].operands)
    return frozenset(matter)


def _holds(body: KernelBody, safe: SafeRange) -> bool:
    """Each value is a multiple of `2**quantum`, and at most `2**high`."""
    fmt = safe.fmt
    spare = FLOAT32.mantissa_bits - fmt.mantissa_bits
    highest = min(fmt.max_exponent, FLOAT32.max_exponent - spare - 1)
    lowest = max(fmt.min_exponent, FLOAT32.min_exponent)
    of_input = fmt.quantum_exponent if safe.low is None else safe.low - fmt.mantissa_bits, safe.high
    bounds: dict[int, tuple[int, int]] = {}
    for position in varying(body):
        op, _, reads, _, _ = body[position]
        quanta, highs = zip(
            *[bounds.get(read, of_input) for read in reads] or [of_input], strict=True
        )
        quantum, high = min(quanta), max(highs) + (op in SUMS)
        if op == "multiply":
            quantum, high = of_input if safe.low is None else (sum(quanta), sum(highs))
        if high > highest or (safe.low is not None and quantum < lowest):
            return False
        bounds[position] = quantum, high
    return True
