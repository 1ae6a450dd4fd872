"""Run random programs with every buffer against an inaccessible page. A stray access crashes."""

import ctypes
import itertools
import math
import mmap
import sys
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "helpers"))

from kernel_programs import MAKERS
from random_programs import random_program

import narrowcast as nc
from narrowcast.backends import weights
from narrowcast.backends.cpu.runtime import executable
from narrowcast.backends.cpu.schedule import calls

PAGE = mmap.PAGESIZE


def guarded(shape, dtype):
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    inside = -(-nbytes // PAGE) * PAGE
    block = np.frombuffer(mmap.mmap(-1, inside + 2 * PAGE), np.uint8)
    for guard in (0, PAGE + inside):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + guard), PAGE, 0) == 0
    skip = PAGE if sys.argv[1] == "before" else PAGE + inside - nbytes
    return np.ndarray(shape, dtype, block, skip), block.ctypes.data + skip


def guarded_copy(array):
    copy, _ = guarded(array.shape, array.dtype)
    copy[...] = array
    return copy


for module, name, replacement in [
    (weights, "allocate", guarded),
    (executable, "allocate_bytes", lambda _, shape, dtype: guarded(shape, dtype)),
    (executable, "workspace", lambda nbytes: guarded((nbytes,), np.uint8)),
    (calls, "LONG_STREAM", 600),
]:
    mock.patch.object(module, name, replacement).start()  # It refuses a name that has gone.
seeds = range(60)
for seed in seeds:
    program, arguments = random_program(seed, guarded_copy)
    nc.jit(program)(*arguments)
for maker, seed in itertools.product(MAKERS, range(8)):
    program, arguments = maker(seed, guarded_copy)
    nc.jit(program)(*arguments)

# Products and convolutions whose sizes leave ragged tiles, and every second element up to the last.
generator = np.random.default_rng(0)
for rows, depth, columns, groups in [(3, 7, 33, 1), (40, 301, 5, 5), (1, 300, 3, 3)]:
    a, b, image, filters = (
        guarded_copy(np.asarray(nc.asarray(generator.normal(size=shape), "bf16")))
        for shape in [(rows, depth), (columns, depth), (1, groups, 5, 37), (groups, 1, 3, 3)]
    )
    nc.matmul(a, b.T), nc.matmul(a.T, a), nc.conv(image, filters, stride=2, groups=groups)
print(len(seeds), "programs")
