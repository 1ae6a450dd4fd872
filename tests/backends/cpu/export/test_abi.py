"""An exported function, as a C program sees it."""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import tools
from bits import assert_same_bits
from c_programs import MACHINES, build_and_run, call_from_c, can_run, clang, output_of, save

import narrowcast as nc
from narrowcast.backends.c_names import LIBRARY_FUNCTIONS
from narrowcast.backends.cpu.export import module

ONE_OF_EACH_ABI = ["x86-64", "aarch64", "ppc64le", "riscv64"]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
SCALARS = [
    *(np.array(-3).astype(dtype) for dtype in INTEGERS),
    *(nc.asarray(-1.5, fmt) for fmt in ("e4m3fn", "bf16", "f16", "tf32", nc.Format(8, 30))),
    *(np.array(-3, ml_dtypes.int4), np.array(True), np.array(-2.5, np.float32), -0.1, -7),
    nc.asarray(-1.5, nc.Format(9, 22)),  # A code of 32 bits, with the top one set.
]
"""Every top bit is set, and there are more of them than any ABI has registers."""
TABLE = np.arange(30, dtype=np.float32).reshape(10, 3)


def doubled(*scalars):
    return [(x + x, x.astype("f64")) for x in scalars]


@pytest.mark.parametrize("target", ONE_OF_EACH_ABI)
def test_scalars_pass_by_value(target, tmp_path):
    expected = [x for pair in nc.jit(doubled, device="reference")(*SCALARS) for x in pair]
    lowered = nc.jit(doubled).lower(*SCALARS, target=target)
    [(status, results)] = call_from_c(target, tmp_path, [(lowered, SCALARS, expected)])
    assert status == 0
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("target", MACHINES)
def test_integers_are_extended_as_clang_extends_them(target, tmp_path):
    lowered = nc.jit(doubled).lower(*SCALARS, target=target)
    (tmp_path / "f.c").write_text(
        f"{lowered.header}\nvoid (*f)(void) = (void (*)(void))nc_doubled;"
    )
    theirs = clang(target, "-S", "-emit-llvm", "-o", "-", tmp_path / "f.c").decode()

    def signature(text):
        line = re.search(r"^(?:define|declare) (.*@nc_doubled\(.*)\)", text, re.MULTILINE)[1]
        return re.sub(r" noundef|dso_local | %[\w.]+", "", line)

    assert signature(lowered.llvm) == signature(theirs)


@pytest.mark.parametrize("target", ONE_OF_EACH_ABI)
def test_a_bad_index_gives_the_status_that_the_header_explains(target, tmp_path):
    def pick(x, row, column):
        return np.take(np.take(x, row, 0), column)

    lowered = nc.jit(pick).lower(TABLE, 0, 0, target=target)
    indices = [(9, -3), (10, 0), (0, -4), (2**62, 2**62)]
    calls = [(lowered, [TABLE, *pair], [TABLE[0, 0]]) for pair in indices]
    (fine, [value]), *failures = call_from_c(target, tmp_path, calls)
    assert (fine, float(value)) == (0, 27)
    sizes = dict(re.findall(r"(\d+): into an axis of size (\d+) in .take at ", lowered.header))
    assert [sizes[str(status)] for status, _ in failures] == ["10", "3", "10"]


def test_inputs_are_contiguous_whatever_the_example_was(tmp_path):
    lowered = nc.jit(np.cumsum).lower(np.zeros((3, 20), np.float32).T[::-2], target="x86-64")
    [(_, [result])] = call_from_c("x86-64", tmp_path, [(lowered, [TABLE], [TABLE.ravel()])])
    assert_same_bits(result, TABLE.cumsum())


def test_programs_with_nothing_to_do(tmp_path):
    empty = np.zeros((0, 3), np.float32)
    programs = [(lambda: (), []), (lambda: (TABLE,), []), (lambda x: (x, x.sum(0), x), [empty])]
    calls = [(nc.jit(f).lower(*args, target="x86-64"), args, f(*args)) for f, args in programs]
    for call, (status, results) in zip(calls, call_from_c("x86-64", tmp_path, calls), strict=True):
        assert status == 0
        for actual, wanted in zip(results, call[2], strict=True):
            assert_same_bits(actual, wanted)


