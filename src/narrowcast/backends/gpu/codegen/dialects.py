"""How each family of GPUs spells what all of them have. A dialect holds no code."""

from typing import NamedTuple

from narrowcast.backends.llvm.values import I32, I64, Scalar

GLOBAL, SHARED = 1, 3
"""The address spaces of a device's memory and of a block's. The dialects agree on them."""


class Builtin(NamedTuple):
    name: str
    arguments: tuple[str, ...] = ()


class Dialect(NamedTuple):
    convention: str
    thread_index: Builtin
    block_index: Builtin
    index_type: Scalar
    barrier: Builtin
    attributes: str
    """Of a kernel whose blocks have `{threads}` threads, and `{blocks}` of which should fit."""
    fence: str = ""
    """Goes on both sides of a barrier that does not itself order memory."""
    stack_space: int = 0
    sizes_shared_at_launch: bool = False
    """Whether a large array in shared memory has no size until the kernel is launched."""


DIALECTS = {
    "ptx": Dialect(
        convention="ptx_kernel",
        thread_index=Builtin("llvm.nvvm.read.ptx.sreg.tid.x"),
        block_index=Builtin("llvm.nvvm.read.ptx.sreg.ctaid.x"),
        index_type=I32,
        barrier=Builtin("llvm.nvvm.barrier.cta.sync.aligned.all", ("i32 0",)),
        attributes='"nvvm.maxntid"="{threads}" "nvvm.minctasm"="{blocks}"',
        sizes_shared_at_launch=True,
    ),
    "amdgpu": Dialect(
        convention="amdgpu_kernel",
        thread_index=Builtin("llvm.amdgcn.workitem.id.x"),
        block_index=Builtin("llvm.amdgcn.workgroup.id.x"),
        index_type=I32,
        barrier=Builtin("llvm.amdgcn.s.barrier"),
        attributes='"amdgpu-flat-work-group-size"="{threads},{threads}"',
        fence='fence syncscope("workgroup") acq_rel',
        stack_space=5,
    ),
    # OpenCL C's get_local_id(0), get_group_id(0) and barrier(CLK_LOCAL_MEM_FENCE).
    "spirv": Dialect(
        convention="spir_kernel",
        thread_index=Builtin("_Z12get_local_idj", ("i32 0",)),
        block_index=Builtin("_Z12get_group_idj", ("i32 0",)),
        index_type=I64,
        barrier=Builtin("_Z7barrierj", ("i32 1",)),
        attributes="!reqd_work_group_size !{{i32 {threads}, i32 1, i32 1}}",
    ),
}
