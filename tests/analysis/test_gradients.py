"""`verify(gradients=True)` of a NumPy function."""

import numpy as np
import pytest

import narrowcast as nc

W, X = (np.random.default_rng(0).standard_normal(x, np.float32) for x in ((8, 8), (64, 8)))


def faint(w, x):
    return np.mean(np.tanh(x @ w) ** 2) * 1e-4


def test_the_step_at_which_gradients_vanish_is_named():
    report = nc.verify(faint, (W, X), "f16", gradients=True)
    first = report.findings[0]
    assert nc.verify(faint, (W, X), "f16").passed and not report.passed
    assert (first.kind, first.op, report.metric) == ("underflow", "gradient of mean", "gradients")
    assert {"output 0", "gradient of w", "gradient of x"} == report.outputs.keys()
    assert report.to_json()["loss_scale"] == report.loss_scale


def test_the_scales_that_work_are_all_that_work():
    low, high = nc.verify(faint, (W, X), "f16", gradients=True, outputs="gradient of w").loss_scale
    wide = np.asarray(nc.grad(faint)(W, X))

    def error(scale):
        def scaled(w, x):
            return nc.vjp(lambda w: faint(w, x), w)[1](np.float32(scale))[0]

        found = np.asarray(nc.narrow(scaled, "f16")(W, X)) / scale
        return np.linalg.norm(found - wide) / np.linalg.norm(wide)

    assert max(error(low), error(high)) <= 0.1 < error(low / 2) and high == 2**15


def test_an_overflow_on_the_way_back_is_named():
    report = nc.verify(
        lambda w: np.sum(np.log(w) * 64), np.full(4, 2.0**-13, "f"), "f16", gradients=True
    )
    assert (report.findings[0].kind, report.findings[0].op) == ("overflow", "gradient of log")
    assert report.loss_scale[1] == 2**-4 and "multiply the loss by 2**-" in report.next_step


def test_a_gradient_that_is_only_rounding_is_not_judged():
    def loss(w, shift):
        return np.sum(nc.softmax(X @ w + shift)[:, 0])

    report = nc.verify(loss, (W, np.ones((64, 1), "f")), "bf16", gradients=True)
    assert report.passed and "gradient of shift" not in report.outputs
    assert any("gradient of shift" in note for note in report.notes)


def test_a_forward_fault_comes_first_and_no_scale_mends_it():
    report = nc.verify(
        lambda x: np.sum(x / np.sqrt(x * x + 1e4)), np.full(4, 888, "f"), "f16", gradients=True
    )
    assert report.findings[0].op == "multiply" and report.loss_scale is None


def test_a_function_that_is_narrow_already():
    sample = nc.asarray(W, "f16"), nc.asarray(X, "f16")
    assert nc.verify(faint, sample, gradients=True).loss_scale[0] > 1


@pytest.mark.parametrize(
    ("function", "words"),
    [(np.tanh, "expects a loss: one float"), (lambda x: np.sum(np.floor(x)), "has no gradients")],
)
def test_what_is_no_loss_is_refused(function, words):
    with pytest.raises(nc.Error, match=words):
        nc.verify(function, W, "f16", gradients=True)
