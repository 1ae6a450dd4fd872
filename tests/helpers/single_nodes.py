"""Models of one node, and the checks that every family of operators shares."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import model_of, node, onnxruntime_session

import narrowcast as nc


def floats(*shape, scale=2.0, seed=0):
    """Float32 values that bfloat16 holds, so that `narrow` leaves the operands alone."""
    values = np.random.default_rng([seed, *shape]).normal(0, scale, shape)
    return np.asarray(values).astype(ml_dtypes.bfloat16).astype(np.float32)


class Call:
    """Inputs that are arrays are fed. Lists and scalars are initialisers, and None is left out."""

    def __init__(self, op, opset, *inputs, outputs=1, **attributes):
        named = {f"x{at}": value for at, value in enumerate(inputs) if value is not None}
        self.feeds = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
        self.outputs = [f"y{at}" for at in range(outputs)]
        self.label = f"{op}-{opset}"
        operands = " ".join(f"x{at}" * (x is not None) for at, x in enumerate(inputs))
        self.proto = model_of(
            [node(op, operands, " ".join(self.outputs), **attributes)],
            {name: (x.dtype, x.shape) for name, x in self.feeds.items()},
            self.outputs,
            {name: x for name, x in named.items() if name not in self.feeds},
            opset,
        )

    def run(self, device="reference", fmt=None):
        model = nc.onnx.load(self.proto, device=device)
        results = (nc.narrow(model, fmt) if fmt else model)(self.feeds)
        return [np.asarray(results[name]) for name in self.outputs]

    def expected(self, **changes):
        return onnxruntime_session(self.proto).run(self.outputs, self.feeds | changes)


def each(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.label)


def assert_like_onnxruntime(call, atol=1e-6):
    for actual, expected in zip(call.run("cpu"), call.expected(), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def assert_rounds_once(call):
    """In bfloat16, each result is the one nearest to onnxruntime's, up to float32's own error."""
    (actual,), (expected,) = call.run(fmt="bf16"), call.expected()
    np.testing.assert_array_equal(actual, actual.astype(ml_dtypes.bfloat16).astype(np.float32))
    half_ulp = np.ldexp(1.0, np.frexp(expected)[1] - 9)
    assert (np.abs(actual - expected) <= 1.01 * half_ulp + 1e-6).all()


def assert_gradient_matches_differences(call, step=2**-11):
    """Along one random direction of the first input."""
    x, model = call.feeds["x0"], nc.onnx.load(call.proto, device="reference")
    weights, direction = floats(*call.expected()[0].shape, seed=1), floats(*x.shape, seed=2)
    gradient = nc.grad(lambda x: np.sum(model(call.feeds | {"x0": x})["y0"] * weights))(x)
    after, before = (call.expected(x0=x + shift * direction)[0] for shift in (step, -step))
    slope = np.sum((after.astype(np.float64) - before) * weights) / (2 * step)
    assert np.sum(np.asarray(gradient) * direction) == pytest.approx(slope, rel=5e-3)
