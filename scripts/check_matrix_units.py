"""Check the matrix units against results that were measured on real cards, bit for bit.

    python scripts/check_matrix_units.py FOLDER [DEVICE ...]

The measurements are Faizan A. Khattak's and Mantas Mikaitis's, from `model_validation/` in
github.com/north-numerical-computing/MATLAB-tensor-core. They are not part of this project.

FOLDER has a file `<card>_<format>[_mmasync].npz` for each case, such as `h100_fp16.npz`. It holds
float32 arrays: `a` and `b` of shape (rows, k), and `c` and `d` of shape (rows,). The card gave `d`
for the sum of `a * b` and `c`. `c16` and `d16`, if present, are the same for an f16 accumulator.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import narrowcast as nc

FORMATS = {"fp16": "f16", "bf16": "bf16", "tf32": "tf32", "e4m3": "e4m3fn", "e5m2": "e5m2"}


def cases(path: Path) -> Iterator[tuple[nc.MatrixUnit, str, list[np.ndarray]]]:
    """Each is one instruction, so nothing is promoted. Formats above 8 bits went through wmma."""
    card, name, *route = path.stem.split("_")
    instruction = "mma_sync" if route else None if name.startswith("e") else "wmma"
    with np.load(path) as data:
        for accumulator, suffix in [("f32", ""), ("f16", "16")]:
            if f"d{suffix}" in data:
                options = {"accumulator": accumulator, "instruction": instruction}
                arrays = [data[key] for key in ("a", "b", f"c{suffix}", f"d{suffix}")]
                yield nc.MatrixUnit(card, fast=True, **options), FORMATS[name], arrays


def matches(unit: nc.MatrixUnit, fmt: str, arrays: list[np.ndarray], device: str) -> int:
    a, b, c, measured = arrays
    rows, columns = (nc.asarray(x, fmt, device=device) for x in (a[:, None], b[:, :, None]))
    initial = nc.asarray(c[:, None, None], device=device)
    result = nc.matmul(rows, columns, initial=initial, accumulate=unit, dtype="f32")
    return int((np.asarray(result).ravel().view(np.uint32) == measured.view(np.uint32)).sum())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("devices", nargs="*", default=["reference", "cpu"])
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.npz"))
    if not paths:
        parser.error(f"expected .npz files in {arguments.folder}; found none")
    rows = wrong = 0
    for path in paths:
        for unit, fmt, arrays in cases(path):
            count = len(arrays[0])
            found = {x: matches(unit, fmt, arrays, x) for x in arguments.devices}
            rows, wrong = rows + count, wrong + sum(count - x for x in found.values())
            figures = "  ".join(f"{device} {x}/{count}" for device, x in found.items())
            print(f"{path.name:24}{unit.accumulator!s:9}{figures}")
    print(f"{rows} rows on each of {', '.join(arguments.devices)}: {wrong} differ")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