def test_a_loop_outlasts_the_pauses_that_python_needs(tmp_path):
    def count(x, trips):
        return nc.fori_loop(0, trips, lambda _, x: x + 1, x), nc.fori_loop(0, trips * 999, step, 0)

    def step(_, total):
        return total + 2

    lowered, expected = nc.jit(count).lower(TABLE, 0, target="x86-64"), [TABLE + 300, 599_400]
    [(_, results)] = call_from_c("x86-64", tmp_path, [(lowered, [TABLE, 300], expected)])
    assert_same_bits(results[0], expected[0])
    assert int(results[1]) == expected[1]


@pytest.mark.skipif(not can_run("x86-64-v3"), reason="too slow to emulate")
def test_threads_may_call_at_once(tmp_path):
    def chances(x):
        return nc.softmax(np.tanh(x[:, None] * x) @ (x[:, None] - x))

    lowered = nc.jit(chances).lower(np.zeros(64, np.float32), target="x86-64-v3")
    (tmp_path / "main.c").write_text("""
        #include <pthread.h>
        #include "c_programs.h"
        #include "f.h"
        static float inputs[4][64], expected[4][F_OUT_SIZE];
        static void *repeat(void *number) {
            float results[F_OUT_SIZE];
            char workspace[F_WORKSPACE_BYTES];
            for (int i = 0; i < 300; i++) {
                assert(f(inputs[(size_t)number], results, workspace) == 0);
                assert(!memcmp(results, expected[(size_t)number], sizeof results));
            }
            return 0;
        }
        int main(void) {
            pthread_t threads[4];
            for (int i = 0; i < 256; i++) inputs[i / 64][i % 64] = i * 0.003f;
            for (int i = 0; i < 4; i++) f(inputs[i], expected[i], guarded(F_WORKSPACE_BYTES));
            for (size_t i = 0; i < 4; i++)
                assert(!pthread_create(threads + i, 0, repeat, (void *)i));
            for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
            puts("done");
        }
    """)
    objects = [save(lowered, tmp_path, "f")]
    assert build_and_run("x86-64-v3", tmp_path / "main.c", objects) == b"done\n"


def everything(x, doubles):
    casts = [doubles.astype(fmt) for fmt in ("f16", "bf16", "e4m3fn")]
    return x @ TABLE.T, nc.fma(doubles, doubles, doubles), np.sort(x), x.astype("f64"), casts


@pytest.mark.parametrize("target", MACHINES)
def test_only_the_entry_is_global_and_only_the_c_library_is_needed(target, tmp_path):
    x = nc.asarray(TABLE, "f16")
    path = save(nc.jit(everything).lower(x, np.ones(9), target=target), tmp_path, "run")
    listing = output_of(tools.program("nm"), path).decode()
    symbols = {line.split()[-1]: line.split()[-2] for line in listing.splitlines()}
    needed = {name for name, kind in symbols.items() if kind == "U"} - {".TOC."}
    assert [name for name, kind in symbols.items() if kind.isupper() and kind != "U"] == ["run"]
    assert needed <= set(LIBRARY_FUNCTIONS)
    assert ("fma" in needed) == (target in ("x86-64", "x86-64-v2"))
    assert "b" not in symbols.values()
    output_of(tools.program("ld.lld-22", "ld.lld"), "-shared", path, "-o", tmp_path / "run.so")


@pytest.mark.parametrize(
    ("target", "fmt", "instructions"),
    [
        ("x86-64-v3", "f16", ["vcvtps2ph", "vcvtph2ps"]),
        ("x86-64-v4", "f16", ["vcvtps2ph", "vcvtph2ps"]),
        ("aarch64", "f16", ["fcvtn", "fcvtl"]),
        ("aarch64+bf16", "bf16", ["bfcvtn"]),
    ],
)
def test_exact_conversions_are_the_hardware_s(target, fmt, instructions):
    assembly = nc.jit(lambda x: x * x).lower(nc.asarray(TABLE, fmt), target=target).asm
    assert all(instruction in assembly for instruction in instructions)


def test_weights_stay_narrow_and_are_stored_once():
    weights = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    model = nc.narrow(lambda x: np.tanh(x @ weights) @ weights, "e4m3fn")
    lowered = model.lower(weights[:8], target="x86-64-v3")
    assert weights.size < len(lowered.object) < 1.5 * weights.size
    assert len(lowered.llvm) < 10 * weights.size and "program.weights = external" in lowered.llvm


