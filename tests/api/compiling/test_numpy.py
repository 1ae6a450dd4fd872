"""Plain NumPy code gives NumPy's result, eagerly and compiled."""

import numpy as np
import pytest

import narrowcast as nc

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.normal(size=(2, 3, 4, 5))
PICKS = np.array([[2, -1], [0, 1]])

CALLS = [
    "x + y[0] * 2 - 1 / y",
    "-abs(x) + (+y)",
    "np.sqrt(x * x) + np.exp(x) + np.log(y**2) + np.tanh(x)",
    "np.square(x) + np.reciprocal(y)",
    "np.where(x > y, x, 0.5)",
    "(x <= y) & (x != 0) | ~(y >= 0.25) ^ (x < 0) ^ (x == y)",
    "np.logical_or(np.logical_and(x, y > 0), np.logical_not(np.logical_xor(x > 0, 1)))",
    "np.minimum(x, y) - np.maximum(x, 0)",
    "np.clip(x, -1, y) + x.clip(max=0)",
    "np.clip(x, a_min=-1, a_max=None)",
    "x.reshape(-1, 10).T",
    "np.reshape(x.T, (6, 10))",
    "x.transpose(1, 2, 0).ravel()",
    "np.moveaxis(x, 0, -1).swapaxes(0, 1).mT",
    "np.expand_dims(x, (0, -1))[:, :1].squeeze()",
    "np.broadcast_to(x[:, :1], (2, 3, 4, 5))",
    "x[:] - y[:]",
    "x[1, -1, 2]",
    "x[..., None, ::-2]",
    "x[5:, 1:100]",
    "x[:, PICKS]",
    "x[0, :, PICKS]",
    "x[PICKS[0], ..., 1]",
    "x[[0, 2]]",
    "x[np.array(1), :, 2]",
    "np.take(x, PICKS)",
    "x.take([1, 9, -3], axis=1, mode='clip')",
    "np.concatenate([x, y[:1], x[:0]])",
    "np.concatenate((x, y), axis=-1)",
    "np.concatenate([x, y], axis=None)",
    "np.stack([x, y], 1)",
    "x.sum() + x.mean() + x.max() + x.min() + x[0].prod()",
    "np.sum(x, (0, 2), keepdims=True)",
    "np.mean(x, -1) + np.amax(x, 2)",
    "x[:0].sum(0) + x[:0].prod(0)",
    "np.sum(x, ())",
    "(x > 0).sum(1) + (x > 0).mean(1)",
    "(x > 1).any(0) ^ (x > -1).all(0) ^ (x > 1).max(0)",
    "x.astype(np.int8).sum(0)",
    "x @ y.mT",
    "x[0] @ y.mT",
    "x[0, 0] @ y.mT",
    "x @ y[0, 0]",
    "x[0, 0] @ y[0, 0]",
    "x[:, None] @ y.mT[:1]",
    "x[..., :0] @ y.mT[:, :0]",
    "np.dot(x, y.mT) + x[0].dot(2.0).sum()",
    "(x * 9).astype(np.int16) @ (y * 9).astype(np.int32).mT",
    "(x > 0) @ (y > 1).mT",
    "(x * 9).astype(np.int32) / 2",
    "(x * 40).astype(np.int8) * 3 >> 1 << 2",
    "np.float32(2) * x.astype(np.float32) * np.ones(5, np.float16)",
]


@pytest.mark.parametrize("call", CALLS)
def test_like_numpy(call, device):
    function = eval(f"lambda x, y: {call}", {"np": np, "PICKS": PICKS})
    expected = np.asarray(function(X, Y))
    eager = function(nc.asarray(X, device=device), nc.asarray(Y))
    for actual in (eager, nc.jit(function, device=device)(X, Y)):
        assert isinstance(actual, nc.Array)
        assert (actual.shape, actual.dtype, actual.device) == (
            expected.shape,
            expected.dtype,
            device,
        )
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    ("call", "builtin", "message"),
    [
        ("x + x.T", ValueError, r"add at <string>:1: .*\(3, 4, 5\), \(5, 4, 3\)"),
        ("x @ x", ValueError, r"matmul.*got \(3, 4, 5\) and \(3, 4, 5\)"),
        ("x.reshape(7, -1)", ValueError, "60 elements"),
        ("x.sum(3)", IndexError, "rank 3; got axis 3"),
        ("x.sum((0, 0))", ValueError, "at most once"),
        ("x[:0].max()", ValueError, "got none"),
        ("x[3]", IndexError, "index 3 is out of range"),
        ("x[0, 0, 0, 0]", IndexError, "at most 3 indices"),
        ("x[x]", TypeError, "expected integers"),
        ("x[:, [4]]", IndexError, "index 4 is out of range in getitem at <string>:1.*-4 to 3"),
        ("np.take(x[:0], [0], 0)", IndexError, "empty axis"),
        ("np.concatenate([x, x.T])", ValueError, "differ only along axis 0"),
        ("np.broadcast_to(x, (2**70, 3, 4, 5))[0]", MemoryError, "the limit is"),
        ("x[(None,) * 70]", ValueError, "at most 64 axes"),
        ("x & x", TypeError, "got float64"),
        ("x + 1j", TypeError, "complex128"),
        ("x.astype(np.int8) + 300", OverflowError, "int8 holds; got 300"),
        ("np.linalg.svd(x)", TypeError, "svd is not supported"),
        ("x if x.sum() > 0 else -x", TypeError, "<string>:1: a branch needs a concrete value"),
        ("np.array([x, x])", TypeError, r"np.stack"),
    ],
)
def test_errors(call, builtin, message, device):
    with pytest.raises(builtin, match=message) as caught:
        nc.jit(eval(f"lambda x: {call}", {"np": np}), device=device)(X)
    assert isinstance(caught.value, nc.Error)


@pytest.mark.parametrize("bad", [1000, -1001, 2**40, -(2**63)])
@pytest.mark.parametrize("position", [0, 17, 99_999])
def test_a_bad_index_is_found_wherever_it_is(bad, position):
    indices = np.zeros(100_000, np.int64)
    indices[position] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of range"):
        nc.asarray(np.ones((1000, 3)))[indices]
