"""A kernel as LLVM IR."""

from dataclasses import replace

from narrowcast.backends.cpu.codegen.dot import emit_dot
from narrowcast.backends.cpu.codegen.prefetch import prefetch_streams
from narrowcast.backends.cpu.codegen.reduce import emit_reduce, emit_running
from narrowcast.backends.cpu.codegen.sort import emit_sort
from narrowcast.backends.llvm.builder import Builder, Pointer
from narrowcast.backends.llvm.entry import Entry, Operand
from narrowcast.backends.llvm.rows import Row
from narrowcast.backends.llvm.values import Value
from narrowcast.schedule.kernels import (
    DotKernel,
    Kernel,
    LoopKernel,
    MapKernel,
    ReduceKernel,
    RunningKernel,
    SortKernel,
)
from narrowcast.targets import Target

_TRIPS_AT_A_TIME = 2**16
"""A loop kernel then returns and is launched again, so that the runner can pause."""


def emit_kernel(kernel: Kernel, target: Target, name: str = "kernel") -> Builder:
    builder = Builder(target, name, parameter_count=5)
    entry = Entry(builder, kernel.rank)
    match kernel:
        case MapKernel():
            _emit_map(entry, kernel)
        case ReduceKernel():
            emit_reduce(entry, kernel)
        case RunningKernel():
            emit_running(entry, kernel)
        case DotKernel():
            emit_dot(entry, kernel)
        case SortKernel():
            emit_sort(entry)
        case LoopKernel():
            emit_loop(entry, kernel)
    return builder


def _emit_map(entry: Entry, kernel: MapKernel) -> None:
    operands = entry.operands(kernel.body)
    with entry.rows(entry.shape) as (indices, length):
        moved = [operand.at(indices) for operand in operands]
        row = Row(entry, kernel.body, moved, scalar=kernel.scalar)
        if kernel.vectors == 1:
            row.run(length)
            return
        several = Row(entry, kernel.body, moved, vectors=kernel.vectors)
        whole = length & -several.lanes
        with entry.builder.loop(0, whole, several.lanes) as start:
            several.evaluate(start, None)
            prefetch_streams(several, start)
        with entry.builder.loop(whole, length, row.lanes) as start:
            row.evaluate(start, (length - start).minimum(row.lanes))


def emit_loop(entry: Entry, kernel: LoopKernel) -> None:
    """The loop's variables move to the stack while it runs, and from there LLVM takes registers."""
    builder, zero = entry.builder, entry.builder.constant(0)
    homes: dict[int, tuple[Pointer, Pointer]] = {}
    registers = iter(kernel.registers)

    def placed(operand: Operand) -> Operand:
        if (number := next(registers)) is None:
            return operand
        if number not in homes:
            homes[number] = operand.base, builder.stack(operand.base.dtype, 1)
            homes[number][1].store(operand.base.load())
        return replace(operand, base=homes[number][1])

    operands = [[placed(operand) for operand in entry.operands(body)] for body in kernel.bodies]
    flag = operands[-1][-1].base
    trips = builder.variable(0)

    def goes_on() -> Value:
        return flag.load().differs(0) & (trips.get() < _TRIPS_AT_A_TIME) & entry.is_healthy()

    with builder.repeat_while(goes_on):
        trips.set(trips.get() + 1)
        checks = 0
        for body, its_operands in zip(kernel.bodies, operands, strict=True):
            Row(entry, body, its_operands, scalar=True, first_check=checks).evaluate(zero, None)
            checks += any(instruction.op == "check_index" for instruction in body)
    for memory, variable in homes.values():
        memory.store(variable.load())
