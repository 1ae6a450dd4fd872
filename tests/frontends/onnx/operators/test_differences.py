"""Where onnxruntime reads an operator otherwise than the spec, as docs/onnx.md lists."""

import numpy as np
import pytest
from single_nodes import Call, assert_like_onnxruntime, floats
from typed_nodes import TypedCall

F32 = np.float32
RAMP = F32([0, 1, 2, 3])


def spread(auto_pad):
    return TypedCall("ConvTranspose", F32([[[1, 2]]]), F32([[[1]]]), strides=[3], auto_pad=auto_pad)


@pytest.mark.parametrize(
    ("call", "ours", "theirs"),
    [
        (TypedCall("Slice", RAMP, [2], [2**63 - 1], [0], [-1]), [], [2, 1, 0]),
        (TypedCall("Slice", RAMP, [2], [2**31 - 1], [0], [-1]), [], [2, 1, 0]),
        (spread("SAME_UPPER"), [0, 1, 0, 0, 2, 0], [1, 0, 0, 2]),
        (spread("SAME_LOWER"), [0, 1, 0, 0, 2, 0], [1, 0, 0, 2]),
        (
            TypedCall("Resize", RAMP[None], None, list(F32([1, 1.2])), mode="linear"),
            [0, 0.75, 19 / 12, 29 / 12],
            [0, 1, 2, 3],
        ),
    ],
)
def test_we_give_what_the_reference_of_onnx_gives(call, ours, theirs):
    for results, expected in (
        (call.run(), ours),
        (call.evaluated(), ours),
        (call.expected(), theirs),
    ):
        assert results[0].ravel().tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("scales", [[1, 1, 2, 3], [1, 1, 0.5, 0.6], [1, 1, 1, 1.5]])
@pytest.mark.parametrize(
    "how",
    [
        *(
            {"nearest_mode": x}
            for x in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        ),
        {"mode": "linear"},
    ],
)
def test_no_difference_in_the_coordinates_that_only_opset_11_has(how, scales):
    inputs = floats(2, 2, 5, 6), F32([]), list(F32(scales))
    mode = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    assert_like_onnxruntime(Call("Resize", 11, *inputs, **mode, **how), atol=1e-5)
