"""Whole programs as StableHLO give the interpreter's bits."""

import json

import numpy as np
import pytest
from bits import assert_same_bits
from onnx import TensorProto, helper
from onnx_models import MINILM, relative_error
from paths import ROOT
from random_programs import random_program
from stablehlo_runners import check, on_reference, on_xla, without_tiny_values
from target_programs import CASES, finite

import narrowcast as nc


@pytest.fixture(autouse=True)
def pedantic():
    with nc.math_mode("pedantic"):
        yield


def cases(is_quick):
    marks = {True: (), False: pytest.mark.slow}
    chosen = [pytest.param(case, marks=marks[is_quick(case)]) for case in CASES]
    return pytest.mark.parametrize("case", chosen, ids=str)


@cases(lambda case: case.format == "bf16" or case.program in ("chain", "loop"))
def test_the_programs_of_every_target_on_xla(case):
    check(on_xla, case.function, *map(without_tiny_values, case.arguments))


@cases(lambda case: case.program in ("branch", "loop") or str(case) == "chain-bf16")
def test_the_programs_of_every_target_with_their_subnormals(case):
    check(on_reference, case.function, *case.arguments)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))]
)
def test_random_programs(seed):
    program, arguments = random_program(seed)
    check(on_xla, program, *map(without_tiny_values, arguments))


@pytest.mark.parametrize("fmt", ["bf16", "e4m3fn", nc.Format(6, 5)], ids=str)
def test_the_default_mode_uses_the_operations_that_a_compiler_knows(fmt):
    def function(a, b):
        return a @ b, a.sum(-1), nc.matmul(a, b.astype("f32")), nc.sum(a, 0, accumulate="bf16")

    generator = np.random.default_rng(0)  # Sums of small whole numbers are exact in any order.
    a, b = (nc.asarray(generator.integers(-2, 3, x), fmt) for x in [(2, 5, 300), (2, 300, 7)])
    with nc.math_mode("default"):
        text = nc.jit(function).lower(a, b).stablehlo
        check(on_xla, function, a, b)
    counts = [text.count(f"stablehlo.{op}") for op in ("dot_general", 'reduce"', "while")]
    assert counts == [2, 1, 1]
    assert "dot_general" not in nc.jit(function).lower(a, b).stablehlo


@pytest.mark.parametrize("fmt", ["bf16", "f32"])
def test_a_nan_survives_beside_a_large_sum_or_product(fmt):
    """XLA hands these to a library, with their neighbours."""

    def function(x, w):
        return np.maximum(x, 0).sum(1), np.minimum(x, w[0]).sum(1), np.maximum(x @ w, 0)

    x, w = np.random.default_rng(0).integers(-2, 3, (2, 256, 256)).astype("f4")
    x[3, 5] = np.nan
    with nc.math_mode("default"):
        check(on_xla, function, nc.asarray(x[:64], fmt), nc.asarray(w, fmt))


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_the_fast_mode_rounds_the_operands_of_a_product(precision):
    a = np.random.default_rng(0).normal(size=(5, 5)).astype("f4")
    with nc.math_mode("fast", precision=precision):
        check(on_xla, lambda a, b: (a @ b,), a, np.eye(5, dtype="f4"))


def test_several_blocks_and_other_accumulators():
    def function(x, a, b):
        return (
            *(x.sum(1), np.prod(1 + x / 64, 1), nc.sum(a, 1, accumulate="f32")),
            *(a @ b, nc.matmul(a, b, accumulate="f32"), nc.matmul(a, b, accumulate="bf16")),
            *(nc.cumsum(a, 1, accumulate="e5m2"), a[:, :0] @ b[:0], a[:, :0].sum(1)),
        )

    generator = np.random.default_rng(0)
    x, b = (generator.normal(size=shape).astype("f4") for shape in [(2, 8200), (520, 3)])
    check(on_xla, function, x, generator.normal(size=(2, 520)), b)


def test_loops_that_never_run_and_empty_arrays():
    def function(x):
        last, rows = nc.scan(lambda carry, row: (carry + row, carry), x[0], x[:0])
        never = nc.while_loop(lambda y: y.max() > 1000, lambda y: y / 2, x)
        return last, rows, never, np.concatenate([x[:0], x[::-2]]), np.sort(x[:, :0])

    check(on_xla, function, without_tiny_values(finite("bf16", 5, 3)))


def test_an_index_out_of_range_is_clamped():
    x, indices = np.arange(5, dtype="f4"), np.array([-1, 5, -6, 2**40])
    text = nc.jit(lambda x, indices: x[indices]).lower(x, indices).stablehlo
    assert on_xla(text, [x, indices])[0].tolist() == [4, 4, 0, 4]


def test_a_name_stays_text():
    name = 'first\n  func.return %0 : tensor<2xf32>\r"\0é'
    x, y = (helper.make_tensor_value_info(each, TensorProto.FLOAT, [2]) for each in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"], name)], "g", [x], [y])
    given = np.array([1, -2], "f4")
    text = nc.onnx.load(helper.make_model(graph)).lower({"x": given}).stablehlo
    (comment,) = [line for line in text.splitlines() if "first" in line]
    assert "func.return" in comment and text.isascii()
    assert on_xla(text, [given])[0].tolist() == [-1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "fmt"), [("pedantic", "bf16"), ("default", "f32")])
def test_minilm(mode, fmt):
    sentences = json.loads((ROOT / "examples" / "sentences.json").read_text())
    model = nc.narrow(nc.onnx.load(MINILM), fmt)
    feeds = {name: np.array(sentences[name])[:2, :6] for name in model.inputs}
    with nc.math_mode(mode):
        (actual,) = on_xla(model.lower(feeds).stablehlo, feeds.values())
        expected = model(feeds)["last_hidden_state"]
    if mode == "pedantic":
        assert_same_bits(actual, expected)
    else:
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("dtype", ["bf16", "e8m0fnu", "e2m3fn", "binary8p3se", "int4", "uint8"])
def test_sums_and_lookups_in_types_with_few_values(dtype):
    def function(x, indices):
        lowest, replaced = x.copy(), x.copy()
        np.minimum.at(lowest, indices, x[::-1])
        replaced[indices] = x
        running = nc.scan(lambda carry, row: (np.maximum(carry, row), carry), x[0], x)
        narrow = {"accumulate": x.dtype} if isinstance(x.dtype, nc.Format) else {}
        return (
            *(lowest, replaced, *running, np.minimum.accumulate(x), np.cumprod(x, 1), x.min(0)),
            *(nc.sum(x, 0, **narrow), nc.sum(x[:0], 0, **narrow), nc.matmul(x, x.T, **narrow)),
            *(x @ x.T, np.lib.stride_tricks.sliding_window_view(x, 2, 0)),
        )

    x = nc.asarray(np.random.default_rng(0).uniform(0.3, 5, (4, 3))).astype(dtype)
    check(on_reference, function, x, np.array([1, 3, 1, -1]))


def test_a_function_with_no_results_or_no_arguments():
    assert on_xla(nc.jit(lambda x: ()).lower(1.0).stablehlo, [np.float64(1)]) == []
    check(on_xla, lambda: (nc.arange(3, 40, dtype="int32") * 2,))
