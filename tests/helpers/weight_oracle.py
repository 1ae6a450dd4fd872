"""What a matrix becomes in a format for weights, one number at a time, from the manual's words."""

import ml_dtypes
import numpy as np


def _up(value):
    """The least float16 that is no less, and above zero."""
    nearest = np.float16(value)
    up = nearest if nearest >= value else np.nextafter(nearest, np.float16(np.inf))
    return np.float32(max(up, 2**-24))


def _block(values, name):
    low, high = min(*values, np.float32(0)), max(*values, np.float32(0))
    if name == "e4m3fn":
        scale = _up(max(high, -low) / np.float32(448))
        return [np.float32(ml_dtypes.float8_e4m3fn(x / scale)) * scale for x in values]
    count = 2 ** int(name[-1])
    if name.startswith("u"):
        scale = _up((high - low) / (count - 1))
        least = -round(-low / scale)
    else:
        scale, least = _up(max(high / (count // 2 - 1), low / -(count // 2))), -count // 2
    return [min(max(round(x / scale), least), least + count - 1) * scale for x in values]


def rows_in(matrix, fmt):
    name, _, size = fmt.partition(":")
    size = matrix.shape[1] if size == "channel" or name == "e4m3fn" else int(size or 32)
    blocks = (row[at : at + size] for row in matrix for at in range(0, len(row), size))
    return np.float32([x for block in blocks for x in _block(block, name)]).reshape(matrix.shape)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
