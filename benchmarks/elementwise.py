"""Casts, a fused chain, and row-wise functions, on 2**24 values."""

import apytypes
import jax
import ml_dtypes
import numpy as np
import torch

import narrowcast as nc
from benchmarks.harness import compare, median_seconds

SIZE = 2**24


def chain(a, b, c):
    return ((a * b + c) * (a - b) + a) * b


def normal(seed, shape=SIZE):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def as_torch(array):
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(
        getattr(torch, array.dtype.name)
    )


def bound(function, *arguments):
    compiled = nc.jit(function)
    return lambda: compiled(*arguments)


def in_jax(function, *arrays):
    compiled, arguments = jax.jit(function), [jax.device_put(array) for array in arrays]
    return lambda: compiled(*arguments).block_until_ready()


def casts():
    x = normal(0)
    for dtype in map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)):

        def cast(x, dtype=dtype):
            return x.astype(dtype)

        peers = {
            "PyTorch": lambda dtype=dtype: torch.from_numpy(x).to(getattr(torch, dtype.name)),
            "JAX": in_jax(cast, x),
            "ml_dtypes": lambda cast=cast: cast(x),
        }
        compare(f"cast float32 to {dtype}, 2^24", bound(cast, x), peers, cast(x))


def chains():
    arrays = [normal(seed).astype(ml_dtypes.bfloat16) for seed in range(3)]
    tensors, compiled = [as_torch(array) for array in arrays], torch.compile(chain)
    peers = {
        "PyTorch": lambda: chain(*tensors),
        "torch.compile": lambda: compiled(*tensors),
        "JAX": in_jax(chain, *arrays),
        "ml_dtypes": lambda: chain(*arrays),
    }
    compare("chain in bf16, 2^24", bound(chain, *arrays), peers, chain(*arrays), mark=1)

    arrays = [normal(seed).astype(ml_dtypes.float8_e4m3fn) for seed in range(3)]
    peers = {"JAX": in_jax(chain, *arrays)}
    compare("chain in e4m3fn, 2^24", bound(chain, *arrays), peers, chain(*arrays), mark=4)

    ours = [nc.asarray(normal(seed), "e5m4") for seed in range(3)]
    theirs = [apytypes.APyFloatArray.from_array(np.asarray(array), 5, 4) for array in ours]
    peers = {"APyTypes": lambda: chain(*theirs)}
    compare("chain in e5m4, 2^24", bound(chain, *ours), peers, chain(*theirs), mark=100)


def custom_formats():
    """The tests check these bits; here the formats are only timed against each other."""
    groups = [
        (["bf16", "f16"], [nc.Format(6, 9), nc.Format(5, 4), nc.Format(7, 8, bias=40)]),
        (["e4m3fn", "e5m2"], [nc.Format(3, 4, bias=2), nc.Format(4, 3, bias=9, specials="fnuz")]),
    ]
    for named, custom in groups:
        calls = {
            str(fmt): bound(chain, *(nc.asarray(normal(seed), fmt) for seed in range(3)))
            for fmt in named + custom
        }
        seconds = median_seconds(calls)
        print(f"chain in custom formats, 2^24: time over that of {' and '.join(named)} (mark 2x)")
        for name, taken in seconds.items():
            ratios = ", ".join(f"{taken / seconds[fmt]:.2f}x" for fmt in named)
            print(f"    {name:<44}{taken * 1e3:10.3f} ms   {ratios}")


def functions():
    x = normal(0, (SIZE // 1024, 1024)).astype(ml_dtypes.bfloat16)
    tensor, wide = as_torch(x), torch.from_numpy(x.astype(np.float64))
    for name, ours, in_torch, theirs in [
        ("tanh", np.tanh, torch.tanh, jax.numpy.tanh),
        ("softmax", nc.softmax, lambda x: x.softmax(-1), jax.nn.softmax),
        ("sum", np.sum, torch.sum, jax.numpy.sum),
    ]:
        peers = {"PyTorch": lambda f=in_torch: f(tensor), "JAX": in_jax(theirs, x)}
        compare(f"{name} in bf16, 2^24", bound(ours, x), peers, in_torch(wide), tolerance=2**-8)