@pytest.mark.parametrize(("also_wide", "bytes_each"), [(False, 2), (True, 4)])
def test_a_table_is_narrow_unless_its_rows_are_needed_wide(also_wide, bytes_each, tmp_path):
    table = np.random.default_rng(0).normal(size=(50, 1000)).astype(np.float32)
    table[0, :4] = [np.nan, -np.inf, 1e9, 1e-7]

    def embed(indices, x):
        rows = np.take(nc.asarray(table), indices, axis=1)
        return [rows * x, *[rows] * also_wide]

    model, arguments = nc.narrow(embed, "f16"), (np.array([[0, 1, 2], [3, -1, 3]]), TABLE[:2])
    lowered, expected = model.lower(*arguments, target="x86-64"), model(*arguments)
    [(_, results)] = call_from_c("x86-64", tmp_path, [(lowered, arguments, expected)])
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)
    assert len(lowered.object) // table.size == bytes_each


def test_too_many_weights_are_refused(monkeypatch):
    monkeypatch.setattr(module, "MOST_WEIGHT_BYTES", 100)
    with pytest.raises(nc.Error, match="at most 100 bytes of weights to export; got 128"):
        _ = nc.jit(lambda x: x + TABLE).lower(TABLE).object


class Pair(NamedTuple):
    low: object
    high: object


def test_the_header_names_every_array():
    @nc.jit(static_argnames="axis")
    def split(layers, axis, *rest, scale):
        x = layers[0]["w"] * scale
        return {"range": Pair(x.min(axis), x.max(axis)), "nothing": None}

    arguments = ([{"w": nc.asarray(TABLE, "bf16"), "b": TABLE}], 1, nc.quantize(TABLE, "mxfp4"))
    header = split.lower(*arguments, scale=2.0).header
    assert re.findall(r"^    (.*?)[,)]", header, re.MULTILINE) == [
        "const uint16_t *in_layers_0_w",
        "const float *in_layers_0_b",
        "const uint8_t *in_2_elements",
        "const uint8_t *in_2_scales",
        "double in_scale",
        "uint16_t *out_range_low",
        "uint16_t *out_range_high",
        "void *workspace",
    ]
    assert '"layers.0.w": bfloat16[10, 3], as codes' in header
    assert "#define NC_SPLIT_OUT_RANGE_LOW_SIZE 10\n" in header


@pytest.mark.parametrize("standard", ["c99", "c2x", "c++11", "c++20"])
def test_names_stay_text(standard, tmp_path):
    names = ["int", "class", "errno", "workspace", "a.b", "a_b", "A-B", "a_b_2", "", "é", "9", "\0"]
    names += ["*/ #error", "/*", "x\n#error", "x\\", "??/", "\u202e", "{banner}"]

    def function(**arrays):
        return arrays

    function.__name__ = "*/ #error"
    lowered = nc.jit(function).lower(**dict.fromkeys(names, TABLE))
    assert lowered.header.isascii() and lowered.header.replace("\n", "").isprintable()
    (tmp_path / "f.h").write_text(lowered.header)
    call = f"nc_error({', '.join(['0'] * (2 * len(names) + 1))})"
    includes = '#include <errno.h>\n#include "f.h"\n#include "f.h"\n'
    (tmp_path / "f.c").write_text(f"{includes}int main(void) {{ return {call}; }}\n")
    language = ["-x", standard.rstrip("0129x"), f"-std={standard}"]
    assert b"@nc_error(" in clang("x86-64", *language, "-S", "-emit-llvm", "-o-", tmp_path / "f.c")


@pytest.mark.parametrize(
    "name", ["", "9a", "a b", "f\n", "é", "_start", "int", "class", "fma", "main", "size_t", None]
)
def test_a_name_that_c_cannot_use_is_refused(name):
    with pytest.raises(nc.Error, match=f"expected a.* name.*; got {re.escape(repr(name))}"):
        nc.jit(np.abs).lower(TABLE).named(name)


def test_a_gpu_has_no_header():
    with pytest.raises(nc.Error, match="expected a CPU target for a C header; got sm_90"):
        _ = nc.jit(np.abs).lower(TABLE, target="sm_90").header


@pytest.mark.parametrize("target", ["sm_70", "aarch64+sve", "", 3, ["x86-64"]])
def test_an_unknown_target_lists_the_known_ones(target):
    with pytest.raises(nc.Error, match=r"host, x86-64, .*riscv64, sm_75, .*spirv; got"):
        nc.jit(np.abs).lower(TABLE, target=target)
