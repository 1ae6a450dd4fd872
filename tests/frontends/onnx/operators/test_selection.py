import numpy as np
from single_nodes import Call, assert_like_onnxruntime, each, floats

FEW_VALUES = np.round(floats(9, 3, scale=0.5)) + 0
BOXES, SCORES = floats(2, 30, 4), floats(2, 3, 30)


@each(
    [
        Call("NonZero", 9, np.float32([[[0, np.nan, -0.0], [1e-40, 0, 2]]])),
        Call("NonZero", 9, np.zeros((2, 3), bool)),
        Call("NonZero", 9, np.zeros((2, 0), np.int64)),
        Call("Compress", 9, FEW_VALUES, np.array([False, True, True, False, True])),
        Call("Compress", 11, FEW_VALUES, np.zeros(3, bool), axis=-1),
        Call("Unique", 11, FEW_VALUES, outputs=4),
        Call("Unique", 11, FEW_VALUES, outputs=4, axis=0),
        Call("Unique", 11, FEW_VALUES.T.astype(np.int64), outputs=4, axis=-1, sorted=0),
        Call("Unique", 11, floats(0), outputs=4),
        Call("NonMaxSuppression", 11, BOXES, SCORES),
        Call("NonMaxSuppression", 11, BOXES, SCORES, [4], [np.float32(0.2)]),
        Call("NonMaxSuppression", 11, BOXES, SCORES, [2**63 - 1], np.float32(0.1), np.float32(1)),
        Call("NonMaxSuppression", 11, BOXES, SCORES, [3], None, np.float32(99)),
        Call("NonMaxSuppression", 10, np.abs(BOXES), SCORES, [9], center_point_box=1),
    ]
)
def test_like_onnxruntime(call):
    assert_like_onnxruntime(call)
