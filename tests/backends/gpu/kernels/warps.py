"""Hands a kernel's matrix instructions, and NVIDIA's loads for them, to `warps.c`."""

import re

F16, BF16, TF32 = range(3)
NVIDIA, MI200, MI300 = range(3)

_AMPERE, _HOPPER = (NVIDIA, 8, 4, 24, -132), (NVIDIA, 16, 8, 25, -133)
UNITS = {
    **dict.fromkeys(("sm_80", "sm_86", "sm_89"), _AMPERE),
    **dict.fromkeys(("sm_90", "sm_100", "sm_120"), _HOPPER),
    "gfx90a": (MI200, 4, 0, 0, 0),
    "gfx942": (MI300, 8, 4, 24, -900),
}
"""The family, the terms in a block of 16-bit values and of tf32, the bits kept, and the floor."""

_FORMATS = {
    "nvvm.mma.m16n8k16.row.col.f32.f32": F16,
    "nvvm.mma.m16n8k16.row.col.bf16": BF16,
    "nvvm.mma.m16n8k8.row.col.tf32": TF32,
    "amdgcn.mfma.f32.16x16x16f16": F16,
    "amdgcn.mfma.f32.16x16x16bf16.1k": BF16,
}
_COPIES = {
    "cg.shared.global.16.s": "simulated_copy",
    "commit.group": "simulated_commit",
    "wait.group": "simulated_wait",
}
_DECLARED = r"^declare (.*) @llvm\.(nvvm\.mma\S*|amdgcn\.mfma\S*|nvvm\.ldmatrix\S*)\((.*)\)$"


def with_warps(text, target):
    """The same module, in which each of those intrinsics is a function. Its pointers are plain."""

    def defined(found):
        returned, name, types = found[1], found[2], found[3].split(", ")
        parameters = ", ".join(f"{each} %x{at}" for at, each in enumerate(types))
        make = _load if "ldmatrix" in name else _multiply
        body = "\n".join(make(name, returned, types, target))
        return f"define internal {returned} @warp.{name}({parameters}) noinline {{\n{body}\n}}"

    for name, model in _COPIES.items():
        text = text.replace(f"@llvm.nvvm.cp.async.{name}(", f"@{model}(")
    text = re.sub(_DECLARED, defined, text, flags=re.MULTILINE)
    return f"""{re.sub(r"@llvm(?=[.](nvvm.mma|amdgcn.mfma|nvvm.ldmatrix))", "@warp", text)}
declare void @simulated_multiply(ptr, ptr)
declare void @simulated_load_matrices(ptr, i32, ptr)
"""


def _load(name, returned, types, target):
    assert re.fullmatch(r"nvvm.ldmatrix.sync.aligned.m8n8.x4(.trans)?.b16.p3", name)
    yield "%words = alloca [4 x i32]"
    yield f"call void @simulated_load_matrices(ptr %x0, i32 {int('trans' in name)}, ptr %words)"
    yield f"%result = load {returned}, ptr %words\nret {returned} %result"


def _multiply(name, returned, types, target):
    """`Registers` has A from byte 0, B from 16 and C from 24."""
    (family, block, tf32_block, *rule), fmt = UNITS[target], _FORMATS[name]
    fields = family, fmt, tf32_block if fmt == TF32 else block, *rule
    yield "%unit = alloca [5 x i32]\n%own = alloca [10 x i32]"
    yield f"store [5 x i32] [{', '.join(f'i32 {x}' for x in fields)}], ptr %unit"
    for at, byte in enumerate(range(0, 40, 4) if family == NVIDIA else (0, 16, 24)):
        yield f"%at{at} = getelementptr i8, ptr %own, i64 {byte}"
        yield f"store {types[at]} %x{at}, ptr %at{at}, align 4"
    yield "call void @simulated_multiply(ptr %unit, ptr %own)"
    yield "%c = getelementptr i8, ptr %own, i64 24"
    yield f"%result = load {returned}, ptr %c, align 4\nret {returned} %result"
