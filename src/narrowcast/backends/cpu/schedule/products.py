"""A product's stage as a call: which way round it goes, its panels, and its blocks."""

import math
from itertools import chain

from narrowcast.backends.cpu.schedule.blocking import (
    as_panels,
    is_better_transposed,
    layout_of,
    parameter_panels,
    task_size,
)
from narrowcast.backends.cpu.schedule.kernels import (
    BLOCK_ROWS,
    Call,
    DotKernel,
)
from narrowcast.formats import DType, Format, promote, storage, wide
from narrowcast.ir import Shape, order
from narrowcast.ir.contraction import factor_types, patches_of, rule_of
from narrowcast.ir.sizes import has_sizes, typical
from narrowcast.schedule.access import Access, coalesce
from narrowcast.schedule.bodies import (
    body_of,
    simplify_axes,
    sources_of,
)
from narrowcast.schedule.codes import codes_of
from narrowcast.schedule.stages import (
    DotStage,
)
from narrowcast.targets import Target

_FEW_ROWS_COST = 4
"""How much longer a term takes where each element of `b` comes from memory for a single tile."""


def lower_dot(stage: DotStage, target: Target, threads: int, by_rows: bool) -> Call:
    a, axes = _as_matrix(stage)
    _, b, *tail = stage.accesses()
    if stage.row_axes:
        shape, (*batch, rows, columns) = stage.tail_shape, stage.shape
        a, b = (x._replace(strides=(*[0] * (len(shape) - 2), *x.strides)) for x in (a, b))
    else:
        shape, (a, b, *tail) = simplify_axes(stage.shape, [a, b, *tail], kept_last=2)
        *batch, rows, columns = shape
    assert a.buffer is not None and b.buffer is not None
    codes, rule = codes_of(stage.dot), rule_of(stage.dot)
    work: DType = stage.accumulator
    if isinstance(work, Format):
        factors = factor_types(stage.dot) if codes else (a.buffer.dtype, b.buffer.dtype)
        work = promote(*map(wide, (*factors, work)))
    width = 2 * target.vector_bytes // max(storage(work).itemsize, 4)
    tile = target.tile_rows, width
    roundings = stage.roundings
    may_turn = not (codes or by_rows or any(axes) or stage.row_axes)
    if may_turn and is_better_transposed(rows, columns, stage.depth, tile, a, b, tail):
        swap = [*range(len(batch)), -1, -2]
        b, a, *tail = (access.transposed(swap) for access in (a, b, *tail))
        rows, columns, rule = columns, rows, rule and rule.transposed
        shape, roundings = (*batch, rows, columns), roundings[::-1]

    assert a.buffer is not None and b.buffer is not None
    panel_stride = width * b.strides[-1]
    b_layout = layout_of(b.strides[-1], b.strides[-2])
    is_fixed = not has_sizes((stage.depth, columns, b.offset, b.strides))
    if b.buffer.kind == "weight" and is_fixed and not any(b.strides[:-2]):
        b = as_panels(b, stage.depth, columns, width, codes.bits if codes else 0)
        b_layout, panel_stride = "panels", stage.depth * b.strides[-2]
    if codes:
        blocks = -(-stage.depth // codes.size)
        for at in range(-len(codes.parameters), 0):
            tail[at] = parameter_panels(tail[at], blocks, columns, width)
    assert b.buffer is not None

    kernel = DotKernel(
        rank=len(shape),
        body=body_of(stage.term, tail, axis=-1),
        a=(a.buffer.dtype, layout_of(a.strides[-1], a.strides[-2])),
        b=(b.buffer.dtype, b_layout),
        accumulator=stage.accumulator,
        work=work,
        width=width,
        single_row=not any(axes) and rows == 1,
        multiplier=stage.emitter,
        codes=codes,
        rule=rule,
        initial=stage.initial_type,
        by_rows=by_rows,
        splits_rows=bool(stage.row_axes),
        patch_axes=(len(axes[0]) // 2, len(axes[1]) // 2),
        roundings=roundings,
    )
    parts = -(-threads // math.prod(batch))
    block = task_size(kernel, rows, columns, target.tile_rows, parts)
    tasks = math.prod(batch) * -(-rows // block[0]) * -(-columns // block[1])
    if by_rows:
        block, tasks = task_size(kernel, BLOCK_ROWS, columns, target.tile_rows, 1), stage.items
    numbers = (*shape, stage.depth, *block, panel_stride, *axes[0], *axes[1])
    each_term = 16 if order.is_sequential(stage.accumulator) else 1  # It rounds after each.
    each_term = 4 if rule else each_term
    each_term *= _FEW_ROWS_COST if typical(rows) <= target.tile_rows else 1
    operations = math.prod(shape) * (stage.depth * each_term + len(kernel.body))
    return Call(
        kernel, tasks, numbers, [a, b, *tail], operations, sources_of(stage.term, stage.source)
    )


def _as_matrix(stage: DotStage) -> tuple[Access, list[Shape]]:
    """The first operand. For patches, also the size and stride of each axis of rows and terms."""
    if not (patches := patches_of(stage.dot)):
        return stage.a, [(), ()]
    (_, *sizes), (batch, *strides) = map(
        patches.split, (stage.dot.inputs[0].shape, stage.a.strides)
    )
    merged = (coalesce((*x,), [(*y,)]) for x, y in zip(sizes, strides, strict=True))
    axes = [tuple(chain(*zip(shape, steps, strict=True))) for shape, [steps] in merged]
    return stage.a._replace(strides=(*batch, 0, 0)), axes
