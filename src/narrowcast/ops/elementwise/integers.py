"""Common divisors and multiples, and counting bits. Overflow wraps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from narrowcast.formats import UINT32, UINT64, storage
from narrowcast.ops.control import loop
from narrowcast.ops.core import common_type, convert, primitive, require_kind, unify
from narrowcast.ops.elementwise.logic import where
from narrowcast.ops.reducing.reductions import any_
from narrowcast.trace import Tracer, lift, operation


@operation(np.gcd)
def gcd(x: Tracer, y: Tracer) -> Tracer:
    require_kind(common_type(x, y), "iu")
    return convert(_euclid(*map(_magnitude, unify(x, y))), common_type(x, y))


@operation(np.lcm)
def lcm(x: Tracer, y: Tracer) -> Tracer:
    require_kind(common_type(x, y), "iu")
    a, b = map(_magnitude, unify(x, y))
    return convert(primitive("divide", a, _euclid(a, b)) * b, common_type(x, y))


@operation(np.bitwise_count)
def bitwise_count(x: Tracer) -> Tracer:
    """The ones in `abs(x)`, added in pairs, then in nibbles, then in bytes."""
    require_kind(x.dtype, "iub")
    bits = _magnitude(x)
    width = 8 * bits.itemsize
    ones = 2**width - 1
    bits = bits - ((bits >> 1) & (ones // 3))
    bits = (bits & (ones // 5)) + ((bits >> 2) & (ones // 5))
    bits = (bits + (bits >> 4)) & (ones // 17)
    return convert((bits * (ones // 255)) >> (width - 8), np.dtype(np.uint8))


def _magnitude(x: Tracer) -> Tracer:
    """Unsigned, so that the most negative integer has one too."""
    bits = convert(x, UINT64 if storage(x.dtype).itemsize == 8 else UINT32)
    return where(x < 0, -bits, bits)


def _euclid(a: Tracer, b: Tracer) -> Tracer:
    def step(trip: Tracer, pair: Sequence[Tracer], rows: Sequence[Tracer]) -> list[Tracer]:
        a, b = pair
        rest = primitive("remainder", a, b)  # Zero if `b` is, so a finished pair stays finished.
        return [any_(rest), where(b, b, a), rest]

    return loop(lift(True), step, [a, b], [], None)[0]
