"""Depthwise convolutions, which are written out, and loads of every second element."""

import numpy as np
import pytest
from bits import assert_same_bits, run_on, runnable_targets

import narrowcast as nc


def normal(shape, fmt):
    return nc.asarray(np.random.default_rng(len(shape)).normal(size=shape), fmt)


@pytest.mark.parametrize(
    ("fmt", "image", "kernel", "options"),
    [
        ("bf16", (2, 3, 9, 37), (3, 3), {"padding": 1}),
        ("f32", (1, 4, 8, 40), (2, 5), {"stride": 2, "dilation": (2, 1), "padding": ((0, 1), 2)}),
        ("e4m3fn", (3, 1, 50), (7,), {"stride": 3, "dtype": "f32"}),
        ("f64", (1, 2, 3, 4, 5), (3, 1, 2), {}),
        ("f16", (1, 2, 20), (4,), {"accumulate": "f16"}),
    ],
)
def test_a_depthwise_convolution_keeps_the_written_order(fmt, image, kernel, options):
    x, w = normal(image, fmt), normal((image[1], 1, *kernel), fmt)

    def depthwise(x, w):
        return nc.conv(x, w, groups=image[1], **options)

    expected = nc.jit(depthwise, device="reference")(x, w)
    assert_same_bits(nc.jit(depthwise)(x, w), expected)
    assert_same_bits(nc.jit(lambda x: depthwise(x, w))(x), expected)
    from_constants = nc.jit(lambda zero: depthwise(nc.stop_gradient(x), w) - zero)
    assert_same_bits(from_constants(0), expected)
    assert ("[depthwise]" in nc.jit(depthwise).lower(x, w).graph) == ("accumulate" not in options)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64])
def test_every_second_element_at_every_length(dtype):
    for target in runnable_targets():
        for length in (2, 3, 7, 8, 9, 31, 32, 33, 34, 70):
            x = np.arange(3 * length).reshape(3, length).astype(dtype)
            assert_same_bits(run_on(target, lambda x: -x[:, ::2], x), -x[:, ::2])
