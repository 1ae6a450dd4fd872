"""The kernel of matrix instructions has the interpreter's bits, in simulated warps."""

import re
from dataclasses import replace

import numpy as np
import pytest
from backends.gpu.kernels import simulator
from backends.gpu.kernels.matrix_cases import (
    ODD_SIZES,
    UNITS,
    MatrixCase,
    at_the_edges,
    every_form,
    formats_of,
    laid_out,
    layers,
)
from backends.gpu.kernels.programs import assert_equals_interpreter
from backends.gpu.kernels.simulator import planned, simulate
from backends.gpu.kernels.toolchains import accepted, compiled

import narrowcast as nc
from narrowcast.backends.gpu.schedule import tiles
from narrowcast.backends.gpu.schedule.kernels import GpuDotKernel, GpuMatrixKernel
from narrowcast.backends.gpu.schedule.matrices import tiles_of
from narrowcast.targets import find_target

SMALL = MatrixCase("bf16", "nn", 24, 264, 40)


def products_in(program, target):
    kernels = planned(*program, target=target)[1].kernels
    return [x for x in kernels if isinstance(x, GpuMatrixKernel | GpuDotKernel)]


def check(program, target):
    function, *arguments = program
    assert {type(x) for x in products_in(program, target)} == {GpuMatrixKernel}
    assert_equals_interpreter(simulate(*program, target=target), function, arguments)


def forms():
    """f16 differs from bf16 only in its intrinsic, so its smallest tile is enough."""
    quick = [("gfx942", "bf16-tt-136-264-120"), ("sm_90", "bf16-nt-136-264-200")]
    for target in ("sm_90", "gfx942"):
        for case in every_form(formats_of(target)):
            is_quick = (target, str(case)) in quick or (case.rows < 64 and case.layout == "tn")
            if case.fmt != "f16" or case.rows < 64:
                yield pytest.param(target, case, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("target", "case"), list(forms()), ids=str)
def test_every_tile_in_every_layout(target, case):
    check(case.program(UNITS[target]), target)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_those_are_all_the_forms(target):
    record = find_target(target)
    cases = every_form(formats_of(target))
    found = [x for case in cases for x in products_in(case.program(UNITS[target]), target)]
    assert {(x.instruction, x.tile, x.a.along_depth, x.b.along_depth) for x in found} == {
        (instruction, tile, a, b)
        for instruction in record.matrix_instructions
        for tile in tiles_of(record, instruction)
        for a in (False, True)
        for b in (False, True)
    }


@pytest.mark.parametrize("target", ["sm_80", "gfx90a"])
@pytest.mark.parametrize("case", ODD_SIZES, ids=str)
def test_odd_sizes(case, target):
    check(case.program(UNITS[target]), target)


