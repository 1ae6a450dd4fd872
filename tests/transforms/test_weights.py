"""`weights=` in `narrow`, `verify` and `sweep`."""

import copy

import numpy as np
import pytest
import tools
from onnx_models import model_of, node
from weight_oracle import normal, rows_in

import narrowcast as nc

W, X, IDS = normal(0, 80, 6), normal(1, 3, 80), np.array([5, 0, 79])


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "fmt", ["int4", "uint4:16", "int4:channel", "int8:64", "uint8", "uint4:7", "e4m3fn"]
)
def test_the_bits_of_each_format(fmt, device):
    weights = W.copy()
    weights[:, 0], weights[:, 1], weights[:, 2] = 0, abs(W[:, 1]), W[:, 2] * 1e-6
    narrowed = nc.narrow(nc.jit(lambda x: x @ weights, device=device), weights=fmt)
    stored = np.asarray(narrowed(np.eye(80, dtype=np.float32)))
    np.testing.assert_array_equal(stored, rows_in(weights.T, fmt).T)


@pytest.mark.parametrize("fmt", ["mxfp4", "nvfp4"])
def test_a_block_format_is_that_of_quantize(fmt):
    stored = nc.narrow(lambda x: x @ W, weights=fmt)(np.eye(80, dtype=np.float32))
    np.testing.assert_array_equal(np.asarray(stored), nc.quantize(W, fmt, axis=0).dequantize())


def test_blocks_lie_along_the_summed_axis_on_either_side():
    left = np.ascontiguousarray(W.T)
    expected = X @ rows_in(left, "int4").T
    for f in (
        lambda x: (left @ x.T).T,
        lambda x: x @ left.T,
        lambda x: np.einsum("bk,nk->bn", x, left),
    ):
        close(nc.narrow(f, weights="int4")(X), expected)


def test_rows_that_were_looked_up_are_no_weight():
    table = normal(2, 80, 80)
    narrowed = nc.narrow(lambda ids: nc.asarray(table)[ids].T @ X, weights="int4")
    close(narrowed(IDS), rows_in(table, "int4")[IDS].T @ rows_in(X.T, "int4").T)


def test_what_is_kept_and_what_is_no_factor_stay_as_they_are():
    offsets = normal(3, 3, 80)
    close(
        nc.narrow(lambda x: (x + offsets) @ W, weights="int4", keep="matmul")(X), (X + offsets) @ W
    )


def test_with_a_format_weights_are_rounded_to_it_before_and_after():
    stored = nc.narrow(lambda x: x @ W, "f16", weights="int4")(np.eye(80, dtype=np.float32))
    expected = rows_in(W.T.astype(np.float16).astype(np.float32), "int4").astype(np.float16)
    np.testing.assert_array_equal(np.asarray(stored), expected.T)


def test_a_derivative_is_that_of_the_stored_weights():
    gradient = nc.grad(nc.narrow(lambda x: (x @ W).sum(), weights="int4"))(X)
    close(gradient[0], rows_in(W.T, "int4").sum(axis=0))


def looking_up(table):
    nodes = [node("Gather", "table ids", "rows"), node("Gemm", "rows w", "y", transB=1)]
    weights = {"table": table, "w": np.ascontiguousarray(W.T)}
    return nc.onnx.load(model_of(nodes, {"ids": ("int64", ["n"])}, weights=weights))


def test_a_model_has_its_table_and_its_product_stored():
    table = normal(2, 80, 80)
    expected = rows_in(table, "uint4")[IDS] @ rows_in(W.T, "uint4").T
    close(nc.narrow(looking_up(table), weights="uint4")({"ids": IDS})["y"], expected)


def test_a_verdict_blames_the_table_and_its_remedy_passes():
    table = normal(2, 80, 80)
    table[:, 0] = 1000  # It takes every scale, and the product ignores it.
    nodes = [node("Gather", "table ids", "rows"), node("Mul", "rows mask", "y")]
    weights = {"table": table, "mask": np.float32(np.arange(80) > 0)}
    model = nc.onnx.load(model_of(nodes, {"ids": ("int64", ["n"])}, weights=weights))
    report = nc.verify(model, {"ids": IDS}, weights="int8")
    assert str(report).startswith("FAIL with int8:32 weights: error")
    assert (report.findings[0].node, report.next_step) == ("rows", "nc.compress(model, samples)")
    assert "int8:32 is too coarse for its weights" in report.findings[0].message
    assert nc.verify(model, {"ids": IDS}, weights="int8", keep=report.keep).error == 0


def test_a_sweep_counts_scales_and_zero_points():
    model = looking_up(normal(2, 80, 80))
    reports = nc.sweep(model, {"ids": IDS}, weights=["uint4:16", "int8:channel"], metric="l2")
    assert [x.weight_bytes for x in reports.values()] == [86 * (40 + 5 * 2.5), 86 * (80 + 2)]
    assert reports["uint4:16"].error > 5 * reports["int8:channel"].error > 0
    assert list(nc.sweep(model, {"ids": IDS}, "f16", weights=["int4", "int8"])) == [
        ("f16", "int4"),
        ("f16", "int8"),
    ]


def test_a_program_without_weights_gets_no_verdict():
    with pytest.raises(nc.errors.ArgumentError, match="An argument of a function is no weight"):
        nc.verify(lambda x, w: x @ w, (X, W), weights="int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "expected int4, uint4, int8 or uint8"),
        ({"weights": "f16"}, "for the weights; got 'f16'"),
        ({"weights": "int4:0"}, "expected a block size above 0"),
        ({"fmt": "int8"}, "Pass it as weights='int8'"),
        ({}, "got neither"),
    ],
)
def test_bad_formats(options, message):
    with pytest.raises(ValueError, match=message):
        nc.narrow(np.sum, **options)


@pytest.mark.thorough
def test_a_module_reads_stored_weights_and_can_be_trained():
    torch = tools.module("torch")
    torch.manual_seed(0)
    layers = torch.nn.Embedding(80, 40), torch.nn.Conv1d(3, 4, 9), torch.nn.Linear(32, 6)
    module = torch.nn.Sequential(*layers)
    twin, ids = copy.deepcopy(module), torch.tensor(IDS)[None]
    for layer in twin:
        rows = rows_in(layer.weight.detach().flatten(1).numpy(), "int4")
        layer.weight.data = torch.from_numpy(rows).reshape(layer.weight.shape)
    ours, expected = nc.narrow(module, weights="int4")(ids), twin(ids)
    close(ours.detach(), expected.detach())
    ours.sum().backward()
    expected.sum().backward()
    close(module[1].weight.grad, twin[1].weight.grad)
    error = float((expected - module(ids)).norm().detach() / module(ids).norm().detach())
    assert nc.verify(module, ids, weights="int4", metric="l2").error == pytest.approx(error, 1e-3)
    under_autocast = nc.narrow(module[0], "f16", weights="int4", autocast=True)(ids)
    close(under_autocast.detach(), twin[0](ids).detach())
