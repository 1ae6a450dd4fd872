"""A target's assembly has the native instructions that are exact, and none that is not."""

import re

import numpy as np
import pytest
from backends.gpu.kernels.toolchains import accepted
from c_programs import call_from_c
from instruction_programs import arithmetic, assert_all_same, conversions, interpreted

import narrowcast as nc
from narrowcast.targets import GPUS


def assembly(function, target, *formats):
    arguments = [nc.asarray(np.ones(4096), fmt) for fmt in formats]
    return nc.jit(function).lower(*arguments, target=target).asm


@pytest.mark.parametrize(
    ("source", "result", "instruction", "having", "lacking"),
    [
        ("f32", "f16", "vcvtps2ph", "x86-64-v3 x86-64-v4", "x86-64 x86-64-v2"),
        ("f32", "f16", "fcvtn", "aarch64 aarch64+bf16", ""),
        ("f32", "f16", r"cvt\.rn\.f16(x2)?\.f32", "sm_75 sm_80 sm_120", ""),
        ("f32", "f16", "v_cvt(_pk)?_f16_f32", "gfx90a gfx942 gfx950 gfx1201", ""),
        ("f32", "bf16", "bfcvtn", "aarch64+bf16", "aarch64"),
        ("f32", "bf16", "vcvtneps2bf16", "", "host x86-64-v4"),  # It flushes subnormals.
        ("f32", "bf16", r"cvt\.rn\.bf16x2\.f32", "sm_80 sm_89 sm_90", "sm_75"),
        ("f32", "bf16", "v_cvt_pk_bf16_f32", "gfx950 gfx1250", "gfx90a gfx942 gfx1201"),
        ("f64", "f16", r"cvt\.rn\.f16\.f64", "sm_75 sm_90", ""),
        ("f64", "bf16", r"cvt\.rn\.bf16\.f64", "sm_90 sm_100", "sm_80 sm_89"),
        ("f32", "e4m3fn", r"cvt\.rn\.satfinite\.e4m3x2\.f32", "sm_89 sm_90 sm_121", "sm_80 sm_88"),
        ("f32", "e5m2", r"cvt\.rn\.satfinite\.e5m2x2\.f32", "sm_89 sm_90", "sm_87"),
        ("e4m3fn", "f32", r"cvt\.rn\.f16x2\.e4m3x2", "sm_89 sm_90", "sm_86"),
    ],
)
def test_conversions(source, result, instruction, having, lacking):
    targets = [*having.split(), *lacking.split()]
    texts = {target: assembly(lambda x: x.astype(result), target, source) for target in targets}
    assert [target for target in targets if re.search(instruction, texts[target])] == having.split()
    assert not any(re.search("__trunc|__extend", text) for text in texts.values())


@pytest.mark.parametrize(
    ("fmt", "target", "instructions"),
    [
        ("f16", "sm_75", "add.rn.f16x2 fma.rn.f16x2 mul.rn.f16x2 sub.rn.f16x2"),
        ("bf16", "sm_80", "fma.rn.bf16x2"),
        ("bf16", "sm_90", "add.rn.bf16x2 fma.rn.bf16x2 mul.rn.bf16x2 sub.rn.bf16x2"),
    ],
)
def test_a_chain_stays_in_packed_pairs(fmt, target, instructions):
    """With `.rn` written, ptxas fuses nothing."""
    text = assembly(lambda a, b, c: nc.fma(a * b + c, a - b, a) * 3, target, fmt, fmt, fmt)
    found = set(re.findall(r"^\s+(\w+\.\S*f(?:16|32|64)\S*)", text, re.MULTILINE))
    assert sorted(found) == instructions.split()


@pytest.mark.parametrize("target", ["gfx90a", "gfx950", "gfx1100", "gfx1250"])
def test_amd_conversions_are_not_merged_with_arithmetic(target):
    def function(x, y, half):
        return (x * y).astype("f16"), (x * y).astype("bf16"), 1 / half, np.sqrt(half)

    text = assembly(function, target, "f32", "f32", "f16")
    assert not re.search("v_fma_mix(lo|hi)|v_(rcp|sqrt|rsq)_b?f16", text)


@pytest.mark.parametrize("target", [x.name for x in GPUS if x.dialect != "spirv"])
def test_every_card_assembles_its_instructions(target, tmp_path):
    def function(x, doubles):
        narrow = [x.astype(fmt) for fmt in ("f16", "bf16", "e4m3fn", "e5m2")]
        chains = [nc.fma(y * y - y, y, y) + doubles.astype(y.dtype) for y in narrow]
        return sum(y.astype("f32") for y in chains)

    # AMD keeps a value that all threads share in another kind of register.
    arrays, shared = (np.ones(4096, "f4"), np.ones(4096)), (np.float32(1), np.ones(()))
    both = nc.jit(lambda arrays, shared: (function(*arrays), function(*shared)))
    accepted(both.lower(arrays, shared, target=target).object, target, tmp_path)


@pytest.mark.parametrize(
    "random_count", [200_000, pytest.param(2**24, marks=pytest.mark.slow)], ids=["some", "many"]
)
def test_the_bfloat16_conversion_of_arm_under_emulation(random_count, tmp_path):
    programs = [conversions("bf16", random_count), arithmetic("bf16")]
    calls = [
        (nc.jit(f).lower(*given, target="aarch64+bf16"), given, interpreted(f, *given))
        for f, *given in programs
    ]
    outcomes = call_from_c("aarch64+bf16", tmp_path, calls)
    for (lowered, _, expected), (status, results) in zip(calls, outcomes, strict=True):
        assert status == 0 and "bfcvt" in lowered.asm
        assert_all_same(results, expected)
