"""Tangents and cotangents: their types, and lists in which some of them are absent."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import compress

from narrowcast.formats import DType, Format, promote, wide
from narrowcast.ops.core import convert, full
from narrowcast.trace import Tracer
from narrowcast.trace.context import in_body

Changes = Sequence[Tracer | None]
"""Tangents or cotangents. None is a zero that is never computed with, so it cannot make a NaN."""


def rounded_to(dtype: DType) -> Format | None:
    """The format to which the derivative of a value is rounded before it is passed on.

    It is the value's own for the results of source operations. Inside an operation, and in formats
    under 16 bits, there is none: the derivative stays as wide as it was computed.
    """
    return dtype if isinstance(dtype, Format) and dtype.bits >= 16 and not in_body.get() else None


def gradient_type(dtype: DType) -> DType:
    """The type in which a derivative enters from a user's code, or is handed to it on the way."""
    return rounded_to(dtype) or wide(dtype)


def total(terms: Sequence[Tracer]) -> Tracer:
    """The sum, from left to right, in a wide format that holds every term."""
    work = promote(*(wide(term.dtype) for term in terms))
    result: Tracer = reduce(operator.add, (convert(term, work) for term in terms))
    return result


def or_zeros(change: Tracer | None, value: Tracer) -> Tracer:
    return full(value.shape, 0, wide(value.dtype)) if change is None else change


def filled(changes: Changes, values: Sequence[Tracer], wanted: Sequence[bool]) -> list[Tracer]:
    """The wanted changes in types that their values fix, as a branch or a loop must give them."""
    pairs = compress(zip(changes, values, strict=True), wanted)
    return [convert(or_zeros(g, x), wide(x.dtype)) for g, x in pairs]


def present(changes: Changes) -> list[bool]:
    return [g is not None for g in changes]


def packed(changes: Changes) -> list[Tracer]:
    return [g for g in changes if g is not None]


def unpacked(changes: Iterable[Tracer], flags: Sequence[bool]) -> Changes:
    """The inverse of `packed`. Changes that are left over are ignored."""
    remaining = iter(changes)
    return [next(remaining) if flag else None for flag in flags]
