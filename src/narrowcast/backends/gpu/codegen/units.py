"""A matrix unit's bits on any GPU, by emulating it. A thread has one result.

The product kernel brings the operands through shared memory, with zeros beyond the depth.
"""

import functools
from typing import Protocol

from narrowcast.backends.gpu.codegen.builder import GpuBuilder
from narrowcast.backends.gpu.schedule.kernels import GpuDotKernel
from narrowcast.backends.llvm.builder import Pointer
from narrowcast.backends.llvm.units import Factor, add_block, factor, largest_exponents
from narrowcast.backends.llvm.values import F32, Like, Value


class Strip(Protocol):
    """A few steps of one operand, on their way through shared memory."""

    def fetch(self, first: Value) -> None: ...
    def share(self, first: Value) -> None: ...
    def runs(self, step: Like) -> list[Value]: ...


def emulate_unit(
    builder: GpuBuilder, kernel: GpuDotKernel, a: Strip, b: Strip, depth: Value, initial: Value
) -> Pointer:
    """Where this thread's total is."""
    rule, steps, total = kernel.rule, kernel.tile.depth, builder.stack(F32, 1)
    assert rule is not None and steps % rule.block == rule.promotion % steps == 0

    def pair(block: Value, at: Like) -> tuple[Factor, Factor]:
        (x,), (y,) = a.runs(block + at), b.runs(block + at)
        return factor(x, rule, 0), factor(y, rule, 1)

    total.store(initial + 0.0)
    run = rule.promotion or depth
    with builder.loop(0, depth, run) as start:
        partial = builder.variable(initial.like(0) if rule.promotion else total.load())
        with builder.loop(start, (start + run).minimum(depth), steps) as first:
            a.share(first)
            b.share(first)
            builder.barrier()
            a.fetch(first + steps)
            b.fetch(first + steps)
            with builder.loop(0, (depth - first).minimum(steps), rule.block) as block:
                pairs = functools.partial(pair, block)
                partial.set(add_block(rule, pairs, largest_exponents(rule, pairs), partial.get()))
            builder.barrier()
        total.store(total.load() + partial.get() if rule.promotion else partial.get())
    return total
