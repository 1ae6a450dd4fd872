"""Find the arithmetic on positions, lengths and counts that a longer input would spoil.

Such a number grows with the input, and its rounding error with it. Mostly only relative error
matters, and nothing is lost. But a sine, a comparison or a difference needs every digit, as do an
exponent and a place to sample at, and a divisor can overflow.
Invariant: what is found does not depend on how long the samples are.
"""

from collections.abc import Hashable, Iterator, Set

import numpy as np

from narrowcast.analysis.diagnose.observations import Observations
from narrowcast.api.program import Bound
from narrowcast.formats import Data, kind
from narrowcast.ir import Node, Outline, Step, Trait

_TOTALS, _SCALES = Trait.TOTAL | Trait.RUNNING_TOTAL, Trait.PRODUCT | Trait.QUOTIENT
_CARRYING = Trait.SUM | Trait.DIFFERENCE | Trait.SCALING | Trait.CHOICE | Trait.WHOLE
_CARRYING |= _TOTALS | _SCALES

_LARGEST_COUNT = 2**31
_SHORTEST_RAMP = 64


def is_ramp(table: Data) -> bool:
    """Whether it counts evenly along an axis, as stored positions and their multiples do."""
    for axis in np.flatnonzero(np.array(table.shape) >= _SHORTEST_RAMP) if table.size else ():
        for corner in (0, -1):
            line = np.moveaxis(table, axis, -1)[(corner,) * (table.ndim - 1)]
            steps = np.diff(line[:_SHORTEST_RAMP].astype(np.float64))
            is_even = steps[0] and np.allclose(steps, steps[0], rtol=0.01, atol=0)
            if is_even and abs(line).max() > 1:  # A slow sine starts evenly too.
                return True
    return False


def position_chains(bound: Bound, seen: Observations) -> set[frozenset[int]]:
    """For each place where a position's rounding would matter, the narrow operations up to it."""
    growth = _Growth(bound, seen)
    chains = (
        growth.chain(step, values)
        for step in bound.outline.steps
        if (values := growth.needed_by(step))
    )
    return {frozenset(chain & seen.narrow) for chain in chains} - {frozenset()}


class _Growth:
    def __init__(self, bound: Bound, seen: Observations) -> None:
        self._outline, self._seen = bound.outline, seen
        outline = bound.outline
        self._varying = outline.after(outline.inputs, lambda x: (*x.data, *x.positions))
        self._valued = outline.after(outline.inputs, lambda x: (*x.data, *x.indices, *x.sizes))
        self._counts = set(_counters(outline, bound))
        """Positions, lengths and counts, as they are or scaled, shifted and added to data."""
        self._whole = {name for name, x in bound.inputs.items() if kind(x.dtype) != "f"}
        self._whole |= self._counts
        self._growing = self._whole | set(_ramps(outline))
        """Those, and whatever else may grow: flags that could be counts, and multiples of data."""
        self._floats: set[Hashable] = set()
        for step in outline.steps:
            self._follow(step)

    def _follow(self, step: Step) -> None:
        divides, id_ = step.has(Trait.QUOTIENT), step.source and step.source.id
        computes = id_ in self._seen.operations
        data = [x for x in step.data if x in self._varying]
        is_whole = self._whole.issuperset(data) and self._carries(step) and not divides
        if is_whole or step.has(Trait.WHOLE | Trait.COMPARISON | Trait.COUNT):
            self._whole.update(step.results)
        passes_floats = id_ not in self._seen.deciding if computes else self._floats & {*step.data}
        is_ramp = id_ in self._seen.ramps and self._varying.issuperset(step.results)
        if passes_floats or step.has(Trait.RAMP) or is_ramp:
            self._floats.update(step.results)
        carried = step.data[:1] if divides else step.data if self._carries(step) else ()
        scales_data = (step.has(_SCALES) or id_ in self._seen.thin) and any(
            x in self._valued and x not in self._whole | self._counts for x in data
        )
        is_tally = data and is_whole and step.has(_TOTALS)
        starts = step.has(Trait.COUNT) or is_tally or is_ramp
        if starts or not (scales_data or self._counts.isdisjoint(carried)):
            self._counts.update(step.results)
            self._growing.update(step.results)
        elif step.has(Trait.RUNNING_TOTAL) or not self._growing.isdisjoint(carried):
            self._growing.update(step.results)

    def _carries(self, step: Step) -> bool:
        """Whether an absolute error in its operands is one in its results."""
        if step.source is None or step.is_cast or step.source.id in self._seen.thin:
            return True
        is_known = step.source.id in self._seen.operations
        return step.has(_CARRYING) or not (is_known or step.has(Trait.COMPARISON))

    def needed_by(self, step: Step) -> set[Hashable]:
        """The growing floats of which a step needs every digit."""
        operation = self._seen.operations.get(step.source.id) if step.source else None
        floats = self._floats.intersection(step.data)
        counts = floats & self._counts
        if operation is None:
            return set()
        if step.has(Trait.PERIODIC):
            return floats & self._growing
        if step.has(Trait.WHOLE | Trait.EXPONENTIAL) or operation.id in self._seen.deciding:
            return counts
        if step.has(Trait.DIFFERENCE) and len(counts) > 1:
            return counts
        if step.has(Trait.POWER | Trait.SAMPLING):
            return counts.intersection(step.data[1:])
        can_overflow = operation.fmt is not None and operation.fmt.max < _LARGEST_COUNT
        is_at_risk = can_overflow and step.has(Trait.QUOTIENT)
        return counts.intersection(step.data[1:]) if is_at_risk else set()

    def chain(self, end: Step, values: Set[Hashable]) -> set[int]:
        """`end`, all that works out `values`, and what they are scaled by, unless that is data."""
        growing = self._growing if end.has(Trait.PERIODIC) else self._counts
        casts = {x for step in self._outline.steps if step.is_cast for x in step.results}

        def through(step: Step) -> tuple[Hashable, ...]:
            is_plain = self._valued.isdisjoint(step.results)
            if not (is_plain or self._carries(step)) or (
                step.is_cast and not is_plain and growing.isdisjoint(step.results)
            ):
                return ()
            return tuple(
                x for x in step.data if x in growing or x in casts or x not in self._valued
            )

        assert end.source
        return {end.source.id} | self._outline.writers(self._outline.before(values, through))


def _counters(outline: Outline, bound: Bound) -> Iterator[Hashable]:
    """The integers that come from outside: loops' trip numbers, and inputs that are not flags."""
    written = {value for step in outline.steps for value in step.results}
    for value in outline.inputs:
        if (given := bound.inputs.get(value)) is None:
            if value not in written:
                yield value
        elif kind(given.dtype) in "iu" and given.data.itemsize > 1:
            is_flags = np.abs(given.data).max(initial=0) <= 1 and "pos" not in str(value).lower()
            yield from () if is_flags else [value]


def _ramps(outline: Outline) -> Iterator[Hashable]:
    """A function's `np.arange(len(x))` is a constant of its trace, but not of the function."""
    values = (x for step in outline.steps for x in step.data if isinstance(x, Node))
    return (x for x in values if x.op == "const" and x.shape and kind(x.dtype) in "iu")
