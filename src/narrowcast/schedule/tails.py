"""Fuse the elementwise stage that reads a product into that product's kernel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from narrowcast.ir import Shape
from narrowcast.schedule.access import Buffer, coalesce, whole
from narrowcast.schedule.stages import BranchStep, DotStage, LoopStep, MapStage, StageStep, walk
from narrowcast.schedule.terms import Term


def count_uses(steps: Sequence[StageStep]) -> Counter[Buffer | None]:
    """How many steps read or write each buffer."""
    uses: Counter[Buffer | None] = Counter()
    for step in walk(steps):
        if isinstance(step, LoopStep | BranchStep):
            uses[step.flag] += 1
        else:
            uses.update({access.buffer for access in step.accesses()})
    return uses


def fuse_tails(
    steps: Sequence[StageStep], uses: Counter[Buffer | None], splits_rows: bool = False
) -> list[StageStep]:
    """Move each dot into its only reader, if that reads it element for element.

    With `splits_rows`, the reader may need several axes for the rows, as in a padded image.
    """
    dots: dict[Buffer | None, DotStage] = {}
    fused: dict[StageStep, StageStep] = {}
    for step in steps:
        fused[step] = step
        if isinstance(step, DotStage):
            buffer = step.destination.buffer
            if buffer and buffer.kind == "temporary" and uses[buffer] == 2:
                dots[buffer] = step
        elif isinstance(step, MapStage) and step.overwrites:
            dots.clear()
        elif isinstance(step, MapStage) and step.order == "any" and not step.check:
            candidates = (dots[x.buffer] for x in reversed(step.accesses()) if x.buffer in dots)
            for dot in candidates:
                forms = [dot, replace(dot, row_axes=_row_axes(step, dot))] if splits_rows else [dot]
                if whole_stage := next(filter(None, (_with_tail(x, step) for x in forms)), None):
                    fused[step] = whole_stage
                    del fused[dot]
                    break
    return list(fused.values())


def _with_tail(dot: DotStage, reader: MapStage) -> DotStage | None:
    tail = _as_tail(reader, dot)
    return replace(dot, term=tail) if tail else None


def _as_tail(stage: MapStage, dot: DotStage) -> Term | None:
    buffer = dot.destination.buffer
    if buffer is None or stage.items != buffer.size:
        return None
    viewed = stage.term.viewed(lambda access: access.reshaped(stage.shape, dot.tail_shape))
    if dot.plan.is_vendor:
        return _redirected(dot, viewed) if viewed else None
    for term in viewed.ordered() if viewed else ():
        if term.access and term.access.buffer is buffer:
            if term.access != whole(buffer, dot.tail_shape):
                return None
            term.op, term.access = "product", None  # `viewed` is a copy that nothing else holds.
    return viewed


def _row_axes(stage: MapStage, dot: DotStage) -> Shape:
    is_matrix = len(dot.shape) == 2 and 1 not in dot.shape and not dot.parameters
    if not is_matrix or stage.shape[-1:] != dot.shape[-1:]:
        return ()
    return coalesce(stage.shape[:-1], [access.strides[:-1] for access in stage.accesses()])[0]


def _redirected(dot: DotStage, reader: Term) -> Term | None:
    """A vendor's routine has no tail, but it can write where a plain copy would have."""
    value, place = reader.operands[0], reader.access
    if value.op != "load" or value.access != dot.destination or not (place and place.buffer):
        return None
    if place != whole(place.buffer, dot.shape):
        return None
    return Term("store", reader.dtype, dot.term.operands, access=place, source=reader.source)
