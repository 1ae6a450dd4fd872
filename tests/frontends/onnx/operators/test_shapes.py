import numpy as np
import pytest
from onnx import numpy_helper
from single_nodes import (
    Call,
    assert_gradient_matches_differences,
    assert_like_onnxruntime,
    assert_rounds_once,
    each,
    floats,
)

import narrowcast as nc

X = floats(3, 4, 6)
ELEMENTS = np.random.default_rng(0).integers(-4, 4, (2, 9, 5))
TUPLES = np.int64([[[0, -1], [2, 1]], [[-3, 3], [0, 3]]])
MOVES = [
    Call("Pad", 7, X, pads=[0, 1, -2, 1, 0, 3], value=1.5),
    Call("Pad", 18, X, [2, -1, 3, 1], None, [-1, 1], mode="reflect"),
    Call("Split", 7, X, outputs=2, split=[1, 5], axis=2),
    Call("Tile", 7, X, [2, 1, 3]),
    Call("Expand", 8, floats(3, 1), [2, 1, 4]),
    Call("DepthToSpace", 7, floats(2, 8, 2, 3), blocksize=2),
    Call("SpaceToDepth", 7, floats(2, 3, 4, 6), blocksize=2),
    Call("CenterCropPad", 18, X, [3, 7], axes=[-1, 1]),
    Call("GatherElements", 11, X, ELEMENTS, axis=1),
    Call("GatherND", 11, X, TUPLES),
    Call("GatherND", 12, X, np.int64([[[1], [-1]]] * 3), batch_dims=1),
    Call("Scatter", 9, X, np.int32([[[2, 0]]]), floats(1, 1, 2), axis=1),
    Call("ReverseSequence", 10, X, np.int64([3, 1, 0, 2])),
    Call("Compress", 9, X, [True, False, True], axis=2),
]
SCATTERED_SUMS = [
    Call("ScatterElements", 16, X, ELEMENTS, floats(2, 9, 5), axis=1, reduction="add"),
    Call("ScatterND", 16, X, TUPLES, floats(2, 2, 6), reduction="add"),
]


@each(
    [
        *MOVES,
        *SCATTERED_SUMS,
        Call("Flatten", 7, floats(2, 0, 3), axis=3),
        Call("Size", 7, floats()),
        Call("Split", 11, X, outputs=3, axis=-1),
        Call("Split", 18, X, outputs=2, num_outputs=2),
        Call("Tile", 7, X, [1, 0, 2]),
        Call("Pad", 13, X > 0, [0, 0, 1, 0, 1, 0], np.True_),
        Call("Trilu", 14, X, np.int64(-1), upper=0),
        Call("EyeLike", 9, floats(3, 5), k=1, dtype=7),
        Call("ConstantOfShape", 9, [2, 0]),
        Call("ConstantOfShape", 9, [2], value=numpy_helper.from_array(np.int64([2**62 + 1]))),
        Call("OneHot", 11, np.int64([[-1, 0, 4, -5]]), [4], floats(2), axis=1),
        Call("Range", 11, np.int64(2**60), np.int64(2**60 - 8), np.int64(-3)),
        Call("Range", 11, np.int32(5), np.int32(2), np.int32(1)),
        Call("Range", 11, np.float32(0.1), np.float32(2), np.float32(0.3)),
        Call("GatherElements", 11, X, np.zeros((3, 0, 6), np.int64), axis=1),
        Call("ScatterND", 18, X > 0, TUPLES, floats(2, 2, 6) > 0, reduction="add"),
        Call("ScatterND", 18, X, TUPLES, floats(2, 2, 6), reduction="min"),
    ]
)
def test_like_onnxruntime(call):
    assert_like_onnxruntime(call)


@each([*MOVES, *SCATTERED_SUMS])
def test_gradient(call):
    assert_gradient_matches_differences(call)


@each(SCATTERED_SUMS)
def test_rounds_once(call):
    assert_rounds_once(call)


@each(
    [
        Call("Pad", 11, X / 3, [1] * 6, np.float32(0.1)),
        Call("GatherElements", 11, X / 3, ELEMENTS, axis=1),
        Call("ScatterND", 11, X / 3, TUPLES[0], floats(2, 6) / 3),
        Call("Range", 11, np.array(0, np.float32), np.float32(1000), np.float32(1)),
    ]
)
def test_moving_data_never_rounds(call):
    np.testing.assert_array_equal(call.run(fmt="bf16")[0], call.expected()[0])


def test_before_opset_11_a_negative_class_is_no_class():
    (result,) = Call("OneHot", 9, np.int64([-1, 1]), [2], [0, 1]).run()
    assert result.tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("pads", [[-3, 4], [4, -3]])
def test_cropping_more_than_there_is(pads):
    assert Call("Pad", 11, floats(2), pads, np.float32(7)).run()[0].tolist() == [7, 7, 7]


@each(
    [
        # Each of these would land on some other element, if only its row were checked.
        Call("GatherElements", 11, X, np.int64([[[4]]]), axis=1),
        Call("GatherND", 11, X, np.int64([[0, 4]])),
        Call("ScatterElements", 11, X, np.int64([[[4]]]), floats(1, 1, 1), axis=1),
        Call("ScatterND", 11, X, np.int64([[0, 4]]), floats(1, 6)),
        Call("TensorScatter", 24, X, floats(3, 2, 6), np.int64([3, 0, 0])),
        Call("ReverseSequence", 10, X, np.int64([5, 1, 1]), batch_axis=0, time_axis=1),
        Call("Compress", 11, X, [False] * 4 + [True], axis=1),
    ]
)
def test_an_index_out_of_range_is_an_error(call, device):
    with pytest.raises(IndexError, match="index 4 is out of range"):
        call.run(device)


@each(
    [
        Call("Split", 13, X, outputs=2),
        Call("Split", 13, X, [1, 1], outputs=2),
        Call("Tile", 13, X, [2]),
        Call("Pad", 13, X, [1, 1]),
        Call("Pad", 13, X, [-2, 0, 0, -2, 0, 0]),
        Call("DepthToSpace", 13, floats(1, 6, 2, 2), blocksize=2),
        Call("GatherElements", 13, X, np.zeros((4, 1, 1), np.int64), axis=1),
        Call("ScatterND", 13, X, TUPLES, floats(4, 6)),
    ]
)
def test_shapes_that_do_not_fit_are_an_error(call):
    with pytest.raises(nc.Error, match=r"y0.*expected"):
        call.run()
