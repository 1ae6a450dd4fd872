"""Step the heat equation on a ring, and plot its error against the number of mantissa bits.

With few bits, a step changes the temperature by less than half an ulp, and the ring never cools.
Stochastic rounding keeps it moving. With many, only the error of the grid is left.

Usage: python examples/heat.py PLOT.png
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from rich.progress import track

import narrowcast as nc

POINTS, STEPS, RATE = 256, 4000, 0.25
MANTISSA_BITS = range(4, 25, 2)
ANGLES = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)


def exact(steps):
    time = steps * RATE * (2 * np.pi / POINTS) ** 2
    return 2 + np.exp(-time) * np.sin(ANGLES)


@nc.jit(static_argnames="stochastic")
def cool(start, stochastic):
    def step(i, u):
        change = RATE * ((np.roll(u, 1) - u) + (np.roll(u, -1) - u))
        if stochastic:
            return nc.cast(u.astype("f64") + change, u.dtype, rounding="stochastic", seed=i)
        return u + change

    return nc.fori_loop(0, STEPS, step, start)


def error(fmt, stochastic=False):
    result = cool(nc.asarray(exact(0), fmt), stochastic)
    return np.abs(np.asarray(result, np.float64) - exact(STEPS)).max()


def main(path):
    formats = [nc.Format(8, bits) for bits in MANTISSA_BITS]
    errors = [(error(fmt), error(fmt, stochastic=True)) for fmt in track(formats, "Cooling")]
    for bits, (nearest, stochastic) in zip(MANTISSA_BITS, errors, strict=True):
        print(f"{bits:2} bits: error {nearest:.1e} to nearest, {stochastic:.1e} stochastic")

    figure, axes = plt.subplots(layout="constrained")
    axes.semilogy(MANTISSA_BITS, errors, "o-", label=["to nearest", "stochastic"])
    axes.axhline(error("f64"), color="gray", linestyle=":", label="float64: the grid's own error")
    axes.set(xlabel="mantissa bits", ylabel="largest error", xticks=MANTISSA_BITS)
    axes.set_title(f"The heat equation after {STEPS:,} steps")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
