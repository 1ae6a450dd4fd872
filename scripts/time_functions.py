"""Time the most used elementary functions on one thread, beside PyTorch, as a Markdown table.

python scripts/time_functions.py
"""

import timeit
from functools import partial

import numpy as np
import torch

import narrowcast as nc
from narrowcast.library import elementary

NAMES = ["exp", "log", "tanh", "erf", "sigmoid", "rsqrt", "expm1", "sin", "arctan"]
FORMATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64}


def milliseconds(function, x):
    return 1e3 * min(timeit.repeat(partial(function, x), number=1, repeat=10))


def main():
    nc.set_num_threads(1)
    torch.set_num_threads(1)
    normal = np.random.default_rng(0).normal(size=2**22) * 2
    print(f"| Function | {' | '.join(FORMATS)} |\n|{'---|' * (len(FORMATS) + 1)}")
    for name in NAMES:
        values = np.abs(normal) if name in ("log", "rsqrt") else normal
        cells = []
        for fmt, dtype in FORMATS.items():
            tensor = torch.tensor(values, dtype=dtype)
            ours = milliseconds(getattr(elementary, name), nc.asarray(values, fmt))
            # Writing into an existing tensor spares PyTorch the page faults of a new one.
            theirs = milliseconds(partial(getattr(torch, name), out=tensor.clone()), tensor)
            cells.append(f"{ours:.1f} ({theirs:.1f})")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
