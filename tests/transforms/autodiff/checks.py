"""Checks that any function of float64 arrays must pass: differences, duality and loops."""

import numpy as np
from bits import assert_same_bits

import narrowcast as nc
from narrowcast.trace.tree import flatten

STEP = 1e-6


def leaves(tree):
    return [np.asarray(leaf) for leaf in flatten(tree)[0]]


def floats(tree):
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf.dtype, nc.Format)]


def noise_like(arrays, seed):
    generator = np.random.default_rng(seed)
    return tuple(generator.normal(size=np.shape(array)) for array in arrays)


def inner(first, second):
    return sum(np.sum(a * b) for a, b in zip(first, second, strict=True))


def assert_close(actual, expected, tolerance=1e-10):
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert got.shape == wanted.shape
        assert np.isfinite(wanted).all()
        scale = 1 + np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def differences(function, point, direction):
    ahead, behind = (
        leaves(function(*(x + step * v for x, v in zip(point, direction, strict=True))))
        for step in (STEP, -STEP)
    )
    return [(a - b) / (2 * STEP) for a, b in zip(ahead, behind, strict=True)]


def check_derivatives(function, point, device="reference", forward=True, reverse=True):
    """Both modes against central differences along a random direction, and against each other."""

    def values(*arguments):
        return floats(function(*arguments))

    def run(program, *arguments):
        return leaves(nc.jit(program, device=device)(*arguments))

    direction = noise_like(point, 1)
    expected = differences(nc.jit(values, device=device), point, direction)
    weights = noise_like(expected, 2)
    if forward:
        tangents = run(lambda x, v: nc.jvp(values, x, v)[1], point, direction)
        assert_close(tangents, expected, 2e-7)
    if reverse:
        gradients = run(lambda x, w: nc.vjp(values, *x)[1](w), point, weights)
        assert [g.shape for g in gradients] == [np.shape(x) for x in point]
        exact, tolerance = (tangents, 1e-11) if forward else (expected, 2e-7)
        assert_close(inner(gradients, direction), inner(weights, exact), tolerance)


def check_second_derivatives(function, point, device="reference", forward=True):
    """The gradient of a curved function of the results is a function like any other."""

    def curved(*arguments):
        return sum((np.sum(y * y + y) for y in floats(function(*arguments))), 0.0)

    check_derivatives(nc.grad(curved, tuple(range(len(point)))), point, device, forward)


def check_vmap(function, batches, in_axes, device="reference"):
    """The bits of a Python loop. An argument that is not mapped is its first example."""
    pairs = list(zip(batches, in_axes, strict=True))
    with nc.math_mode("pedantic"):
        one = nc.jit(function, device=device)
        examples = [
            leaves(one(*(x[0 if axis is None else at] for x, axis in pairs)))
            for at in range(len(batches[0]))
        ]
        arguments = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
        mapped = leaves(nc.jit(nc.vmap(function, in_axes), device=device)(*arguments))
    for got, wanted in zip(mapped, zip(*examples, strict=True), strict=True):
        assert got.dtype == wanted[0].dtype
        assert_same_bits(got, np.stack(wanted))