@pytest.mark.parametrize(
    ("target", "fmt"), [*((x, fmt) for x in UNITS for fmt in formats_of(x)), ("sm_90", "f32")]
)
def test_every_edge_of_the_arithmetic(target, fmt):
    check(at_the_edges(UNITS[target], fmt), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_layers(target):
    check(layers(UNITS[target]), target)


def test_a_tail_is_fused_and_a_weight_is_padded_once():
    weight = nc.asarray(np.ones((24, 13)), "bf16").to_bits()
    weight.flags.writeable = False

    def layer(x):
        return np.tanh(nc.matmul(x, nc.from_bits(weight, "bf16"), accumulate="h100") + 1)

    assert len(planned(layer, SMALL._replace(depth=24).program("h100")[1])[1].launches) == 1


@pytest.mark.parametrize("mode", ["pedantic", "default", "fast"])
@pytest.mark.parametrize(
    ("unit", "fmt", "target", "method"),
    [
        ("h100", "bf16", "sm_90", "matrix instructions"),
        ("b200", "f16", "sm_90", "matrix instructions"),  # Their rules are equal.
        ("h100", "f32", "sm_100", "matrix instructions"),
        ("a100", "bf16", "sm_90", "emulated unit"),
        ("h100", "bf16", "sm_80", "emulated unit"),
        ("h100", "f16", "sm_75", "emulated unit"),
        ("h100", "bf16", "gfx942", "emulated unit"),
        ("h100:f16", "f16", "sm_90", "emulated unit"),
        ("h100:wmma", "tf32", "sm_90", "emulated unit"),
        ("h100", "e4m3fn", "sm_90", "emulated unit"),
        ("mi200:older_mfma", "bf16", "gfx90a", "emulated unit"),
    ],
)
def test_a_unit_takes_an_instruction_only_with_its_own_rule(unit, fmt, target, method, mode):
    function, *arguments = SMALL._replace(fmt=fmt).program(unit)
    with nc.math_mode(mode):
        assert f"method=[{method}]" in nc.jit(function).lower(*arguments, target=target).graph


@pytest.mark.parametrize(
    ("mode", "fmt", "target", "method"),
    [
        ("default", "bf16", "gfx942", "matrix instructions"),
        ("default", "e4m3fn", "gfx942", "matrix instructions"),
        ("default", "f32", "gfx942", "tiles"),
        ("pedantic", "bf16", "gfx942", "tiles"),
        ("default", "f16", "gfx90a", "tiles"),  # It would flush subnormals.
        ("fast", "f16", "gfx90a", "matrix instructions"),
        ("fast:bf16", "f32", "gfx942", "matrix instructions"),
        ("default", "bf16", "gfx1100", "tiles"),
    ],
)
def test_other_products_take_one_where_the_mode_allows(mode, fmt, target, method):
    a, b = (nc.asarray(np.random.default_rng(n).integers(-3, 4, (24, 24)), fmt) for n in (0, 1))

    def function(a, b):
        return (nc.matmul(a, b, dtype="f32"),)

    with nc.math_mode(mode):
        assert f"method=[{method}]" in nc.jit(function).lower(a, b, target=target).graph
        assert_equals_interpreter(simulate(function, a, b, target=target), function, (a, b))


@pytest.mark.parametrize("layout", ["nn", "nt"])
@pytest.mark.parametrize("formats", [("bf16", "f16"), ("e4m3fn", "e4m3fn"), ("bf16", "bf16")])
def test_a_long_row_keeps_the_plan_of_a_reduction(formats, layout):
    """Whether it is one depends on the strides, which are known only after the plan is made."""
    values = np.random.default_rng(0).integers(-3, 4, (300, 9))
    a, b = map(laid_out, map(nc.asarray, (values.T[:1], values), formats), layout)

    def function(a, b):
        return (nc.matmul(a, b, dtype="f32"),)

    with nc.math_mode("default"):
        assert_equals_interpreter(simulate(function, a, b, target="gfx942"), function, (a, b))


def test_other_sizes_share_the_kernel():
    larger = SMALL._replace(rows=56, depth=1000, columns=8)
    assert products_in(SMALL.program("h100"), "sm_90") == products_in(
        larger.program("h100"), "sm_90"
    )


@pytest.mark.parametrize(("target", "part"), [("gfx942", "a"), ("gfx942", "c"), ("sm_90", "b")])
def test_the_simulator_does_not_take_its_layouts_from_the_record(target, part, monkeypatch):
    record = find_target(target)
    instruction = record.matrix_instructions[0]
    fragment = getattr(instruction, part)
    first, second, third, fourth = fragment.elements
    swapped = (third, fourth, first, second)
    if target == "gfx942":
        swapped = tuple((4 * x, 4 * y) for x, y in fragment.elements)
        fragment = fragment._replace(outer=tuple(x // 4 for x in fragment.outer))
    wrong = instruction._replace(**{part: fragment._replace(elements=swapped)})
    monkeypatch.setattr(
        simulator, "find_target", lambda _: replace(record, matrix_instructions=(wrong,))
    )
    with pytest.raises(AssertionError, match="differ"):
        check(SMALL.program(UNITS[target]), target)


@pytest.mark.parametrize(
    ("target", "fmt"),
    [
        *(pytest.param(x, "bf16", marks=pytest.mark.thorough) for x in ("sm_90", "gfx942")),
        *(
            pytest.param(*words.split(), marks=pytest.mark.slow)
            for words in ("sm_80 f16", "sm_90 tf32", "sm_120 bf16", "gfx90a f16")
        ),
    ],
)
def test_the_vendors_tools_accept_every_form_without_spills(target, fmt, tmp_path):
    unit = find_target(target).matrix_instructions[0].unit
    programs = [case.program(unit) for case in every_form([fmt])]
    if target.startswith("sm_"):
        report = accepted(compiled(programs, target), target, tmp_path, "-v")
        assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}
    else:
        code = compiled(programs, target)
        accepted(code, target, tmp_path)
        assert set(re.findall(rb"\.vgpr_spill_count(.)", code, re.DOTALL)) == {b"\0"}


def test_a_large_product_copies_and_reads_whole_vectors(monkeypatch):
    """For a trip of the loop: 12 copies, 32 reads of shared memory and 128 instructions."""
    monkeypatch.setattr(tiles, "ENOUGH_BLOCKS", 128)
    x = nc.from_bits(np.zeros((8192, 8192), np.uint16), "bf16")
    ptx = nc.jit(lambda a, b: nc.matmul(a, b, accumulate="h100")).lower(x, x, target="sm_90").asm
    (loop,) = (block for block in re.split(r"\n\$L\w+:", ptx) if "mma.sync" in block)
    names = ("cp.async.cg", "ldmatrix", "mma.sync", "bar.sync", "ld.global", "ld.shared", ".local")
    assert [loop.count(name) for name in names] == [12, 32, 128, 1, 0, 0, 0]
