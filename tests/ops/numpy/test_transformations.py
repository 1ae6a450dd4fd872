"""Indexing, views and writes under `grad`, `vmap` and the loops."""

import numpy as np
import pytest
from numpy_programs import as_function

import narrowcast as nc

X = np.random.default_rng(0).uniform(1, 2, (3, 4))
PROGRAMS = [
    "x[1:, ::2] *= x[:-1, 1::2]; x[0][1] = x[2, 3] ** 2",
    "x[[0, 0, 2], [1, 1, 3]] = x[1, :3] ** 2; x[x > 1.8] = 0",
    "v = x.ravel()[::5]; v *= v; x.T[1] += v",
    "np.add.at(x, [0, 0], x[1] * x[2]); np.hypot.at(x, [2, 2], x[0].copy())",
    "x = np.logaddexp.accumulate(x, 1) * np.divide.reduce(x)",
    "np.exp(x, out=x, where=x > 1.5); x = np.take_along_axis(x, x.argsort(1)[:, :2], 1)",
]


def as_loss(statements):
    def loss(x):
        x = as_function(statements)({"x": x.copy()})["x"]
        return np.sum(x * x * np.arange(x.size).reshape(x.shape))

    return loss


@pytest.mark.parametrize("statements", PROGRAMS)
def test_gradients_match_finite_differences(statements):
    loss, steps = as_loss(statements), 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    expected = [(loss(X + step) - loss(X - step)) / 2e-6 for step in steps]
    actual = nc.jit(nc.grad(loss), device="reference")(X)
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("statements", PROGRAMS)
def test_vmap(statements):
    loss, batch = as_loss(statements), np.stack([X, X[::-1]])
    actual = nc.jit(nc.vmap(loss), device="reference")(batch)
    np.testing.assert_allclose(actual, list(map(loss, batch)), rtol=1e-13)


def test_the_gradient_through_a_narrower_output():
    def total(x, y):
        x = x.copy()
        x *= y
        return x.sum()

    gradients = nc.grad(total, (0, 1))(nc.asarray([3], "bf16"), nc.asarray([0.5], "f32"))
    assert [gradient.item() for gradient in gradients] == [0.5, 3]


def test_a_loop_writes_to_what_it_carries_and_to_nothing_else(device):
    def running_rows(x):
        def step(i, rows):
            rows[i] += rows[i - 1]
            return rows

        return nc.fori_loop(1, len(x), step, x), x

    def writes_outside(x):
        return nc.fori_loop(0, 3, lambda i, total: x.fill(i) or total, 0)

    totals, unchanged = nc.jit(running_rows, device=device)(X)
    assert (totals.tolist(), unchanged.tolist()) == (X.cumsum(0).tolist(), X.tolist())
    with pytest.raises(nc.Error, match="outside the function"):
        nc.jit(writes_outside)(X)
