"""Each mistake is a narrowcast error of the fitting built-in kind, and names the user's line."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import model_of, node

import narrowcast as nc


def with_rule(fwd=lambda x: (x, None), bwd=lambda _, g: (g,), **options):
    function = nc.custom_vjp(lambda x: x, **options)
    function.defvjp(fwd, bwd)
    return function


def same(value):
    return value


MISTAKES = [
    (lambda x: nc.grad(np.sum)(x.astype(np.int32)), TypeError, "grad.*floats.*int32"),
    (lambda x: nc.grad(same)(3), TypeError, "floats.*int64"),
    (lambda x: nc.grad(lambda t: t[0][0])((x, x > 0)), TypeError, "floats.*bool"),
    (lambda x: nc.grad(same)("text"), TypeError, "array or a number"),
    (lambda x: nc.grad(same)(x), TypeError, r"one float.*\[3\]"),
    (lambda x: nc.grad(np.argmax)(x), TypeError, "one float.*int64"),
    (lambda x: nc.grad(lambda x: (x[0], x))(x), TypeError, "has_aux"),
    (lambda x: nc.grad(lambda x: None)(x), TypeError, "one float.*None"),
    (lambda x: nc.grad(lambda x: "text")(x), TypeError, "result.*str"),
    (lambda x: nc.grad(np.sum, has_aux=True)(x), TypeError, r"\(value, aux\)"),
    (lambda x: nc.grad(np.sum, 1)(x), ValueError, "argnums"),
    (lambda x: nc.grad(np.sum, (0, -1))(x), ValueError, "each once"),
    (lambda x: nc.grad(np.sum, 0.5), TypeError, "argnums"),
    (lambda x: nc.grad(x), TypeError, "a function"),
    (lambda x: nc.grad(lambda x: float(x[0]))(x), TypeError, "concrete"),
    (lambda x: nc.jacobian(np.argsort)(x), TypeError, "jacobian.*floats"),
    (lambda x: nc.hessian(same)(np.arange(3)), TypeError, "hessian.*floats"),
    (lambda x: nc.jvp(same, x, x), TypeError, "as tuples"),
    (lambda x: nc.jvp(same, (x,), (x, x)), TypeError, "tangents to nest"),
    (lambda x: nc.jvp(same, (x,), (x[1:],)), ValueError, r"tangent of shape \(3,\)"),
    (lambda x: nc.jvp(same, (1,), (1,)), TypeError, "floats"),
    (lambda x: nc.vjp(same, x)[1]([x]), TypeError, "cotangents to nest"),
    (lambda x: nc.vjp(same, x)[1](1.0), ValueError, "cotangent of shape"),
    (lambda x: nc.vmap(np.add)(x, x[1:]), ValueError, r"one size.*\[2, 3\]"),
    (lambda x: nc.vmap(same, None)(x), ValueError, "one size"),
    (lambda x: nc.vmap(same, axis_size=2)(x), ValueError, "one size"),
    (lambda x: nc.vmap(same, axis_size=3.0), TypeError, "axis_size"),
    (lambda x: nc.vmap(x), TypeError, "vmap.*a function"),
    (lambda x: nc.cond(True, x, x), TypeError, "cond.*a function"),
    (lambda x: nc.fori_loop(0, 2, x, same), TypeError, "fori_loop.*a function"),
    (lambda x: nc.vmap(same)(1.0), IndexError, r"vmap.*shape \(\)"),
    (lambda x: nc.vmap(same, 1)(x), IndexError, "vmap.*got 1"),
    (lambda x: nc.vmap(same, 0, -2)(x), IndexError, "vmap.*got -2"),
    (lambda x: nc.vmap(same, (0, 0))(x), ValueError, "in_axes"),
    (lambda x: nc.vmap(same, 0, (0, 0))(x), ValueError, "out_axes"),
    (lambda x: nc.vmap(same, 0, None)(x), ValueError, "out_axes is None"),
    (lambda x: nc.cond(x > 0, same, same, x), ValueError, "one truth value"),
    (lambda x: nc.cond(None, same, same, x), TypeError, "one truth value"),
    (lambda x: nc.cond(True, same, np.sum, x), TypeError, "both branches"),
    (lambda x: nc.cond(True, same, lambda x: x.astype("f16"), x), TypeError, "both branches"),
    (lambda x: nc.cond(True, same, lambda x: (x,), x), TypeError, "false_fun to nest"),
    (lambda x: nc.scan(lambda c, v: c, 0.0, x), TypeError, r"\(carry, y\)"),
    (lambda x: nc.scan(lambda c, v: (c[1:], v), x, x), TypeError, r"carried.*\[3\].*\[2\]"),
    (lambda x: nc.scan(lambda c, v: (v, v), np.float16(0), x), TypeError, "carried.*one type"),
    (lambda x: nc.scan(lambda c, v: ((c, c), v), x, x), TypeError, "carried value to nest"),
    (lambda x: nc.scan(lambda c, v: (c, v), x, (x, x[1:])), ValueError, "one leading size"),
    (lambda x: nc.scan(lambda c, v: (c, v), x, x, 2), ValueError, "length=2"),
    (lambda x: nc.scan(lambda c, v: (c, v), x, None, -1), ValueError, "length=-1"),
    (lambda x: nc.scan(lambda c, v: (c, v), x, None, 1.5), ValueError, "length=1.5"),
    (lambda x: nc.scan(lambda c, v: (c, v), x), ValueError, "length=None"),
    (lambda x: nc.scan(lambda c, v: (c, v), x, x[0]), ValueError, "leading size"),
    (lambda x: nc.fori_loop(0, 2.5, lambda i, v: v, x), TypeError, "integers as bounds"),
    (lambda x: nc.fori_loop(0, x[0], lambda i, v: v, x), TypeError, "integers as bounds"),
    (lambda x: nc.fori_loop(0, 2, lambda i, v: v > 0, x), TypeError, "fori_loop.*carried"),
    (lambda x: nc.fori_loop(0, 2, lambda i, v: v if i else -v, x), TypeError, "concrete"),
    (lambda x: nc.while_loop(same, same, x), ValueError, "one truth value"),
    (lambda x: nc.while_loop(np.any, np.sum, x), TypeError, "while_loop.*carried"),
    (lambda x: nc.grad(lambda v: nc.while_loop(same, same, v))(0.0), TypeError, "while loop"),
    (lambda x: nc.custom_vjp(same)(x), ValueError, "defvjp"),
    (lambda x: with_rule()(x, x), TypeError, "too many"),
    (lambda x: with_rule(nondiff_argnums=[1])(x), ValueError, "nondiff_argnums"),
    (lambda x: nc.jvp(with_rule(), (x,), (x,)), TypeError, "forward mode"),
    (lambda x: nc.jacobian(with_rule(fwd=same))(x), TypeError, "result, residuals"),
    (lambda x: nc.jacobian(with_rule(fwd=lambda x: (x[1:], x)))(x), ValueError, "fwd.*shape"),
    (lambda x: nc.jacobian(with_rule(fwd=lambda x: (x, "text")))(x), TypeError, "str"),
    (lambda x: nc.jacobian(with_rule(bwd=lambda _, g: g))(x), TypeError, "tuple of 1"),
    (lambda x: nc.jacobian(with_rule(bwd=lambda _, g: (g[0],)))(x), ValueError, "bwd.*shape"),
]


@pytest.mark.parametrize("wrap", [same, nc.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_mistakes(mistake, kind, message, wrap):
    with pytest.raises(kind, match=message) as error:
        wrap(mistake)(nc.asarray([1, 2, 3], "bf16", device="reference"))
    assert isinstance(error.value, nc.Error)
    assert f"test_errors.py:{mistake.__code__.co_firstlineno}" in str(error.value)


@pytest.mark.parametrize(
    "run",
    [
        lambda body, x: nc.fori_loop(0, 2, lambda _, value: body(value), x),
        lambda body, x: nc.cond(True, body, same, x),
        lambda body, x: nc.vmap(body)(x),
        lambda body, x: nc.jvp(body, (x,), (x,)),
    ],
)
def test_a_value_cannot_escape_from_a_body(run):
    def leaking(x):
        kept = []
        run(lambda value: kept.append(value * 2) or value, x)
        return kept[0]

    with pytest.raises(nc.Error, match=r"test_errors.py:\d+.*traced value"):
        nc.jit(leaking, device="reference")(np.ones(3))


@pytest.mark.parametrize("zero_point", [np.int8(0), ml_dtypes.float8_e4m3fn(0)])
def test_quantisation_in_a_model_never_gives_a_silent_zero(zero_point):
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "y")]
    weights = {"s": np.float32(0.5), "z": zero_point}
    model = nc.onnx.load(model_of(nodes, {"x": ("float32", [2])}, weights=weights, opset=21))
    gradient = nc.grad(lambda x: model({"x": x})["y"].sum())
    if zero_point.dtype == np.int8:
        with pytest.raises(nc.Error, match="derivative"):
            gradient(np.float32([1, 2]))
    else:
        assert gradient(np.float32([1, 2])).tolist() == [1, 1]
