"""The operations that must stay wide because of the size of their values.

An overflow can leave the samples' outputs unharmed and ruin the next input, so this is decided from
ranges and never from the error. The one exception is a mask: a huge constant that is added to
scores so that an exponential makes them zero, which the format's largest value does as well. A
value that a program has asked its format for, such as a bound to clamp at, always fits.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from narrowcast.analysis.report.records import Operation
from narrowcast.formats import FLOAT32
from narrowcast.ir import Outline, Step, Trait

HEADROOM = 2.0
"""How many times larger than in the samples a narrow value may become."""

HEADROOM_AFTERWARD = 32.0
"""The same, for a value computed from some that lack headroom. Those are outliers, and a mean of
their squares can be fifteen times larger on the next input."""

_SMALLEST_MASK = 1e4
_CARRY_MASKS = Trait.CHOICE | Trait.SUM | Trait.DIFFERENCE | Trait.PRODUCT
_ABSORB_MASKS = Trait.ABSORBS_MASKS | Trait.COMPARISON


def near_the_limit(
    outline: Outline, operations: Mapping[int, Operation], largest: float
) -> Iterator[Operation]:
    """Those that read or write a value with too little headroom or none, masks aside."""
    limit = largest / HEADROOM
    operations = _without_limits(outline, operations)
    exposed = _exposed(outline, operations, limit)
    large: set[Hashable] = set()  # The values that must not be rounded.
    for step in outline.steps:
        reads_large = not large.isdisjoint(step.data)
        if not (step.source and (operation := operations.get(step.source.id))):
            large.update(step.results if reads_large else ())
            continue
        follows = reads_large and not operation.work
        own_limit = largest / HEADROOM_AFTERWARD if follows else limit
        if max(operation.peak, operation.operand_peak) > own_limit and (
            reads_large
            or _grows(step, operation, limit)
            or not _hides_masks(step, operation, exposed, limit)
        ):
            # A root undoes the squaring that made the values vary so much.
            result_limit = limit if step.has(Trait.ROOT) else own_limit
            large.update(step.results if operation.peak > result_limit else ())
            yield operation


def masks(outline: Outline, operations: Mapping[int, Operation]) -> set[int]:
    """The operations whose results are large only because they hold a mask."""
    large = {each.id for each in near_the_limit(outline, operations, _SMALLEST_MASK)}
    return {x for x, each in operations.items() if each.peak * HEADROOM > _SMALLEST_MASK} - large


def _without_limits(outline: Outline, operations: Mapping[int, Operation]) -> dict[int, Operation]:
    """The same, as if a format's own limits, and what only hands them on, were small."""
    found, limits = dict(operations), set[Hashable]()
    for step in outline.steps:
        if not step.has(Trait.LIMIT) and limits.isdisjoint(step.data):
            continue
        operation = step.source and found.get(step.source.id)
        hands_on = operation is None or operation.peak == FLOAT32.max
        limits.update(step.results if hands_on else ())
        if operation:
            peak = 0.0 if hands_on else operation.peak
            found[operation.id] = replace(operation, peak=peak, operand_peak=0.0)
    return found


def _grows(step: Step, operation: Operation, limit: float) -> bool:
    """Whether it computes a large value from small ones, and not by applying a huge constant."""
    if operation.operand_peak > limit or step.has(Trait.CHOICE):
        return False
    adds_constant = (
        step.has(Trait.SUM | Trait.DIFFERENCE) and operation.peak > 2 * operation.operand_peak
    )
    scales_flags = step.has(Trait.PRODUCT) and operation.operand_peak == 1
    return not (adds_constant or scales_flags)


def _exposed(outline: Outline, operations: Mapping[int, Operation], limit: float) -> set[Hashable]:
    """The values in which it would matter how large a mask is."""
    exposed = set(outline.outputs)
    for step in reversed(outline.steps):
        if step.source and (operation := operations.get(step.source.id)):
            matters = not _hides_masks(step, operation, exposed, limit)
        else:
            matters = not exposed.isdisjoint(step.results)
        exposed.update(step.data if matters else ())
    return exposed


def _hides_masks(step: Step, operation: Operation, exposed: set[Hashable], limit: float) -> bool:
    if operation.peak <= limit:
        return step.has(_ABSORB_MASKS)
    carries = step.is_cast or step.has(_CARRY_MASKS | _ABSORB_MASKS)
    return carries and exposed.isdisjoint(step.results)
