"""The neural-network operators, where ONNX's node tests do not reach: against onnxruntime."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import model_of, node, onnxruntime_session

import narrowcast as nc

GENERATOR = np.random.default_rng(5)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order_of_tests():
    GENERATOR.bit_generator.state = np.random.default_rng(6).bit_generator.state


def normal(*shape, scale=1.0):
    """Exact in bfloat16, so that narrowing changes no operand."""
    values = GENERATOR.standard_normal(shape) * scale
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


class Layer(NamedTuple):
    proto: object
    x: np.ndarray

    def run(self, device="reference", fmt=None):
        model = nc.onnx.load(self.proto, device=device)
        model = nc.narrow(model, fmt) if fmt else model
        return [np.asarray(y) for y in model({"x": self.x}).values()]

    def check(self, device="reference", oracle=onnxruntime_session):
        expected = oracle(self.proto).run(None, {"x": self.x})
        for actual, wanted in zip(self.run(device), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=2e-5, strict=True)


def layer(op, x, *others, opset=22, outputs=1, **attributes):
    """One node, whose inputs after the first are weights."""
    weights = {f"w{at}": value for at, value in enumerate(others) if value is not None}
    inputs = ["x", *("" if value is None else f"w{at}" for at, value in enumerate(others))]
    names = [f"y{at}" for at in range(outputs)]
    nodes = [node(op, " ".join(inputs), " ".join(names), **attributes)]
    return Layer(model_of(nodes, {"x": (x.dtype, x.shape)}, names, weights, opset), x)


def recurrent(op, lengths=None, directions=2, **attributes):
    gates, states = {"RNN": (1, 1), "GRU": (3, 1), "LSTM": (4, 2)}[op]
    return layer(
        op,
        normal(5, 3, 6),
        normal(directions, gates * 4, 6, scale=0.5),
        normal(directions, gates * 4, 4, scale=0.5),
        normal(directions, gates * 8),
        lengths and np.int32(lengths),
        *(normal(directions, 3, 4) for _ in range(states)),
        *[normal(directions, 12)] * (op == "LSTM"),
        outputs=1 + states,
        hidden_size=4,
        **{"direction": "bidirectional"} | attributes,
    )


IMAGE = normal(2, 4, 7, 6)
CHANNELS = normal(4), normal(4)
BOXES = np.float32([[0.5, 1, 5, 6.25], [-3, -2, 2.5, 3], [4, 4, 4.25, 4.5], [2, 1, 14, 11]])
ROTATION = normal(2, 7, 2), normal(2, 7, 2)

LAYERS = {
    "gemm": layer(
        "Gemm",
        normal(5, 3),
        normal(4, 5),
        normal(4),
        alpha=0.3,
        beta=1.7,
        transA=1,
        transB=1,
        opset=7,
    ),
    "old softmax": layer("Softmax", IMAGE, axis=2, opset=11),
    "old log-softmax": layer("LogSoftmax", IMAGE, opset=11),
    "conv": layer(
        "Conv",
        IMAGE,
        normal(6, 2, 3, 2),
        normal(6),
        group=2,
        dilations=[2, 1],
        strides=[1, 2],
        pads=[0, 1, 2, 3],
    ),
    "transposed conv": layer(
        "ConvTranspose",
        normal(2, 4, 9),
        normal(4, 3, 16),
        normal(6),
        group=2,
        strides=[8],
        pads=[4, 4],
    ),
    "col2im": layer(
        "Col2Im",
        normal(2, 12, 12),
        np.int64([5, 6]),
        np.int64([2, 3]),
        strides=[1, 2],
        pads=[0, 1, 1, 0],
        dilations=[2, 1],
    ),
    "deformable conv": layer(
        "DeformConv",
        IMAGE,
        normal(6, 2, 2, 3),
        normal(2, 24, 4, 4),
        normal(6),
        normal(2, 12, 4, 4),
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 1, 0],
    ),
    "max pool": layer("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]),
    "average pool": layer("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1, 0, 2, 1], opset=7),
    "lp pool": layer("LpPool", IMAGE, kernel_shape=[2, 3], p=3, strides=[2, 2], ceil_mode=1),
    "global lp pool": layer("GlobalLpPool", IMAGE, p=3, opset=11),
    "roi align": layer(
        "RoiAlign",
        IMAGE,
        BOXES,
        np.int64([1, 0, 1, 0]),
        output_height=2,
        output_width=3,
        sampling_ratio=2,
        opset=16,
    ),
    "resize": layer(
        "Resize",
        IMAGE,
        None,
        None,
        np.int64([2, 4, 3, 11]),
        mode="cubic",
        antialias=1,
        exclude_outside=1,
    ),
    "grid sample": layer("GridSample", IMAGE, normal(2, 3, 5, 2)),
    "affine grid": layer("AffineGrid", normal(2, 2, 3), np.int64([2, 1, 3, 4])),
    "batch norm": layer("BatchNormalization", IMAGE, *CHANNELS, normal(4), abs(normal(4)), opset=9),
    "instance norm": layer("InstanceNormalization", normal(2, 4, 9), *CHANNELS, epsilon=0.1),
    "group norm": layer("GroupNormalization", IMAGE, *CHANNELS, num_groups=2),
    "layer norm": layer("LayerNormalization", IMAGE, normal(7, 6), normal(7, 6), axis=2, outputs=3),
    "rms norm": layer("RMSNormalization", IMAGE, normal(6), opset=23),
    "lp norm": layer("LpNormalization", IMAGE, axis=1, p=1),
    "lrn": layer("LRN", IMAGE, size=3, alpha=0.5),
    "attention": layer(
        "Attention",
        IMAGE,
        normal(2, 2, 7, 6),
        normal(2, 2, 7, 3),
        normal(7, 7),
        is_causal=1,
        softcap=2.0,
        opset=23,
    ),
    "rotary": layer(
        "RotaryEmbedding", IMAGE, *ROTATION, rotary_embedding_dim=4, interleaved=1, opset=23
    ),
    "rnn": recurrent("RNN", [5, 1, 3]),
    "gru": recurrent("GRU", [2, 5, 3], linear_before_reset=1),
    "lstm": recurrent("LSTM", [4, 5, 1]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_onnxruntime(name):
    LAYERS[name].check()


@pytest.mark.parametrize("name", ["transposed conv", "max pool", "resize", "attention", "lstm"])
def test_compiled_layers_agree_with_onnxruntime(name):
    LAYERS[name].check("cpu")


@pytest.mark.parametrize("name", LAYERS)
def test_a_narrowed_layer_rounds_once(name):
    with nc.math_mode("pedantic"):
        pairs = zip(LAYERS[name].run(fmt="bf16"), LAYERS[name].run(), strict=True)
    for narrow, wide in pairs:
        np.testing.assert_array_equal(narrow, wide.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_agree_with_differences_in_onnxruntime(name):
    proto, x = LAYERS[name]
    # The values lie further apart than a step, so that no maximum changes hands.
    x = GENERATOR.permutation(np.linspace(-2, 2, x.size, dtype=np.float32)).reshape(x.shape)
    model, session = nc.onnx.load(proto), onnxruntime_session(proto)
    step = np.sign(normal(*x.shape)) / 512
    above, below = (session.run(None, {"x": x + sign * step})[0] for sign in (1, -1))
    weights = normal(*above.shape)
    gradient = nc.jit(
        nc.grad(lambda x: np.sum(model({"x": x})["y0"] * weights)), device="reference"
    )
    expected = np.sum((above - below) * weights) / 2
    assert np.sum(np.asarray(gradient(x)) * step) == pytest.approx(expected, rel=5e-3, abs=2e-5)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [(1, 3, 1), (2, 3, 1), (3, 1, 2), (3, 2, 2), (5, 2, 1), (4, 3, 2)],
)
@pytest.mark.parametrize(
    "attributes",
    [{}, {"pads": [1, 0, 0, 2]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}],
)
def test_transposed_convolutions(kernel, stride, dilation, attributes):
    w, steps = normal(4, 3, kernel, 3), {"strides": [stride, 2], "dilations": [dilation, 1]}
    oracle = ReferenceEvaluator if kernel < stride else onnxruntime_session
    layer("ConvTranspose", IMAGE, w, **steps, **attributes).check(oracle=oracle)


@pytest.mark.parametrize(
    "attributes",
    [
        {"output_shape": [14, 12]},
        {"output_shape": [16, 14]},
        {"output_padding": [1, 1], "pads": [1] * 4},
    ],
)
def test_transposed_convolutions_with_a_chosen_size(attributes):
    layer("ConvTranspose", IMAGE, normal(4, 1, 3, 3), group=4, strides=[2, 2], **attributes).check()


def test_an_infinity_reaches_only_its_own_patch_of_a_transposed_convolution():
    x = np.float32([[[1, np.inf, 1]]])
    (y,) = layer("ConvTranspose", x, np.ones((1, 1, 3), np.float32), strides=[2]).run()
    assert y.ravel().tolist() == [1, 1, np.inf, np.inf, np.inf, 1, 1]


POOLS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 1, 0, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "dilations": [1, 2]},
    {"kernel_shape": [2, 3], "strides": [3, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "VALID"},
    {"kernel_shape": [9, 1], "pads": [2, 0, 2, 0]},
]


@pytest.mark.parametrize("attributes", POOLS)
@pytest.mark.parametrize("option", [0, 1])
def test_pools(attributes, option):
    layer("AveragePool", IMAGE, count_include_pad=option, **attributes).check()
    with_ties = np.round(IMAGE - 2).astype(np.int8 if option else np.float32)
    layer("MaxPool", with_ties, outputs=2, storage_order=option, **attributes).check()


def test_max_pool_pads_a_format_without_infinity():
    pool = layer("MaxPool", -np.float32([[[4, 2, 3]]]), kernel_shape=[2], pads=[1, 1])
    assert pool.run(fmt="e4m3fn")[0].ravel().tolist() == [-4, -2, -2, -3]


@pytest.mark.parametrize(
    ("opset", "mode", "ratio"), [(10, "avg", 0), (10, "max", 2), (16, "avg", 0), (16, "max", 0)]
)
def test_roi_align(opset, mode, ratio):
    sizes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.75}
    images = np.int64([1, 0, 1, 0])
    layer(
        "RoiAlign", IMAGE, BOXES, images, opset=opset, mode=mode, sampling_ratio=ratio, **sizes
    ).check()


@pytest.mark.parametrize("scale", [0.5, 1.5])
def test_max_roi_pool(scale):
    rois = np.column_stack([np.float32([1, 0, 1, 0]), BOXES])
    layer("MaxRoiPool", IMAGE, rois, pooled_shape=[3, 2], spatial_scale=scale, opset=11).check()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "transformation",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize(mode, transformation):
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    layer("Resize", IMAGE, None, np.float32([1, 1, 0.65, 2.3]), **attributes).check()
    layer("Resize", IMAGE, None, None, np.int64([2, 4, 1, 11]), **attributes).check()


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_older_opsets(mode):
    layer("Upsample", IMAGE, scales=[1, 1, 1.5, 3.0], mode=mode, opset=7).check()
    layer("Upsample", IMAGE, np.float32([1, 1, 2, 2.5]), mode=mode, opset=9).check()
    layer("Resize", IMAGE, np.float32([1, 1, 0.6, 1.7]), mode=mode, opset=10).check()
    empty = np.float32([])
    layer("Resize", IMAGE, empty, empty, np.int64([2, 4, 5, 9]), mode=mode, opset=11).check()


@pytest.mark.parametrize(("length", "scale"), [(10, 0.7), (30, 1 / 3), (900, 1 / 300), (3, 300)])
def test_resize_by_a_scale_that_float32_does_not_hold(length, scale):
    x, scales = normal(1, 1, length), np.float32([1, 1, scale])
    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    layer("Resize", x, None, scales, **floor).check()
    layer("Resize", x, None, scales, mode="linear").check()


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_grid_sample_far_outside_the_image(mode, padding_mode):
    grid = GENERATOR.uniform(-4, 4, (2, 9, 9, 2)).astype(np.float32)
    for corners in (0, 1):
        attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": corners}
        layer("GridSample", IMAGE, grid, opset=16, **attributes).check()


def test_batch_normalization_with_parameters_for_each_place():
    parameters = [abs(normal(4, 7, 6)) for _ in range(4)]
    layer("BatchNormalization", IMAGE, *parameters, spatial=0, opset=7).check()


def test_group_normalization_with_a_scale_for_each_group():
    scale, bias = normal(2), normal(2)
    (y,) = layer("GroupNormalization", IMAGE, scale, bias, num_groups=2, opset=18).run()
    same = layer("GroupNormalization", IMAGE, scale.repeat(2), bias.repeat(2), num_groups=2)
    np.testing.assert_array_equal(y, same.run()[0])


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_in_reverse_with_a_clip(op):
    recurrent(op, [5, 2, 3], 1, direction="reverse", clip=0.6, opset=7).check()


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_with_an_empty_sequence(op):
    recurrent(op, [5, 0, 3]).check()


def test_lstm_with_coupled_gates_and_other_activations():
    names = ["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "ScaledTanh", "Elu"]
    parameters = {"activation_alpha": [0.3, 0.1, 0.8, 0.7], "activation_beta": [0.4, 1.2]}
    recurrent("LSTM", activations=names, input_forget=1, **parameters).check()
    recurrent("GRU", activations=["Sigmoid", "Softplus", "Sigmoid", "Relu"]).check()


def test_a_query_that_sees_nothing_has_zero_output_and_gradient():
    mask = np.array([[True, True], [False, False]])
    proto, x = layer("Attention", *(normal(1, 1, 2, 3) for _ in range(3)), mask, opset=23)
    model = nc.onnx.load(proto, device="reference")
    gradient = nc.jit(nc.grad(lambda x: np.sum(model({"x": x})["y0"] ** 2)), device="reference")
    for result in (model({"x": x})["y0"], gradient(x)):
        assert (np.asarray(result)[0, 0] != 0).tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (layer("Conv", IMAGE, normal(2, 4, 3, 3), strides=[1]), "for each axis"),
        (layer("Conv", IMAGE, normal(2, 4, 3, 3), normal(1)), "a bias for 2 channels"),
        (layer("ConvTranspose", IMAGE, normal(3, 4, 3, 3)), "filters for 4 channels"),
        (layer("MaxPool", IMAGE, kernel_shape=[2, 2], auto_pad="SAME"), "auto_pad"),
        (layer("Resize", IMAGE, None, np.float32([2, 2])), "for 4 axes"),
        (layer("Resize", IMAGE, None, np.float32([1] * 4), mode="lanczos"), "lanczos"),
        (layer("GroupNormalization", IMAGE, *CHANNELS, num_groups=3), "3 equal groups"),
        (layer("BatchNormalization", IMAGE, *CHANNELS * 2, outputs=5, opset=9), "training"),
        (recurrent("GRU", direction="forward"), "input weights"),
        (recurrent("RNN", activations=["Tanh", "Gelu"]), "gelu"),
    ],
)
def test_a_wrong_layer_is_refused(wrong, message):
    with pytest.raises(nc.Error, match=message):
        wrong.run()
