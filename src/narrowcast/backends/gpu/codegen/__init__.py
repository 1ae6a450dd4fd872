"""GPU kernels as LLVM IR, in any dialect. Rows and the legalizer are those of every device."""

from collections.abc import Sequence

from narrowcast.backends.gpu.codegen.builder import GpuBuilder
from narrowcast.backends.gpu.codegen.dot import emit_dot
from narrowcast.backends.gpu.codegen.elements import emit_map, emit_merge, emit_scatter
from narrowcast.backends.gpu.codegen.matrix import emit_matrix
from narrowcast.backends.gpu.codegen.reduce import emit_reduce
from narrowcast.backends.gpu.codegen.rows import emit_rows
from narrowcast.backends.gpu.codegen.thread import Thread
from narrowcast.backends.gpu.schedule.kernels import (
    GpuDotKernel,
    GpuKernel,
    GpuMapKernel,
    GpuMatrixKernel,
    GpuReduceKernel,
    MergeKernel,
    RowsKernel,
    ScatterKernel,
    block_size,
)
from narrowcast.backends.llvm.builder import module_text
from narrowcast.backends.llvm.serial import emit_loop, emit_running
from narrowcast.schedule.bodies import LoopKernel, RunningKernel
from narrowcast.targets import Target

__all__ = ["kernel_module"]


def kernel_module(kernels: Sequence[GpuKernel], target: Target) -> str:
    """A module in which a lone kernel is named `kernel`, and several `kernel0` and so on."""
    names = ["kernel"] if len(kernels) == 1 else [f"kernel{x}" for x in range(len(kernels))]
    return module_text(*(_emit(x, target, name) for x, name in zip(kernels, names, strict=True)))


def _emit(kernel: GpuKernel, target: Target, name: str) -> GpuBuilder:
    may_overwrite = isinstance(kernel, GpuMapKernel | ScatterKernel | LoopKernel)
    builder = GpuBuilder(target, name, block_size(kernel))
    if isinstance(kernel, RowsKernel):
        emit_rows(builder, kernel)
        return builder
    thread = Thread(builder, kernel.rank, may_overwrite)
    match kernel:
        case GpuMapKernel():
            emit_map(thread, kernel)
        case ScatterKernel():
            emit_scatter(thread, kernel)
        case MergeKernel():
            emit_merge(thread)
        case GpuReduceKernel():
            emit_reduce(thread, kernel)
        case GpuDotKernel():
            emit_dot(thread, kernel)
        case GpuMatrixKernel():
            emit_matrix(thread, kernel)
        case RunningKernel():
            emit_running(thread, kernel)
        case LoopKernel():
            emit_loop(thread, kernel)
    return builder
