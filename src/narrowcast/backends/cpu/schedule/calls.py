"""Split a stage into a kernel, which is compiled, and the numbers that it is called with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from narrowcast.backends.cpu.schedule import kernels
from narrowcast.backends.cpu.schedule.blocking import (
    as_panels,
    is_better_transposed,
    layout_of,
    parameter_panels,
    task_size,
)
from narrowcast.backends.cpu.schedule.kernels import (
    BLOCK_ROWS,
    SQUARE,
    CpuKernel,
    DotKernel,
    MapKernel,
    ReduceKernel,
    SortKernel,
    TurningKernel,
)
from narrowcast.backends.cpu.schedule.short_forms import safe_range
from narrowcast.formats import INT32, INT64, DType, Format, promote, storage, wide
from narrowcast.ir import Node, Shape, Source, order
from narrowcast.ir.contraction import factor_types, patches_of, rule_of
from narrowcast.ir.sizes import derived, has_sizes, largest, smallest, typical
from narrowcast.schedule.access import Access, Buffer, coalesce, whole
from narrowcast.schedule.bodies import (
    ADVANCES,
    Advance,
    RunningKernel,
    body_of,
    count_gathers,
    loop_kernel,
    simplify_axes,
    sources_of,
)
from narrowcast.schedule.codes import codes_of
from narrowcast.schedule.stages import (
    DotStage,
    MapStage,
    ReduceStage,
    ScalarLoopStage,
    SortStage,
    Stage,
)
from narrowcast.targets import Target

LONG_STREAM = 2**19
"""From this many elements, interleaving vectors is worth the longer compilation."""
_LEAST_TURNED, _SHORTEST_TURNED = 4096, 8
"""A smaller map, or a shorter side, gains nothing from being transposed in squares."""
_SHORT_KEYS = [np.dtype(name) for name in ("bool", "int8", "uint8", "int16", "uint16", "int32")]
_FEWEST_SORTED = 64
_FEW_ROWS_COST = 4
"""How much longer a term takes where each element of `b` comes from memory for a single tile."""
_MAP_ADVANCES: Mapping[int, Advance] = {**ADVANCES, 2: "second"}
"""Pools and strided convolutions read every second element, which needs no gather."""


@dataclass(frozen=True, eq=False)
class Call:
    kernel: CpuKernel
    items: int
    numbers: tuple[int, ...]
    """The size of each axis, then the kernel's own numbers."""
    operands: list[Access]
    operations: int
    """Roughly how many operations on single elements it performs."""
    sources: tuple[Source, ...]
    checks: tuple[Node, ...] = ()
    """The `check_index` nodes that it may report, in the order of its instructions."""


def lower_stage(stage: Stage, target: Target, threads: int, by_rows: bool = False) -> Call:
    """With `by_rows`, a product's items are its rows, as those of the stages beside it are."""
    match stage:
        case MapStage() if not by_rows and (axis := turning_axis(stage)) is not None:
            return _lower_turning(stage, axis)
        case MapStage():
            return _lower_running(stage) if stage.order == "rows" else _lower_map(stage, target)
        case ReduceStage():
            return _lower_reduce(stage)
        case DotStage():
            return _lower_dot(stage, target, threads, by_rows)
        case SortStage():
            return _lower_sort(stage)
        case ScalarLoopStage():
            kernel, operands = loop_kernel(stage)
            return Call(kernel, 1, (), operands, 0, stage.sources, stage.checks)


def _lower_map(stage: MapStage, target: Target) -> Call:
    shape, operands = simplify_axes(stage.shape, stage.accesses(), kept_last=0)
    lanes_may_collide = stage.order == "serial" and operands[-1].strides[-1] == 0
    body = body_of(stage.term, operands, -1, _MAP_ADVANCES)
    is_long = _is_long_stream(shape, operands, len(body)) and not stage.check
    vectors = target.interleave if is_long else 1
    is_repeatable = vectors > 1 and stage.order == "any" and not stage.overwrites
    safe = safe_range(body, target.native_formats) if is_repeatable else None
    kernel = MapKernel(len(shape), body, lanes_may_collide, vectors, safe)
    operations, checks = stage.items * len(kernel.body), (stage.check,) if stage.check else ()
    return Call(kernel, stage.items, shape, operands, operations, sources_of(stage.term), checks)


def turning_axis(stage: Stage) -> int | None:
    """Of a large map's coalesced axes, the one along which it should read what it would gather."""
    if not isinstance(stage, MapStage) or stage.order != "any" or stage.check:
        return None
    if typical(stage.items) < _LEAST_TURNED:
        return None
    shape, (*reads, _) = simplify_axes(stage.shape, stage.accesses(), kept_last=0)
    long = [axis for axis, size in enumerate(shape) if typical(size) >= _SHORTEST_TURNED]
    if len(shape) - 1 not in long:
        return None
    return next((axis for axis in long[:-1] if any(_is_turned(x, axis) for x in reads)), None)


