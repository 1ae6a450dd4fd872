"""A matrix unit wherever `accumulate=` goes. Each is compared with plain calls of `nc.matmul`."""

import json
import pickle
from functools import partial

import numpy as np
import onnx
import pytest
import tools
from bits import assert_same_bits
from compilations import counted
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

import narrowcast as nc
from narrowcast.cli.app import app


def normal(*shape, fmt="f16", seed=0):
    return nc.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), fmt)


def on(unit, a, b, **options):
    return nc.matmul(a, b, accumulate=unit, dtype="f32", **options)


def layer(*weights):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", None]) for name in "xy")
    names = ["x", *(f"h{at}" for at in range(1, len(weights))), "y"]
    nodes = [
        helper.make_node("MatMul", [names[at], f"w{at}"], [names[at + 1]], name=f"product{at}")
        for at in range(len(weights))
    ]
    stored = [numpy_helper.from_array(w, f"w{at}") for at, w in enumerate(weights)]
    graph = helper.make_graph(nodes, "layers", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.thorough
@pytest.mark.parametrize(("unit", "fmt"), [("a100", "f16"), ("h100", "e4m3fn"), ("mi300", "bf16")])
def test_a_sum_goes_on_from_its_initial_totals(unit, fmt):
    a, b = normal(2, 3, 300, fmt=fmt), normal(300, 5, fmt=fmt)
    first = on(unit, a[..., :128], b[:128])
    assert_same_bits(on(unit, a[..., 128:], b[128:], initial=first), on(unit, a, b))
    assert_same_bits(on(unit, a[..., :0], b[:0], initial=first), first)
    assert_same_bits(on(unit, a[..., :0], b[:0]), np.zeros((2, 3, 5)))
    assert on(unit, a[:0], b, initial=1).shape == (0, 3, 5)


def test_initial_totals_without_a_unit():
    a, b, c = normal(3, 40), normal(40, 5), normal(5, fmt="f32")
    assert_same_bits(nc.matmul(a, b, initial=c), (on(None, a, b) + c).astype("f16"))
    narrow = partial(nc.matmul, accumulate="f16")
    assert_same_bits(narrow(a[:, 9:], b[9:], initial=narrow(a[:, :9], b[:9])), narrow(a, b))
    with pytest.raises(nc.Error, match=r"holds the operands' float16, .*got bfloat16"):
        nc.matmul(a, b, accumulate="bf16", initial=c)
    assert nc.matmul(np.arange(3), np.arange(3), initial=2).item() == 7
    with pytest.raises(nc.Error, match=r"totals that stretch to \(3, 5\); got \(2, 3, 5\)"):
        nc.matmul(a, b, initial=np.ones((2, 3, 5)))


def test_what_a_unit_is_not_for():
    a = normal(4, 4)
    with pytest.raises(nc.Error, match="got h100, which only adds products"):
        nc.sum(a, accumulate="h100")
    with pytest.raises(nc.Error, match="expected float operands for h100; got int8"):
        on("h100", *[np.ones((2, 2), np.int8)] * 2)
    with pytest.raises(nc.Error, match=r"unknown format 'h1OO'.* also take a matrix unit: v100"):
        on("h1OO", a, a)
    with pytest.raises(nc.Error, match="got mxfp4"):
        nc.narrow(np.matmul, "bf16", operands="mxfp4", accumulate="b200")


def test_a_split_adds_its_slices_in_float32(device):
    a, b = (nc.asarray(x, device=device) for x in (normal(3, 400), normal(400, 5)))
    parts = [on("a100", a[:, at : at + 192], b[at : at + 192]) for at in (0, 192, 384)]
    assert_same_bits(on("a100:split=3", a, b), parts[0] + parts[1] + parts[2])
    assert_same_bits(on("a100:split=1000", a, b), on("a100:split=7", a, b))


@pytest.mark.thorough
@pytest.mark.parametrize("unit", ["v100", "h100:split=2"])
@pytest.mark.parametrize("groups", [1, 20])
def test_a_convolution_is_the_product_of_its_windows(unit, groups, device):
    x, w = np.asarray(normal(2, 20, 6, 5)), np.asarray(normal(20, 20 // groups, 3, 3))
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(2, groups, -1, 30)
    expected = on(unit, w.reshape(groups, 20 // groups, -1), columns).reshape(2, 20, 6, 5)
    convolve = partial(nc.conv, padding=1, groups=groups, accumulate=unit, dtype="f32")
    assert_same_bits(nc.jit(convolve, device=device)(x, w), expected)
    assert_same_bits(nc.vmap(lambda x: convolve(x[None], w)[0])(x), expected)


@pytest.mark.thorough
def test_vmap():
    a, b, c = normal(4, 3, 40), normal(4, 40, 5), normal(4, 3, 5, fmt="f32")
    for axes in [(0, 0, 0), (0, None, None), (None, None, 0), (None, 0, None)]:
        given = [x if axis == 0 else x[0] for x, axis in zip((a, b, c), axes, strict=True)]
        mapped = nc.vmap(lambda a, b, c: on("v100", a, b, initial=c), axes)(*given)
        whole = np.broadcast_to(given[0], a.shape)
        assert_same_bits(mapped, on("v100", whole, given[1], initial=given[2]), axes)


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["v100:f16 f16", "a100:split=2 f32", "h100 bf16"])
def test_the_products_inside_derivatives(case):
    unit, fmt = case.split()
    a, b, c, g = (normal(*x, fmt=fmt) for x in [(70, 80), (80, 90), (90,), (70, 90)])

    def product(a, b, c):
        return nc.matmul(a, b, accumulate=unit, initial=c)

    da, db, dc = nc.vjp(product, a, b, c)[1](g)
    assert_same_bits(da, nc.matmul(g, b.T, accumulate=unit))
    assert_same_bits(db, nc.matmul(a.T, g, accumulate=unit))
    assert_same_bits(dc, g.sum(0))
    tangents = [normal(*x.shape, fmt=fmt, seed=1) for x in (a, b, c)]
    expected = on(unit, tangents[0], b) + on(unit, a, tangents[1]) + tangents[2]
    assert_same_bits(nc.jvp(product, (a, b, c), tuple(tangents))[1], expected.astype(fmt))


@pytest.mark.thorough
def test_the_derivative_of_an_8_bit_product_is_in_bfloat16():
    a, b = normal(3, 40, fmt="e4m3fn"), normal(40, 50, fmt="e4m3fn")
    g = normal(3, 50, fmt="f32") * 1e-9
    (da,) = nc.vjp(lambda a: on("h100:fast", a.astype("e4m3fn"), b), a.astype("f32"))[1](g)
    assert_same_bits(da, on("h100", g.astype("bf16"), b.T.astype("bf16")))


def test_narrow_gives_it_to_products_alone():
    x, w = normal(3, 200, fmt="f32"), normal(200, 200, fmt="f32")

    def function(x):
        return np.einsum("ij,jk", x @ w, w).sum(1)

    product = partial(nc.matmul, b=w.astype("f16"), accumulate="v100:f16")
    narrowed = nc.narrow(function, "f16", accumulate="v100:f16")
    assert_same_bits(narrowed(x), product(product(x.astype("f16"))).sum(1))
    kept = nc.narrow(lambda x: x @ w, "f16", accumulate="v100", keep="matmul")
    assert_same_bits(kept(x), x @ w)
    assert_same_bits(nc.narrow(lambda x: x @ w, "f32", accumulate="a100")(x), on("a100", x, w))


def test_narrow_with_scaled_operands():
    def scaled(x):
        scale = abs(x).max() / 448
        return nc.cast(x / scale, "e4m3fn", saturate=True), scale

    x, w = normal(3, 200, fmt="f32"), normal(200, 5, fmt="f32")
    (a, a_scale), (b, b_scale) = scaled(x), scaled(w)
    narrowed = nc.narrow(np.matmul, "f32", operands="e4m3fn", accumulate="h100:fast")
    assert_same_bits(narrowed(x, w), on("h100:fast", a, b) * (a_scale * b_scale))


def test_a_gradient_in_either_order():
    x, w = normal(30, 70, fmt="f32"), normal(70, 40, fmt="f32")

    def loss(w):
        return np.square(x @ w).sum()

    a, options = x.astype("f16"), {"accumulate": "v100:f16"}
    expected = nc.matmul(a.T, 2 * nc.matmul(a, w.astype("f16"), **options), **options)
    assert_same_bits(nc.grad(nc.narrow(loss, "f16", **options))(w), expected)
    assert_same_bits(nc.narrow(nc.grad(loss), "f16", **options)(w), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("unit", ["a100", "a100:split=3"])
def test_sizes_that_vary(unit):
    function = nc.jit(lambda a, b: on(unit, a, b))
    pairs = [(normal(depth % 7 + 20, depth), normal(depth, 40)) for depth in range(401, 570, 13)]
    with counted() as graphs:
        results = [function(*pair) for pair in pairs]
    assert len(graphs) <= 4
    for result, pair in zip(results, pairs, strict=True):
        assert_same_bits(result, nc.jit(partial(on, unit), device="reference")(*pair))


@pytest.mark.thorough
def test_verify_finds_an_accumulator_that_overflows():
    x = np.repeat(np.float32([[100, -100]]), 64, 1)
    w = np.full((128, 2), 20, np.float32) + (np.arange(128) < 1)[:, None].astype(np.float32)
    model = nc.onnx.load(layer(w))
    assert nc.verify(model, {"x": x}, "f16", accumulate="a100").passed
    report = nc.verify(model, {"x": x}, "f16", accumulate="a100:f16")
    assert not report.passed and report.keep == ("product0",)
    assert "accumulate in a wider format" in report.findings[0].message
    assert "the matrix unit a100:f16" in report.assumptions


@pytest.mark.thorough
def test_the_wide_run_of_a_function_that_names_a_unit_has_none():
    x, w = normal(3, 4000), normal(4000, 5)

    def function(x):
        return on("v100:f16", x, w, initial=1)

    exact = np.asarray(x, float) @ np.asarray(w, float) + 1
    error = np.linalg.norm(np.asarray(function(x)) - exact) / np.linalg.norm(exact)
    assert nc.verify(function, (x,), metric="l2").error == pytest.approx(error, rel=0.01)


@pytest.mark.thorough
def test_a_model_pickles_sweeps_and_runs_from_the_command_line(tmp_path):
    x, w = (np.asarray(normal(*shape, fmt="f32")) for shape in [(3, 2000), (2000, 5)])
    model, units = nc.onnx.load(layer(w)), ["v100", nc.MatrixUnit("v100", accumulator="f16")]
    narrowed = pickle.loads(pickle.dumps(nc.narrow(model, "f16", accumulate=units[1])))
    assert_same_bits(narrowed({"x": x})["y"], on(units[1], x.astype("f2"), w.astype("f2")))

    reports = nc.sweep(model, {"x": x}, ["f16"], accumulate=units)
    errors = [reports["f16", unit].error for unit in units]
    assert 5 * errors[0] < errors[1]
    onnx.save(layer(w), tmp_path / "layer.onnx")
    np.savez(tmp_path / "x.npz", x=x)
    words = [str(tmp_path / "layer.onnx"), "--inputs", str(tmp_path / "x.npz"), "--json"]
    options = ["--formats", "f16", "--accumulate", "v100,v100:f16"]
    rows = json.loads(CliRunner().invoke(app, ["sweep", *words, *options]).stdout)["formats"]
    assert [rows[key]["error"] for key in ("f16+v100", "f16+v100:f16")] == errors


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_module_forward_and_backward(autocast):
    torch = tools.module("torch")
    torch.manual_seed(0)
    linear, x, g = torch.nn.Linear(200, 30, bias=False), torch.randn(50, 200), torch.randn(50, 30)
    y = nc.narrow(linear, "f16", accumulate="v100:f16", autocast=autocast)(x)
    y.backward(g)
    a, w, g = (each.detach().numpy().astype(np.float16) for each in (x, linear.weight, g))
    assert_same_bits(y.detach().numpy(), on("v100:f16", a, w.T))
    assert_same_bits(linear.weight.grad.numpy(), on("v100:f16", g.T, a))


@pytest.mark.slow
def test_attention_rounds_its_weights_for_the_unit():
    torch = tools.module("torch")

    class Attention(torch.nn.Module):
        def forward(self, *arguments):
            return torch.nn.functional.scaled_dot_product_attention(*arguments)

    q, k, v = (normal(1, 2, 40, 16, seed=seed) for seed in range(3))
    weights = nc.softmax(on("a100", q, k.mT) / 4).astype("f16")
    narrowed = nc.narrow(Attention(), "f16", accumulate="a100")
    result = narrowed(*(torch.from_numpy(np.array(x, np.float32)) for x in (q, k, v)))
    assert_same_bits(result.numpy(), on("a100", weights, v).astype("f16"))


def test_a_product_waits_for_totals_that_its_launch_computes(set_threads):
    """Attention's products share a launch, in which a thread may read only its own rows."""

    def function(q, k, v):
        scores = on("a100", q, k)
        return on("a100", nc.softmax(scores).astype("f16"), v, initial=scores[::-1, ::-1])

    set_threads(3)
    arguments = normal(4, 200, 16), normal(4, 16, 24), normal(4, 24, 24)
    expected = nc.jit(function, device="reference")(*arguments)
    assert_same_bits(nc.jit(function)(*arguments), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "module"])
def test_convert_repairs_for_a_card(kind):
    """The first product is long enough for an f16 accumulator to stall. The second is not."""
    first, second = np.abs(normal(8000, 8, fmt="f32")) / 100, normal(8, 8, fmt="f32")
    x = np.abs(np.asarray(normal(4, 8000, fmt="f32")))
    if kind == "model":
        program, sample = nc.onnx.load(layer(np.asarray(first), np.asarray(second))), {"x": x}
    else:
        torch = tools.module("torch")
        layers = [torch.nn.Linear(*w.shape, bias=False) for w in (first, second)]
        for linear, w in zip(layers, (first, second), strict=True):
            linear.weight.data = torch.from_numpy(np.array(w.T))
        program, sample = torch.nn.Sequential(*layers).eval(), torch.from_numpy(x)
    convert = partial(nc.convert, program, sample, "f16", tolerance=0.005, metric="l2")
    assert not convert(accumulate="v100").kept
    conversion = convert(accumulate="v100:f16")
    assert len(conversion.kept) == 1 and not conversion.diagnosis.passed
    assert conversion.report.passed and "v100:f16" in conversion.report.assumptions
