import numpy as np
import pytest
from single_nodes import (
    Call,
    assert_gradient_matches_differences,
    assert_like_onnxruntime,
    assert_rounds_once,
    each,
    floats,
)

import narrowcast as nc

X = floats(5, 40)
INTEGERS = np.array([-7, -1, 0, 3, 5, 46340], np.int32)
SEVERAL_STEPS = [
    Call("Elu", 7, X, alpha=0.7),
    Call("Selu", 7, X),
    Call("LeakyRelu", 7, X),
    Call("PRelu", 7, X, floats(5, 1)),
    Call("HardSigmoid", 7, X),
    Call("Softplus", 7, X),
    Call("Softsign", 7, X),
    Call("Shrink", 9, X, bias=0.3, lambd=0.7),
    Call("Gelu", 20, X),
    Call("Gelu", 20, X, approximate="tanh"),
    Call("Clip", 7, X, min=-0.3),
    Call("Sum", 8, X, floats(40), floats(5, 1), floats()),
    Call("Mean", 8, X, floats(40), floats(5, 1)),
]


@each(
    [
        *SEVERAL_STEPS,
        Call("ThresholdedRelu", 10, X),
        Call("Clip", 11, X, None, np.float32(1)),
        Call("Clip", 12, INTEGERS, np.int32(4), np.int32(2)),
        Call("Max", 12, INTEGERS, INTEGERS[::-1].copy(), np.int32(1)),
        Call("Div", 7, INTEGERS, np.int32(-2)),
        Call("Mod", 10, INTEGERS, np.int32(-3)),
        Call("Pow", 12, INTEGERS, np.float32(2)),
        Call("Pow", 12, np.int32([2, 3, 10, 10]), np.float32([-1, 5, 0.5, 9])),
        Call("Pow", 12, np.int32([-1, 1, 2]), np.int64(-3)),
        Call("Pow", 12, np.int64([-1, 1, 0]), np.float32(1001)),
        Call("Pow", 12, INTEGERS, np.int64(2)),
        Call("Pow", 12, X, np.arange(40) % 5 - 1),
        Call("IsInf", 10, np.float32([np.inf, -np.inf, np.nan, 1]), detect_positive=0),
        Call("Softplus", 7, floats(0, 3)),
    ]
)
def test_like_onnxruntime(call):
    assert_like_onnxruntime(call)


@each(SEVERAL_STEPS)
def test_rounds_once(call):
    assert_rounds_once(call)


@each([*SEVERAL_STEPS[:7], Call("Softplus", 7, np.zeros(3, np.float32))])
def test_gradient(call):
    assert_gradient_matches_differences(call)


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("Softplus", [-80, 200, np.inf, -np.inf], [np.exp(-80), 200, np.inf, 0]),
        ("Elu", [-1e-10, -np.inf, 200, np.nan], [-1e-10, -1, 200, np.nan]),
        ("Softsign", [-np.inf, np.inf, np.nan], [-1, 1, np.nan]),
    ],
)
def test_activations_neither_overflow_nor_cancel(op, x, expected):
    np.testing.assert_allclose(Call(op, 22, np.float32(x)).run()[0], expected, rtol=1e-6)


def test_a_distant_limit_does_not_become_nan():
    call = Call("Clip", 7, np.float32([-2, 3]), min=0.0, max=3e38)
    assert call.run(fmt="e4m3fn")[0].tolist() == [0, 3]


def test_an_unknown_option_is_refused():
    with pytest.raises(nc.Error, match="'none', 'tanh'; got 'sigmoid'"):
        Call("Gelu", 20, X, approximate="sigmoid").run()
