"""The simulator notices each kind of fault, when one is put into a kernel that is right."""

import re

import pytest
from backends.gpu.kernels import programs
from backends.gpu.kernels.matrix_cases import MatrixCase
from backends.gpu.kernels.simulator import Fault, simulate

BARRIER = r"call void @llvm.nvvm.barrier.*"
MINIMUM = r"call i64 @llvm.smin.i64\((.*), i64 .*\)"
PRODUCT, REDUCTION, MAP = "products-bf16-nn-20-600-24", "reductions-bf16-72-200", "misaligned-bf16"
ROWS, MATRIX = "shared_rows-f64-150-17", "matrix"
PROGRAMS = programs.PROGRAMS | {
    MATRIX: lambda: MatrixCase("bf16", "nn", 24, 264, 40).program("h100")
}
WAIT, COPY = r"wait.group\(i32 (\d)\)", r"(global.16.s\(.*), i32 \S+\)"


def unswizzled(text):
    """Each row's vectors are then all in their own order."""
    return re.sub(r"(srem i32 \S+), 4\n", r"\1, 1\n", text)


def replacing(pattern, replacement, occurrence=0):
    def mutate(text):
        for match in list(re.finditer(pattern, text))[occurrence:][:1]:
            return text[: match.start()] + match.expand(replacement) + text[match.end() :]
        return text

    return mutate


ONLY_THREAD_ZERO = """%me = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%chosen = icmp eq i32 %me, 0
br i1 %chosen, label %waits, label %goes_on
waits:
call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)
br label %goes_on
goes_on:
ret void"""

MUTANTS = {
    "no barrier after sharing": (PRODUCT, replacing(BARRIER, ""), "shared memory"),
    "no barrier after multiplying": (PRODUCT, replacing(BARRIER, "", 1), "race in shared memory"),
    "no barrier before joining": (REDUCTION, replacing(BARRIER, ""), "shared memory"),
    "a barrier for one thread": (MAP, replacing("ret void", ONLY_THREAD_ZERO), "same barrier"),
    "one row too many": (MAP, replacing("icmp slt", "icmp sle"), "out of bounds"),
    "an unclamped line": (PRODUCT, replacing(MINIMUM, r"add \1, 0"), "out of bounds"),
    "too little shared memory": (REDUCTION, replacing(r"global \[\d+", "global [64"), "bounds"),
    "a false promise": (MAP, replacing(r"align 2\n", "align 16\n"), "out of alignment"),
    "threads that share work": (MAP, replacing(", 255", ", 254"), "race in global memory"),
    "no barrier between parts": (ROWS, replacing(BARRIER, ""), "shared memory"),
    "a wait for too few copies": (MATRIX, replacing(WAIT, "wait.group(i32 2)", 1), "still filling"),
    "no last wait": (MATRIX, replacing(WAIT, "wait.group(i32 1)", 2), "still filling"),
    "no barrier after a wait": (MATRIX, replacing(BARRIER, "", 1), "shared memory"),
    "a copy beyond the edge": (MATRIX, replacing(COPY, r"\1, i32 16)", 3), "out of bounds"),
    "rows in the same banks": (MATRIX, unswizzled, "conflict between banks"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_fault_is_caught(name):
    program, mutate, fault = MUTANTS[name]
    with pytest.raises(Fault, match=fault):
        simulate(*PROGRAMS[program](), mutate=mutate)
    simulate(*PROGRAMS[program]())
