"""The transformations as a user calls them: on trees, around each other, and through models."""

import itertools
from collections import namedtuple

import numpy as np
import pytest
from bits import assert_same_bits
from onnx_models import model_of, node
from transforms.autodiff.checks import (
    assert_close,
    check_derivatives,
    check_second_derivatives,
    leaves,
)

import narrowcast as nc

X, Y = np.random.default_rng(0).uniform(0.25, 1, (2, 3))
Pair = namedtuple("Pair", "first second")


def on_reference(function, *args):
    return nc.jit(function, device="reference")(*args)


def diagonal(function):
    return lambda x: np.diagonal(nc.jacobian(function)(x))


def with_own_rule(function):
    wrapped = nc.custom_vjp(function)
    wrapped.defvjp(lambda x: (wrapped(x), x), lambda x, g: nc.vjp(function, x)[1](g))
    return wrapped


# Each takes an elementwise function of a vector, and gives it again or gives its derivative.
DERIVATIVES = {
    "grad": lambda f: nc.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: nc.jvp(f, (x,), (np.ones_like(x),))[1],
    "jacobian": diagonal,
}
IDENTITIES = {
    "jit": nc.jit,
    "narrow": lambda f: nc.narrow(f, "f64"),
    "vmap": lambda f: lambda x: nc.vmap(f)(x[:, None])[:, 0],
    "scan": lambda f: lambda x: nc.scan(lambda _, row: (None, f(row)), None, x[:, None])[1][:, 0],
    "fori_loop": lambda f: (
        lambda x: nc.fori_loop(0, 2, lambda _, y: y + f(x) / 2, np.zeros_like(x))
    ),
    "cond": lambda f: lambda x: nc.cond(x[0] > 0.5, f, lambda x: f(x[::-1])[::-1], x),
    "while_loop": lambda f: (
        lambda x: nc.while_loop(lambda s: s[0] < 1, lambda s: (1, f(s[1])), (0, x))[1]
    ),
    "custom_vjp": with_own_rule,
}
TRANSFORMATIONS = DERIVATIVES | IDENTITIES


def orders(depth, every):
    for at, names in enumerate(itertools.product(TRANSFORMATIONS, repeat=depth)):
        yield pytest.param(names, id="-".join(names), marks=[pytest.mark.slow] * bool(at % every))


def may_be_refused(names):
    """Reverse mode does not pass through a while loop, nor forward mode through a custom rule."""
    pairs = set(itertools.combinations(names, 2))
    return pairs & {("while_loop", "grad"), ("while_loop", "jacobian"), ("custom_vjp", "jvp")}


@pytest.mark.parametrize("names", [*orders(2, 1), *orders(3, 13)])
def test_transformations_nest_in_every_order(names):
    """`names` start from the innermost."""

    def function(x):
        return x * x * x * x

    for name in names:
        function = TRANSFORMATIONS[name](function)
    order = sum(name in DERIVATIVES for name in names)
    try:
        result = on_reference(function, X)
    except nc.Error as error:
        if not (may_be_refused(names) and "mode" in str(error)):
            raise
    else:
        assert_close(result, np.polyval(np.polyder([1, 0, 0, 0, 0], order), X))


def test_inner_and_outer_derivatives_are_not_confused(device):
    def outer(x):
        return x * nc.grad(lambda y: x + y)(x) + nc.jvp(lambda y: x * y, (x,), (x,))[1]

    assert nc.grad(outer)(nc.asarray(3.0, device=device)).item() == 7


def test_a_gradient_nests_and_is_typed_like_its_argument(device):
    def function(tree, label, scale, *, shift):
        assert label == "any value"
        first, second = tree["pair"]
        return (first.sum() * second + tree["list"][0][0]) * scale + shift, {"count": 3}

    vector = nc.asarray([1, 2], "bf16", device=device)
    tree = {"pair": Pair(vector, 2.0), "list": [np.ones(2, np.float32), None, np.ones(1)]}
    both = nc.value_and_grad(function, (-1, 0), has_aux=True)
    (value, aux), (by_scale, by_tree) = both(tree, "any value", np.float16(4), shift=1)
    assert (value.item(), aux["count"].item(), by_scale.item()) == (29, 3, 7)
    assert isinstance(by_tree["pair"], Pair) and by_tree["list"][1] is None
    assert [x.tolist() for x in leaves(by_tree)] == [[8, 8], 12, [4, 0], [0]]
    types = ["float16", "bfloat16", "float64", "float32", "float64"]
    assert [x.dtype.name for x in leaves((by_scale, by_tree))] == types
    assert by_scale.device == device


