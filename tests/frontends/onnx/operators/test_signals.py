import numpy as np
import pytest
from onnx_models import relative_error
from single_nodes import (
    Call,
    assert_gradient_matches_differences,
    assert_like_onnxruntime,
    assert_rounds_once,
    each,
    floats,
)

import narrowcast as nc

TRANSFORMS = [
    Call("DFT", 17, floats(2, 8, 3, 1), onesided=1),
    Call("DFT", 20, floats(2, 5, 2), np.int64(8), inverse=1),
    Call("STFT", 17, floats(2, 30, 1), np.int64(5), floats(8, scale=0.5)),
]


def as_complex(pairs):
    return pairs.astype(np.float64) @ np.array([1, 1j])[: pairs.shape[-1]]


def as_pairs(numbers):
    return np.stack([numbers.real, numbers.imag], -1)


@each(
    [
        *TRANSFORMS,
        Call("STFT", 17, floats(2, 30), np.int64(7), None, np.int64(16), onesided=0),
        Call("HannWindow", 17, np.int64(9), periodic=0),
        Call("HammingWindow", 17, np.int64(9), output_datatype=11),
        Call("BlackmanWindow", 17, np.int32(12)),
        Call("MelWeightMatrix", 17, *np.int64([40, 400, 16000]), *np.float32([20, 7600])),
    ]
)
def test_like_onnxruntime(call):
    assert_like_onnxruntime(call, atol=1e-5)


@each(TRANSFORMS)
def test_rounds_once(call):
    assert_rounds_once(call)


@each(TRANSFORMS)
def test_gradient(call):
    assert_gradient_matches_differences(call, step=1)  # They are linear.


@pytest.mark.parametrize(
    ("length", "parts", "dtype", "tolerance"),
    [
        (1, 1, np.float32, 1e-9),
        (400, 1, np.float32, 3e-7),
        (131, 2, np.float64, 2e-15),  # A prime.
        (2 * 257, 1, np.float32, 6e-7),  # Twice a prime.
        (3**10, 2, np.float32, 6e-7),  # As one matrix, it would take 56 GB.
    ],
)
def test_any_length_is_accurate(length, parts, dtype, tolerance):
    x = floats(2, length, parts).astype(dtype)
    (result,) = Call("DFT", 20, x).run("cpu")
    assert relative_error(result, as_pairs(np.fft.fft(as_complex(x)))) < tolerance


@pytest.mark.parametrize("length", [None, 1, 5, 9, 14])
def test_a_real_signal_from_half_its_spectrum(length):
    x = floats(2, 5, 2)
    (result,) = Call("DFT", 20, x, length and np.int64(length), inverse=1, onesided=1).run()
    np.testing.assert_allclose(result[..., 0], np.fft.irfft(as_complex(x), length), atol=1e-6)


def test_a_complex_signal_has_no_half_spectrum():
    with pytest.raises(nc.Error, match="expected a real signal"):
        Call("DFT", 20, floats(1, 4, 2), onesided=1).run()
