"""Compile many programs for a GPU, as a script, because LLVM ends the process when it fails.

Usage: fuzz.py TARGET OUTPUT random|operations FIRST LAST
"""

import sys
from pathlib import Path

import numpy as np
from backends.gpu.kernels.programs import aligned
from backends.gpu.kernels.toolchains import compiled
from random_programs import random_program

import narrowcast as nc
from narrowcast.backends.gpu.schedule import launches, tiles

FORMATS = [
    *("bf16", "f16", "e4m3fn", "e5m2", "f32", "f64", "tf32", "e4m3fnuz", "e2m1fn", "e8m0fnu"),
    *("binary8p4se", nc.Format(11, 30), nc.Format(5, 4, subnormals=False), nc.Format(8, 20)),
]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"]
SIZES = [48, 5, 1]
ROUNDINGS = ["nearest_even", "nearest_away", "toward_zero", "up", "down", "odd"]


def on_floats(x, y, *others):
    arithmetic = np.add, np.multiply, np.divide, np.fmod, np.minimum, np.maximum, np.less
    return (
        *(operation(x, y) for operation in arithmetic),
        *(np.sqrt(x), nc.fma(x, y, x), np.where(x[0, 0] < y[0, 0], x, y), x.max(0), x.sum(1)),
        *(x @ y, nc.matmul(x, y, accumulate=x.dtype), nc.cumsum(x, 1, accumulate=x.dtype)),
        *(nc.cast(others[0], x.dtype, rounding=each, saturate=True) for each in ROUNDINGS),
        nc.cast(others[1], x.dtype, rounding="stochastic", seed=1),
        *(cast for other in others for cast in (other.astype(x.dtype), x.astype(other.dtype))),
    )


def on_integers(x, y):
    both = np.add, np.multiply, np.floor_divide, np.minimum, np.left_shift, np.right_shift
    return (
        *(operation(x, y) for operation in (*both, np.bitwise_xor, np.less, np.matmul)),
        *(np.abs(x), ~x, x.max(0), x.prod(1), x.any(1), x.astype("f32"), x[y.astype(np.int8)]),
    )


def every_operation(number):
    """On one type: as vectors, as scalars, and on one value that all threads share."""

    def ones(dtype, size):
        return nc.asarray(np.ones((size, size)), dtype)

    dtype = [*FORMATS, *INTEGERS][number]
    others = [] if dtype in INTEGERS else ["f32", "f64", "int8", "uint64", "bool"]
    function = on_floats if others else on_integers
    return [(function, *(ones(x, size) for x in (dtype, dtype, *others))) for size in SIZES]


def random(seed):
    function, arguments = random_program(seed, aligned)
    return [(function, *arguments)]


if __name__ == "__main__":
    target, output, kind, first, last = sys.argv[1:]
    launches.LONG_MAP, tiles.ENOUGH_BLOCKS = 16, 1
    make = {"random": random, "operations": every_operation}[kind]
    with nc.math_mode("pedantic"):
        programs = [each for number in range(int(first), int(last)) for each in make(number)]
        Path(output).write_bytes(compiled(programs, target))
