"""Programs that reach each choice of the GPU's schedule: vectors, tiles, layouts and limits.

The programs that all targets share have awkward sizes, so on a GPU they are mostly scalar.
"""

from functools import reduce

import numpy as np
from bits import assert_same_bits
from target_programs import awkward, finite

import narrowcast as nc
from narrowcast.support.memory import allocate

PROGRAMS = {}
"""Each gives a function that returns a tuple, and its arguments."""


def program(*variants):
    def register(make):
        for variant in variants or [()]:
            values = variant if isinstance(variant, tuple) else (variant,)
            name = "-".join([make.__name__, *map(str, values)])
            PROGRAMS[name] = lambda values=values: make(*values)
        return make

    return register


def aligned(array):
    """A copy that starts where a GPU's own arrays do."""
    copy, _ = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


def floats(fmt, *shape, seed=0, make=awkward, view=np.asarray):
    return nc.from_bits(view(aligned(make(fmt, *shape, seed=seed).to_bits())), fmt)


def integers(dtype, *shape, seed=0, limit=100):
    return aligned(np.random.default_rng(seed).integers(-limit, limit, shape).astype(dtype))


def assert_equals_interpreter(results, function, arguments):
    expected = nc.jit(function, device="reference")(*arguments)
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        assert actual.dtype == wanted.dtype
        assert_same_bits(actual, wanted, f"in result {number}")


@program("bf16", "f16", "f32", "f64", "e4m3fn", "e5m2fnuz", "e2m1fn", "tf32")
def vectors(fmt):
    """Long enough for vectors with a remainder; and rows, with a row and a column broadcast."""

    def function(a, b, rows, row, column):
        chosen = np.where(a < b, np.minimum(a, b), np.maximum(a * b + a, b) / b)
        return chosen, np.sqrt(a).astype("f32"), a >= b, rows * row - column

    shapes = [(2**14 + 13,), (2**14 + 13,), (9, 48), (48,), (9, 1)]
    return function, *(floats(fmt, *shape, seed=seed) for seed, shape in enumerate(shapes))


@program("bf16", "f32")
def misaligned(fmt):
    """Only some of these may be read as vectors: by where they start, or by their strides."""

    def function(x, late, spaced):
        return x[:, 1:33] + x[:, :32], x[:, 4:36] * 3, x[:, ::-1] + x, late * 3, spaced[:, :16] * 3

    late = floats(fmt, 67, view=lambda codes: codes[3:])
    return function, floats(fmt, 6, 40), late, floats(fmt, 6, 18)


@program()
def vector_operations():
    """Each kind of instruction that the legalizer has, on several lanes."""

    def function(x, y, n, m, wide):
        floating = np.fmod(x, y), nc.fma(x, y, x), np.exp(x), x.astype(np.int8), n.astype("bf16")
        whole = n // m, n % m, n << m, np.abs(n), np.minimum(n, m), (n < m) ^ (x < y)
        noisy = nc.cast(x, "e5m2", rounding="stochastic", seed=3)
        return *floating, *whole, noisy, (wide * 2**50 + 1).astype("bf16"), x + np.arange(64)

    numbers = integers("int16", 64), integers("int16", 64, seed=1, limit=9), integers("int64", 64)
    return function, floats("bf16", 64), floats("bf16", 64, seed=1), *numbers


@program()
def booleans():
    """SPIR-V has no arithmetic on them."""

    def function(p, q):
        ordered = np.minimum(p, q), np.maximum(p, q), p < q, p <= q, p == q
        mixed = np.where(p, q, ~q), p + q, p * q, p.astype("f32"), p.astype(np.int8)
        return *ordered, *mixed, (~p).all(0), p.max(1), p.sum(0), p @ q, np.maximum.accumulate(p)

    return function, *(aligned(integers("int8", 40, 40, seed=seed) > 70) for seed in (0, 1))


@program("bf16", "f64")
def lookups(fmt):
    def function(x, rows, columns):
        return x[rows], x[:, columns] + x[:, :16], x[:, :20][rows]

    return function, floats(fmt, 11, 32), *(integers("int32", n, limit=11) for n in (7, 16))


@program((3, 1), (40, 1), (40, 300), (5000, 3))
def scatters(rows, width):
    """Many updates for each row, whose order shows in their sum and in which one is last."""

    def function(x, indices, updates):
        added, placed = x.copy(), x.copy()
        np.add.at(added, indices, updates)
        placed[indices] = updates
        return added, placed

    x = floats("bf16", rows + 8, width, make=finite)
    return function, x, integers("int64", 90, limit=rows), floats("bf16", 90, width, seed=1)


@program(("bf16", 72, 200), ("f32", 2, 9000), ("f64", 40, 16), ("e4m3fn", 3, 64), ("f16", 300, 3))
def reductions(fmt, rows, columns):
    def function(x):
        sums = (nc.sum(x, axis, dtype="f64" if fmt == "f64" else "f32") for axis in (0, 1))
        return *sums, x.min(0), x.max(1), x.prod(1), np.argmax(x, 1), (x > 1).any(0)

    return function, floats(fmt, rows, columns)


@program()
def long_reductions():
    """Narrow accumulators have no blocks, and integers wrap."""

    def function(x, n):
        return (
            nc.sum(x, 0, accumulate="bf16"),
            nc.sum(x.T, 1, accumulate="e5m2"),
            n.prod(0),
            n.sum(),
        )

    return function, floats("bf16", 4200, 8), integers("int8", 4200, 8) | 1


