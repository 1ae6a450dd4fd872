"""The layers in PyTorch's conventions, where those differ from ONNX's, against PyTorch itself."""

import numpy as np
import pytest

import narrowcast as nc
from narrowcast.ops.elementary import sigmoid, tanh
from narrowcast.ops.nn import attention, channel_norms, pools, recurrent, resizing
from narrowcast.ops.nn.sliding import Slide, transposed_convolution
from narrowcast.trace.operation import inside_body

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def tensors(*shapes):
    random = np.random.default_rng(0)
    return [torch.from_numpy(random.standard_normal(shape, np.float32)) for shape in shapes]


def check(layer, operands, expected):
    def body(*tracers):
        with inside_body():
            return list(layer(*tracers))

    results = nc.jit(body, device="reference")(*(x.detach().numpy() for x in operands))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), wanted.detach(), rtol=1e-5, atol=1e-5)


def test_a_gru_whose_reset_gate_comes_first():
    module, (x, state) = torch.nn.GRU(4, 3), tensors((5, 2, 4), (2, 3))
    cell = recurrent.GRUCell(sigmoid, tanh, reset_comes_first=True, resets_product=True)
    outputs, final = module(x, state[None])

    def layer(x, state, *weights):
        return recurrent.recur(x, [recurrent.Direction(cell, *weights, [state], False)], None)[0]

    check(layer, [x, state, *module.parameters()], [outputs, final[0]])


def test_an_lstm_whose_output_gate_comes_last():
    module, (x, *states) = torch.nn.LSTM(4, 3), tensors((5, 2, 4), (2, 3), (2, 3))
    order = recurrent.LSTMGates(admit=0, keep=1, candidate=2, show=3)
    cell = recurrent.LSTMCell(order, sigmoid, tanh, tanh)
    outputs, finals = module(x, [each[None] for each in states])

    def layer(x, state, memory, *weights):
        direction = recurrent.Direction(cell, *weights, [state, memory], False)
        return recurrent.recur(x, [direction], None)[0]

    check(layer, [x, *states, *module.parameters()], [outputs, *(each[0] for each in finals)])


def test_attention_with_a_mask_and_shared_keys():
    *operands, noise = tensors((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8), (3, 5))
    operands.append(noise > -0.5)

    def layer(query, key, value, mask):
        return [attention.attend(query, key, value, attention.as_bias(mask, query.dtype)).output]

    check(layer, operands, [functional.scaled_dot_product_attention(*operands, enable_gqa=True)])


def test_pools_that_overhang():
    (x,) = tensors((2, 3, 6, 7))
    slides = [Slide(length, kernel=3, stride=2, before=1, after=1) for length in (6, 7)]

    def layer(x):
        peaks, positions = pools.max_pool_with_positions(x, slides, overhang=True)
        means = pools.average_pool(x, slides, overhang=True, counts_padding=True)
        return peaks, positions % (6 * 7), means

    peaks = functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
    check(layer, [x], [*peaks, functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True)])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("corners", [False, True])
def test_upsampling(mode, corners):
    (x,) = tensors((1, 2, 5, 5))
    change = resizing.Rescaling(5, 8, 8 / 5)
    places = change.corners_aligned() if corners else change.centres_aligned()
    samplings = [resizing.Sampling(axis, places, sharpness=1) for axis in (2, 3)]
    method = resizing.LINEAR if mode == "bilinear" else resizing.cubic(-0.75)
    expected = functional.interpolate(x, 8, mode=mode, align_corners=corners)
    check(lambda x: [resizing.resize(x, samplings, method, filler=None)], [x], [expected])


def test_a_transposed_convolution_and_a_group_norm():
    x, w, weight, bias = operands = tensors((2, 4, 5, 5), (4, 3, 3, 3), (6,), (6,))
    slides = [Slide(5, kernel=3, stride=2, before=1, after=1).transposed(spare=1)] * 2

    def layer(x, w, weight, bias):
        spread = transposed_convolution(x, w, slides, groups=2)
        return spread, channel_norms.group_norm(spread, 3, weight, bias, eps=1e-5)

    spread = functional.conv_transpose2d(x, w, None, 2, 1, output_padding=1, groups=2)
    check(layer, operands, [spread, functional.group_norm(spread, 3, weight, bias)])
