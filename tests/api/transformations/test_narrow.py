"""`narrow` on functions, against ml_dtypes."""

import inspect

import numpy as np
import pytest
from bits import assert_same_bits
from ml_dtypes import bfloat16, float8_e4m3fn
from onnx_models import model_of, node, relative_error

import narrowcast as nc
from narrowcast.api.program import program_of
from narrowcast.formats import BFLOAT16, FLOAT16
from narrowcast.transforms.precision.narrowing import WIDENING, Narrowing
from narrowcast.transforms.precision.recipe import Precision

X, Y = np.random.default_rng(0).normal(size=(2, 20, 30)).astype(np.float32)


def run(function, fmt, *arguments, device="cpu", **options):
    return nc.jit(nc.narrow(function, fmt, **options), device=device)(*arguments)


def chain(x, y):
    product = x * y
    return (product + x) / y


def test_every_operation_rounds_and_the_types_stay(device):
    result = run(chain, "bf16", X, Y, device=device)
    assert result.dtype == np.float32
    assert_same_bits(result, chain(X.astype(bfloat16), Y.astype(bfloat16)))


@pytest.mark.parametrize("fmt", ["f16", "e5m2", nc.Format(5, 4), nc.Format(8, 15)])
def test_it_is_the_function_on_narrow_arrays(fmt):
    def layer(x, y):
        return nc.softmax(np.tanh(x @ y.T) * 0.1).mean(0)

    assert_same_bits(run(layer, fmt, X, Y), layer(nc.asarray(X, fmt), nc.asarray(Y, fmt)))


def test_moving_data_never_rounds():
    def move(x):
        return np.concatenate([x.T[::2], x.reshape(30, 20)[[1, 3]]])

    assert_same_bits(run(move, "e5m2", X), move(X))


LINE_OF_PRODUCT = inspect.getsourcelines(chain)[1] + 1


@pytest.mark.parametrize("keep", ["multiply", ["Multiply"], [f"test_nar*.py:{LINE_OF_PRODUCT}"]])
def test_keep(keep):
    x, y = X.astype(bfloat16), Y.astype(bfloat16)
    assert_same_bits(run(chain, "bf16", X, Y, keep=keep), ((X * Y).astype(bfloat16) + x) / y)


def test_a_pattern_that_matches_nothing():
    with pytest.raises(ValueError, match=r"'exp' matches nothing.*add, divide, multiply"):
        run(chain, "bf16", X, Y, keep="exp")


def test_a_kept_operation_reads_the_original_weights():
    narrow, wide = run(lambda x: (x + Y, x * Y), "bf16", X, keep="multiply")
    assert_same_bits(narrow, X.astype(bfloat16) + Y.astype(bfloat16))
    assert_same_bits(wide, X * Y)


def test_a_written_cast_to_float32_narrows_unless_kept():
    integers = np.array([257, 16842753])
    assert run(lambda n: n.astype(np.float32), "bf16", integers).tolist() == [256, 16908288]
    assert run(lambda n: n.astype("f64"), "bf16", integers, keep="astype").tolist() == [
        257,
        16842753,
    ]
    assert run(lambda n: n.astype("e5m2") * 1, "bf16", np.float32([9.25])).tolist() == [10]


def test_constants_are_folded_wide_then_clamped(device):
    large = np.float32([1e6, -1e6, -np.inf])
    ones = np.ones(3, np.float32)
    assert run(lambda x: x * large, "f16", ones, device=device).tolist() == [65504, -65504, -np.inf]
    assert run(lambda x: x * large, "e4m3fn", ones, device=device).tolist() == [448, -448, -448]
    assert run(lambda x: x * -1e9, "f16", ones, device=device).tolist() == [-65504] * 3
    folded = run(lambda x: x * (nc.asarray(large[:1]) / 1e4), "f16", ones, device=device)
    assert folded.tolist() == [100] * 3
    assert run(lambda x: x * 1, "f16", large, device=device).tolist() == [np.inf, -np.inf, -np.inf]


def test_an_index_that_depends_on_values_is_worked_out_narrow():
    table = np.arange(2000)
    picked = run(lambda table, x: table[(x * 3).astype(np.int64)], "bf16", table, np.float32([333]))
    assert picked.tolist() == [int(bfloat16(333) * bfloat16(3))] == [996]


