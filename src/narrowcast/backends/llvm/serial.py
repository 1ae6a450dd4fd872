"""The kernels that take one step after another, and so are the same on every device."""

import math
from dataclasses import replace

import numpy as np

from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.entry import Entry, KernelOperand
from narrowcast.backends.llvm.legalize import Element, legalize, register_type
from narrowcast.backends.llvm.rows import RowEmitter, vector_lanes
from narrowcast.backends.llvm.values import Value
from narrowcast.formats import DType, Format
from narrowcast.schedule.bodies import LoopKernel, RunningKernel

_TRIPS_AT_A_TIME = 2**16
"""A loop kernel then returns and is launched again, so that the runner can pause."""


def emit_loop(entry: Entry, kernel: LoopKernel) -> None:
    """The loop's variables move to the stack while it runs, and from there LLVM takes registers."""
    builder, zero = entry.builder, entry.builder.constant(0)
    homes: dict[int, tuple[Pointer, Pointer]] = {}
    registers = iter(kernel.registers)

    def placed(operand: KernelOperand) -> KernelOperand:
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
            RowEmitter(entry, body, its_operands, scalar=True, first_check=checks).evaluate(
                zero, None
            )
            checks += any(instruction.op == "check_index" for instruction in body)
    for memory, variable in homes.values():
        memory.store(variable.load())


def emit_running(entry: Entry, kernel: RunningKernel) -> None:
    builder, operands = entry.builder, entry.operands(kernel.body)
    _, accumulator, _, [(_, combine)], _ = next(x for x in kernel.body if x.op == "running")
    lanes = 1 if kernel.scalar else vector_lanes(entry)
    # Starting from -0 keeps the sign of a first element that is zero.
    first = -0.0 if combine == "add" else identity_of(combine, accumulator)
    with entry.rows(entry.shape[:-1]) as (indices, run):

        def strip(start: Value, count: Value | None) -> None:
            total = builder.variable(builder.constant(first, register_type(accumulator), lanes))

            def advance(_: Value, element: Element) -> Value:
                total.set(
                    legalize(combine, [Element(total.get(), accumulator), element], accumulator)
                )
                return total.get()

            with builder.loop(0, entry.shape[-1]) as index:
                moved = [operand.at([*indices, index]) for operand in operands]
                row = RowEmitter(
                    entry, kernel.body, moved, axis=-2, scalar=kernel.scalar, total=advance
                )
                row.evaluate(start, count)

        builder.vector_loop(run, lanes, strip)


def identity_of(combine: str, accumulator: DType) -> float:
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    lowest, highest = -math.inf, math.inf
    if not isinstance(accumulator, Format):
        lowest, highest = np.iinfo(accumulator).min, np.iinfo(accumulator).max
    return highest if combine == "minimum" else lowest
