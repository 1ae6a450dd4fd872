"""What other sizes of the written order would cost. The sizes are patched in for each timing."""

import os
import tempfile
from unittest import mock

import ml_dtypes
import numpy as np

import narrowcast as nc
from benchmarks.elementwise import bound, normal
from benchmarks.harness import median_seconds
from narrowcast.backends.cpu.build import load_kernel
from narrowcast.ir import order


def _table(title, settings, work):
    calls = {}
    for label, sizes in settings.items():
        load_kernel.cache_clear()
        with (
            tempfile.TemporaryDirectory() as folder,  # The disk cache takes the sizes for granted.
            mock.patch.dict(os.environ, NARROWCAST_CACHE_DIR=folder),
            mock.patch.multiple(order, **sizes),
        ):
            for name, (function, *arguments) in work.items():
                calls[label, name] = bound(function, *arguments)
                calls[label, name]()
    load_kernel.cache_clear()
    seconds = median_seconds(calls)
    print(f"{title + ', ms':<34}" + "".join(f"{name:>22}" for name in work))
    for label in settings:
        print(f"    {label:<30}" + "".join(f"{seconds[label, x] * 1e3:22.2f}" for x in work))


@nc.math_mode("pedantic")
def written_order():
    x, matrix, square = (
        normal(0, shape).astype(ml_dtypes.bfloat16) for shape in (4096, (4096, 8192), (1024, 1024))
    )
    layouts = {"row-major": matrix, "column-major": np.asfortranarray(matrix)}
    products = {f"x @ {name}": (np.matmul, x, each) for name, each in layouts.items()}
    blocks = {f"blocks of {size}": {"PRODUCT_BLOCK": size} for size in (64, 128, 256, 512, 1024)}
    _table("products", blocks, products | {"1024^3": (np.matmul, square, square)})

    def as_reduction(x, matrix):
        return (x[:, None].astype("f32") * matrix).sum(0)

    reductions = {f"x * {name}": (as_reduction, x, each) for name, each in layouts.items()}
    sizes = [(16, 4096), (32, 1024), (32, 4096), (32, 16384), (64, 4096)]
    settings = {
        f"{partials} partials, blocks of {block}": {"PARTIALS": partials, "REDUCTION_BLOCK": block}
        for partials, block in sizes
    }
    _table("reductions", settings, reductions | {"sum of 2^25": (nc.sum, matrix)})
