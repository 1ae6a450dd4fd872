"""`custom_vjp`. The rules here are not the true derivatives, so a rule that is skipped shows."""

import functools

import numpy as np
import pytest
from bits import assert_same_bits
from transforms.autodiff.checks import assert_close

import narrowcast as nc

X, Y = np.random.default_rng(0).uniform(0.25, 1, (2, 4))


@nc.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (square(x), x), lambda x, g: (g * x**3,))


def on_reference(function, *args):
    return nc.jit(function, device="reference")(*args)


def test_the_function_gives_values_and_the_rule_gives_gradients(device):
    x = nc.asarray(X, device=device)
    assert_close(square(x), X * X)
    assert_close(nc.value_and_grad(lambda x: square(x).sum())(x), (X @ X, X**3))


@pytest.mark.parametrize(
    "mapped",
    [
        nc.vmap(square),
        lambda x: nc.vmap(nc.vmap(square))(x.reshape(2, 2)),
        lambda x: nc.scan(lambda total, value: (total + square(value), None), 0, x)[0],
        nc.vmap(lambda value: nc.cond(value > 0.5, square, lambda y: square(y) + 1, value)),
        nc.narrow(square, "f64"),
    ],
)
def test_the_rule_holds_inside_other_transformations(mapped):
    def total(x):
        return np.sum(mapped(x))

    assert_close(on_reference(nc.grad(total), X), X**3)
    assert_close(on_reference(nc.vmap(nc.grad(total)), np.stack([X, Y])), np.stack([X, Y]) ** 3)
    assert_close(on_reference(nc.hessian(total), X), np.diag(3 * X**2))


def test_a_second_derivative_uses_the_rule_for_the_value_too():
    hessian = on_reference(nc.hessian(lambda x: np.sum(square(x) ** 2)), X)
    assert_close(hessian, np.diag(2 * X**6 + 6 * X**4))


def test_trees_static_arguments_keywords_and_none():
    @functools.partial(nc.custom_vjp, nondiff_argnums=(1,))
    def apply(tree, function, rows, unused, scale=2.0):
        return {"out": function(tree["a"][rows]) * tree["b"] * scale, "rows": rows}

    def backward(function, saved, g):
        assert saved["nothing"] is None
        return {"b": function(g["out"]), "a": saved["a"]}, None, None, 5

    apply.defvjp(lambda *args: (apply(*args), {"a": args[0]["a"], "nothing": None}), backward)

    def total(tree, unused, scale):
        return apply(tree, np.sin, np.arange(4), scale=scale, unused=unused)["out"] @ Y

    gradient = on_reference(nc.grad(total, (0, 1, 2)), {"a": X, "b": Y}, X, 3.0)
    assert_close(gradient, (X, np.sin(Y), np.zeros(4), 5))


def test_a_shared_argument_gets_the_sum_over_examples():
    clipped = nc.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (np.minimum(g, 0.5),))
    product = nc.custom_vjp(lambda w, x: w * x)
    product.defvjp(lambda w, x: (w * x, x), lambda x, g: (np.minimum(g * x, 0.5), None))
    gradient = nc.grad(lambda w: nc.vmap(product, (None, 0))(w, X).sum() + clipped(w) * 9)
    assert_close(on_reference(gradient, np.array(2.0)), np.minimum(X, 0.5).sum() + 0.5)


def scaled_by(scale, x):
    scaled = nc.custom_vjp(lambda x: x * scale)
    scaled.defvjp(lambda x: (scaled(x), None), lambda _, g: (g / scale,))
    return scaled(x)


@pytest.mark.parametrize(
    "mapped",
    [
        scaled_by,
        nc.vmap(scaled_by),
        lambda *rows: nc.scan(lambda _, row: (None, scaled_by(*row)), None, rows)[1],
    ],
)
def test_a_rule_may_close_over_what_its_function_does(mapped):
    assert_close(on_reference(nc.grad(lambda y, x: mapped(y, x).sum(), 1), Y, X), 1 / Y)
    with pytest.raises(nc.Error, match=r"test_custom.py:\d+: it closes over"):
        on_reference(nc.grad(lambda y, x: mapped(y, x).sum()), Y, X)


def test_a_mapped_rule_runs_only_where_its_branch_is_taken():
    pick = nc.custom_vjp(lambda table, i: table[i])
    pick.defvjp(lambda table, i: (table[i], (table, i)), lambda s, g: (s[0] * s[0][s[1]] * g, None))

    def guarded(table, i):
        return nc.cond(i < 4, lambda: pick(table, i), lambda: table[0] * 0)

    gradient = nc.grad(lambda table: nc.vmap(guarded, (None, 0))(table, np.array([1, 9])).sum())
    assert_close(on_reference(gradient, X), X * X[1])


def test_a_rule_gives_a_while_loop_a_gradient():
    @nc.custom_vjp
    def root(a):
        return nc.while_loop(lambda x: abs(x * x - a) > 1e-14, lambda x: (x + a / x) / 2, a)

    root.defvjp(lambda a: (root(a),) * 2, lambda x, g: (g / (2 * x),))
    assert_close(on_reference(nc.vmap(nc.grad(nc.grad(root))), X), -(X**-1.5) / 4)


def test_a_gradient_does_not_change_the_value_of_a_narrowed_function():
    narrowed = nc.narrow(lambda x: square(x).sum(), "e5m2")
    value, gradient = on_reference(nc.value_and_grad(narrowed), X * 1.3)
    assert_same_bits(value, on_reference(narrowed, X * 1.3))
    assert_close(gradient, (X * 1.3) ** 3)


@pytest.mark.parametrize(("fmt", "seen"), [("bf16", "bf16"), ("e4m3fn", "f32")])
def test_a_rule_gets_a_cotangent_as_it_is_kept(fmt, seen):
    def backward(_, g):
        assert g.dtype == nc.asarray(0, seen).dtype
        return (g.astype("f32") / 3,)

    third = nc.custom_vjp(lambda x: x)
    third.defvjp(lambda x: (x, None), backward)
    gradient = on_reference(nc.grad(third), nc.asarray(1, fmt))
    assert gradient.dtype == nc.asarray(0, fmt).dtype
    assert_same_bits(gradient, nc.asarray(1 / 3, fmt))
