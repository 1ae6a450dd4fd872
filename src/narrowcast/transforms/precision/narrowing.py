"""What a user asks `narrow` for, and the recipe that follows from it.

That reads only an outline of the program: who reads whom, and as what. It knows no shapes, so it
is done once for a model.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from narrowcast.errors import ArgumentError
from narrowcast.formats import FLOAT32, Format
from narrowcast.formats.blocks import BlockFormat
from narrowcast.formats.units import MatrixUnit
from narrowcast.formats.weights import WeightFormat
from narrowcast.ir import Outline, Source
from narrowcast.transforms.precision.recipe import Precision, Recipe


@dataclass(frozen=True)
class Narrowing:
    """What the user asked `narrow` for."""

    fmt: Format
    keep: tuple[str, ...] = ()
    accumulate: Format | MatrixUnit | None = None
    saturate: bool = False
    operands: Format | BlockFormat | None = None
    overrides: tuple[tuple[str | int, Precision | None], ...] = ()
    """Other precisions, or None for wide, by a pattern as in `keep` or by source id."""
    widens: bool = False
    """Whether it instead makes a program that is already narrow wide."""
    autocast: bool = False
    """Whether a module runs as under CUDA's autocast, rather than converted as a whole."""
    weights: WeightFormat | None = None

    @property
    def formats(self) -> list[Format]:
        """Every format that it computes in. The integers of a block count as 6 mantissa bits."""
        operands = (
            self.operands.element if isinstance(self.operands, BlockFormat) else self.operands
        )
        if isinstance(operands, np.dtype):
            operands = Format(1, 6, specials="finite")
        if self.unit and self.fmt == FLOAT32:
            operands = operands or self.unit.operand_format(self.fmt)
        return [fmt for fmt in (self.fmt, self.accumulator, operands) if fmt]

    @property
    def unit(self) -> MatrixUnit | None:
        return self.accumulate if isinstance(self.accumulate, MatrixUnit) else None

    @property
    def accumulator(self) -> Format | None:
        """The format that was asked for to add up in, unless that is a unit's usual one."""
        if isinstance(self.accumulate, MatrixUnit):
            return None if self.accumulate.accumulator == FLOAT32 else self.accumulate.accumulator
        return self.accumulate

    @property
    def precision(self) -> Precision:
        return Precision(
            self.fmt, self.operands, self.accumulate, self.saturate, packed=self.weights
        )

    def overridden(self, overrides: Mapping[int, Precision | None]) -> "Narrowing":
        return replace(self, overrides=(*self.overrides, *overrides.items()))

    def recipe(self, outline: Outline, parameters: Iterable[Hashable] = ()) -> Recipe:
        """`parameters` are the inputs that hold weights, as a module's do while it is trained."""
        sources = [step.source for step in outline.steps if step.source]
        varying = outline.writers(outline.after(outline.inputs, lambda x: (*x.data, *x.positions)))
        narrowed = (_data_steps(outline) | _choosing_steps(outline)) & varying
        typed = {source.id: source.typing for source in sources if source.typing}
        chosen: dict[int, Precision | None] = dict.fromkeys(narrowed - typed.keys(), self.precision)
        as_typed = {"narrow": replace(self.precision, clamps=False), "clamped": self.precision}
        chosen |= {id_: as_typed[typing] for id_, typing in typed.items() if typing != "wide"}
        wide = frozenset(x for x, typing in typed.items() if typing == "wide" and self.weights)
        chosen |= dict.fromkeys(wide, Precision(FLOAT32, clamps=False, packed=self.weights))
        narrowed = set(chosen)
        for key, precision in (*self.overrides, *((pattern, None) for pattern in self.keep)):
            for id_ in [key] if isinstance(key, int) else _matching(key, sources):
                if id_ in narrowed or precision is None or precision.weights:
                    chosen[id_] = precision
        return Recipe(
            {id_: precision for id_, precision in chosen.items() if precision},
            frozenset(source.id for source in sources if source.id not in varying) - typed.keys(),
            frozenset(id_ for id_, precision in chosen.items() if precision is None),
            self.widens,
            _fixed(outline, set(parameters)) if self.weights else frozenset(),
            wide,
        )


WIDENING = Narrowing(FLOAT32, widens=True)


def _matching(pattern: str, sources: list[Source]) -> set[int]:
    found = {
        source.id
        for source in sources
        for named in (source, *source.callers)
        if pattern.lower() == named.op.lower()
        or pattern == named.name
        or fnmatchcase(named.name, pattern)
    }
    if not found:
        types = ", ".join(sorted({source.op for source in sources}))
        example = f", or a glob over names such as {sources[-1].name!r}" if sources else ""
        raise ArgumentError(
            f"keep={pattern!r} matches nothing; expected an operator type ({types}){example}"
        )
    return found


def _fixed(outline: Outline, parameters: set[Hashable]) -> frozenset[Hashable]:
    given = (x for x in outline.inputs if x not in parameters)
    varying = outline.writers(outline.after(given, lambda x: (*x.data, *x.positions)))
    return frozenset(parameters | (outline.sources.keys() - varying))


def _data_steps(outline: Outline) -> set[int]:
    """The operations whose results feed anything but shapes, indices and sizes."""
    read = {value for step in outline.steps for value in (*step.data, *step.positions)}
    unread = (x for step in outline.steps if read.isdisjoint(step.results) for x in step.results)
    return outline.writers(outline.before([*outline.outputs, *unread], lambda step: step.data))


def _choosing_steps(outline: Outline) -> set[int]:
    """The arithmetic that works out an index from the inputs' values, and not from their shapes.

    A cast is none, so an index that comes as a float stays exact.
    """
    indices = (value for step in outline.steps for value in step.indices)
    valued = outline.after(outline.inputs, lambda x: (*x.data, *x.indices, *x.sizes))
    casts = {value for step in outline.steps if step.is_cast for value in step.results}
    return outline.writers(outline.before(indices, lambda step: step.data) & valued - casts)
