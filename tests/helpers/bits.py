"""What many tests share: comparing bits, and running on other instruction sets."""

import numpy as np

import narrowcast as nc
from narrowcast.api.compiling.families import strides_of
from narrowcast.backends.cpu.build import build
from narrowcast.backends.weights import WeightStore
from narrowcast.driver.pipeline import prepare
from narrowcast.targets import CPUS, host
from narrowcast.trace.tree import unflatten


def values_of(array):
    """The exact values of any array: float64 for floats, and integers as they are."""
    array = np.asarray(array)
    with np.errstate(invalid="ignore"):
        return array if array.dtype.kind in "iub" else array.astype(np.float64)


def assert_same_bits(actual, expected, context=""):
    """Equal values with equal signs of zero. Every NaN counts as the same NaN."""
    actual, expected = values_of(actual), values_of(expected)
    assert actual.shape == expected.shape, context
    same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    wrong = np.argwhere(~(same | ((actual != actual) & (expected != expected))))
    first = [(tuple(at.tolist()), actual[*at].item(), expected[*at].item()) for at in wrong[:5]]
    assert not first, f"{len(wrong)} differ; (index, actual, expected): {first} {context}"


def all_codes(fmt):
    bits = nc.finfo(fmt).bits
    return nc.from_bits(np.arange(2**bits, dtype=np.uint32), fmt)


def runnable_targets():
    """The named targets whose code this machine can run: SSE2, AVX2 and AVX-512, or NEON."""
    family = host().triple.split("-")[0]
    return [
        target
        for target in CPUS
        if target.triple.startswith(family)
        and target.vector_bytes <= host().vector_bytes
        and set(target.features.split(",")) <= {"", *host().features.split(",")}
    ]


def run_on(target, function, *args):
    """Like `nc.jit(function)(*args)`, compiled for `target` rather than for the host."""
    traced, arguments = nc.jit(function).trace(*args)
    strides = [strides_of(argument) for argument in arguments]
    executable = build(prepare(traced.graph), strides, target, WeightStore())
    outputs = executable([argument.data for argument in arguments])
    arrays = map(nc.Array, outputs, [node.dtype for node in traced.graph.outputs])
    return unflatten(arrays, traced.structure)
