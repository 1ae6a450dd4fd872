"""Derivatives at zeros, infinities and NaN, where a careless formula gives NaN."""

from math import inf, nan

import numpy as np
import pytest

import narrowcast as nc

CASES = [
    ("nc.softmax(x)[0]", [1, 1, -inf], [0.25, -0.25, 0]),
    ("nc.log_softmax(x)[0]", [1, 1, -inf], [0.5, -0.5, 0]),
    ("nc.logsumexp(x)", [1000, 1000, -inf], [0.5, 0.5, 0]),
    ("np.logaddexp(x[0], x[1:])", [-inf, -inf, 1], [0.5, 0.5, 1]),
    ("np.tanh(x) + nc.sigmoid(x) + nc.erf(x) + np.arctan(x)", [-inf, 1e30, inf], [0, 0, 0]),
    ("nc.gelu(x)", [-inf, -1e30, 0, 1e30, inf], [0, 0, 0.5, 1, 1]),
    ("nc.gelu(x, approximate=True)", [-inf, -1e30, 0, 1e30, inf], [0, 0, 0.5, 1, 1]),
    ("np.exp(x) + np.expm1(x)", [-inf, 0], [0, 2]),
    ("np.maximum(x, 0)", [-inf, 0, inf], [0, 0.5, 1]),
    ("np.max(x)", [inf, -inf, inf], [0.5, 0, 0.5]),
    ("np.clip(x, -1, 1)", [-inf, 0, inf], [0, 1, 0]),
    ("abs(x)", [-1, 0], [-1, 1]),
    ("x**0 + x**1 + x**2 + x**1.5", [0], [1]),
    ("x[0] ** x[1:]", [0, 0, 2], [0, 0, 0]),
    ("x ** np.array(3)", [-2], [12]),
    ("np.hypot(x[0], x[1])", [0, 0], [0, 0]),
    ("np.hypot(x[0], x[1])", [3 * 2.0**100, 0], [1, 0]),
    ("np.prod(x)", [2, 0, 3], [0, 6, 0]),
    ("np.cumprod(x)", [2, 0, 3], [1, 8, 0]),
    ("np.linalg.norm(x, 3)", [0, 2], [0, 1]),
    ("np.nansum(x) + np.nanmean(x) + np.nanmax(x)", [1, nan, 3], [1.5, 0, 2.5]),
    ("np.nanprod(x) + np.nanvar(x) + np.nanstd(x)", [1, nan, 3], [1.5, 0, 2.5]),
    ("np.nan_to_num(x, posinf=0)", [nan, inf, 1], [0, 0, 1]),
    ("np.fmin(x[0], x[1]) + np.fmax(x[1], x[0])", [nan, 1], [0, 2]),
    ("np.where(np.isfinite(x), x, 0)", [nan, inf, 1], [0, 0, 1]),
    ("np.sum(x, where=x == x) + np.mean(x, where=x == x)", [nan, 1], [0, 2]),
    ("np.var(x, where=x == x)", [nan, 1, 3], [0, -1, 1]),
    ("np.sort(x)[0] + np.median(x)", [inf, 1, 2], [0, 1, 1]),
    ("np.interp(x, [0, 1, 1, 2], [0, 2, 4, 5])", [-inf, 0.5, 1.5, inf], [0, 2, 1, 0]),
    ("nc.layer_norm(x, eps=0.25)[0]", [3, 3], [1, -1]),
]


@pytest.mark.parametrize("fmt", ["bf16", "f64"])
@pytest.mark.parametrize(("expression", "point", "expected"), CASES, ids=[x[0] for x in CASES])
def test_both_modes(expression, point, expected, fmt):
    function = eval(f"lambda x: np.sum({expression})")

    def both(x, basis):
        return nc.grad(function)(x), nc.vmap(lambda v: nc.jvp(function, (x,), (v,))[1])(basis)

    arguments = nc.asarray(point, fmt), nc.asarray(np.eye(len(point)), fmt)
    for gradient in nc.jit(both, device="reference")(*arguments):
        np.testing.assert_allclose(gradient.tolist(), expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("block_format", ["mxfp8_e4m3", "mxfp4", "nvfp4"])
def test_the_tiny_scale_of_a_block_of_zeros_loses_no_derivative(block_format):
    def function(x):
        return nc.quantize(x, block_format).dequantize()

    x, change = (nc.asarray(row, "f32", device="reference") for row in ([0, 0], [1e-9, 100]))
    assert nc.vjp(function, x)[1](change)[0].tolist() == change.tolist()
    assert nc.jvp(function, (x,), (change,))[1].tolist() == change.tolist()
