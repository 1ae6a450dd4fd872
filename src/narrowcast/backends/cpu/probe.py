"""A trial of this processor's matrix instruction, before any plan names it.

A kernel would find a fault by itself, and do without the instruction, but it could tell nobody.
"""

import ctypes
import warnings
from functools import cache

from narrowcast.backends.cpu.codegen.dot.bfmmla import passes_probe
from narrowcast.backends.cpu.codegen.environment import default_float_environment
from narrowcast.backends.cpu.runtime.loader import Library
from narrowcast.backends.llvm.builder import Builder, module_text
from narrowcast.backends.llvm.disk_cache import compile_cached
from narrowcast.backends.llvm.values import I64
from narrowcast.targets import Target


def may_multiply_matrices(target: Target) -> bool:
    return target.multiplies_matrices and (target.name != "host" or _is_sound(target))


@cache
def _is_sound(host: Target) -> bool:
    builder, passed = Builder(host, "probe", parameter_count=1), ctypes.c_int64()
    result = builder.at(builder.parameters[0])
    with default_float_environment(builder), builder.subroutine(result):
        result.store(passes_probe(builder).convert(I64))
    library = Library(compile_cached(module_text(builder), host), "probe")
    library.function("probe", 1)(ctypes.addressof(passed))
    if not passed.value:
        warnings.warn(
            "this processor's bfmmla does not add as Arm's manual says, so products will do "
            f"without it. Please report this, with: {host.cpu} {host.features}",
            RuntimeWarning,
            stacklevel=1,
        )
    return bool(passed.value)
