"""Group a program's source operations as an engine would, and say how each one then rounds.

It reads only who reads whom, and which operations are narrow. So it knows no shapes, and is cheap
enough to do again for each trial, in which one wide operation may undo a fusion.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.units import MatrixUnit
from narrowcast.transforms.precision.engines import KERNEL_BLOCKS, Engine, PatternKind
from narrowcast.transforms.precision.recipe import OUTSIDE, Kernel, Precision, Products


class Part(NamedTuple):
    """One source operation that has to do with floats."""

    op: str
    role: Literal["compute", "move", "cast", "copy"]
    """A copy gives its operand as it is, and an engine drops it."""
    fmt: Format | None
    """The narrow format that the program itself has it in."""
    makers: frozenset[int]
    """Of the floats that it reads, apart from constants. `OUTSIDE` stands for an input."""
    readers: frozenset[int]
    """Of its results, or of their shapes. `OUTSIDE` stands for an output."""
    has_weights: bool = False
    """Whether it multiplies the last axis of its first operand by a constant matrix."""
    block: int | None = None
    """The size of that matrix's blocks, if another operation dequantizes it for this one alone."""
    is_folded: bool = False
    """Whether it is a product whose weights take in the scale that follows, or is that scale.

    Engines work those weights out in the narrow format. Both count as rounding by themselves
    instead, which makes an error of about that size.
    """


class Pattern(NamedTuple):
    """A written-out layer of which only the last operation is read from outside."""

    kind: PatternKind
    ids: frozenset[int]


class Anatomy(NamedTuple):
    """What a front end tells of a program, for any engine."""

    parts: Mapping[int, Part]
    """By source id, in order of evaluation."""
    patterns: Sequence[Pattern]


class Grouping(NamedTuple):
    """One program on one engine."""

    engine: Engine
    anatomy: Anatomy
    gaps: Sequence[str] = ()
    """In words, what the program has that the engine is not known to load."""
    card: MatrixUnit | None = None
    """For the products that the program itself has narrow."""

    @property
    def own(self) -> dict[int, Precision]:
        """The precisions of the program as it is."""
        parts = self.anatomy.parts
        return {id_: Precision(x.fmt, accumulate=self.card) for id_, x in parts.items() if x.fmt}

    def kernels(self, precisions: Mapping[int, Precision]) -> dict[int, Kernel]:
        """For the operations that round otherwise than alone. `precisions` are the narrow ones'."""
        formats = self._formats(precisions)
        found = self._widened(formats)
        for pattern in self.fused(precisions):
            for id_ in pattern.ids:
                found[id_] = Kernel(pattern.ids, self.anatomy.parts[id_].readers <= pattern.ids)
        for id_, part in self.anatomy.parts.items():
            if part.role == "compute":
                products = self._products(part, precisions.get(id_), id_ in found)
                found[id_] = replace(found.get(id_, Kernel()), products=products)
        return {id_: kernel for id_, kernel in found.items() if kernel != Kernel()}

    def fused(self, precisions: Mapping[int, Precision]) -> list[Pattern]:
        """The patterns that are one kernel each: those that the engine knows, all in one format."""
        formats = self._formats(precisions)
        return [
            pattern
            for pattern in self.anatomy.patterns
            if len(own := {formats.get(x) for x in pattern.ids}) == 1
            and (pattern.kind, own.pop()) in self.engine.fuses
        ]

    def _formats(self, precisions: Mapping[int, Precision]) -> dict[int, Format]:
        """Of what is narrow. An operation that only moves data is as narrow as that data."""
        formats: dict[int, Format] = {}
        for id_, part in self.anatomy.parts.items():
            if part.role in ("move", "copy"):
                fmt = part.fmt or next(filter(None, map(formats.get, part.makers)), None)
            else:
                fmt = precisions[id_].fmt if id_ in precisions else None
            if fmt and fmt != fmt.wide:
                formats[id_] = fmt
        return formats

    def _widened(self, formats: Mapping[int, Format]) -> dict[int, Kernel]:
        """The engine puts casts around what it has no kernel for, and drops those that meet."""
        engine, parts = self.engine, self.anatomy.parts
        narrow = {id_ for id_, fmt in formats.items() if fmt == engine.widens}
        casts = {x for x in narrow if parts[x].role == "cast"}
        others = {x for x in narrow - casts if not parts[x].is_folded}
        wide = {x for x in others if parts[x].op not in engine.native}

        def is_lone(part: Part) -> bool:
            makers = part.makers - {OUTSIDE} if part.fmt else part.makers
            return bool(makers and part.readers) and makers | part.readers <= wide

        if engine.widens_lone_kernels:
            wide |= {x for x in others if is_lone(parts[x])}
        bordering = {x for x in casts if not wide.isdisjoint(parts[x].makers | parts[x].readers)}
        joined = wide | bordering

        def is_unrounded(other: int) -> bool:
            return other in joined or other not in narrow

        def is_open(part: Part) -> bool:
            readers = part.readers - {OUTSIDE} if part.fmt else part.readers
            return any(map(is_unrounded, readers))

        return {
            x: Kernel(frozenset(filter(is_unrounded, parts[x].makers)), is_open(parts[x]))
            for x in joined
        }

    def _products(self, part: Part, precision: Precision | None, is_fused: bool) -> Products:
        engine, fmt = self.engine, precision.fmt if precision else FLOAT32
        block = part.block
        if precision and precision.packed and part.has_weights:
            block = None if precision.packed.floats else precision.packed.size
        factors = engine.factors if fmt == fmt.wide else fmt if is_fused else None
        unit = self.card if precision else None
        return Products(
            None if engine.widens else factors,
            self._narrow_sums(precision) if precision and fmt == engine.accumulator else unit,
            block if engine.rounds_activations and block in KERNEL_BLOCKS else None,
            ignores_bytes=not engine.rounds_activations,
        )

    def _narrow_sums(self, precision: Precision) -> MatrixUnit | None:
        """Unless a format is asked for the sums, or the product is one of 8-bit codes."""
        unit = precision.accumulate or self.engine.unit
        if not isinstance(unit, MatrixUnit) or (precision.operands and not precision.scales):
            return None
        return replace(unit, accumulator=precision.fmt)
