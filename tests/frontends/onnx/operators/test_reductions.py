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

X = floats(6, 5, 7)
TIES = np.round(X)
INTEGERS = TIES.astype(np.int32)
SUMS = ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"]
SEVERAL_STEPS = [
    *(Call(op, 11, X, axes=[0, -1], keepdims=0) for op in SUMS),
    Call("ReduceProd", 7, X, axes=[1]),
    Call("ReduceLogSum", 7, np.abs(X), axes=[2]),
    Call("CumSum", 11, X, np.int32(-2), exclusive=1, reverse=1),
    Call("Einsum", 12, X, floats(7, 3), floats(3, 6), equation="a...b, bc, ca -> ...c"),
    Call("Det", 11, floats(2, 3, 5, 5, scale=1)),
]


@each(
    [
        *SEVERAL_STEPS,
        *(Call(op, 13, INTEGERS) for op in [*SUMS[:5], "ReduceMax"]),
        Call("ReduceSumSquare", 18, X, noop_with_empty_axes=1),
        Call("ReduceMin", 18, floats()),
        Call("ReduceMax", 18, floats(0, 3), [1]),
        Call("ArgMax", 7, TIES, axis=1),
        Call("ArgMin", 12, INTEGERS, axis=-1, keepdims=0, select_last_index=1),
        Call("TopK", 7, TIES, outputs=2, k=3, axis=0),
        Call("TopK", 11, INTEGERS, [7], outputs=2, largest=0),
        Call("TopK", 11, X, [0], outputs=2),
        Call("CumSum", 14, INTEGERS, [0], exclusive=1),
        Call("CumSum", 14, floats(2, 0), np.int64(1), exclusive=1),
        Call("Det", 11, np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]]])),
    ]
)
def test_like_onnxruntime(call):
    assert_like_onnxruntime(call, atol=1e-5)


@each(SEVERAL_STEPS)
def test_rounds_once(call):
    assert_rounds_once(call)


@each([*SEVERAL_STEPS, Call("TopK", 11, floats(3, 4), [2], outputs=2)])
def test_gradient(call):
    assert_gradient_matches_differences(call)


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [
        ("ReduceMax", np.int8, -128),
        ("ReduceMin", np.uint64, 2**64 - 1),
        ("ReduceMin", np.bool_, True),
        ("ReduceMax", np.float16, -np.inf),
    ],
)
def test_the_extreme_of_nothing(op, dtype, expected, device):
    (result,) = Call(op, 20, np.zeros((2, 0), dtype), [1], keepdims=0).run(device)
    np.testing.assert_array_equal(result, np.full(2, expected, dtype), strict=True)


@pytest.mark.parametrize(("op", "expected"), [("ReduceL2", 2000), ("ReduceLogSumExp", 1001.5)])
def test_an_intermediate_beyond_the_format_does_no_harm(op, expected):
    assert Call(op, 18, np.full(4, 1000, np.float32)).run(fmt="f16")[0] == expected


def test_more_elements_than_there_are():
    with pytest.raises(nc.Error, match="got 8"):
        Call("TopK", 11, X, [8], outputs=2).run()
