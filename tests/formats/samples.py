"""The formats, inputs and back ends on which rounding is tested."""

import math
import random
from dataclasses import replace
from functools import partial

import gmpy2
import ml_dtypes
import numpy as np
import oracle
import pytest
from bits import assert_same_bits, run_on, runnable_targets

import narrowcast as nc
from narrowcast import Format
from narrowcast.formats import as_format
from narrowcast.targets import host

NARROW_DTYPES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)] + [
    np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if name.startswith("float")
]
P3109_NAMES = [
    f"binary8p{precision}{sign}{domain}"
    for sign in "su"
    for precision in range(1, 8 + (sign == "u"))
    for domain in "ef"
]
NAMED = [as_format(like) for like in (*NARROW_DTYPES, "tf32", "f32", "f64", *P3109_NAMES)]

# Each of these takes a different way through the legalizer.
COMMON = [as_format(name) for name in ("bf16", "f16", "f32", "f64", "tf32", "e4m3fn", "e5m2")]
UNUSUAL = [
    *map(as_format, ("e4m3fnuz", "e2m1fn", "e8m0fnu", "binary8p3ue", "binary8p1se")),
    Format(5, 4),
    Format(6, 9),
    Format(4, 3, specials="fnuz", subnormals=False),
    Format(8, 7, subnormals=False),
    Format(8, 7, bias=140),  # Its normals reach into float32's subnormals,
    Format(11, 20, bias=1050),  # and these into float64's.
    Format(8, 23, bias=128, specials="finite"),  # Its largest value is float32's.
    Format(11, 51, bias=1024, specials="fn"),  # Its smallest value is float64's.
    Format(4, 3, bias=-100),  # It has no value between 0 and 2**98.
    Format(4, 0, signed=False, specials="finite", zero=False),
    Format(7, 23),
    Format(8, 15),
    Format(8, 24),
    Format(9, 52),
    Format(11, 40),
    Format(11, 51),
]
# Tests that compile the most take only these, and leave the others to the slow suite.
FEW = [*map(as_format, ("bf16", "f16", "f32", "f64", "e4m3fn", "e8m0fnu", "e11m51"))]

