"""Layers against PyTorch, and at the edges of their range."""

import runpy

import mpmath
import numpy as np
import pytest
from bits import all_codes, assert_same_bits, values_of
from ops.functions import formulas
from paths import ROOT

import narrowcast as nc

INF, NAN = np.inf, np.nan
GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 4, 37), (6, 2, 5), {"stride": 3, "padding": 4, "groups": 2}),
        ((2, 40, 13, 11), (19, 40, 3, 3), {"padding": 1}),
        ((1, 6, 12, 9), (12, 1, 3, 2), {"stride": (2, 1), "dilation": (2, 3), "groups": 6}),
        ((2, 3, 5, 6, 7), (4, 3, 2, 3, 1), {"stride": 2, "padding": (1, 0, 2)}),
        ((0, 3, 5), (4, 3, 2), {}),
    ],
)
def test_conv_like_pytorch(x_shape, w_shape, options):
    torch = pytest.importorskip("torch")
    x, w = GENERATOR.normal(size=x_shape), GENERATOR.normal(size=w_shape)
    theirs = getattr(torch, f"conv{x.ndim - 2}d")(torch.tensor(x), torch.tensor(w), **options)
    np.testing.assert_allclose(np.asarray(nc.conv(x, w, **options)), theirs.numpy(), atol=1e-12)


def test_conv_of_int8_gives_int32(device):
    x, w = (GENERATOR.integers(-128, 128, shape) for shape in [(2, 5, 6, 6), (3, 5, 3, 3)])
    small = [nc.asarray(each.astype(np.int8), device=device) for each in (x, w)]
    result = nc.conv(*small, padding=1, dtype="int32")
    assert result.dtype == np.int32
    assert_same_bits(result, formulas.conv(x, w, padding=1))


def test_conv_adds_by_channel_and_then_by_position(device):
    x, w = (
        nc.asarray(GENERATOR.normal(size=shape), "bf16", device=device)
        for shape in [(50, 3, 2, 3), (1, 3, 2, 3)]
    )
    total = np.zeros_like(x[:, 0, 0, 0])
    for term in np.ndindex(3, 2, 3):
        total = nc.fma(x[:, *term], w[0, *term], total)
    assert_same_bits(nc.conv(x, w, accumulate="bf16").ravel(), total)


def test_the_softmaxes_of_masked_and_infinite_rows(device):
    rows = [[60000, -INF], [-INF, -INF], [INF, 1], [NAN, 1], [0, -1000]]
    x = nc.asarray(rows, "f16", device=device)
    assert_same_bits(nc.softmax(x), [[1, 0], *[[NAN, NAN]] * 3, [1, 0]])
    assert_same_bits(nc.log_softmax(x), [[0, -INF], *[[NAN, NAN]] * 3, [0, -1000]])
    assert_same_bits(nc.logsumexp(x), [60000, -INF, INF, NAN, 0])


@pytest.mark.parametrize("shape", [(3, 0), (0, 3)])
def test_empty_axes(shape, device):
    x = nc.asarray(np.zeros(shape), "bf16", device=device)
    for layer in (nc.softmax, nc.log_softmax, nc.layer_norm, nc.rms_norm, nc.gelu):
        assert (layer(x).shape, layer(x).dtype) == (shape, x.dtype)
    assert_same_bits(nc.logsumexp(x), np.full(shape[0], -INF))


def test_the_norms_keep_their_squares_and_eps_wide(device):
    large, zeros = (nc.asarray(np.full(64, value), "f16", device=device) for value in (888, 0))
    assert_same_bits(nc.rms_norm(large), np.ones(64))
    assert_same_bits(nc.rms_norm(zeros, eps=1e-12), zeros)
    assert_same_bits(nc.layer_norm(large, eps=1e-12), zeros)


def exact_gelu(x, approximate):
    with mpmath.workprec(100):
        x = mpmath.mpf(float(x))
        if not approximate:
            return float(x * mpmath.ncdf(x))
        twice_u = mpmath.sqrt(8 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)
        return float(x / (1 + mpmath.exp(-twice_u)))


@pytest.mark.parametrize(
    ("dtype", "approximate", "lowest", "tolerance"),
    [
        (np.float32, False, -13, 8),
        (np.float64, False, -37, 8),
        # The gate's argument has three roundings, which its exponential magnifies.
        (np.float32, True, -9.5, 150),
        (np.float64, True, -20, 1500),
    ],
)
def test_gelu_keeps_its_relative_accuracy(dtype, approximate, lowest, tolerance):
    x = np.concatenate([np.linspace(lowest, 10, 1500), np.geomspace(1e-30, 1, 50)]).astype(dtype)
    exact = [exact_gelu(each, approximate) for each in x]
    result = values_of(nc.gelu(x, approximate=approximate))
    np.testing.assert_allclose(result, exact, rtol=tolerance * np.finfo(dtype).eps)


@pytest.mark.parametrize("fmt", ["bf16", "f16"])
def test_gelu_of_every_value_is_within_one_step(fmt):
    x = all_codes(fmt)
    finite = np.isfinite(values_of(x))
    info, exact = nc.finfo(fmt), formulas.gelu(values_of(x)[finite])
    np.testing.assert_allclose(
        values_of(nc.gelu(x))[finite], exact, rtol=info.eps, atol=info.smallest_subnormal
    )


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("fmt", ["bf16", "f64"])
def test_gelu_of_special_values(fmt, approximate, device):
    top = nc.finfo(fmt).max
    x = nc.asarray([-INF, -top, -0.0, 0.0, top, INF, NAN], fmt, device=device)
    assert_same_bits(nc.gelu(x, approximate=approximate), [-0.0, -0.0, -0.0, 0.0, top, INF, NAN])


def test_the_generated_polynomial_is_current():
    script = runpy.run_path(str(ROOT / "scripts/make_normal_tail.py"))
    assert script["module_text"]() == script["MODULE"].read_text()
