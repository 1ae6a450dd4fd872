"""LLVM itself: from IR text to assembly or an object file.

The IR is already explicit vectors, so it needs only its variables promoted to registers and its
constants folded. The loop and SLP vectorisers never run.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding

from narrowcast.errors import CompilerError
from narrowcast.support import forking
from narrowcast.targets import Target

_COMPILED_ALONE = ("spirv", "amdgpu")
"""The dialects that need a process for each module. `compile_alone` says why."""

lock = forking.native
"""A target machine serves one compilation at a time."""

binding.initialize_native_target()
binding.initialize_native_asmprinter()


def version() -> str:
    return ".".join(map(str, binding.llvm_version_info))


def to_object(text: str, target: Target) -> bytes:
    """What a loader takes. NVIDIA's driver takes PTX, which is text."""
    if target.dialect == "ptx":
        return to_assembly(text, target).encode()
    if target.dialect in _COMPILED_ALONE:
        return _in_new_process(text, target, "object")
    with lock:
        return bytes(_machine(target).emit_object(_optimized(text, target)))


def to_assembly(text: str, target: Target) -> str:
    if target.dialect in _COMPILED_ALONE:
        return _in_new_process(text, target, "assembly").decode()
    with lock:
        return str(_machine(target).emit_assembly(_optimized(text, target)))


def _in_new_process(text: str, target: Target, form: str) -> bytes:
    script = Path(__file__).with_name("compile_alone.py")
    with lock:
        bitcode = _optimized(text, target).as_bitcode()
    done = subprocess.run(
        [sys.executable, "-P", script, form, json.dumps(_options(target))],
        input=bitcode,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
        raise CompilerError(f"LLVM could not compile a kernel for {target.name}: {reason}")
    return bytes(done.stdout)


@cache
def _machine(target: Target) -> Any:
    if target.triple != binding.get_process_triple():  # The other back ends take 10 MB.
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    family = binding.Target.from_triple(target.triple)
    return family.create_target_machine(**_options(target))


def _options(target: Target) -> dict[str, str | int]:
    return {
        "cpu": target.cpu,
        "features": target.features,
        "opt": 0 if target.dialect == "spirv" else 2,
        "reloc": "pic",
        "codemodel": target.code_model,
        "abiname": target.abi,
    }


def _optimized(text: str, target: Target) -> Any:
    machine = _machine(target)
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    # An OpenCL driver optimizes for itself, and these passes make types that SPIR-V lacks.
    if target.dialect != "spirv":
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
    passes.run(
        module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return module