SETTINGS = [(mode, saturate) for mode in oracle.MODES for saturate in (False, True)]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def random_format(seed):
    """A possible format, often with a range that ends near an end of float32's or float64's."""
    choose = random.Random(seed)
    while True:
        exponent_bits = choose.randint(1, 11)
        mantissa_bits = choose.choice([0, 1, choose.randint(2, 7), choose.randint(8, 52), 23, 52])
        top = 2**exponent_bits - 1
        ends = [top // 2, top // 2, 127, 150 - mantissa_bits, top - 127]
        ends += [1023, 1075 - mantissa_bits, top - 1023, choose.randint(-100, 100)]
        signed = choose.random() < 0.7
        try:
            return Format(
                exponent_bits,
                mantissa_bits,
                bias=choose.choice(ends) + choose.randint(-2, 2),
                signed=signed,
                specials=choose.choice(
                    ["ieee", "ieee", "fn", "fnuz", "finite", "p3109_extended", "p3109_finite"]
                ),
                subnormals=choose.random() < 0.75,
                zero=signed or mantissa_bits > 0 or choose.random() < 0.5,
            )
        except nc.Error:
            continue


def each_format(formats, *, random_count=0, slow_count=0):
    """Parametrize `fmt` over `formats` and seeded random ones.

    With a `slow_count`, the slow suite adds that many more, and the rest of the listed formats.
    """
    randoms = [random_format(seed) for seed in range(random_count + slow_count)]
    quick = list(dict.fromkeys([*formats, *randoms[:random_count]]))
    more = COMMON + UNUSUAL + randoms if slow_count else []
    slow = [pytest.param(fmt, marks=pytest.mark.slow) for fmt in more if fmt not in quick]
    return pytest.mark.parametrize("fmt", quick + slow, ids=str)


# Inputs.


def edge_codes(fmt, count):
    """The codes of all finite magnitudes, or of the ends of the ranges and `count` random ones."""
    last, normal = oracle.largest_code(fmt), 2**fmt.mantissa_bits
    if last < 256:
        return list(range(last + 1))
    fields = [0, 1, 2, *(fmt.bias + exponent for exponent in (0, -126, -1022, 127))]
    edges = [last, *(field * normal for field in fields)]
    choose = random.Random(0)
    codes = {edge + offset for edge in edges for offset in (-2, -1, 0, 1, 2)}
    codes |= {choose.randint(0, last) for _ in range(count)}
    codes |= {choose.getrandbits(choose.randint(0, fmt.mantissa_bits)) for _ in range(count // 4)}
    return sorted(code for code in codes if 0 <= code <= last)


def sample_values(fmt, count=40):
    """Values of `fmt` with both signs, and its special values."""
    magnitudes = [oracle.value_of(code, fmt) for code in edge_codes(fmt, count)]
    numbers = np.array([*magnitudes, math.inf, math.nan])
    return oracle.round_array(np.concatenate([numbers, -numbers]) if fmt.signed else numbers, fmt)


@np.errstate(all="ignore")
def boundaries(fmt, source, count=40):
    """Values of `fmt` and the midpoints above them, each with its two neighbours in `source`."""
    limits, points = np.finfo(source), []
    for code in edge_codes(fmt, count):
        field, fraction = divmod(code, 2**fmt.mantissa_bits)
        steps = fraction + 2**fmt.mantissa_bits * (field > 0 or not fmt.zero)
        exponent = max(field, fmt.zero) - fmt.bias - fmt.mantissa_bits
        points += [np.ldexp(float(steps), exponent), np.ldexp(steps + 0.5, exponent)]
    beyond = [points[1] / 2, points[1] / 2**40, points[-1] * 2, points[-1] * 2**20]
    ends = [0, limits.smallest_normal, 1, limits.max / 2**10, limits.max, math.nan]
    points = np.array(points + beyond + ends).astype(source)
    points = np.concatenate([points, np.nextafter(points, -1), np.nextafter(points, np.inf)])
    all_ones_nan = np.full(1, -1, f"int{limits.bits}").view(source)
    lowest_nan = (np.full(1, np.inf, source).view(f"int{limits.bits}") + 1).view(source)
    points = np.concatenate([points, all_ones_nan, lowest_nan])
    return np.concatenate([points, -points])


def array_of(values, fmt):
    """An array of values that `fmt` holds, made without the compiler."""
    array = nc.asarray(np.asarray(values, np.float64), fmt, device="reference")
    assert_same_bits(array, values)
    return array.to_device("cpu")


def mpfr_context(fmt, rounding=gmpy2.RoundToNearest):
    """MPFR's arithmetic in an IEEE-style format. Its significands are in [1/2, 1)."""
    return gmpy2.context(
        precision=fmt.mantissa_bits + 1,
        emin=2 - fmt.bias - fmt.mantissa_bits,
        emax=2**fmt.exponent_bits - 1 - fmt.bias,
        subnormalize=True,
        round=rounding,
    )


# Back ends: each is called as `run(function, *arguments)`.


def _on_device(device, function, *arguments):
    return nc.jit(function, device=device)(*arguments)


DEVICES = {device: partial(_on_device, device) for device in ("cpu", "reference")}
OTHER_TARGETS = {
    target.name: partial(run_on, target)
    for target in (*runnable_targets(), replace(host(), name="no overrides", native_formats=()))
    if target.name not in ("x86-64-v2", "x86-64-v4")
}


def check(function, arguments, expected, back_ends=DEVICES):
    """`function` returns a dict, whose arrays must have the bits of `expected` on each back end."""
    for name, run in back_ends.items():
        results = run(function, *arguments)
        assert results.keys() == expected.keys()
        for key, result in results.items():
            assert_same_bits(result, expected[key], f"in {key} on {name}")
