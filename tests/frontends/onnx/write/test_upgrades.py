"""The opset is raised only as far as it must be, and old nodes keep their meaning."""

import numpy as np
import onnx
import pytest
from onnx_models import model_of, node, onnxruntime_session, relative_error
from written_models import (
    checked,
    narrowing_for,
    normal,
    operators,
    opset,
    write,
)

import narrowcast as nc

SHAPE = [1, 4, 3, 6]
X = {"x": (np.float32, SHAPE)}
FEEDS = {"x": normal(*SHAPE)}
CONSTANTS = {
    "channels": np.abs(normal(4)),
    "groups": normal(2),
    "scales": np.float32([1, 1, 1.7, 0.6]),
    "growth": np.float32([1, 1, 2, 1.5]),
    "at": np.array([[[[2, 0]]]]),
    "updates": normal(1, 1, 1, 2),
    "grid": normal(1, 2, 2, 2),
    "boxes": np.float32([[0, 0, 4, 2]]),
    "images": np.array([0]),
    "signal": np.array([4, 9, 2]),
}
OLD_NODES = [
    (7, [node("BatchNormalization", "x channels channels channels channels", "y", spatial=1)]),
    (7, [node("Upsample", "x", "y", scales=[1.0, 1.0, 2.0, 2.0])]),
    (9, [node("Upsample", "x growth", "y", mode="linear")]),
    (9, [node("Slice", "x", "y", starts=[1], ends=[-1], axes=[3])]),
    (9, [node("TopK", "x", "y places", k=2)]),
    (9, [node("Scatter", "x at updates", "y", axis=3)]),
    (9, [node("Dropout", "x", "y", ratio=0.3)]),
    (9, [node("Dropout", "x", "a mask", ratio=0.3), node("Add", "a mask", "y")]),
    (10, [node("Clip", "x", "y", max=0.3)]),
    (10, [node("Pad", "x", "y", pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.1)]),
    (10, [node("Resize", "x scales", "y")]),
    (10, [node("Resize", "x growth", "y", mode="linear")]),
    (10, [node("RoiAlign", "x boxes images", "y")]),
    (11, [node("Squeeze", "x", "a", axes=[0]), node("Unsqueeze", "a", "y", axes=[-1])]),
    (11, [node("ReduceSum", "x", "a", axes=[1]), node("ReduceL2", "a", "y", axes=[3])]),
    (11, [node("ReduceMean", "x", "y", keepdims=0)]),
    (11, [node("Split", "x", "rest y", axis=3, split=[2, 4])]),
    (11, [node("Split", "x", "rest y", axis=3)]),
    (11, [node("Softmax", "x", "y")]),
    (11, [node("LogSoftmax", "x", "y", axis=-2)]),
    (11, [node("Hardmax", "x", "y", axis=3)]),
    (16, [node("GridSample", "x grid", "y", mode="bicubic")]),
    (17, [node("Reshape", "x signal", "a"), node("DFT", "a", "y")]),
    (18, [node("GroupNormalization", "x groups groups", "y", num_groups=2)]),
]


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    ("old", "nodes"), OLD_NODES, ids=[f"{nodes[-1].op_type}{old}" for old, nodes in OLD_NODES]
)
def test_an_old_node_beside_one_that_needs_opset_22(old, nodes, is_kept):
    proto = model_of([*nodes, node("Sin", "x", "z")], X, ("y", "z"), CONSTANTS, old)
    y = np.asarray(nc.onnx.load(proto, device="reference")(FEEDS)["y"])
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, y.shape))
    keep = [each.name for each in nodes] if is_kept else []
    written = checked(proto, FEEDS, "bf16", keep=keep, engine="tensorrt")
    assert opset(written) == 22
    # Without its one bf16 node, onnxruntime can judge the file. It has no RoiAlign for opset 22.
    if is_kept and nodes[0].op_type != "RoiAlign":
        wide = onnx.utils.Extractor(written).extract_model(["x"], ["y"])
        assert relative_error(onnxruntime_session(wide).run(None, FEEDS)[0], y) < 1e-5


@pytest.mark.parametrize(
    ("fmt", "keep", "expected"),
    [
        ("f16", (), 11),
        ("bf16", (), 22),
        ("bf16", ("Conv",), 16),
        ("bf16", ("Conv", "LeakyRelu"), 13),
        ("bf16", ("*",), 11),
    ],
)
def test_the_opset_is_the_oldest_that_will_do(fmt, keep, expected):
    nodes = [node("Conv", "x w", "a"), node("LeakyRelu", "a", "b"), node("Neg", "b", "y")]
    proto = model_of(nodes, X, weights={"w": normal(2, 4, 1, 1)}, opset=11)
    assert opset(checked(proto, FEEDS, fmt, keep=keep, engine="tensorrt")) == expected


def test_a_softmax_over_the_last_axis_stays_one_node():
    proto = model_of([node("Softmax", "x", "y", axis=3)], X, opset=11)
    assert operators(checked(proto, FEEDS, "bf16")) == ["Cast", "Softmax", "Cast"]


def test_a_softmax_after_a_reshape_to_computed_sizes_stays_one_node():
    nodes = [node("Shape", "x", "sizes"), node("Reshape", "x sizes", "scores")]
    proto = model_of([*nodes, node("Softmax", "scores", "y", axis=3)], X, opset=11)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert "Flatten" not in operators(checked(proto, FEEDS, "bf16"))


@pytest.mark.parametrize("scales", [(2, 3), (1.7, 0.6), (1, 0.5), (1 / 3, 1.5)])
@pytest.mark.parametrize(
    ("options", "is_standard"),
    [
        ({}, True),
        ({"nearest_mode": "floor"}, True),
        ({"nearest_mode": "ceil"}, False),
        ({"nearest_mode": "round_prefer_ceil"}, False),
        ({"mode": "linear"}, False),
    ],
)
def test_a_resize_with_the_coordinates_of_tensorflow(scales, options, is_standard):
    mode = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    nodes = [node("Resize", "x none scales", "y", **mode, **options), node("Neg", "x", "z")]
    constants = {"none": np.float32([]), "scales": np.float32([1, 1, *scales])}
    proto = model_of(nodes, X, ("y", "z"), constants, opset=11)
    written = checked(proto, FEEDS, "bf16")
    assert opset(written) == 13
    assert (b"tf_half_pixel_for_nn" not in written.SerializeToString()) == is_standard
    wide = onnx.utils.Extractor(written).extract_model(["x"], ["y"])
    actual, expected = (onnxruntime_session(x).run(["y"], FEEDS) for x in (wide, proto))
    np.testing.assert_array_equal(actual, expected)


def test_a_node_that_later_opsets_cannot_express():
    nodes = [node("BatchNormalization", "x s s s s", "a", spatial=0), node("Neg", "a", "y")]
    model = nc.onnx.load(model_of(nodes, X, weights={"s": normal(4, 3, 6)}, opset=7))
    with pytest.raises(nc.Error, match="cannot raise the opset of BatchNormalization 'a'"):
        write(model, narrowing_for(model, "bf16"))
