"""Run by an Arm Python: the JIT, with its threads, gives the interpreter's bits."""

import ctypes
import platform

from bits import assert_same_bits
from random_programs import random_program
from target_programs import CASES

import narrowcast as nc
from narrowcast.backends.cpu.schedule import launches
from narrowcast.targets import host

FE_TONEAREST, FE_UPWARD = 0, 1 << 22
libm = ctypes.CDLL("libm.so.6")
launches.OPERATIONS_PER_THREAD, launches.CHUNK_ELEMENTS = (
    64,
    300,
)  # So that small arrays are shared.
nc.set_num_threads(2)

with nc.math_mode("pedantic"):
    for case in (x for x in CASES if x.format in ("bf16", "f16")):  # LLVM is slow under qemu.
        compiled = nc.jit(case.function)
        case.check(compiled(*case.arguments))
        libm.fesetround(FE_UPWARD)
        results = compiled(*case.arguments)
        assert libm.fegetround() == FE_UPWARD
        libm.fesetround(FE_TONEAREST)
        case.check(results)
    for seed in range(6):
        program, arguments = random_program(seed)
        expected = nc.jit(program, device="reference")(*arguments)
        for actual, wanted in zip(nc.jit(program)(*arguments), expected, strict=True):
            assert_same_bits(actual, wanted, f"with seed {seed}")

square = nc.jit(lambda x: x * x).lower(nc.asarray([1.0] * 9, "bf16"))
print(platform.machine(), host().cpu, "native" if "bfcvt" in square.asm else "emulated")
