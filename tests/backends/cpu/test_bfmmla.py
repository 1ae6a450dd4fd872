"""Arm's matrix instruction: it has the interpreter's bits under qemu. A wrong one is not used."""

from dataclasses import replace

import c_programs
import numpy as np
import pytest
from bits import assert_same_bits, run_on
from unit_cases import UnitCase

import narrowcast as nc
from narrowcast.backends.cpu import probe
from narrowcast.backends.cpu.build import load_kernel
from narrowcast.backends.cpu.codegen.dot import bfmmla
from narrowcast.backends.llvm.legalize import from_memory
from narrowcast.formats import BFLOAT16
from narrowcast.targets import host

ARM, TARGET = UnitCase("arm", "bf16"), "aarch64+bf16"


def product(a, b):
    return nc.matmul(a, b, dtype="f32")


def promised(a, b):
    """What the manual says of `default` mode: the unit within each block of the written order."""
    a, b = a.astype("bf16"), b.astype("bf16")
    starts = range(0, a.shape[-1], 256)
    return sum(ARM.product(a[..., at : at + 256], b[..., at : at + 256, :]) for at in starts)


def interpreted(function, *arguments):
    return nc.jit(function, device="reference")(*arguments)


def check_under_qemu(folder, *cases):
    calls = []
    for function, oracle, *arguments in cases:
        arguments = [x.copy(order="C") for x in arguments]
        lowered = nc.jit(function).lower(*arguments, target=TARGET)
        assert "method=[bfmmla]" in lowered.graph
        calls.append((lowered, arguments, [interpreted(oracle, *arguments)]))
    results = c_programs.call_from_c(TARGET, folder, calls)
    for (status, [result]), (*_, [expected]) in zip(results, calls, strict=True):
        assert status == 0
        assert_same_bits(result, expected)


def adding_to_nearest(totals, a, b):
    """In place of the instruction: the right terms, by fused multiply-adds."""
    a, b = (from_memory(x, BFLOAT16) for x in (a, b))
    for k in range(4):
        totals = a.shuffle([k, k, k + 4, k + 4]).intrinsic("fma", b.shuffle([k, k + 4] * 2), totals)
    return totals


@pytest.fixture
def wrong_instruction(monkeypatch, tmp_path):
    """No kernel that was made with it may outlive the test."""
    monkeypatch.setattr(bfmmla, "multiply_add", adding_to_nearest)
    monkeypatch.setenv("NARROWCAST_CACHE_DIR", str(tmp_path / "kernels"))
    probe._is_sound.cache_clear()
    yield
    probe._is_sound.cache_clear()
    load_kernel.cache_clear()


def test_where_it_is_chosen():
    def method(function, *shapes, fmt="bf16", target=TARGET):
        arguments = [nc.asarray(np.ones(shape), fmt) for shape in shapes]
        return nc.jit(function).lower(*arguments, target=target).graph.split("method=[")[1][:6]

    square = (8, 8), (8, 8)
    assert method(product, *square) == method(product, *square, fmt="e5m2") == "bfmmla"
    assert method(nc.conv, (1, 8, 9), (8, 8, 3)) == "bfmmla"
    assert method(product, (8,), (8, 8)) == "single"
    assert method(product, *square, fmt="f16") == method(product, *square, target="aarch64")
    with nc.math_mode("pedantic"):
        assert (method(product, *square), method(ARM.product, *square)) == ("tiles]", "bfmmla")


@pytest.mark.thorough
def test_its_bits_at_every_edge(tmp_path):
    a, b, _ = ARM.operands(11, 261, 13)
    weights = b[1]
    check_under_qemu(
        tmp_path,
        (product, promised, a, b),
        (ARM.product, ARM.product, a, b),
        (lambda a: product(a, weights), lambda a: promised(a, weights), a[1]),
    )


@pytest.mark.slow
def test_its_bits_in_every_layout_and_size(tmp_path):
    cases = []
    for rows, depth, columns in [(2, 1, 2), (9, 2, 3), (270, 7, 17), (3, 515, 530), (40, 256, 2)]:
        a, b, _ = (x[1] for x in ARM.operands(rows, depth, columns))
        cases += [(product, promised, a, b), (ARM.product, ARM.product, a, b)]
        cases += [(lambda a, b: product(a.T, b.T), lambda a, b: promised(a.T, b.T), a.T, b.T)]
    a, b, _ = UnitCase("h100", "e4m3fn").operands(5, 70, 9)
    check_under_qemu(tmp_path, *cases, (product, promised, a, b))


@pytest.mark.thorough
def test_an_exported_object_does_without_a_wrong_instruction(wrong_instruction, tmp_path):
    def written(a, b):
        with nc.math_mode("pedantic"):
            return product(a, b)

    a, b, _ = ARM.operands(3, 261, 9)
    check_under_qemu(tmp_path, (product, written, a, b), (ARM.product, ARM.product, a, b))


def test_a_host_with_a_wrong_instruction_warns_once(wrong_instruction):
    target = replace(host(), vector_bytes=16, multiplies_pairs=False, multiplies_matrices=True)
    a, b, _ = ARM.operands(3, 21, 9)
    with pytest.warns(
        RuntimeWarning, match=f"bfmmla .* Please report this, with: {target.cpu}"
    ) as told:
        results = [run_on(target, function, a, b) for function in (product, ARM.product)]
    assert len(told) == 1
    assert_same_bits(results[0], interpreted(product, a, b))
    assert_same_bits(results[1], interpreted(ARM.product, a, b))
