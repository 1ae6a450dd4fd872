"""The floating-point environment, which another library may have changed, on each kind of CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from narrowcast.backends.llvm.builder import Builder
from narrowcast.backends.llvm.values import F64, I32, I64


def default_float_environment(builder: Builder) -> AbstractContextManager[None]:
    """Round to nearest, keep subnormals and never trap. Then restore what was there, flags too.

    LLVM may move arithmetic across these changes, but not calls: the arithmetic must be in those.
    """
    register = builder.target.control_register
    assert register is not None
    return {"mxcsr": _x86, "fpcr": _arm, "fpscr": _power, "fcsr": _riscv}[register](builder)


@contextmanager
def _x86(builder: Builder) -> Iterator[None]:
    saved, default = builder.stack(I32, 1), builder.stack(I32, 1)
    default.store(builder.constant(0x1F80, I32))
    builder.perform("llvm.x86.sse.stmxcsr", f"ptr {saved.name}")
    builder.perform("llvm.x86.sse.ldmxcsr", f"ptr {default.name}")
    yield
    builder.perform("llvm.x86.sse.ldmxcsr", f"ptr {saved.name}")


@contextmanager
def _arm(builder: Builder) -> Iterator[None]:
    control, flags = (builder.call(f"llvm.aarch64.get.{x}", [], I64) for x in ("fpcr", "fpsr"))
    builder.perform("llvm.aarch64.set.fpcr", builder.constant(0))
    yield
    builder.perform("llvm.aarch64.set.fpcr", control)
    builder.perform("llvm.aarch64.set.fpsr", flags)


@contextmanager
def _power(builder: Builder) -> Iterator[None]:
    """The older vector instructions have a register of their own, which Linux sets to flush."""
    halves = builder.call("llvm.ppc.altivec.mfvscr", [], np.dtype("int16"), 8)
    vector = builder.emit(f"bitcast {halves.typed} to <4 x i32>", I32, 4)
    scalar = builder.call("llvm.ppc.setflm", [builder.constant(0, F64)], F64)
    builder.perform("llvm.ppc.altivec.mtvscr", vector.like(0))
    yield
    builder.call("llvm.ppc.setflm", [scalar], F64)
    builder.perform("llvm.ppc.altivec.mtvscr", vector)


@contextmanager
def _riscv(builder: Builder) -> Iterator[None]:
    before = builder.call("llvm.get.fpenv.i64", [], I64)
    builder.perform("llvm.set.fpenv.i64", builder.constant(0))
    yield
    builder.perform("llvm.set.fpenv.i64", before)
