"""Write the polynomial for the tail of the normal distribution, which `gelu` uses.

python scripts/make_normal_tail.py
"""

import runpy
from pathlib import Path

from mpmath import mp

FITTING = runpy.run_path(str(Path(__file__).with_name("make_coefficients.py")))
MODULE = Path(__file__).parents[1] / "src/narrowcast/ops/nn/normal_tail.py"
HEADER = '''"""The normal distribution's tail. Made by scripts/make_normal_tail.py; do not edit.

The probability beyond s is exp(-s**2 / 2) P(u) / (s + PIVOT), where u = (s - PIVOT) / (s + PIVOT),
for s from 0 to the limit. Past the limit it underflows. A key is the precision that is worked in.
"""
'''
PIVOT = 4.0
LIMITS = {24: 15.0, 53: 39.0}


def scaled_tail(u):
    s = PIVOT * (1 + u) / (1 - u)
    return mp.ncdf(-s) * mp.exp(s * s / 2) * (s + PIVOT)


def module_text():
    lines = [HEADER, f"PIVOT = {PIVOT}", f"LIMITS = {LIMITS}", "TAIL = {"]
    for precision, limit in LIMITS.items():
        interval = (-1, (limit - PIVOT) / (limit + PIVOT))
        fit = FITTING["Fit"]("TAIL", "", scaled_tail, interval, lambda u: 1 / scaled_tail(u), ())
        with mp.workprec(200):
            coefficients = FITTING["polynomial"](fit._replace(guard_bits=0), precision)
        lines += [f"    {precision}: (", *(f"        {each!r}," for each in coefficients), "    ),"]
    return "\n".join([*lines, "}\n"])


if __name__ == "__main__":
    MODULE.write_text(module_text())