def written_out_norm(x, weight):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight


@program(("bf16", 11, 384), ("f64", 150, 17), ("f16", 2, 8192))
def shared_rows(fmt, rows, columns):
    """Stages that share a launch. Some of what they read back is an output, or is read later."""

    def function(x, weight):
        residual = x + weight
        normed = written_out_norm(residual, weight)
        return normed, residual, nc.softmax(x), normed.T @ residual[:, :8]

    return function, floats(fmt, rows, columns), floats(fmt, columns, seed=1, make=finite)


@program()
def shared_rows_of_any_kind():
    """Masks over heads, rows in groups, narrow and integer totals, and one block with it all."""

    def function(x, mask, n, small):
        groups = x.reshape(6, -1)
        return (
            nc.softmax(np.where(mask, x, -np.inf)),
            groups - x.sum(-1).reshape(6, -1).max(1, keepdims=True),
            x / nc.sum(x, -1, accumulate="bf16", keepdims=True),
            (n - n.min(1, keepdims=True))[:, ::-1] * (n > 0).any(1, keepdims=True),
            small.T - small.sum(0)[:, None] * small.max(),
        )

    mask, small = aligned(integers("int8", 2, 1, 1, 40) > 0), floats("f32", 9, 12, make=finite)
    return function, floats("bf16", 2, 3, 25, 40), mask, integers("int8", 90, 48), small


@program(1, 2, 64, 700)
def sorts(length):
    def function(x):
        return np.argsort(x, kind="stable"), np.argsort(x, 0, kind="stable"), np.cumprod(x, 1)

    return function, floats("e4m3fn", 10, length)


def _factors(fmt, layout, rows, depth, columns):
    """`layout` has a letter for each: as it is, transposed, or with gaps and reversed."""

    def matrix(letter, height, width, seed, make):
        shape, view = {
            "n": ((height, width), np.asarray),
            "t": ((width, height), np.transpose),
            "s": ((height, 2 * width), lambda codes: codes[::-1, ::2]),
        }[letter]
        return floats(fmt, *shape, seed=seed, make=make, view=view)

    return matrix(layout[0], rows, depth, 0, awkward), matrix(layout[1], depth, columns, 1, finite)


@program(
    *(("bf16", layout, 136, 40, 72) for layout in ("nn", "nt", "tn", "tt", "ss")),
    ("f32", "nn", 68, 276, 132),
    ("f32", "tt", 67, 19, 131),
    ("e4m3fn", "nt", 72, 48, 80),
    ("f16", "tn", 40, 520, 48),
    ("f64", "nt", 70, 258, 36),
    ("bf16", "nn", 20, 600, 24),
    *(("bf16", layout, 1, 296, 136) for layout in ("nn", "nt")),
    ("f32", "nn", 70, 300, 1),
)
def products(fmt, layout, rows, depth, columns):
    """The sum itself, which shows the order, and a tail."""

    def function(a, b, bias):
        exact = nc.matmul(a, b, dtype="f64" if fmt == "f64" else "f32")
        return exact, np.maximum((a * 2) @ b + bias, 0)

    bias = finite(fmt, max(columns, 10))[:columns]
    return function, *_factors(fmt, layout, rows, depth, columns), bias


@program()
def batched_products():
    def function(a, b):
        heads = a.reshape(2, 36, 3, 8).transpose(0, 2, 1, 3)
        return heads @ heads.mT, a @ b, a[0, 0] @ a[1, 0]

    return function, floats("bf16", 2, 36, 24), floats("f32", 24, 40, make=finite)


@program("bf16", "f16", "e5m2", "f64")
def accumulators(accumulator):
    def function(a, b):
        return (nc.matmul(a, b, accumulate=accumulator, dtype="f64"),)

    return function, *_factors("bf16", "nn", 18, 290, 20)


@program(("int8", "int32"), ("uint8", "uint8"), ("int64", "int64"))
def integer_products(dtype, accumulator):
    def function(a, b):
        return (nc.matmul(a, b, accumulate=accumulator, dtype=accumulator),)

    return function, integers(dtype, 70, 272), integers(dtype, 272, 80, seed=1)


@program()
def negative_zero_product():
    """Each term underflows to -0. Padding the depth must not turn their sum into +0."""
    tiny = np.full((20, 19), 1e-30, np.float32)
    return (lambda a, b: (a @ b.T,)), tiny, -tiny


@program()
def many_operands():
    """More pointers than a kernel can take, in every kind of stage that has a term."""

    def function(indices, *xs):
        def total(first):
            return reduce(np.subtract, xs[first:])

        scattered = xs[0].copy()
        np.add.at(scattered, indices, total(3))
        return total(0), total(1).sum(1), np.cumsum(total(2), 1), scattered

    arrays = [floats("f32", 4, 8, seed=seed, make=finite) for seed in range(130)]
    return function, integers("int64", 4, limit=2), *arrays


@program()
def many_axes():
    """More strides than a kernel can take, so that some are in a table."""

    def function(x):
        axes = [np.roll(range(10)[::-1], shift) for shift in range(6)]
        return (reduce(np.subtract, (x.transpose(*each) for each in axes)),)

    return function, floats("f32", *[2] * 10)
