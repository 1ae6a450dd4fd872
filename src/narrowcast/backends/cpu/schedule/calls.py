"""Split a stage into a kernel, which is compiled, and the numbers that it is called with."""

import math
from collections.abc import Mapping

import numpy as np

from narrowcast.backends.cpu.schedule import kernels
from narrowcast.backends.cpu.schedule.kernels import (
    SQUARE,
    Call,
    MapKernel,
    ReduceKernel,
    SortKernel,
    TurningKernel,
)
from narrowcast.backends.cpu.schedule.products import lower_dot
from narrowcast.backends.cpu.schedule.short_forms import safe_range
from narrowcast.formats import INT32, INT64
from narrowcast.ir import Shape, order
from narrowcast.ir.sizes import derived, largest, smallest, typical
from narrowcast.schedule.access import Access, Buffer, whole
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
_MAP_ADVANCES: Mapping[int, Advance] = {**ADVANCES, 2: "second"}
"""Pools and strided convolutions read every second element, which needs no gather."""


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
            return lower_dot(stage, target, threads, by_rows)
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
