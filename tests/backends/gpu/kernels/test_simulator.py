"""The simulator notices each kind of fault, when one is put into a kernel that is right."""

import re

import pytest
from backends.gpu.kernels.programs import PROGRAMS
from backends.gpu.kernels.simulator import Fault, simulate

BARRIER = r"call void @llvm.nvvm.barrier.*"
MINIMUM = r"call i64 @llvm.smin.i64\((.*), i64 .*\)"
PRODUCT, REDUCTION, MAP = "products-bf16-nn-20-600-24", "reductions-bf16-72-200", "misaligned-bf16"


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
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_fault_is_caught(name):
    program, mutate, fault = MUTANTS[name]
    with pytest.raises(Fault, match=fault):
        simulate(*PROGRAMS[program](), mutate=mutate)
    simulate(*PROGRAMS[program]())
