"""Seeded random NumPy programs, with awkward inputs."""

import math
import random

import numpy as np

import narrowcast as nc

FORMATS = ["bf16", "f16", "f32", "f64", "e4m3fn", "e5m2", nc.Format(5, 4)]
SIZES = [1, 1, 2, 3, 5, 7, 16, 17, 33, 67, 130, 257, 300]
MOST_ELEMENTS = 150_000


def random_shape(draw):
    if draw.random() < 0.08:
        return draw.choice([(4097,), (9000,), (3, 8200), (8200, 3), (700, 70), (20, 30, 70)])
    while True:
        shape = [draw.choice(SIZES) for _ in range(draw.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
        if shape and draw.random() < 0.06:
            shape[draw.randrange(len(shape))] = 0
        if math.prod(shape) <= 40_000:
            return tuple(shape)


def random_array(draw, shape, fmt, place):
    """An array that may be transposed, strided or reversed, and may hold special values."""
    generator = np.random.default_rng(draw.getrandbits(32))
    steps = [draw.choice([1, 1, 1, 1, -1, 2, -3]) for _ in shape]
    order = list(range(len(shape)))
    if draw.random() < 0.25:
        draw.shuffle(order)
    values = generator.normal(size=[shape[axis] * abs(steps[axis]) for axis in order])
    if draw.random() < 0.4:
        limits = nc.finfo(fmt)
        tiny = limits.smallest_subnormal
        specials = [np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -3 * tiny, limits.max]
        chosen = generator.random(values.shape) < draw.choice([0.002, 0.2])
        values = np.where(chosen, generator.choice(specials, values.shape), values)
    codes = place(nc.asarray(values, fmt, device="reference").to_bits())
    view = codes.transpose(np.argsort(order))[*(slice(None, None, step) for step in steps), ...]
    return nc.from_bits(view, fmt)


def random_program(seed, place=np.array, resize=tuple):
    """A function, and arguments for it. `place` copies each argument to where it should live.

    `resize` makes another shape of the one that is drawn, for the same function.
    """
    draw = random.Random(seed)
    formats = draw.sample(FORMATS, draw.choice([1, 1, 2]))
    shape = resize(random_shape(draw))
    shapes = [shape, shape, shape[draw.randint(0, len(shape)) :], shape[::-1]]
    arguments = [random_array(draw, each, draw.choice(formats), place) for each in shapes]

    def program(*values):
        draw, values = random.Random(seed), list(values)
        for _ in range(draw.randint(3, 12)):
            x = draw.choice(values[-3:] if draw.random() < 0.7 else values)
            result = draw.choice(STEPS)(draw, x, values)
            if result is not None and result.size <= MOST_ELEMENTS:
                values.append(result)
        return values[-1], draw.choice(values), draw.choice(values)

    return program, arguments


def _partner(draw, x, values):
    def broadcasts(y):
        return all(
            1 in pair or pair[0] == pair[1]
            for pair in zip(x.shape[::-1], y.shape[::-1], strict=False)
        )

    return draw.choice([y for y in values if broadcasts(y)])


def _arithmetic(draw, x, values):
    function = draw.choice([np.add, np.subtract, np.multiply, np.divide, np.minimum, np.maximum])
    return function(x, draw.choice([0.3, 2, _partner(draw, x, values), _partner(draw, x, values)]))


def _unary(draw, x, values):
    return draw.choice([np.negative, np.abs, np.sqrt, np.exp, np.log, np.tanh, nc.erf])(x)


def _choose(draw, x, values):
    y = _partner(draw, x, values)
    return np.where(
        draw.choice([np.less, np.greater_equal, np.equal])(x, draw.choice([y, 0.1])),
        x[...],
        y[...] * 2,
    )


def _cast(draw, x, values):
    through = draw.choice([*FORMATS, np.int32, np.int8, bool])
    return x.astype(through).astype(draw.choice([x.dtype, "f32"]))


def _reshape(draw, x, values):
    sizes = list(x.shape)
    draw.shuffle(sizes)
    return x.reshape(
        draw.choice([sizes, (x.size,), (*sizes, 1), (*sizes[:-2], math.prod(sizes[-2:]))])
    )


def _transpose(draw, x, values):
    return x.transpose(draw.sample(range(x.ndim), x.ndim))


def _slice(draw, x, values):
    bounds, steps = [None, None, None, 1, -2, 5], [None, None, 2, -1, -3]
    return x[
        *(slice(draw.choice(bounds), draw.choice(bounds), draw.choice(steps)) for _ in x.shape)
    ]


def _broadcast(draw, x, values):
    return np.broadcast_to(
        x, (draw.choice([1, 3]), *(size if size != 1 else 19 for size in x.shape))
    )


def _take(draw, x, values):
    if not x.size or not x.ndim:
        return None
    axis, shape = draw.randrange(x.ndim), draw.choice([(), (3,), (37,), (2, 19)])
    indices = [draw.randrange(-x.shape[axis], x.shape[axis]) for _ in range(math.prod(shape))]
    return np.take(x, np.reshape(indices, shape), axis)


def _concatenate(draw, x, values):
    parts = [x, *(y for y in values if y.shape == x.shape)][:3]
    return np.concatenate(parts, draw.randrange(x.ndim)) if x.ndim else np.stack(parts)


def _reduce(draw, x, values):
    axes = tuple(draw.sample(range(x.ndim), draw.randint(min(x.ndim, 1), x.ndim)))
    function = draw.choice([np.sum, np.mean, np.prod, *([np.max, np.min] if x.size else [])])
    return function(x, axis=axes, keepdims=draw.random() < 0.5)


def _normalize(draw, x, values):
    if not x.size or not x.ndim:
        return None
    axis = draw.choice([-1, -1, 0])
    centred = x - x.mean(axis, keepdims=True)
    return nc.softmax(centred / np.sqrt((centred**2).mean(axis, keepdims=True) + 0.01), axis)


def _matmul(draw, x, values):
    if not x.ndim:
        return None
    partners = [x.mT if x.ndim > 1 else x, *values]
    if x.shape[-1] <= 700:
        partners.append(
            np.linspace(-1, 1, x.shape[-1] * 45, dtype=np.float32).reshape(x.shape[-1], 45)
        )
    fitting = [
        y
        for y in partners
        if y.ndim
        and y.shape[-min(y.ndim, 2)] == x.shape[-1] <= 700
        and y.shape[:-2] in ((), x.shape[:-2])
        and x.size * y.shape[-1] <= 2_000_000
    ]
    return x @ draw.choice(fitting) if fitting else None


STEPS = [
    *[_arithmetic] * 4,
    *[_unary, _choose, _cast, _reshape, _transpose, _slice, _broadcast, _take, _concatenate],
    *[_reduce, _reduce, _normalize, _matmul, _matmul],
]
