"""Run by an Arm Python: the JIT, with its threads, gives the interpreter's bits."""

import ctypes
import platform
import warnings

from bits import assert_same_bits
from random_programs import random_program
from target_programs import CASES
from unit_cases import UnitCase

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

warnings.simplefilter("error")
arm = UnitCase("arm", "bf16")
a, b, _ = arm.operands(9, 70, 19)
product = nc.jit(lambda a, b: nc.matmul(a, b, dtype="f32"))
uses_matrices = "bfmmla" in product.lower(a, b).graph
expected = nc.jit(arm.product if uses_matrices else product.function, device="reference")(a, b)
assert_same_bits(product(a, b), expected)
assert uses_matrices == host().multiplies_matrices

square = nc.jit(lambda x: x * x).lower(nc.asarray([1.0] * 9, "bf16"))
print(platform.machine(), host().cpu, "native" if "bfcvt" in square.asm else "emulated")
