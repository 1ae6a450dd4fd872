"""Casts, a fused chain, and row-wise functions, at sizes from the cache's to well past it."""

import statistics

import apytypes
import jax
import ml_dtypes
import numpy as np
import torch

import narrowcast as nc
from benchmarks.harness import compare, median_seconds

SIZES = (1_024_000, 3_072_000, 8_192_000, 16_384_000, 20_480_000)
"""The last is past 32 MiB in bf16. glibc then gives each result fresh pages, and the peers pay for
their faults, so that size is left out of the typical ratio."""


def chain(a, b, c):
    return ((a * b + c) * (a - b) + a) * b


def normal(seed, shape):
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


def _contest(title, functions, arrays, expected, **options):
    """`functions` are one function as narrowcast, PyTorch and JAX write it."""
    ours, for_torch, for_jax = functions
    torch.compiler.reset()  # After eight shapes it would stop compiling.
    tensors, compiled = list(map(as_torch, arrays)), torch.compile(for_torch, dynamic=False)
    peers = {
        "PyTorch": lambda: for_torch(*tensors),
        "torch.compile": lambda: compiled(*tensors),
        "JAX": in_jax(for_jax, *arrays),
    }
    title += f", {arrays[0].size / 1e6:.0f} million"
    return compare(title, bound(ours, *arrays), peers, expected, **options)


def _at_every_size(contest):
    ratios = [contest(size) for size in SIZES]
    print(f"typical: {statistics.median(ratios[:-1]):.2f}x\n")


def _cast(size, dtype):
    def cast(x):
        return x.astype(dtype)

    x, name = normal(0, size), np.dtype(dtype).name
    functions = cast, lambda x: x.to(getattr(torch, name)), cast
    return _contest(f"cast float32 to {name}", functions, [x], cast(x), mark=1)


def _bandwidth(size):
    """The copy reads and writes as many bytes in all as the cast does."""
    x = normal(0, size)
    source, copy = torch.from_numpy(x[: size * 3 // 4]), torch.empty(size * 3 // 4)
    cast = bound(lambda x: x.astype(ml_dtypes.bfloat16), x)
    seconds = median_seconds({"cast": cast, "copy": lambda: copy.copy_(source)})
    ratio = seconds["copy"] / seconds["cast"]
    print(f"cast, {size / 1e6:.0f} million: {ratio:.0%} of a copy's bandwidth (mark 85%)")
    return ratio


def casts():
    _at_every_size(lambda size: _cast(size, ml_dtypes.bfloat16))
    _at_every_size(_bandwidth)
    _cast(SIZES[1], ml_dtypes.float8_e4m3fn)


def _chain(size):
    arrays = [normal(seed, size).astype(ml_dtypes.bfloat16) for seed in range(3)]
    return _contest("chain in bf16", [chain] * 3, arrays, chain(*arrays), mark=1)


def chains():
    _at_every_size(_chain)

    arrays = [normal(seed, SIZES[1]).astype(ml_dtypes.float8_e4m3fn) for seed in range(3)]
    peers = {"JAX": in_jax(chain, *arrays)}
    compare("chain in e4m3fn, 3 million", bound(chain, *arrays), peers, chain(*arrays))

    ours = [nc.asarray(normal(seed, SIZES[1]), "e5m4") for seed in range(3)]
    theirs = [apytypes.APyFloatArray.from_array(np.asarray(array), 5, 4) for array in ours]
    peers = {"APyTypes": lambda: chain(*theirs)}
    compare("chain in e5m4, 3 million", bound(chain, *ours), peers, chain(*theirs))


def custom_formats():
    """The tests check these bits; here the formats are only timed against each other."""
    sixteen = [nc.Format(6, 9), nc.Format(7, 8, bias=40), nc.Format(9, 6), nc.Format(4, 11)]
    eight = [nc.Format(3, 4, bias=2), nc.Format(4, 3, bias=9, specials="fnuz")]
    for size, formats in [(x, ["bf16", "f16", *sixteen]) for x in SIZES[1::2]] + [
        (SIZES[1], ["e4m3fn", "e5m2", *eight])
    ]:
        calls = {
            str(fmt): bound(chain, *(nc.asarray(normal(seed, size), fmt) for seed in range(3)))
            for fmt in formats
        }
        seconds = median_seconds(calls)
        print(f"chain, {size / 1e6:.0f} million: time over that of {formats[0]} (mark 1.5x)")
        for name, taken in seconds.items():
            print(f"    {name:<44}{taken * 1e3:10.3f} ms   {taken / seconds[formats[0]]:.2f}x")


def _on_rows(name, ours, for_torch, for_jax, parameters=0):
    def contest(size):
        shapes = [(size // 1024, 1024), *[1024] * parameters]
        arrays = [normal(seed, x).astype(ml_dtypes.bfloat16) for seed, x in enumerate(shapes)]
        expected = for_torch(*(torch.from_numpy(array.astype(np.float64)) for array in arrays))
        functions = ours, for_torch, for_jax
        return _contest(f"{name} in bf16", functions, arrays, expected, tolerance=2**-8)

    _at_every_size(contest)


def functions():
    def torch_norm(x, weight, bias):
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)

    def jax_norm(x, weight, bias):
        return (jax.nn.standardize(x.astype(np.float32)) * weight + bias).astype(x.dtype)

    _on_rows("tanh", np.tanh, lambda x: x.tanh(), jax.numpy.tanh)
    _on_rows("softmax", nc.softmax, lambda x: x.softmax(-1), jax.nn.softmax)
    _on_rows("layer norm", nc.layer_norm, torch_norm, jax_norm, parameters=2)
    _on_rows("sum", np.sum, lambda x: x.sum(), jax.numpy.sum)


def transposed():
    def add(a, b):
        return a + b.T

    for side in (1000, 2048):
        a, b = (normal(seed, (side, side)).astype(ml_dtypes.bfloat16) for seed in range(2))
        _contest("a + b.T in bf16", [add] * 3, [a, b], add(a, b))
