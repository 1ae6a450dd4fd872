"""Seeded programs for the CPU's special kernels, which random programs seldom reach.

Each maker gives a function and its arguments. `place` puts an argument where the test wants it.
"""

import numpy as np

import narrowcast as nc


def _maker(seed, place):
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    def values(shape, fmt, is_argument=True):
        array = nc.asarray(generator.normal(size=shape), fmt)
        return place(np.asarray(array)) if is_argument else array

    return generator, pick, values


def network(seed, place=np.asarray):
    """Convolutions of every kind, with what networks have between them."""
    generator, pick, values = _maker(seed, place)
    fmt, rank = pick("bf16", "bf16", "f16", "f32", "f64"), pick(1, 2, 2, 2, 3)
    channels = pick(3, 8, 20, 128 if rank < 3 else 16)
    space = generator.integers(*{1: (30, 300), 2: (9, 20), 3: (5, 8)}[rank], rank)
    x, layers = values((pick(1, 2), channels, *space), fmt), []
    for _ in range(pick(1, 2, 3)):
        groups = pick(1, 1, channels, 2 - channels % 2)
        count = channels if groups == channels else groups * pick(1, 5, 16, 24)
        kernel = pick((1,) * rank, (3,) * rank, tuple(generator.integers(1, 4, rank)))
        options = {"groups": groups, "stride": pick(1, 1, 2), "dilation": pick(1, 1, 2)}
        reaches = [(int(size) - 1) * options["dilation"] for size in kernel]
        options["padding"] = tuple((reach // 2, reach - reach // 2) for reach in reaches)
        filters = values((count, channels // groups, *kernel), fmt, is_argument=False)
        bias = values((count, *[1] * rank), fmt, is_argument=False)
        layers.append((filters, bias, options, pick(*_BETWEEN)))
        channels = count
    given = place(np.asarray(layers[0][0]))
    first_is_given = pick(False, False, True)

    def program(x, given):
        for number, (filters, bias, options, after) in enumerate(layers):
            x = after(
                nc.conv(x, given if first_is_given and not number else filters, **options) + bias
            )
        return [x, x.mean(tuple(range(2, x.ndim)))]

    return program, [x, given]


def _pooled(x):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=-1)
    return np.maximum(windows[..., 0], windows[..., 2]) + windows.sum(-1)


_BETWEEN = [
    lambda x: np.maximum(x, 0),
    lambda x: np.clip(x, -1, 6) * x.mean(-1, keepdims=True),
    lambda x: np.concatenate([x[:, 1:], -x[:, :1]], 1)[..., ::-1],
    lambda x: np.take(x, np.arange(2 * x.shape[2]) // 2, axis=2),
    lambda x: x / (1 + abs(x).max(1, keepdims=True)),
    lambda x: np.moveaxis(nc.softmax(np.moveaxis(x, 1, -1)), -1, 1),
    _pooled,
]


def attention(seed, place=np.asarray):
    """The values are computed between the stages of the scores, as exporters have them."""
    _, pick, values = _maker(seed, place)
    fmt, batch = pick("bf16", "f16", "f32"), pick((), (3,), (2, 2))
    queries, keys, size = pick(5, 49, 200, 301), pick(7, 33, 270, 530), pick(5, 16, 40)
    shapes = [(*batch, queries, size), *[(*batch, keys, size)] * 2, pick((keys,), (queries, keys))]
    keeps_weights = pick(False, False, True)

    def program(query, key, value, bias):
        weights = nc.softmax(query @ key.mT * 0.25 + bias)
        mixed = weights @ (value * 2 + 1)
        return [mixed, weights] if keeps_weights else [mixed]

    return program, [values(shape, fmt) for shape in shapes]


def selection(seed, place=np.asarray):
    generator, pick, _ = _maker(seed, place)
    length, rows = pick(1, 5, 16, 17, 100, 1000, 4500), pick(1, 3)
    numbers = generator.normal(size=(rows, length)) * pick(1, 100)
    numbers = pick(numbers, np.sort(numbers), -np.sort(numbers), numbers.round(), numbers * 0)
    dtype = pick("float32", "float16", "float64", "int8", "uint16", "int32", "uint32", "int64")
    x = (numbers if "float" in dtype else numbers.astype(np.int64)).astype(dtype)
    ends = (np.nan, -np.inf) if "float" in dtype else (np.iinfo(dtype).max, np.iinfo(dtype).min)
    x[:, generator.integers(length, size=2)] = np.array(ends, dtype)
    count = min(pick(1, 3, 40, 1400, length), length)
    return lambda x: [np.argsort(x)[:, :count], np.argsort(x[:, ::-1])], [place(x)]


def transposed(seed, place=np.asarray):
    generator, pick, _ = _maker(seed, place)
    shape = pick((70, 67), (129, 260), (3, 50, 41), (9, 8, 130))
    axes = pick(*([(1, 0)] if len(shape) == 2 else [(0, 2, 1), (2, 1, 0), (2, 0, 1)]))
    turned = tuple(shape[axis] for axis in axes)
    dtypes = ("bool", "int8", "float16", "float32", "float64")
    arrays = [(generator.normal(size=x) * 3).astype(pick(*dtypes)) for x in (shape, shape, turned)]

    def program(a, b, c):
        return [np.where(a.transpose(axes) > 0, b.transpose(axes), c)]

    return program, list(map(place, arrays))


MAKERS = [network, attention, selection, transposed]
