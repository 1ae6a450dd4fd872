"""A kernel as LLVM IR."""

from functools import partial

from narrowcast.backends.cpu.codegen.dot import emit_dot
from narrowcast.backends.cpu.codegen.reduce import emit_reduce
from narrowcast.backends.cpu.codegen.short_forms import try_short_forms
from narrowcast.backends.cpu.codegen.sort import emit_sort
from narrowcast.backends.cpu.codegen.turning import emit_turning
from narrowcast.backends.cpu.codegen.worker import Worker, prefetch_streams
from narrowcast.backends.cpu.schedule.kernels import (
    CpuKernel,
    DotKernel,
    MapKernel,
    ReduceKernel,
    SortKernel,
    TurningKernel,
)
from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.rows import RowEmitter
from narrowcast.backends.llvm.serial import emit_loop, emit_running
from narrowcast.backends.llvm.values import Like, Value
from narrowcast.schedule.bodies import LoopKernel, RunningKernel
from narrowcast.targets import Target


def emit_kernel(kernel: CpuKernel, target: Target, name: str = "kernel") -> Builder:
    builder = Builder(target, name, parameter_count=5)
    entry = Worker(builder, kernel.rank)
    match kernel:
        case MapKernel():
            _emit_map(entry, kernel)
        case TurningKernel():
            emit_turning(entry, kernel)
        case ReduceKernel():
            emit_reduce(entry, kernel)
        case RunningKernel():
            emit_running(entry, kernel)
        case DotKernel():
            emit_dot(entry, kernel)
        case SortKernel():
            emit_sort(entry, kernel)
        case LoopKernel():
            emit_loop(entry, kernel)
    return builder


def _emit_map(entry: Worker, kernel: MapKernel) -> None:
    operands = entry.operands(kernel.body)
    with entry.rows(entry.shape) as (indices, length):
        moved = [operand.at(indices) for operand in operands]
        row = RowEmitter(entry, kernel.body, moved, scalar=kernel.scalar)
        if kernel.vectors == 1:
            row.run(length)
            return
        if kernel.safe_range:
            double = RowEmitter(entry, kernel.body, moved, vectors=2)
            whole = try_short_forms(double, kernel.safe_range, length, partial(_stream, double))
        else:
            several = RowEmitter(entry, kernel.body, moved, vectors=kernel.vectors)
            whole = length & -several.lanes
            _stream(several, 0, whole)
        with entry.builder.loop(whole, length, row.lanes) as start:
            row.evaluate(start, (length - start).minimum(row.lanes))


def _stream(row: RowEmitter, first: Like, last: Value) -> None:
    with row.builder.loop(first, last, row.lanes) as start:
        row.evaluate(start, None)
        prefetch_streams(row, start)
