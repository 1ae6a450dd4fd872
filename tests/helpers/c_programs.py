"""Call exported objects from C, on any CPU: clang compiles, lld links, and qemu runs.

An object may need only the few functions of the C library that the docs list, and so none of a
compiler's routines. The C program is as awkward as the ABI allows: see `c_programs.h`.
"""

import platform
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tools
from bits import runnable_targets

import narrowcast as nc
from narrowcast.backends.c_names import LIBRARY_FUNCTIONS


class Machine(NamedTuple):
    architecture: str
    loader: str
    emulator: tuple[str, ...] = ()

    @property
    def root(self):
        """Where Debian puts its C library."""
        is_native = self.architecture == platform.machine()
        return Path("/usr" if is_native else f"/usr/{self.architecture}-linux-gnu")


_X86 = Machine("x86_64", "/lib64/ld-linux-x86-64.so.2")
_ARM = Machine("aarch64", "/lib/ld-linux-aarch64.so.1")
MACHINES = {
    "x86-64": _X86._replace(emulator=("qemu-x86_64", "-cpu", "qemu64,-pni")),  # No SSE3.
    "x86-64-v2": _X86._replace(emulator=("qemu-x86_64", "-cpu", "Nehalem")),
    "x86-64-v3": _X86,
    "x86-64-v4": _X86,
    "aarch64": _ARM._replace(emulator=("qemu-aarch64", "-cpu", "cortex-a57")),
    "aarch64+bf16": _ARM._replace(emulator=("qemu-aarch64", "-cpu", "max,pauth=off")),
    "ppc64le": Machine("powerpc64le", "/lib64/ld64.so.2", ("qemu-ppc64le", "-cpu", "power8")),
    "riscv64": Machine("riscv64", "/lib/ld-linux-riscv64-lp64d.so.1", ("qemu-riscv64",)),
}


def can_run(target):
    """Whether it is emulated, or this processor has its instructions."""
    return bool(MACHINES[target].emulator) or target in {x.name for x in runnable_targets()}


def output_of(*command, **options):
    finished = subprocess.run(command, capture_output=True, **options)
    assert finished.returncode == 0, (finished.returncode, finished.stderr.decode(), command[0])
    return finished.stdout


def clang(target, *arguments):
    machine = MACHINES[target]
    tools.require((machine.root / "include/stdio.h").exists(), f"a C library in {machine.root}")
    triple, headers = f"{machine.architecture}-linux-gnu", machine.root / "include"
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
    compiler = tools.program("clang-22", "clang")
    return output_of(compiler, f"--target={triple}", "-idirafter", headers, *strict, *arguments)


def build_and_run(target, source, objects, given=b""):
    """What a C file that is linked with `objects` prints."""
    needed = output_of(tools.program("nm"), "--undefined-only", "--format=just-symbols", *objects)
    assert set(needed.decode().split()) <= {*LIBRARY_FUNCTIONS, ".TOC."}, needed
    machine, main, program = MACHINES[target], source.with_suffix(".o"), source.with_suffix("")
    clang(
        target, "-std=gnu11", "-O1", "-fPIE", "-I", Path(__file__).parent, "-c", source, "-o", main
    )
    native = machine.root / "lib" / f"{machine.architecture}-linux-gnu"
    libraries = native if native.exists() else machine.root / "lib"
    parts = [libraries / x for x in ("Scrt1.o", "crti.o", "libc.so.6", "libm.so.6", "crtn.o")]
    linker = [tools.program("ld.lld-22", "ld.lld"), "-pie", "--fatal-warnings"]
    output_of(*linker, "--dynamic-linker", machine.loader, main, *objects, *parts, "-o", program)
    emulator = machine.emulator and (tools.program(machine.emulator[0]), *machine.emulator[1:])
    root = ("-L", machine.root) if emulator and not native.exists() else ()
    return output_of(*emulator, *root, program, input=given)


def save(lowered, folder, name):
    lowered = lowered.named(name)
    (folder / f"{name}.h").write_text(lowered.header)
    (folder / f"{name}.o").write_bytes(lowered.object)
    return folder / f"{name}.o"


def call_from_c(target, folder, calls):
    """The status and the results of each `(lowered, arguments, arrays like its results)`."""
    lines, given, objects = ['#include "c_programs.h"'], [], []
    for number, (lowered, arguments, results) in enumerate(calls):
        objects.append(save(lowered, folder, f"f{number}"))
        inputs, outputs = ([_stored(x) for x in each] for each in (arguments, results))
        given += [x.tobytes() for x in inputs]
        passed = [
            f"{'' if x.ndim else f'*({_c_type(argument)} *)'}in{at}"
            for at, (x, argument) in enumerate(zip(inputs, arguments, strict=True))
        ]
        passed += [f"out{at}" for at in range(len(outputs))]
        lines += [
            f'#include "f{number}.h"',
            f"static void call{number}(void) {{",
            *(f"void *in{at} = received({x.nbytes});" for at, x in enumerate(inputs)),
            *(f"void *out{at} = guarded({x.nbytes});" for at, x in enumerate(outputs)),
            f"void *workspace = guarded(F{number}_WORKSPACE_BYTES + {number % 64});",
            f"CALL(f{number}({', '.join([*passed, f'(char *)workspace + {number % 64}'])}));",
            *(f"fwrite(out{at}, 1, {x.nbytes}, stdout);" for at, x in enumerate(outputs)),
            "}",
        ]
    lines += ["int main(void) {", *(f"call{number}();" for number in range(len(calls))), "}", ""]
    (folder / "main.c").write_text("\n".join(lines))
    printed = memoryview(build_and_run(target, folder / "main.c", objects, b"".join(given)))

    def take(like):
        nonlocal printed
        stored = _stored(like)
        array = np.frombuffer(printed[: stored.nbytes], stored.dtype).reshape(stored.shape).copy()
        printed = printed[stored.nbytes :]
        return nc.Array(array, nc.asarray(like).dtype)

    return [(int(take(np.int32(0))), [*map(take, results)]) for _, _, results in calls]


def _stored(value):
    return nc.asarray(value)._stored()[0]


def _c_type(value):
    floats = {np.dtype("float32"): "float", np.dtype("float64"): "double"}
    named = (name for dtype, name in floats.items() if nc.asarray(value).dtype == dtype)
    return next(named, "bool" if _stored(value).dtype == bool else f"{_stored(value).dtype}_t")
