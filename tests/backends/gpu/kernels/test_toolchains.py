"""GPU code is accepted by its vendor's tools, and reads as it should. Nothing here is run."""

import os
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from backends.gpu.kernels import fuzz
from backends.gpu.kernels.programs import PROGRAMS
from backends.gpu.kernels.toolchains import accepted, compiled
from target_programs import CASES

import narrowcast as nc
from narrowcast.backends.llvm import machine_code as llvm
from narrowcast.targets import find_target

NVIDIA, AMD = ["sm_75", "sm_80", "sm_89", "sm_90"], ["gfx90a", "gfx942", "gfx950"]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def check(code, target, folder):
    if not target.startswith("sm_"):
        accepted(code, target, folder)
        return
    accepted(code, target, folder, "-O0")  # Optimizing takes long, and is not what is checked.
    # ptxas may fuse what has no `.rn`. The others flush subnormals, approximate or need a library.
    inexact = r"\b(add|sub|mul|mad)\.(f|bf)\d+|\.ftz|\.approx|div\.full|\bcall\b"
    assert not re.search(inexact, code.decode())


@cache
def own_programs():
    return [make() for make in PROGRAMS.values()]


@pytest.mark.parametrize("target", [*NVIDIA, *AMD, "spirv", *slow("sm_120", "gfx1201")])
@pytest.mark.thorough
def test_the_programs_of_every_target(target, tmp_path):
    check(compiled([(x.function, *x.arguments) for x in CASES], target), target, tmp_path)


@pytest.mark.parametrize("target", [*NVIDIA, "spirv", *slow(*AMD)])
@pytest.mark.thorough
def test_every_choice_of_the_schedule(target, tmp_path):
    check(compiled(own_programs(), target), target, tmp_path)


def check_fuzzed(target, folder, kind, first, last):
    command = [sys.executable, "-m", fuzz.__name__, target, folder / "code", kind, first, last]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    check((folder / "code").read_bytes(), target, folder)


@pytest.mark.parametrize("target", ["spirv", *slow("sm_75", "sm_90", "gfx90a", "gfx950")])
@pytest.mark.parametrize("first", [0, *slow(50, 100, 150)])
def test_llvm_survives_random_programs(first, target, tmp_path):
    check_fuzzed(target, tmp_path, "random", first, first + 50)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["spirv", "sm_75", "sm_90", "gfx90a", "gfx950", "gfx1201"])
def test_llvm_survives_every_operation_on_every_type(target, tmp_path):
    check_fuzzed(target, tmp_path, "operations", 0, len(fuzz.FORMATS) + len(fuzz.INTEGERS))


def ones(fmt, *shape):
    return nc.asarray(np.ones(shape, np.float32), fmt)


STREAMS = {
    "chain": (lambda a, b, c: ((a * b + c) * (a - b) + a) * b, ["bf16"] * 3),
    "narrowing": (lambda x: x.astype("bf16"), ["f32"]),
    "widening": (lambda x: x.astype("f32"), ["f16"]),
    "bytes": (lambda a, b: a * b, ["e4m3fn"] * 2),
    "product": (lambda a, b: nc.matmul(a, b, dtype="f32"), ["bf16"] * 2),
    "transposed product": (lambda a, b: a.T @ b.T, ["f32"] * 2),
}


@pytest.mark.parametrize("name", STREAMS)
def test_global_memory_is_read_and_written_sixteen_bytes_at_a_time(name, tmp_path):
    function, formats = STREAMS[name]
    lowered = nc.jit(function).lower(*(ones(fmt, 256, 256) for fmt in formats), target="sm_90")
    accesses = re.findall(r"\b(ld|st)\.global(?:\.nc)?\.(\S+)", lowered.asm)
    assert {op for op, _ in accesses} == {"ld", "st"}
    assert {width for _, width in accesses} <= {"v4.b32", "v2.b64"}
    if "product" not in name:
        assert " 0 bytes stack frame" in accepted(lowered.object, "sm_90", tmp_path, "-v")


def test_two_blocks_of_the_largest_product_fit_a_multiprocessor(tmp_path):
    lowered = nc.jit(np.matmul).lower(*[ones("bf16", 256, 256)] * 2, target="sm_90")
    report = accepted(lowered.object, "sm_90", tmp_path, "-v")
    assert lowered.asm.count("fma.rn.f32") == 64 and lowered.asm.count("ld.shared.v") == 4
    assert int(re.search(r"Used (\d+) registers", report)[1]) * 2 * 256 <= 2**16


def exacting(a, b):
    return np.sqrt(a * b + a) / b, np.minimum(a, b), a.astype("e5m2").astype("f32")


@pytest.mark.parametrize("target", AMD)
def test_amd_keeps_subnormals_and_divides_exactly(target):
    assembly = nc.jit(exacting).lower(*[ones("f32", 5)] * 2, target=target).asm
    assert set(re.findall(r"amdhsa_float_denorm_mode_\w+ (\d)", assembly)) == {"3"}
    assert "v_div_fixup_f32" in assembly


def test_spirv_forbids_contraction_and_uses_no_loose_function():
    assembly = nc.jit(exacting).lower(*[ones("f32", 5)] * 2, target="spirv").asm
    assert assembly.count("ContractionOff") == assembly.count("OpEntryPoint") == 3
    assert set(re.findall(r"OpExtInst %\d+ %\d+ (\w+)", assembly)) <= {
        *("sqrt", "fma", "fabs", "s_min", "s_max")
    }


@pytest.mark.parametrize("target", ["gfx942", "spirv"])
def test_a_back_end_that_gives_up_is_an_error(target):
    text = """define void @kernel() {
      call void @llvm.nvvm.membar.gl()
      ret void
    }"""
    with pytest.raises(nc.Error, match=f"LLVM could not compile a kernel for {target}"):
        llvm.to_object(text, find_target(target))


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "spirv"])
def test_a_program_without_kernels(target, tmp_path):
    lowered = nc.jit(np.negative).lower(np.zeros(0, np.float32), target=target)
    accepted(lowered.object, target, tmp_path)
