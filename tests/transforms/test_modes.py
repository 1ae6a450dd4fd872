"""Fast mode and its precisions, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from bits import assert_same_bits
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.api.compiling.families import strides_of
from narrowcast.backends.cpu.schedule.program import schedule
from narrowcast.cli import main
from narrowcast.driver.pipeline import prepare
from narrowcast.targets import host

BF16 = ml_dtypes.bfloat16
GENERATOR = np.random.default_rng(8)
A, B, C = GENERATOR.normal(size=(3, 500)).astype(np.float32)
BIG = nc.asarray([256.0], "bf16")


def chain(a, b, c):
    return ((a * b + c) * (a - b) + a) * b


def fast(function, *arguments, precision=None, device=None):
    with nc.math_mode("fast", precision=precision):
        return nc.jit(function, device=device)(*arguments)


def rounded(x, precision):
    """TF32 is the top 19 bits of float32, to nearest even."""
    if precision == "tf32":
        bits = x.view(np.uint32)
        return ((bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000).view(np.float32)
    return x.astype({"bf16": BF16, "f16": np.float16}[precision]).astype(np.float32)


def few_bits(*shape):
    """Values of 13 bits, which every precision has to round."""
    return GENERATOR.integers(2**12, 2**13, shape).astype(np.float32) / 2**12


@pytest.mark.parametrize("dtype", [BF16, np.float16, ml_dtypes.float8_e4m3fn])
def test_a_fused_chain_is_float32_rounded_once(dtype):
    narrow = [x.astype(dtype) for x in (A, B, C)]
    result = fast(chain, *narrow)
    assert result.dtype == dtype
    assert_same_bits(result, chain(*(x.astype(np.float32) for x in narrow)).astype(dtype))
    assert_same_bits(nc.jit(chain)(*narrow), chain(*narrow))


def test_a_value_in_a_buffer_is_narrow():
    def twice(x):
        y = x + 1
        return y, y - x

    assert [float(x[0]) for x in fast(twice, BIG)] == [256, 0]
    assert fast(lambda x: (x + 1) - x, BIG)[0] == 1


@pytest.mark.parametrize(
    "written",
    [
        lambda y: y.astype("bf16"),
        lambda y: nc.cast(y, "bf16"),
        lambda y: y.astype("f32"),
        lambda y: y.astype("f32").astype("bf16"),
        lambda y: y.reshape(1, 1).astype("bf16").reshape(1),
    ],
)
def test_a_written_cast_still_happens(written):
    assert fast(lambda x: written(x + 1) - x, BIG)[0] == 0


def test_a_written_cast_is_not_mistaken_for_the_rounding_of_a_product():
    def both(x):
        ones = np.ones((2, 1), BF16)
        return nc.matmul(x, ones, dtype="f32").astype("bf16") - 256

    assert fast(both, nc.asarray([[256, 1]], "bf16"))[0, 0] == 0
    assert fast(lambda x: x @ np.ones((2, 1), BF16) - 256, nc.asarray([[256, 1]], "bf16")) == 1


@pytest.mark.parametrize("other", ["pedantic", "default"])
def test_an_operation_from_another_mode_keeps_its_roundings(other):
    def producer(x):
        with nc.math_mode(other):
            y = x + 1
        return y - x

    def reader(x):
        y = x + 1
        with nc.math_mode(other):
            return y - x

    assert fast(producer, BIG)[0] == fast(reader, BIG)[0] == 0


def test_an_operation_that_depends_on_the_format_reads_a_rounded_value():
    x = nc.asarray([300.0], "f16")
    assert fast(lambda x: np.nan_to_num(x * x), x)[0] == 65504
    assert fast(lambda x: np.isinf(x * x), x)[0]
    assert fast(lambda x: np.nextafter(x + 1, x * 2), BIG)[0] == 258


def test_reductions_and_functions_read_and_give_float32():
    a, b = A[:8].astype(BF16), B[:8].astype(BF16)
    products = a.astype(np.float64) * b.astype(np.float64)
    total = fast(lambda a, b: nc.sum(a * b, dtype="f32"), a, b)
    np.testing.assert_allclose(total, products.sum(), atol=1e-6)
    small = nc.asarray([2.0**-10], "bf16")
    assert fast(lambda x: np.exp(x) - 1, small)[0] == 2.0**-10


def test_one_operation_alone_still_rounds_once():
    a, b, c = (nc.asarray([x], "bf16") for x in (17.0, 17.0, 2.0**-30))
    assert fast(nc.fma, a, b, c)[0] == 290


def test_the_mode_of_a_node_outlasts_the_block_and_the_transformations():
    def inner(x):
        with nc.math_mode("fast"):
            return (x + 1) - x

    assert nc.jit(inner)(BIG)[0] == 1
    assert nc.vmap(inner)(BIG)[0] == 1
    assert nc.narrow(inner, "bf16")(np.float32([256]))[0] == 1
    assert nc.jit(lambda x: nc.cond(x[0] > 0, inner, lambda x: x, x))(BIG)[0] == 1


def test_narrow_still_rounds_its_inputs_and_outputs():
    with nc.math_mode("fast"):
        assert nc.narrow(lambda x: x - 256, "bf16")(np.float32([257]))[0] == 0
        assert nc.narrow(lambda x: x + 1, "bf16")(np.float32([256]))[0] == 256


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("precision", ["tf32", "bf16", "f16"])
def test_products_round_their_float32_operands(precision, device):
    a, diagonal = few_bits(5, 20), few_bits(20)
    b, expected = np.diag(diagonal), rounded(a, precision) * rounded(diagonal, precision)
    assert not np.array_equal(expected, a * diagonal)

    def products(a, b):
        image = a.T.reshape(1, 20, 5)
        return a @ b, a @ np.diag(diagonal), nc.conv(image, b[..., None])[0].T

    for result in fast(products, a, b, precision=precision, device=device):
        assert result.dtype == np.float32
        assert_same_bits(result, expected)


def test_a_precision_leaves_other_formats_and_accumulators_alone():
    a, b = few_bits(3, 1), few_bits(1, 3)

    def others(a, b):
        wide = a.astype("f64") @ b.astype("f64")
        return wide, nc.matmul(a, b, dtype="f64"), a.astype("f16") @ b.astype("f16")

    for result, expected in zip(
        fast(others, a, b, precision="bf16"), others(*map(nc.asarray, (a, b))), strict=True
    ):
        assert_same_bits(result, expected)


def test_each_precision_has_its_own_program_and_weights():
    a, w = few_bits(4, 1), few_bits(1, 40)
    product = nc.jit(lambda a: a @ w)
    for precision in ["tf32", "bf16", None, "f16", "tf32"]:
        with nc.math_mode("fast", precision=precision):
            expected = rounded(a, precision) * rounded(w, precision) if precision else a * w
            assert_same_bits(product(a), expected)


def test_a_precision_reaches_gradients_batches_narrow_and_verify():
    a, w = few_bits(1, 1), few_bits(1, 40)

    def product(a):
        with nc.math_mode("fast:bf16"):
            return a @ w

    expected = rounded(a, "bf16") * rounded(w, "bf16")
    assert_same_bits(nc.vmap(product)(a[None])[0], expected)
    assert_same_bits(nc.narrow(product, "f16", keep=["matmul"])(a), expected)
    assert_same_bits(nc.grad(lambda a: product(a)[0, 3])(a), rounded(w, "bf16")[:, 3:4])
    with nc.math_mode("fast:bf16"):
        report = nc.verify(lambda a: a @ w, (a,), "bf16", metric="l2")
    # The wide run has rounded its operands too, so only the result's rounding is left.
    error = np.linalg.norm(rounded(expected, "bf16") - expected) / np.linalg.norm(expected)
    assert report.error == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize(
    ("mode", "precision", "message"),
    [
        ("default", "tf32", "'fast' with a precision"),
        ("pedantic:tf32", None, "'fast' with a precision"),
        ("fast", "e5m2", "tf32, bf16, f16"),
        ("fast:", None, "unknown format"),
        ("fast:tf32", "bf16", "one precision"),
        ("loose", None, "pedantic, default, fast"),
        (None, None, "pedantic, default, fast"),
    ],
)
def test_a_bad_mode_is_refused(mode, precision, message):
    with pytest.raises(nc.Error, match=message), nc.math_mode(mode, precision=precision):
        pass


def test_a_weight_is_rounded_by_the_weight_store_and_not_on_each_call():
    a, w = few_bits(3, 4, 8), few_bits(40, 8)
    with nc.math_mode("fast:f16"):
        traced, stored = nc.jit(lambda a: a @ nc.asarray(w).T).trace(a)
    program = schedule(prepare(traced.graph), list(map(strides_of, stored)), host(), 1, True)
    assert [weight.dtype for weight in program.weights] == [np.float16]
    assert len(program.launches) == 2  # One rounds `a`.


def test_the_command_line_takes_a_mode_with_its_precision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, w, one = few_bits(4, 1), few_bits(1, 3), np.ones(3, np.float32)
    nodes = [node("MatMul", "x w", "product"), node("Sub", "product one", "y")]
    onnx.save(model_of(nodes, {"x": (x.dtype, x.shape)}, weights={"w": w, "one": one}), "m.onnx")
    np.savez("in.npz", x=x)
    for options, expected in [
        ("fast:tf32", rounded(x, "tf32") * rounded(w, "tf32") - 1),
        ("fast --format bf16", rounded(rounded(x, "bf16") * rounded(w, "bf16") - 1, "bf16")),
    ]:
        with pytest.raises(SystemExit, match="0"):
            main(f"run m.onnx --inputs in.npz -o out.npz --math-mode {options}".split())
        with np.load("out.npz") as saved:
            assert_same_bits(saved["y"], expected)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_functions_are_accurate_between_the_values_of_the_format(dtype):
    """Their code for a narrow format is checked exhaustively, but only on that format's values."""
    functions = [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log1p, np.tanh]
    a = np.geomspace(1e-3, 3, 200).astype(dtype)
    b = GENERATOR.uniform(1, 3, 200).astype(dtype)
    factors = np.stack([b] * len(functions))  # Each function has a product of its own to fuse.
    results = fast(lambda a, bs: [f(a * b) for f, b in zip(functions, bs, strict=True)], a, factors)
    for function, result in zip(functions, results, strict=True):
        expected = function(a.astype(float) * b.astype(float))
        half_ulp = float(nc.finfo(dtype).eps) / 2
        np.testing.assert_allclose(np.asarray(result, float), expected, 1.01 * half_ulp, 1e-7)