def test_jacobians_and_hessians_are_laid_out_as_in_jax():
    jax = pytest.importorskip("jax")

    def function(tree, scale):
        product = tree["a"][:, None] * tree["b"] ** 2
        return {"matrix": product * scale, "total": [product.sum() / scale]}, scale

    arguments = {"a": X, "b": Y[:2]}, np.array(1.5)
    for name, argnums in [("jacobian", 1), ("jacobian", (0, 1)), ("hessian", (0, 1))]:
        with jax.enable_x64():
            expected = jax.jit(getattr(jax, name)(function, argnums, has_aux=True))(*arguments)
        result = on_reference(getattr(nc, name)(function, argnums, has_aux=True), *arguments)
        assert jax.tree.structure(result) == jax.tree.structure(expected)
        assert_close(result, expected)


def test_jvp_and_vjp_with_aux_and_integers(device):
    def function(x, y):
        return {"product": x * y, "place": np.argmax(x)}, y

    x = nc.asarray(X, device=device)
    values, tangents, aux = nc.jvp(function, (x, Y), [Y, X], has_aux=True)
    assert_close((values, tangents, aux), (X * Y, X.argmax(), Y * Y + X * X, 0, Y))
    _, pullback, aux = nc.vjp(function, x, Y, has_aux=True)
    for g in (X, Y):
        assert_close(pullback({"place": 0, "product": g}), (g * Y, g * X))


def test_a_pullback_is_a_function_like_any_other():
    _, pullback = nc.vjp(lambda x: np.sin(x) ** 2, nc.asarray(X, device="reference"))
    slope = np.sin(2 * X)
    assert_close(nc.vmap(pullback)(np.eye(3)), np.diag(slope))
    assert_close(nc.grad(lambda g: pullback(g)[0].sum())(Y), slope)
    kept = ["gradient of sin", "gradient of power"]
    narrowed = nc.narrow(lambda g: pullback(g / 3)[0], "e5m2", keep=kept)
    assert_close(narrowed(Y), slope * (nc.asarray(Y, "e5m2") / 3))


def test_outside_jit_a_function_sees_what_it_closes_over_now():
    scale = np.ones(3)
    gradient = nc.grad(lambda x: np.sum(x * scale))
    assert gradient(X).tolist() == [1, 1, 1]
    scale *= 2
    assert gradient(X).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "transform", [lambda f: nc.grad(lambda x, y: f(x, y).sum()), lambda f: nc.vmap(f, (0, None))]
)
def test_a_function_may_write_to_copies_of_its_arguments(transform):
    def function(x, y):
        x, y = x.copy(), y.copy()
        y[0] = 7
        x *= y[0]
        return x

    x, y = on_reference(lambda x, y: (transform(function)(x, y), x, y)[1:], X, Y)
    assert (x.tolist(), y.tolist()) == (X.tolist(), Y.tolist())


@pytest.mark.parametrize("wrap", [lambda f: f, nc.jit], ids=["eager", "jit"])
def test_results_share_no_memory(wrap):
    def function(x):
        x = x.copy()
        first, second = nc.vmap(lambda row: (row, row))(x)
        (same, square), pullback = nc.vjp(lambda x: (x, x * x), x)
        first[0] = same[1] = x[2] = 9
        return second, pullback((np.zeros(3), np.ones_like(square)))

    assert_close(wrap(function)(nc.asarray(X)), (X, 2 * X))


