"""Terms: what one element of a fused value is, as an expression over loads."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from narrowcast.formats import FLOAT32, INT64, DType, wide
from narrowcast.ir import Source, is_widening
from narrowcast.schedule.access import Access, Strides


@dataclass(eq=False, slots=True)
class Term:
    """An elementwise primitive, or one of the operations that only kernels have.

    - `literal`: a scalar, as its stored bits.
    - `position`: the number that an access without a buffer describes.
    - `load([index])`, `store(value, [index])`: memory, with `index` along the lookup axis.
    - `product`: in the tail of a dot, its accumulator.
    - `running(value)`: the total so far of `value` along the last axis.
    """

    op: str
    dtype: DType
    operands: tuple[Term, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    access: Access | None = None
    source: Source | None = None
    loose: bool = False
    """Whether a loose reader may take its value before it is rounded."""
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    def ordered(self) -> list[Term]:
        """This term and all that it reads, in order of evaluation."""
        seen, pending = {self}, [self]
        while pending:
            for operand in pending.pop().operands:
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
        return sorted(seen, key=attrgetter("serial"))

    def accesses(self) -> list[Access]:
        return [term.access for term in self.ordered() if term.access]

    def viewed(self, view: Callable[[Access], Access | None]) -> Term | None:
        """This term with `view` applied to every access, or None if it fails on one."""
        new: dict[Term, Term] = {}
        for term in self.ordered():
            access = term.access and view(term.access)
            if term.access and not access:
                return None
            operands = tuple(new[operand] for operand in term.operands)
            new[term] = Term(
                term.op, term.dtype, operands, term.attributes, access, term.source, term.loose
            )
        return new[self]

    def through(self, view: Callable[[Access], Access]) -> Term:
        """`viewed`, for a view that cannot fail."""
        term = self.viewed(view)
        assert term is not None
        return term

    def cast(self, dtype: DType) -> Term:
        return self if self.dtype == dtype else Term("cast", dtype, (self,), (("dtype", dtype),))

    def unwidened(self) -> Term:
        """This term without the casts at its end that change no value."""
        term = self
        while term.op == "cast" and is_widening(term.operands[0].dtype, **dict(term.attributes)):
            term = term.operands[0]
        return term


def load(access: Access, *index: Term, source: Source | None = None) -> Term:
    assert access.buffer is not None
    return Term("load", access.buffer.dtype, index, access=access, source=source)


def entry_of(table: Access, code: Term, source: Source | None) -> Term:
    """A `load` from a contiguous vector, at an unsigned index of up to 16 bits."""
    assert table.buffer is not None
    return Term("load", table.buffer.dtype, (code,), (("by_code", True),), table, source)


def counting(start: int, strides: Strides) -> Term:
    return Term("position", INT64, access=Access(None, start, strides))


def literal(bits: int, dtype: DType) -> Term:
    return Term("literal", dtype, attributes=(("bits", int(bits)),))


def loosened(term: Term) -> Term:
    """The term of a loose node, given the term that it would otherwise have.

    It reads the loose results in its own kernel before they are rounded. Every other reader, and
    every buffer, gets the rounded value.
    """
    operands = tuple(map(_unrounded, term.operands))
    if term.op == "cast" or operands == term.operands:
        return Term(term.op, term.dtype, operands, term.attributes, source=term.source, loose=True)
    exact = _in_float32(term, operands)
    rounding = (("dtype", term.dtype),)
    return Term("cast", term.dtype, (exact,), rounding, source=term.source, loose=True)


def _unrounded(term: Term) -> Term:
    if not term.loose or term.dtype == wide(term.dtype):
        return term
    return term.operands[0] if term.op == "cast" else _in_float32(term, term.operands)


def _in_float32(term: Term, operands: tuple[Term, ...]) -> Term:
    return Term(term.op, FLOAT32, tuple(x.cast(FLOAT32) for x in operands), source=term.source)
