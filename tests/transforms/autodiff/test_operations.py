"""Every operation of the library, under each transformation."""

import importlib
import pkgutil

import numpy as np
import pytest
from bits import assert_same_bits
from ops.functions.calls import X, Y
from transforms.autodiff.checks import (
    assert_close,
    check_derivatives,
    check_second_derivatives,
    check_vmap,
    floats,
    leaves,
    noise_like,
)
from transforms.autodiff.expressions import EXPRESSIONS, STRAIGHT_THROUGH, WRITES, function_of

import narrowcast as nc
from narrowcast import ops as library
from narrowcast.trace import Operation
from narrowcast.transforms.autodiff.rules import OPERATIONS


def sampled(expressions, every):
    """One in `every` runs by default, and the rest with the slow tests."""
    return [
        pytest.param(expression, marks=[pytest.mark.slow] * bool(at % every))
        for at, expression in enumerate(expressions)
    ]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_first_derivatives(expression):
    check_derivatives(function_of(expression), (X, Y))


@pytest.mark.parametrize("expression", sampled(EXPRESSIONS, 4))
def test_second_derivatives(expression):
    check_second_derivatives(function_of(expression), (X, Y))


@pytest.mark.parametrize("expression", sampled(EXPRESSIONS, 3))
def test_vmap_is_a_loop(expression):
    batches = np.stack([X, Y[::-1]]), np.stack([Y, X[::-1]])
    for in_axes in [(0, 2), (-1, None), (None, 0)]:
        check_vmap(function_of(expression), batches, in_axes)


@pytest.mark.parametrize("expression", sampled(EXPRESSIONS, 16))
def test_compiled_bf16_gradients_have_the_interpreters_bits(expression):
    def gradient(x, y):
        values, pullback = nc.vjp(lambda x, y: floats(function_of(expression)(x, y)), x, y)
        return pullback(values)

    arguments = nc.asarray(X, "bf16"), nc.asarray(Y, "bf16")
    with nc.math_mode("pedantic"):
        compiled, expected = (nc.jit(gradient, device=x)(*arguments) for x in ("cpu", "reference"))
    for got, wanted in zip(compiled, expected, strict=True):
        assert got.dtype == arguments[0].dtype
        assert_same_bits(got, wanted)


NOT_IN_JAX = [
    *("nc.", "like=", "stride_tricks", "nextafter", "spacing", "choose", "hypot.accumulate"),
    *("'stable'", "interp(x, [", "[1, -1, 2, 9]", "[2, 0, 1], 0", "triu(x[0, 0])", "sparse="),
]
"""Functions and arguments that `jax.numpy` lacks, refuses or cannot differentiate."""
IN_JAX = [x for x in EXPRESSIONS if x not in WRITES and not any(word in x for word in NOT_IN_JAX)]
SPELLED_OTHERWISE = {
    "nc.softmax(x, (0, 2))": "jax.nn.softmax(x, (0, 2))",
    "[nc.log_softmax(x), nc.logsumexp(y)]": "[jax.nn.log_softmax(x), jax.nn.logsumexp(y, -1)]",
    "[nc.gelu(x), nc.gelu(y, approximate=True)]": "[jax.nn.gelu(x, False), jax.nn.gelu(y)]",
    "nc.layer_norm(x, y[0, 0])": "jax.nn.standardize(x, epsilon=1e-5) * y[0, 0]",
    "[nc.erf(x), nc.sigmoid(y)]": "[jax.lax.erf(x), jax.nn.sigmoid(y)]",
    "nc.rsqrt(abs(x))": "jax.lax.rsqrt(abs(x))",
    "nc.conv(x, y[..., :2], stride=2, padding=1)": (
        "jax.lax.conv_with_general_padding(x, y[..., :2], [2], [(1, 1)], None, None)"
    ),
    "z[ROWS, COLUMNS] += y[0, 0]": "x.at[ROWS, COLUMNS].set(x[ROWS, COLUMNS] + y[0, 0])",
    "np.add.at(z, (ROWS, COLUMNS), y[:, :, :1])": "x.at[ROWS, COLUMNS].add(y[:, :, :1])",
    "np.maximum.at(z, (ROWS, COLUMNS), y[:, :, :1])": "x.at[ROWS, COLUMNS].max(y[:, :, :1])",
    "nc.scan(lambda c, r: (c * r + 1, c / r), x[0], y, reverse=True)": (
        "jax.lax.scan(lambda c, r: (c * r + 1, c / r), x[0], y, reverse=True)"
    ),
}


@pytest.mark.parametrize("expression", [*sampled(IN_JAX, 20), *SPELLED_OTHERWISE])
def test_gradients_agree_with_jax(expression):
    jax = pytest.importorskip("jax")
    function = function_of(SPELLED_OTHERWISE.get(expression, expression), np=jax.numpy, jax=jax)

    def theirs(x, y):
        return [result for result in jax.tree.leaves(function(x, y)) if result.dtype == np.float64]

    with jax.enable_x64():
        weights = list(noise_like(jax.eval_shape(theirs, X, Y), 0))
        expected = jax.jit(lambda x, y: jax.vjp(theirs, x, y)[1](weights))(X, Y)

    def ours(x, y):
        return nc.vjp(lambda x, y: floats(function_of(expression)(x, y)), x, y)[1](weights)

    assert_close(nc.jit(ours, device="reference")(X, Y), expected)


@pytest.mark.parametrize("expression", STRAIGHT_THROUGH)
def test_rounding_has_derivative_one(expression):
    def rounded(x):
        return function_of(expression)(x, None).astype("f64")

    def both(x, v):
        return nc.jvp(rounded, (x,), (v,))[1], nc.vjp(rounded, x)[1](v)

    direction = np.sign(Y) / 64
    for derivative in leaves(nc.jit(both, device="reference")(X, direction)):
        np.testing.assert_allclose(derivative, direction, rtol=2**-10)


WITHOUT_A_SLOPE = """
    less less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift to_bits signbit
    isnan isinf isposinf isneginf isfinite bitwise_count gcd lcm arange
    stop_gradient straight_through
"""
"""These give no floats, or take none, or exist to change a derivative."""


def every_operation():
    names = [module.name for module in pkgutil.walk_packages(library.__path__, "narrowcast.ops.")]
    values = [x for name in names for x in vars(importlib.import_module(name)).values()]
    return {x for x in values if isinstance(x, Operation)}


def test_an_operation_has_a_rule_just_if_it_declares_its_own_derivative():
    assert {x for x in every_operation() if x.own_derivative} == set(OPERATIONS)


def test_every_operation_of_the_library_is_covered():
    operations = every_operation()
    for expression in EXPRESSIONS + STRAIGHT_THROUGH:
        graph = nc.jit(function_of(expression)).trace(X, Y)[0].graph
        operations -= {x["composite"].form.operation for x in graph.nodes if x.op == "call"}
    # `np.broadcast_arrays` gives views, which it makes with `np.broadcast_to`.
    missing = {x.name for x in operations} - {*WITHOUT_A_SLOPE.split(), "broadcast_arrays"}
    assert not missing, (
        f"add calls of {sorted(missing)} to tests/transforms/autodiff/expressions.py"
    )