def test_stop_gradient_holds_in_both_modes_and_at_every_order():
    def function(x):
        held = nc.stop_gradient({"square": x * x, "count": 2})
        return np.sum(held["square"] * x ** held["count"])

    assert_close(on_reference(nc.grad(function), X), 2 * X**3)
    assert_close(on_reference(nc.hessian(function), X), np.diag(2 * X**2))
    assert_close(on_reference(lambda x: nc.jvp(function, (x,), (Y,))[1], X), 2 * X**3 @ Y)
    assert nc.stop_gradient(nc.asarray(X, "e5m2")).dtype == nc.asarray(X, "e5m2").dtype


def test_a_loop_that_no_derivative_needs_may_be_a_while_loop():
    def function(x):
        large = nc.while_loop(lambda y: y < 9, lambda y: y * 2, x)
        return x * nc.stop_gradient(large), large

    assert_close(on_reference(nc.grad(function, has_aux=True), 3.0), (12, 12))


def test_vmap_axes_nest_like_arguments_and_results(device):
    def function(tree, label, *, shift):
        return {"sum": tree["a"] + tree["b"][0] * len(label) + shift, "same": tree["b"][1]}, 1.0

    a = nc.asarray(np.outer(X[:2], Y), device=device)
    in_axes, out_axes = ({"b": (0, None), "a": -1}, None), ({"sum": 1, "same": None}, 0)
    result = nc.vmap(function, in_axes, out_axes)({"a": a, "b": (X, Y)}, "ab", shift=Y)
    assert_close(result, (np.outer(X[:2], Y) + 2 * X + Y, Y, np.ones(3)))
    assert nc.vmap(lambda: 2, axis_size=3)().tolist() == [2, 2, 2]


def test_vmap_of_no_examples(device):
    def function(x, i):
        return nc.fori_loop(0, i, lambda _, y: y @ np.ones((3, 3)), x)[i]

    empty = nc.asarray(np.ones((0, 3)), device=device)
    assert nc.vmap(function)(empty, np.ones(0, int)).shape == (0,)


@pytest.mark.parametrize("options", [{}, {"saturate": True}, {"accumulate": "e5m2"}])
def test_vmap_and_narrow_commute(options):
    def function(x, y):
        return np.exp(x * 12), np.sum(x * y + 0.1), np.hypot(x, y[0]) ** 2

    x = np.outer(X, Y).astype(np.float32) * 2
    narrowed = nc.narrow(function, "f16", **options)
    expected = [
        np.stack(rows)
        for rows in zip(*(leaves(on_reference(narrowed, row, x[0])) for row in x), strict=True)
    ]
    outside = nc.narrow(nc.vmap(function, (0, None)), "f16", **options)
    for mapped in (outside, nc.vmap(narrowed, (0, None))):
        for got, wanted in zip(on_reference(mapped, x, x[0]), expected, strict=True):
            assert_same_bits(got, wanted)


def small_model(dtype):
    nodes = [
        node("Gather", "x rows", "picked"),
        node("MatMul", "picked w", "product"),
        node("Tanh", "product", "hidden"),
        node("Softmax", "hidden", "y"),
    ]
    weights = {"w": np.outer(X, Y - 0.5).astype(dtype), "rows": np.array([1, 0, 1])}
    model = nc.onnx.load(model_of(nodes, {"x": (dtype, ["n", 3])}, weights=weights))
    return model, lambda x: nc.softmax(np.tanh(x[weights["rows"]] @ weights["w"]))


def test_derivatives_and_vmap_pass_through_a_model(device):
    model, same = small_model(np.float64)
    x = np.stack([X, Y])

    def function(x):
        return model({"x": x})["y"]

    check_derivatives(function, (x,), device)
    check_second_derivatives(function, (x,))
    assert_close(on_reference(nc.vmap(function), np.stack([x, -x]))[1], on_reference(same, -x))


def test_a_narrowed_model_has_the_gradient_of_the_narrowed_function():
    model, same = small_model(np.float32)
    x, narrowed = np.stack([X, Y]).astype(np.float32), nc.narrow(model, "bf16")
    expected = on_reference(nc.jacobian(nc.narrow(same, "bf16")), x)
    assert_same_bits(on_reference(nc.jacobian(lambda x: narrowed({"x": x})["y"]), x), expected)
    assert not np.array_equal(expected, on_reference(nc.jacobian(same), x))