def _is_turned(read: Access, axis: int) -> bool:
    is_gathered = read.buffer is not None and not read.lookup and abs(typical(read.strides[-1])) > 2
    return is_gathered and read.strides[axis] == 1


def _lower_turning(stage: MapStage, axis: int) -> Call:
    shape, operands = simplify_axes(stage.shape, stage.accesses(), kept_last=0)
    axes = [*(other for other in range(len(shape) - 1) if other != axis), axis, -1]
    shape, operands = tuple(shape[x] for x in axes), [x.transposed(axes) for x in operands]
    turned = tuple(at for at, read in enumerate(operands[:-1]) if _is_turned(read, -2))
    as_read = [x._replace(strides=(1,)) if at in turned else x for at, x in enumerate(operands)]
    kernel = TurningKernel(len(shape), body_of(stage.term, as_read, -1, _MAP_ADVANCES), turned)
    squares = math.prod(shape[:-2]) * math.prod(-(-size // SQUARE) for size in shape[-2:])
    operations = stage.items * (len(kernel.body) + 2 * len(turned))
    return Call(kernel, squares, shape, operands, operations, sources_of(stage.term))


def _is_long_stream(shape: Shape, operands: list[Access], code_size: int) -> bool:
    streams = all(x.strides[-1] in (0, 1) and not x.lookup for x in operands)
    is_long = typical(math.prod(shape)) >= LONG_STREAM and typical(shape[-1]) >= 256
    return streams and is_long and code_size <= 100


def _lower_running(stage: MapStage) -> Call:
    shape, operands = simplify_axes(stage.shape, stage.accesses(), kept_last=1)
    scalar = count_gathers(operands[:-1], -2) >= count_gathers(operands[:-1], -1) or shape[-2] == 1
    kernel = RunningKernel(len(shape), body_of(stage.term, operands, axis=-2), scalar)
    operations = math.prod(shape) * len(kernel.body) * 8
    return Call(kernel, stage.items, shape, operands, operations, sources_of(stage.term))


def _lower_sort(stage: SortStage) -> Call:
    keys, (*leading, length) = stage.keys, stage.shape
    is_short = keys.op == "cast" and keys.operands[0].dtype in _SHORT_KEYS
    is_packed = is_short and length <= 2**kernels.PACKED_POSITION_BITS
    keys = keys.operands[0].cast(INT32) if is_packed else keys
    capacity = smallest(length, largest(3 * stage.count, _FEWEST_SORTED))
    room, accesses = capacity + kernels.SORT_SLACK, [*keys.accesses(), stage.destination]
    if not (in_scratch := capacity <= kernels.SORTED_IN_SCRATCH):
        accesses.append(whole(Buffer(INT64, stage.items * 4 * room), (*leading, 4 * room)))
    shape, operands = simplify_axes(stage.shape, accesses, kept_last=1)
    kernel = SortKernel(len(shape), body_of(keys, operands, axis=-1), is_packed, in_scratch)
    each_row = length * len(kernel.body) + capacity * derived(int.bit_length, capacity) * 32
    numbers, sources = (*shape, stage.count, capacity, room), sources_of(keys, stage.source)
    return Call(kernel, stage.items, numbers, operands, stage.items * each_row, sources)


def _lower_reduce(stage: ReduceStage) -> Call:
    shape, operands = simplify_axes(stage.shape, stage.accesses(), kept_last=1)
    gathers_across, gathers_along = (count_gathers(operands[:-1], axis) for axis in (-2, -1))
    better_across = shape[-2] > 1 and gathers_across < gathers_along
    across = better_across or order.is_sequential(stage.accumulator)
    body = body_of(stage.term, operands, axis=-2 if across else -1)
    is_long = not across and _is_long_stream(shape, operands[:-1], len(body) * 4)
    kernel = ReduceKernel(len(shape), body, stage.combine, stage.accumulator, across, is_long)
    operations = math.prod(shape) * (len(body) + 1)
    return Call(
        kernel, stage.items, shape, operands, operations, sources_of(stage.term, stage.source)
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


def _lower_dot(stage: DotStage, target: Target, threads: int, by_rows: bool) -> Call:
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
    may_turn = not (codes or by_rows or any(axes) or stage.row_axes)
    if may_turn and is_better_transposed(rows, columns, stage.depth, tile, a, b, tail):
        swap = [*range(len(batch)), -1, -2]
        b, a, *tail = (access.transposed(swap) for access in (a, b, *tail))
        rows, columns, rule = columns, rows, rule and rule.transposed
        shape = (*batch, rows, columns)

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
