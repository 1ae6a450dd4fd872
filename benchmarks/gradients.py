"""The gradient of a small network, and a long scalar loop."""

import time

import jax
import ml_dtypes
import numpy as np

import narrowcast as nc
from benchmarks.harness import compare

STEPS = 10**6


def loss(weights, inputs, targets, np=np):
    hidden = np.tanh(inputs @ weights[0])
    return np.mean((hidden @ weights[1] - targets) ** 2)


def network_gradient():
    normal = np.random.default_rng(0).standard_normal
    weights = [normal((784, 512)) / 784**0.5, normal((512, 16)) / 512**0.5]
    wide = [weights, normal((256, 784)), normal((256, 16))]
    arguments = jax.tree.map(lambda array: array.astype(ml_dtypes.bfloat16), wide)
    ours, theirs = nc.jit(nc.grad(loss)), jax.jit(jax.grad(lambda *args: loss(*args, jax.numpy)))
    placed = jax.device_put(arguments)

    # Each side computes both layers' gradients. The first is checked, as it needs every step.
    (first, second), inputs, targets = jax.tree.map(lambda x: x.astype(np.float64), arguments)
    hidden = np.tanh(inputs @ first)
    slope = 2 * (hidden @ second - targets) / targets.size
    expected = inputs.T @ (slope @ second.T * (1 - hidden**2))

    compare(
        "gradient of a 784-512-16 tanh network in bf16, batch 256",
        lambda: ours(*arguments)[0],
        {"JAX": lambda: jax.block_until_ready(theirs(*placed))[0]},
        expected,
        tolerance=2**-7,
        mark=1,
    )


def add_compensated(state, value):
    total, lost = state
    corrected = value - lost
    new = total + corrected
    return (new, (new - total) - corrected), None


def compensated_sum():
    values = np.random.default_rng(0).uniform(0, 0.01, STEPS).astype(np.float16)
    start = np.float16(0), np.float16(0)

    def summed_by(scan):
        return lambda values: scan(add_compensated, start, values)[0][0]

    ours, theirs = nc.jit(summed_by(nc.scan)), jax.jit(summed_by(jax.lax.scan))
    for count in (10, STEPS):  # The second call is traced anew, and finds the first one's kernel.
        began = time.perf_counter()
        ours(values[:count])
        print(f"first call of {count:,} steps: {(time.perf_counter() - began) * 1e3:.1f} ms")

    state = start
    for value in values:
        state, _ = add_compensated(state, value)
    placed = jax.device_put(values)
    peers = {"JAX": lambda: theirs(placed).block_until_ready()}
    compare("compensated sum in f16, 10^6 steps", lambda: ours(values), peers, state[0], mark=1)