def test_an_index_or_a_size_that_follows_from_shapes_is_worked_out_wide():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "length", to=1),
        node("Mul", "length share", "place"),
        node("Cast", "place", "index", to=7),
        node("Gather", "x index", "y"),
        node("Mul", "scale scale", "repeats"),
        node("Cast", "repeats", "count", to=7),
        node("Tile", "y count", "z"),
    ]
    inputs = {"x": ("int64", ["length"]), "scale": ("float32", [1])}
    model = nc.onnx.load(model_of(nodes, inputs, ["z"], {"share": np.float32(0.5)}))
    (z,) = nc.narrow(model, "bf16")({"x": np.arange(1998), "scale": [19.0]}).values()
    assert z.tolist() == [999] * 361


def test_a_choice_that_is_read_as_a_size_is_worked_out_narrow():
    nodes = [node("Abs", "x", "size"), node("ArgMax", "size", "top"), node("Tile", "x top", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": ("float32", [3])}))
    feeds = {"x": np.float32([0, 1, 1.001])}
    assert (model(feeds)["y"].size, nc.narrow(model, "bf16")(feeds)["y"].size) == (6, 3)


def test_what_is_kept_is_wide_even_if_the_program_has_it_narrow():
    def length(x):
        return np.sqrt(np.square(x))

    x = np.float16([888])
    assert run(length, "f16", x).tolist() == [np.inf]
    assert run(length, "f16", x, keep=["square", "sqrt"]).tolist() == [888]
    assert run(lambda x: nc.cast(x, "e5m2"), "f16", x, keep="cast").tolist() == [896]


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: np.matvec(w, x[0]),
        lambda x, w: np.vecmat(x[0], w.T),
        lambda x, w: np.vecdot(w, x[0]),
        lambda x, w: np.einsum("ij,j", w, x[0]),
        lambda x, w: np.tensordot(w, x[0], 1),
    ],
)
def test_operands_reach_every_product_whatever_its_name(product):
    expected = run(lambda x, w: w @ x[0], "f32", X, Y, operands="mxfp4")
    assert relative_error(expected, Y @ X[0]) > 0.02
    assert relative_error(run(product, "f32", X, Y, operands="mxfp4"), expected) < 1e-6


def test_operands_reach_a_recurrent_layer_and_not_a_resize():
    def change(nodes, inputs, weights):
        model = nc.onnx.load(model_of(nodes, {"x": ("float32", inputs.shape)}, weights=weights))
        rounded = nc.narrow(model, "f32", operands="mxfp4")
        return relative_error(rounded({"x": inputs})["y"], model({"x": inputs})["y"])

    weights = {"w": Y[None] / 4, "r": X[None, :, :5] / 4}
    assert change([node("LSTM", "x w r", "y", hidden_size=5)], X[:, None], weights) > 0.02
    resize = node("Resize", "x  scales", "y", mode="cubic")
    assert change([resize], X, {"scales": np.float32([2, 2])}) == 0


def test_a_large_integer_is_not_clamped():
    halves = np.full(70_000, 0.5, np.float32)
    assert run(lambda v: v.sum() / v.size, "f16", halves).item() == pytest.approx(0.5, 1e-3)
    assert run(lambda v: v[0] * v.size, "f16", halves).item() == 35_008


def test_a_kept_cast_keeps_its_mode_of_rounding():
    def update(w):
        return nc.cast(w - 0.001, "bf16", rounding="stochastic", seed=1)

    ones = np.ones(1000, np.float32)
    assert_same_bits(run(update, "bf16", ones, keep=["subtract", "cast"]), nc.jit(update)(ones))


def test_accumulate_reaches_a_scatter_that_adds(device):
    def count(ones):
        total = np.zeros_like(ones[:1])
        np.add.at(total, np.zeros(1000, int), ones)
        return total

    ones = np.ones(1000, np.float32)
    assert run(count, "bf16", ones, device=device).tolist() == [1000]
    assert run(count, "bf16", ones, device=device, accumulate="bf16").tolist() == [256]


def test_saturate(device):
    x = np.float32([30, -30, 1e9])
    assert np.isnan(run(np.square, "e4m3fn", x, device=device).tolist()).all()
    assert run(np.square, "e4m3fn", x, device=device, saturate=True).tolist() == [448] * 3
    assert run(np.exp, "f16", x, device=device, saturate=True).tolist() == [65504, 0, 65504]


def test_accumulate(device):
    ones = np.ones(1000, np.float32)
    for function in (np.sum, lambda x: x @ x):
        assert run(function, "bf16", ones, device=device).item() == 1000
        assert run(function, "bf16", ones, device=device, accumulate="bf16").item() == 256


