"""A kernel as LLVM IR."""

from narrowcast.codegen.builder import Builder
from narrowcast.codegen.dot import emit_dot
from narrowcast.codegen.entry import Entry
from narrowcast.codegen.reduce import emit_reduce
from narrowcast.codegen.rows import Row
from narrowcast.schedule.kernels import DotKernel, Kernel, MapKernel
from narrowcast.targets import Target


def emit_kernel(kernel: Kernel, target: Target, name: str = "kernel") -> Builder:
    builder = Builder(target, name, parameter_count=5)
    entry = Entry(builder, kernel.rank)
    if isinstance(kernel, MapKernel):
        _emit_map(entry, kernel)
    elif isinstance(kernel, DotKernel):
        emit_dot(entry, kernel)
    else:
        emit_reduce(entry, kernel)
    return builder


def _emit_map(entry: Entry, kernel: MapKernel) -> None:
    operands = entry.operands(kernel.body)
    with entry.rows(entry.shape) as (indices, length):
        Row(entry, kernel.body, [operand.at(indices) for operand in operands]).run(length)
