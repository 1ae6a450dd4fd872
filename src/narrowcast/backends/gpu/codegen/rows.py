"""The kernel that takes a block's rows through several stages, in a pool of shared memory."""

from collections.abc import Iterator

from narrowcast.backends.gpu.codegen.builder import GpuBuilder
from narrowcast.backends.gpu.codegen.elements import emit_map
from narrowcast.backends.gpu.codegen.reduce import emit_reduce_part
from narrowcast.backends.gpu.codegen.thread import Thread
from narrowcast.backends.gpu.schedule.kernels import GpuMapKernel, RowsKernel
from narrowcast.backends.llvm.entry import KernelOperand
from narrowcast.backends.llvm.legalize import memory_type
from narrowcast.backends.llvm.values import BYTE
from narrowcast.formats import DType


def emit_rows(builder: GpuBuilder, kernel: RowsKernel) -> None:
    thread = _PoolThread(builder, kernel)
    numbers = [thread.numbers(part.kernel.rank + 1) for part in kernel.parts]
    for at, ((part, _), (*shape, count)) in enumerate(zip(kernel.parts, numbers, strict=True)):
        if at:
            builder.barrier()
        thread.shape = shape
        if isinstance(part, GpuMapKernel):
            emit_map(thread, part, count)
        else:
            emit_reduce_part(thread, part, count)


class _PoolThread(Thread):
    """All that it reads back is in the pool, so nothing that it reads elsewhere ever changes."""

    def __init__(self, builder: GpuBuilder, kernel: RowsKernel) -> None:
        super().__init__(builder, kernel.rank, may_overwrite=False)
        self._pool = builder.shared("pool", BYTE, kernel.pool_bytes)
        self._in_pool: Iterator[bool] = (x for part in kernel.parts for x in part.in_pool)

    def operand(
        self, dtype: DType, in_memory: bool = True, looks_up: bool = False, is_read: bool = False
    ) -> KernelOperand:
        if not next(self._in_pool):
            return super().operand(dtype, in_memory, looks_up, is_read)
        offset, block_stride, *strides = self.numbers(2 + len(self.shape))
        base, zero = self._pool.of(memory_type(dtype)), offset.like(0)
        return KernelOperand(base, offset + self.block * block_stride, strides, zero, zero)
