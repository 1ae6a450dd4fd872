"""The CPU targets, and which of them this machine is."""

import ctypes
import sys
from dataclasses import replace
from functools import cache

from llvmlite import binding

from narrowcast.errors import UnsupportedError
from narrowcast.formats import BFLOAT16, FLOAT16, FLOAT32
from narrowcast.support import forking
from narrowcast.targets.target import Target

SSE2 = Target(
    name="x86-64",
    triple="x86_64-unknown-linux-gnu",
    cpu="x86-64",
    features="",
    vector_bytes=16,
    tile_rows=4,
    interleave=2,
    has_fma=False,
    native_formats=(FLOAT32,),
    control_register="mxcsr",
    extends_to=32,
)
SSE4 = replace(SSE2, name="x86-64-v2", cpu="x86-64-v2")
AVX2 = replace(
    SSE2,
    name="x86-64-v3",
    cpu="x86-64-v3",
    vector_bytes=32,
    tile_rows=6,
    unrolled_steps=4,
    multiplies_bytes=True,
    has_fma=True,
    native_formats=(FLOAT32, FLOAT16),
)
AVX512 = replace(
    AVX2,
    name="x86-64-v4",
    cpu="x86-64-v4",
    vector_bytes=64,
    tile_rows=8,
    unrolled_steps=1,
    interleave=4,
)
NEON = Target(
    name="aarch64",
    triple="aarch64-unknown-linux-gnu",
    cpu="generic",
    features="+neon",
    vector_bytes=16,
    tile_rows=8,
    interleave=4,
    has_fma=True,
    native_formats=(FLOAT32, FLOAT16),
    control_register="fpcr",
)
NEON_BF16 = replace(
    NEON,
    name="aarch64+bf16",
    features="+neon,+bf16",
    native_formats=(FLOAT32, FLOAT16, BFLOAT16),
    multiplies_matrices=True,
)
POWER = Target(
    name="ppc64le",
    triple="powerpc64le-unknown-linux-gnu",
    cpu="pwr8",
    features="",
    vector_bytes=16,
    tile_rows=8,
    interleave=4,
    has_fma=True,
    native_formats=(FLOAT32,),
    control_register="fpscr",
    code_model="medium",  # The small one has room for 8,192 constants in a whole program.
    extends_to=64,
)
RISCV = Target(
    name="riscv64",
    triple="riscv64-unknown-linux-gnu",
    cpu="generic-rv64",
    features="+m,+a,+f,+d,+c",
    abi="lp64d",
    vector_bytes=16,  # RV64GC has no vector unit: LLVM gives each lane a register of its own.
    tile_rows=2,
    interleave=1,
    has_fma=True,
    native_formats=(FLOAT32,),
    control_register="fcsr",
    extends_to=64,
    sign_extends_words=True,
)

CPUS = (SSE2, SSE4, AVX2, AVX512, NEON, NEON_BF16, POWER, RISCV)

_X86_LEVELS = [
    (AVX512, ("avx512f", "avx512bw", "avx512dq", "avx512vl", "fma", "f16c")),
    (AVX2, ("avx2", "fma", "f16c")),
    (SSE2, ()),
]


@cache
def host() -> Target:
    with forking.native:
        triple, features = binding.get_process_triple(), binding.get_host_cpu_features()
        cpu = binding.get_host_cpu_name()
    if triple.startswith("x86_64"):
        family = next(level for level, needs in _X86_LEVELS if all(map(features.get, needs)))
    elif triple.startswith(("aarch64", "arm64")):
        features["bf16"] = _has_arm_bfloat16()
        family = NEON_BF16 if features["bf16"] else NEON
    else:
        raise UnsupportedError(
            f"expected an x86-64 or AArch64 host; got {triple}. device='reference' runs anywhere"
        )
    # Intel's cores have the instruction too, but it has been checked and timed only on AMD's.
    pairs = family == AVX512 and features.get("avx512bf16", False) and cpu.startswith("znver")
    host = replace(family, name="host", triple=triple, cpu=cpu, features=features.flatten())
    return replace(host, multiplies_pairs=pairs)


def _has_arm_bfloat16() -> bool:
    """LLVM leaves this one out of an Arm host's features, so ask Linux."""
    at_hwcap2, hwcap2_bf16 = ctypes.c_ulong(26), 1 << 14
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(at_hwcap2) & hwcap2_bf16)
