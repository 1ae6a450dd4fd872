"""Every distinct rule of the matrix units, and operands that reach each of its edges."""

from typing import NamedTuple

import numpy as np

import narrowcast as nc
from narrowcast.formats import as_format


class UnitCase(NamedTuple):
    unit: str
    a: str
    b: str = ""

    def __str__(self):
        return "-".join(filter(None, self))

    def product(self, a, b, initial=None):
        return nc.matmul(a, b, accumulate=self.unit, dtype="f32", initial=initial)

    def operands(self, rows, depth, columns, seed=0):
        """Batches of `a`, `b` and the initial totals, with one kind of trouble in each matrix."""
        generator = np.random.default_rng(seed)
        a = _troubled(as_format(self.a), generator, rows, depth)
        b = _troubled(as_format(self.b or self.a), generator, columns, depth)
        initial = _troubled(nc.MatrixUnit(self.unit).accumulator, generator, rows, columns)
        return a, np.swapaxes(b, 1, 2), initial


CASES = [
    UnitCase(*words.split())
    for words in [
        "v100 f16",
        "v100:f16 f16",
        "a100 f16",
        "a100:f16 f16",
        "a100 bf16",
        "a100 tf32",
        "a100:split=3 bf16",
        "ada e4m3fn e5m2",
        "ada:f16 e4m3fn",
        "h100 f16",
        "h100:f16 f16",
        "h100:f16:split=2 f16",
        "h100 bf16",
        "h100 f32",
        "h100:wmma tf32",
        "h100 e4m3fn",
        "h100:split=2 e5m2",
        "h100:fast e5m2 e4m3fn",
        "h100:mma_sync e4m3fn",
        "h100:mma_sync:f16 e5m2",
        "b200 e4m3fn",
        "b200:f16 e5m2",
        "mi200 f16",
        "mi200 bf16",
        "mi200:older_mfma bf16",
        "mi300 f16",
        "mi300 bf16",
        "mi300 f32",
        "mi300 e4m3fnuz e5m2fnuz",
        "arm bf16",
    ]
]


def _troubled(fmt, generator, *shape):
    def around(low, high=None):
        exponents = generator.integers(low, (low if high is None else high) + 1, shape)
        return generator.normal(size=shape) * 2.0**exponents

    def with_some(x, share, *values):
        return np.where(generator.random(shape) < share, generator.choice(values, shape), x)

    least, most = fmt.min_exponent, fmt.max_exponent
    reach = min(most, 100) // 2
    matrices = [
        around(0),
        around(max(least, -12), min(most - 2, 6)),
        around(fmt.quantum_exponent, most),
        around(fmt.quantum_exponent, least + 1),
        around(least // 2 - 8, least // 2),  # Products among float32's subnormals, and below.
        around(-reach - 3, -reach + 1),
        around(most // 2 - 4, most // 2 + 1),  # Sums at the edge of overflow.
        around(most - 1),
        np.full(shape, 2 - 2.0**-fmt.mantissa_bits),  # An aligned sum passes 2**31.
        with_some(-np.ones(shape), 0.5, 1, 1 + 2.0**-fmt.mantissa_bits),  # Cancellation.
        with_some(around(least // 2, 2), 0.9, 0.0, -0.0),
        with_some(np.zeros(shape), 0.5, -0.0),
    ]
    finite = nc.cast(np.array(matrices), fmt, saturate=True)
    special = with_some(with_some(around(0), 0.2, 0), 0.4 / shape[1], np.inf, -np.inf, np.nan)
    return np.concatenate([finite, nc.asarray(special[None], fmt)])
