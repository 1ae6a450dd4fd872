"""The vendors' own tools, which check what was compiled for a GPU without running it."""

import subprocess

import tools
from backends.gpu.kernels.simulator import planned

from narrowcast.backends.gpu.codegen import kernel_module
from narrowcast.backends.llvm import machine_code as llvm
from narrowcast.targets import find_target


def compiled(programs, target):
    """One module, with each kernel of the programs once."""
    kernels = {x: None for each in programs for x in planned(*each, target=target)[1].kernels}
    return llvm.to_object(kernel_module([*kernels], find_target(target)), find_target(target))


def accepted(code, target, folder, *options):
    """What the tool says of `code`, which it must accept."""
    source, result = folder / "kernels", folder / "result"
    source.write_bytes(code)
    if target.startswith("sm_"):
        command = [tools.program("ptxas"), "-arch", target, "--warning-as-error", "-o", result]
    elif target.startswith("gfx"):
        command = [tools.program("ld.lld-22", "ld.lld"), "-shared", "--no-undefined", "-o", result]
    else:
        command = [tools.program("spirv-val")]
    done = subprocess.run([*command, *options, source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr
