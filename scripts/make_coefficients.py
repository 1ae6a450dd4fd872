"""Write the polynomials and constants of the elementary functions.

    python scripts/make_coefficients.py

Each polynomial interpolates its function at Chebyshev nodes, which is within a bit or two of the
best possible, and has the lowest degree that meets its tolerance.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mpmath import mp, mpf

MODULE = Path(__file__).parents[1] / "src/narrowcast/ops/elementary/coefficients.py"
HEADER = '''"""Polynomials and constants. Made by scripts/make_coefficients.py; do not edit.

A key is the precision of the format that evaluates the entry. A polynomial starts at its constant
term. A constant is a high and a low part.
"""
'''
BOTH, DOUBLE = (24, 53), (53,)
TWO_OVER_PI_BITS = 1280


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Callable[[mpf], mpf]
    interval: tuple[float, float]
    weight: Callable[[mpf], mpf]
    """The relative error of the final result, for each unit of error in the polynomial."""
    precisions: tuple[int, ...]
    guard_bits: int = 2


def odd_fit(name, function, limit, precisions):
    def remainder(z):
        return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    meaning = f"{name.lower()}(x) = x + x**3 P(x**2), for |x| <= {limit}"
    return Fit(name, meaning, remainder, (0, limit**2), lambda z: z, precisions)


def erf_fits(precision, split, centre, limit):
    yield Fit(
        "ERF",
        f"erf(x) = x + x P(x**2), for |x| <= {split}",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        (0, split**2),
        lambda z: 1,
        (precision,),
    )
    yield Fit(
        "ERFC",
        f"1 - erf(x) = P(x - {centre}), for {split} <= x <= {limit}",
        lambda t: mp.erfc(t + centre),
        (split - centre, limit - centre),
        lambda t: 1,
        (precision,),
    )


# Where erf changes polynomials, where the second is centred, and from where erf rounds to 1.
# Subtracting the centre is exact.
ERF_RANGES = {24: (1.0, 2.5, 4.0), 53: (1.5, 3.5, 6.0)}

FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r + r**2 P(r), for |r| <= 0.3467",
        lambda r: mp.hyp1f1(1, 3, r) / 2,
        (-0.3467, 0.3467),
        lambda r: r**2 / mp.exp(r),
        BOTH,
    ),
    Fit(
        "LOG",
        "log(1 + f) = f + f**2 P(f), for sqrt(1/2) <= 1 + f <= sqrt(2)",
        lambda f: -mp.hyp2f1(1, 2, 3, -f) / 2,
        (-0.293, 0.4143),
        abs,
        BOTH,
    ),
    Fit(
        "ARCTANH",
        "arctanh(s) = s + s**3 / 3 + s**5 P(s**2), for |s| <= 0.1716",
        lambda z: mp.hyp2f1(1, 2.5, 3.5, z) / 5,
        (0, 0.1716**2),
        lambda z: z**2,
        DOUBLE,
        guard_bits=13,
    ),
    odd_fit("SIN", mp.sin, 0.786, DOUBLE),
    Fit(
        "COS",
        "cos(x) = 1 + x**2 P(x**2), for |x| <= 0.786",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        (0, 0.786**2),
        lambda z: z / mp.cos(mp.sqrt(z)),
        DOUBLE,
    ),
    odd_fit("ARCTAN", mp.atan, 0.5, DOUBLE),
    odd_fit("SINH", mp.sinh, 1, DOUBLE),
    odd_fit("TANH", mp.tanh, 0.625, BOTH),
    *(fit for precision in BOTH for fit in erf_fits(precision, *ERF_RANGES[precision])),
    Fit(
        "CBRT",
        "cbrt(x) is near P(x), for 0.35 <= x <= 2.83",
        mp.cbrt,
        (0.35, 2.83),
        lambda x: 1 / mp.cbrt(x),
        DOUBLE,
        guard_bits=-43,  # A first guess, of 10 bits.
    ),
]

CONSTANTS = {
    "LN_2": (lambda: mp.ln2, BOTH),
    "LOG2_E": (lambda: 1 / mp.ln2, BOTH),
    "LOG10_2": (lambda: mp.log10(2), BOTH),
    "LOG10_E": (lambda: 1 / mp.ln10, BOTH),
    "HALF_PI": (lambda: mp.pi / 2, DOUBLE),
    "THIRD": (lambda: mpf(1) / 3, DOUBLE),
}


def rounded(value, precision):
    with mp.workprec(precision):
        return float(+value)


def polynomial(fit, precision):
    function, (low, high) = cache(fit.function), fit.interval
    samples = [low + (high - low) * mp.sinpi(mpf(2 * step + 1) / 400) ** 2 for step in range(100)]
    tolerance = mpf(2) ** -(precision + fit.guard_bits)
    for terms in range(2, 50):
        coefficients = mp.chebyfit(function, fit.interval, terms)
        errors = (abs(mp.polyval(coefficients, x) - function(x)) * fit.weight(x) for x in samples)
        if all(error < tolerance for error in errors):
            return [rounded(coefficient, precision) for coefficient in reversed(coefficients)]
    raise ValueError(f"{fit.name} needs more than 50 terms")


def high_and_low(value, precision):
    high = rounded(value, precision)
    return high, rounded(value - high, precision)


def module_text():
    tables = {}
    with mp.workprec(200):
        for fit in FITS:
            for precision in fit.precisions:
                lines = tables.setdefault(fit.name, [])
                lines += [f"    # {fit.meaning}", f"    {precision}: ("]
                lines += [
                    *(f"        {value!r}," for value in polynomial(fit, precision)),
                    "    ),",
                ]
        tables["ERF_RANGES"] = [f"    {key}: {ranges}," for key, ranges in ERF_RANGES.items()]
        for name, (value, precisions) in CONSTANTS.items():
            tables[name] = [f"    {key}: {high_and_low(value(), key)}," for key in precisions]
    parts = [HEADER, *("\n".join([f"{name} = {{", *rows, "}\n"]) for name, rows in tables.items())]

    with mp.workprec(200):
        rows = "\n".join(f"    {high_and_low(1 / mp.factorial(n), 53)}," for n in range(24))
    parts.append(f"INVERSE_FACTORIALS = (\n{rows}\n)\n")

    with mp.workprec(TWO_OVER_PI_BITS + 64):
        digits = f"{int(mp.ldexp(2 / mp.pi, TWO_OVER_PI_BITS)):x}"
    rows = "\n".join(f'    "{digits[at : at + 80]}"' for at in range(0, len(digits), 80))
    parts.append(
        f"# The hexadecimal digits of 2 / pi after the point.\nTWO_OVER_PI = (\n{rows}\n)\n"
    )
    return "\n".join(parts)


if __name__ == "__main__":
    MODULE.write_text(module_text())
