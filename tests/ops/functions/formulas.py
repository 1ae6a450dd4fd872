"""The layers, written directly in float64 NumPy."""

import math

import numpy as np

cumsum = np.cumsum


def logsumexp(x, axis=-1, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def log_softmax(x, axis=-1):
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def rms_norm(x, weight=1.0, axis=-1, eps=1e-5):
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + eps) * _along(weight, x, axis)


def layer_norm(x, weight=1.0, bias=0.0, axis=-1, eps=1e-5):
    return rms_norm(x - x.mean(axis, keepdims=True), weight, axis, eps) + _along(bias, x, axis)


def _along(parameter, x, axis):
    if np.ndim(parameter) == 1 and isinstance(axis, int):
        return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return parameter


def gelu(x, approximate=False):
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def conv(x, w, stride=1, padding=0, dilation=1, groups=1):
    rank = x.ndim - 2
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    padding = [padding] * rank if isinstance(padding, int) else padding
    x = np.pad(x, [(0, 0), (0, 0), *(np.broadcast_to(each, 2) for each in padding)])
    places = (x.shape[2:] - dilation * (np.array(w.shape[2:]) - 1) - 1) // stride + 1
    result = np.zeros((len(x), len(w), *places), x.dtype)
    for index, channel, *offset in np.ndindex(w.shape):
        source = index // (len(w) // groups) * w.shape[1] + channel
        for place in np.ndindex(*places):
            at = stride * place + dilation * offset
            result[:, index, *place] += x[:, source, *at] * w[index, channel, *offset]
    return result