def test_operands_are_scaled_and_rounded(device):
    def rounded(x):
        x = x.astype(bfloat16).astype(np.float32)
        scale = np.abs(x).max() / np.float32(448)
        return (x / scale).astype(float8_e4m3fn).astype(np.float64), scale

    (a, a_scale), (b, b_scale) = rounded(X * 1e4), rounded(Y)
    actual = run(lambda x, y: x @ y.T, "bf16", X * 1e4, Y, device=device, operands="e4m3fn")
    assert_same_bits(actual, ((a @ b.T).astype(np.float32) * (a_scale * b_scale)).astype(bfloat16))


def test_block_operands_lie_along_the_summed_axis(device):
    a, b = (nc.quantize(x, "mxfp4").dequantize() for x in (X, Y))
    actual = run(lambda x, y: x @ y.T, "f32", X, Y, device=device, operands="mxfp4")
    assert_same_bits(actual, a @ b.T)
    assert_same_bits(run(chain, "f32", X, Y, operands="mxfp4"), chain(X, Y))
    with pytest.raises(ValueError, match="up to 8 bits"):
        nc.narrow(chain, "bf16", operands="f16")


def test_block_operands_can_round_their_scales_up():
    x, identity = np.array([[7.5, 1]], np.float32), np.eye(2, dtype=np.float32)
    # Under a scale of 1, 7.5 is clamped to 6. Under 2, it rounds to 8.
    for name, expected in [("mxfp4", 6), ("mxfp4:down", 6), ("mxfp4:up", 8)]:
        assert run(np.matmul, "f32", x, identity, operands=name).tolist() == [[expected, 1]]
        assert nc.quantize(x, name).dequantize().tolist() == [[expected, 1]]
    reports = nc.sweep(np.matmul, (x, identity), ["mxfp4", "mxfp4:up"], metric="l2")
    assert reports["mxfp4"].error == pytest.approx(3 * reports["mxfp4:up"].error)
    with pytest.raises(ValueError, match="mxfp4:up or mxfp4:down"):
        nc.narrow(chain, "bf16", operands="mxfp4:ceil")


def test_widening_removes_every_rounding_but_the_last(device):
    def total(x):
        return nc.scan(lambda carry, row: (carry + row.astype("e5m2"), None), x[0] * 0, x)[0]

    x = nc.asarray(np.full((1000, 2), 1.0625), "bf16", device=device)
    assert nc.jit(total)(x).tolist() == [256, 256]
    assert program_of(total).narrowed(WIDENING).original(x).tolist() == [1064, 1064]


def test_only_the_narrowed_part_of_a_function_rounds():
    def outer(x, y):
        scale = y * 3
        return nc.narrow(lambda x: x * scale, "bf16")(x) + y

    expected = (X.astype(bfloat16) * (Y * 3).astype(bfloat16)).astype(np.float32) + Y
    assert_same_bits(nc.jit(outer)(X, Y), expected)


def test_a_size_is_no_constant_and_so_overflows():
    nodes = [node("Shape", "x", "shape"), node("Cast", "shape", "y", to=1)]
    model = nc.narrow(nc.onnx.load(model_of(nodes, {"x": ("bool", ["length"])})), "f16")
    assert model({"x": np.ones(70_000, bool)})["y"].tolist() == [np.inf]


def test_a_path_in_place_of_a_model():
    with pytest.raises(nc.Error, match=r"narrowcast\.onnx\.load; got str"):
        nc.narrow("model.onnx", "f16")
    with pytest.raises(nc.Error, match=r"narrowcast\.onnx\.load; got str"):
        nc.verify("model.onnx", {}, "f16")


def test_one_layer_can_have_a_precision_of_its_own():
    nodes = [node("Mul", "x x", "a", name="/first/Mul"), node("Div", "a x", "y", name="/last/Div")]
    model = nc.onnx.load(model_of(nodes, {"x": ("float32", X.shape)}))
    narrowing = Narrowing(BFLOAT16, overrides=(("/last/*", Precision(FLOAT16)),))
    square = X.astype(bfloat16) * X.astype(bfloat16)
    expected = square.astype(np.float32).astype(np.float16) / X.astype(np.float16)
    assert_same_bits(model.narrowed(narrowing)({"x": X})["y"], expected.astype(np.float32))
