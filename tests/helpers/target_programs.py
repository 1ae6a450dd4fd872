"""The one set of programs that every target is checked with, and what they must give.

Every kind of kernel occurs. No size is a multiple of a vector or a tile, and the inputs hold
subnormals, signed zeros, NaN and Inf. The expected results are the interpreter's, in pedantic mode.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from bits import all_codes, assert_same_bits

import narrowcast as nc

FORMATS = {"bf16": "bf16", "f16": "f16", "e4m3fn": "e4m3fn", "e6m5": nc.Format(6, 5)}


def awkward(fmt, *shape, seed=0, scale=1.0):
    """Normal values and a few tiny ones. Only the end, and so the last row, has NaN and Inf."""
    limits, generator = nc.finfo(fmt), np.random.default_rng(seed)
    values = scale * generator.normal(size=shape).reshape(-1)
    tiny, normal = float(limits.smallest_subnormal), float(limits.smallest_normal)
    small = [tiny, -3 * tiny, normal - tiny, -normal, 0.0, -0.0]
    values[generator.choice(values.size, len(small), replace=False)] = small
    values[-4:] = generator.permutation([np.nan, np.inf, -np.inf, float(limits.max)])
    return nc.asarray(values.reshape(shape), fmt, device="reference").to_device("cpu")


def finite(fmt, *shape, seed=0, scale=1.0):
    """For an operand that every result depends on."""
    values = np.asarray(awkward(fmt, *shape, seed=seed, scale=scale)).astype(np.float64)
    values[~(abs(values) < 100)] = 0.75
    return nc.asarray(values, fmt, device="reference").to_device("cpu")


def casts(fmt):
    """Every code, and the float32 values at and beside each tie."""
    codes = all_codes(fmt)
    with np.errstate(all="ignore"):
        values = np.asarray(codes).astype(np.float64)
        ties = ((values[:-1] + values[1:]) / 2).astype(np.float32).view(np.uint32)
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 1], np.uint32)
    near = np.concatenate([ties - 1, ties, ties + 1, nans]).view(np.float32)
    integers = np.array([0, -1, 257, 2049, 465, 16842753, 2**60 + 2**52 + 1, -(2**63)])

    def function(codes, near, doubles, integers):
        return (
            codes.astype("f32"),
            codes.astype(np.int32),
            near.astype(fmt),
            nc.cast(near, fmt, rounding="toward_zero", saturate=True),
            doubles.astype(fmt),
            integers.astype(fmt),
        )

    with np.errstate(invalid="ignore"):
        doubles = ties.view(np.float32).astype(np.float64)[::7] * (1 + 2.0**-40)
    return function, codes, near, doubles, integers


def chain(fmt):
    def function(a, b, c):
        fused = ((a * b + c) * (a - b) + a) / b
        return fused, np.where(a < c, np.sqrt(abs(a)), np.maximum(nc.fma(a, b, c), -b))

    tiny = 8 * float(nc.finfo(fmt).smallest_normal)
    small = awkward(fmt, 3, 67, seed=1, scale=tiny)
    a = nc.from_bits(np.vstack([awkward(fmt, 4, 67).to_bits(), small.to_bits()]), fmt)
    return function, a, awkward(fmt, 7, 67, seed=2), awkward(fmt, 67, seed=3, scale=tiny)


def elementary(fmt):
    codes = all_codes(fmt).to_bits()
    sample = codes[:: codes.size // 1024 | 1]  # An odd step, so that the last bits vary.
    x = nc.from_bits(np.concatenate([sample, awkward(fmt, 131, scale=3).to_bits()]), fmt)
    return (lambda x: (np.exp(x), np.log(x), np.tanh(x), np.sin(x), nc.erf(x))), x


def reductions(fmt):
    def function(x):
        return x.sum(1), x.mean(0), x.max(1), nc.softmax(x), nc.sum(x, 1, accumulate=fmt)

    return function, awkward(fmt, 5, 1100, scale=0.25)


def matmul(fmt):
    """Two blocks deep, with a tail; a matrix that the program owns; and a single row."""
    weights = finite(fmt, 37, 19, seed=2)

    def function(a, b):
        hidden = np.maximum(a @ b, 0)
        return hidden, hidden @ weights, a[0] @ b

    return function, awkward(fmt, 13, 300, scale=0.25), finite(fmt, 300, 37, seed=1)


def convolution(fmt):
    def function(x, w):
        return (nc.conv(x, w, stride=2, padding=1),)

    return function, awkward(fmt, 2, 3, 9, 11), finite(fmt, 5, 3, 3, 3, seed=1)


def loop(fmt):
    """One over arrays, and one over a single value whose number of trips is not known."""

    def function(start, rows, limit):
        last, each = nc.scan(lambda carry, row: (carry * 0.5 + row, carry), start, rows)
        count, grown = nc.while_loop(
            lambda state: state[1] < limit,
            lambda state: (state[0] + 1, state[1] * 1.5),
            (np.int32(0), limit / 64),
        )
        return last, each, count, grown

    return function, awkward(fmt, 19), awkward(fmt, 5, 19, seed=1), nc.asarray(96, fmt)


def branch(fmt):
    def function(x):
        return tuple(nc.cond(flag, lambda: x * x, lambda: x + 1) for flag in x[:2] < x[1::-1])

    return function, awkward(fmt, 37, seed=4)


def gradient(fmt):
    def function(w, x):
        return nc.value_and_grad(lambda w: np.mean(np.tanh(x @ w) ** 2))(w)

    return function, finite(fmt, 21, 5, scale=0.25), finite(fmt, 9, 21, seed=1)


def indexing(fmt):
    """The indices repeat, so the order of a scatter-add shows."""

    def function(x, indices, updates):
        total = x.copy()
        np.add.at(total, indices, updates)
        return x[indices], np.take(x, indices, 1), total

    indices = np.random.default_rng(0).integers(-11, 11, 23)
    return function, awkward(fmt, 11, 19), indices, awkward(fmt, 23, 19, seed=1)


def ordering(fmt):
    def function(x):
        return np.cumsum(x, 1), np.cumsum(x, 0), np.sort(x), np.argsort(x, kind="stable")

    return function, awkward(fmt, 5, 37)


def decoder(fmt):
    """Packed weights, and a few rows in a batch, as a language model has."""
    weights = nc.quantize(finite(fmt, 72, 19), "mxfp4", axis=0)

    def function(x, keys):
        return x @ weights, x[:1] @ weights, x.reshape(2, 3, 72) @ keys.mT

    return function, awkward(fmt, 6, 72, seed=1), finite(fmt, 2, 21, 72, seed=2)


PROGRAMS = {
    make.__name__: make
    for make in (
        *(casts, chain, elementary, reductions, matmul, convolution),
        *(loop, branch, gradient, indexing, ordering, decoder),
    )
}


class Case(NamedTuple):
    """Trace, lower or call `function` in pedantic mode. It returns a flat tuple of arrays."""

    program: str
    format: str

    def __str__(self):
        return f"{self.program}-{self.format}"

    @property
    def function(self) -> Callable:
        return _made(self)[0]

    @property
    def arguments(self):
        """Contiguous `Array`s on the CPU."""
        return _made(self)[1]

    @property
    def expected(self):
        return _interpreted(self)

    def check(self, results):
        assert len(results) == len(self.expected)
        for number, (actual, wanted) in enumerate(zip(results, self.expected, strict=True)):
            assert actual.dtype == wanted.dtype, f"result {number} of {self}"
            assert_same_bits(actual, wanted, f"in result {number} of {self}")


CASES = [Case(program, fmt) for program in PROGRAMS for fmt in FORMATS]
"""For `pytest.mark.parametrize("case", CASES, ids=str)`."""


@cache
def _made(case):
    function, *arguments = PROGRAMS[case.program](FORMATS[case.format])
    return function, tuple(map(nc.asarray, arguments))


@cache
def _interpreted(case):
    with nc.math_mode("pedantic"):
        return nc.jit(case.function, device="reference")(*case.arguments)
